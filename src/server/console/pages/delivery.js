// The types and words that the pages of delivery share.

/**
 * @import { Exact } from "./api.js"
 * @import { Tone } from "./words.js"
 * @typedef {{ captures: string[], sinks: string[], tables: string[], retains_log: boolean }} Choices
 * @typedef {{ name: string, state: string, attempts: ?number, error: ?string, next_try: ?string,
 *   discarded_at: ?string, discarded_by: ?string }} Delivery
 * @typedef {{ kind: "filtered" | "paused" } | { kind: "behind", id: string | Exact, row: Exact, state: string }}
 *   BlockedReason
 * @typedef {{ capture: string, row: Exact, id: string | Exact, type: string, table: string, op: string, key: ?string,
 *   tenant: ?string, created_at: ?string, dispatched_at: ?string, change_set: ?Exact, compensates: ?string,
 *   state: string, sinks: Delivery[], hindrances: Record<string, BlockedReason>, replayable_at: string[],
 *   discardable_at: string[], erased?: true, payload?: unknown }} Entry
 * @typedef {{ events: Entry[], looked_at: number, next: ?Record<string, Exact>, newest: Record<string, Exact>,
 *   has_gap: boolean, hint: ?string }} Found
 */

/** @type {Record<string, [string, Tone]>} */
export const EVENT_STATES = {
  pending: ["Pending", "wait"],
  retrying: ["Retrying", "warn"],
  held: ["Held", "wait"],
  dead: ["Dead", "bad"],
  delivered: ["Delivered", "good"],
  filtered: ["Filtered out", "calm"],
  discarded: ["Discarded", "warn"],
  "before-sink": ["Before the sink", "calm"],
  suppressed: ["Suppressed", "calm"],
};

/** @param {string} name */
export function captureName(name) {
  if (name.startsWith("relay:")) return `Relay of ${name.slice("relay:".length)}`;
  return name.startsWith("log:") ? "Database log" : "Outbox";
}

// Calls the server's console API, and defines the types of its responses.

/**
 * @typedef {number | { rawJSON: string }} Exact A number that keeps every digit, even beyond a double's precision.
 * @typedef {{ captures: string[], sinks: string[], tables: string[], retains_log: boolean }} Choices
 * @typedef {{ deployment: ?string, user: ?string, tenant: ?string, delivery: ?Choices, has_sets: boolean,
 *   page_rows: number }} Session
 * @typedef {{ session: Session, query: Record<string, string>, signal: AbortSignal, refresh: () => Promise<void> }} Visit
 * @typedef {{ name: string, state: string, attempts: ?number, error: ?string, next_try: ?string }} Delivery
 * @typedef {{ kind: "filtered" } | { kind: "behind", id: string | Exact, row: Exact, state: string }} BlockedReason
 * @typedef {{ row: Exact, id: string | Exact, type: string, table: string, op: string, key: ?string, tenant: ?string,
 *   created_at: ?string, dispatched_at: ?string, change_set: ?Exact, compensates: ?string, state: string,
 *   attempts: number, sinks: Delivery[], hindrances: Record<string, BlockedReason>, payload?: unknown }} Entry
 * @typedef {{ capture: string, events: Entry[], looked_at: number, next: ?Exact }} Found
 * @typedef {Record<string, unknown>} Row
 * @typedef {{ table: string, key: Row, op: string, before: ?Row, after: ?Row, conflicts: boolean }} Delta
 * @typedef {{ id: string, state: string, requester: ?string, tables: string[], createdAt: ?string, expiresAt: ?string,
 *   awaitsReview: boolean, decision: ?string, decidedBy: ?string, reason: ?string, txid: ?string, rowCount: number,
 *   summary: string, refusal: ?string, deltas: Delta[] }} ChangeSet
 * @typedef {{ table: string, key: Row, message?: string, columns?: string[], current?: ?Row,
 *   laterChangeSetId?: ?string }} Conflict
 * @typedef {{ undoneRows: number, conflictRows: number, alreadyUndone: boolean, refused: boolean,
 *   conflictingChangeSetIds: string[], conflicts: Conflict[] }} Undone
 */

const TOKEN = "afterword-console-token";
const { rawJSON } = /** @type {JSON & { rawJSON: (text: string) => Exact }} */ (JSON);

export class Refusal extends Error {
  /** @param {string} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  /** @param {string} text */
  set: (text) => sessionStorage.setItem(TOKEN, text.trim().replace(/^bearer\s+/i, "")),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** @param {string} digits */
export function exact(digits) {
  if (!/^-?(0|[1-9]\d*)$/.test(digits)) throw new Refusal("BAD_INPUT", "this address names no event");
  return rawJSON(digits);
}

/** @param {string} _ @param {unknown} value @param {{ source: string }} [context] */
function keepDigits(_, value, context) {
  return typeof value === "number" && context && String(value) !== context.source ? rawJSON(context.source) : value;
}

/** @param {string} name @param {object} [input] @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function call(name, input = {}, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  const bearer = token.get();
  if (bearer) headers.set("authorization", `Bearer ${encodeURIComponent(bearer)}`);
  const request = fetch(`console/api/${name}`, { method: "POST", headers, body: JSON.stringify(input), signal });
  const response = await request.catch(() => {
    signal?.throwIfAborted();
    throw new Refusal("UNAVAILABLE", "Afterword does not answer");
  });
  if (response.headers.get("content-type") !== "application/json") {
    throw new Refusal("UNAVAILABLE", `something other than Afterword answered, with HTTP ${response.status}`);
  }
  const answer = JSON.parse(await response.text(), keepDigits);
  if (!response.ok) throw new Refusal(answer.code, answer.message);
  return answer;
}

// The types, words and small parts that the pages of change sets share.

import { call } from "./api.js";
import { badge, link } from "./dom.js";
import { count } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Tone } from "./words.js"
 * @typedef {{ tables: string[], has_log: boolean }} Choices
 * @typedef {Record<string, unknown>} Row
 * @typedef {{ decision: string, by: ?string, at: ?string, reason: ?string, partial: boolean }} Decision
 * @typedef {{ table: string, key: Row, message: string, columns: string[], current: ?Row,
 *   laterChangeSetId?: ?string }} Conflict
 * @typedef {{ table: string, key: Row, op: string, before: ?Row, after: ?Row, changed: string[], needsReview: boolean,
 *   undone: boolean, conflict: ?Conflict }} Delta
 * @typedef {{ id: string, state: string, requester: ?string, createdAt: ?string, expiresAt: ?string,
 *   awaitsReview: boolean, reason: ?string, txid: ?string, rowCount: number, summary: string, refusal: ?string,
 *   decisions: Decision[] }} Summary
 * @typedef {Summary & { canUndo: boolean }} Listed
 * @typedef {Summary & { canDecide: boolean, cursor: string }} Queued
 * @typedef {Listed & { canDecide: boolean, waitsBehind?: (string | null)[], deltas: Delta[] }} ChangeSet
 * @typedef {{ undoneRows: number, conflictRows: number, alreadyUndone: boolean, refused: boolean,
 *   conflictingChangeSetIds: string[], conflicts: Conflict[] }} Undone
 */

/** The most deltas that the server sends of one set. */
export const LOADED_DELTAS = 1000;

/** @type {Record<string, [string, Tone]>} */
export const SET_STATES = {
  held: ["Open", "wait"],
  partial: ["Partly undone", "warn"],
  undoing: ["Being undone", "warn"],
  undone: ["Undone", "calm"],
  released: ["Final", "good"],
};

/** @param {Summary} set */
export const isOpen = (set) => ["held", "partial", "undoing"].includes(set.state);

/** @param {Summary} set */
export function stateBadge({ state, awaitsReview, decisions }) {
  if (awaitsReview && state === "held") return badge(["Awaits review", "wait"]);
  const last = decisions.at(-1);
  return badge(last && last.decision !== "undone" ? decisionLabel(last) : (SET_STATES[state] ?? [state, "calm"]));
}

/** @param {Decision} decision @returns {[string, Tone]} */
export function decisionLabel({ decision, partial }) {
  if (decision === "approved") return ["Approved", "good"];
  if (decision === "force-rejected") return ["Rejected by force", "warn"];
  if (decision === "rejected") return partial ? ["Partly rejected", "warn"] : ["Rejected", "calm"];
  return SET_STATES[partial ? "partial" : "undone"];
}

/** @param {Summary} set */
export function whatWasDone({ summary }) {
  return summary ? summary.charAt(0).toUpperCase() + summary.slice(1) : "Changed rows that you may not see";
}

/** @param {string} id */
export const setLink = (id) => link("set", { id }, `Set ${id}`);

/** @param {{ id: string }[]} sets */
export const setsName = (sets) => (sets.length === 1 ? `change set ${sets[0].id}` : count(sets.length, "change set"));

/** @param {string} id @param {AbortSignal} [signal] @returns {Promise<ChangeSet>} */
export const loadSet = (id, signal) => call("sets.show", { id }, signal);

/**
 * Returns the check for an action whose answer is lost. It finds a decision of the user's that the set has gained.
 * @param {Summary} set As it was before the action. @param {Visit} visit @param {...string} kinds
 */
export function newDecision(set, { session }, ...kinds) {
  return async () => {
    const added = (await loadSet(set.id)).decisions.slice(set.decisions.length);
    return added.find(({ decision, by }) => kinds.includes(decision) && by === session.user);
  };
}

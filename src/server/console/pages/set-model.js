// The types and words that the pages of change sets share.

/**
 * @import { Tone } from "./words.js"
 * @typedef {{ tables: string[] }} Choices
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

/** @type {Record<string, [string, Tone]>} */
export const SET_STATES = {
  held: ["Open", "wait"],
  partial: ["Partly undone", "warn"],
  undoing: ["Being undone", "warn"],
  undone: ["Undone", "calm"],
  released: ["Final", "good"],
};

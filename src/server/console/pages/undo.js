// The undo dialog, and the parts that it shares with the dialogs of a review.

import { act, confirm, perform } from "./actions.js";
import { call } from "./api.js";
import { conflictText, rowName } from "./diff.js";
import { h, muted, notice } from "./dom.js";
import { decisionLabel, newDecision, setLink, setsName, whatWasDone } from "./set-model.js";
import { count, sentence } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { Conflict, Decision, Summary, Undone } from "./set-model.js" */

const NAMED_IN_PREVIEW = 10;
const NAMED_IN_RESULT = 3;

/** Lists the sets that a dialog is about. @param {Summary[]} sets */
export function setList(sets) {
  const line = (/** @type {Summary} */ set) =>
    h("li", {}, setLink(set.id), h("span", {}, whatWasDone(set), set.requester && muted(` by ${set.requester}`)));
  return h("ul", { class: "set-list", tabindex: "0" }, sets.map(line));
}

/** @param {Conflict} conflict */
export const conflictLine = (conflict) => h("li", {}, rowName(conflict), muted(": ", conflictText(conflict)));

/** @param {Conflict[]} listed @param {number} total @param {string} consequence */
export function conflictNotice(listed, total, consequence) {
  const named = listed.slice(0, NAMED_IN_PREVIEW).map(conflictLine);
  const others = total > named.length && h("li", {}, `and ${total - named.length} more`);
  const title = h("strong", {}, `${count(total, "row")} would conflict`);
  return total > 0 && notice("warn", h("div", {}, title, h("p", {}, consequence), h("ul", {}, named, others)));
}

/** @param {Summary} set */
export function refusalNotice({ id, refusal }) {
  const title = h("strong", {}, `Change set ${id} cannot be undone`);
  return refusal && notice("bad", h("div", {}, title, h("p", {}, sentence(refusal))));
}

/** @param {Undone} dryRun */
export function preview({ undoneRows, conflictRows, refused, conflicts }) {
  const others = undoneRows > 0 ? `${count(undoneRows, "row")} would go back` : "no row would go back";
  const consequence = refused
    ? "By the rules, no row goes back unless all do."
    : `A row that conflicts stays as it is, and ${others}.`;
  return conflictNotice(conflicts, conflictRows, consequence);
}

/** @param {Undone | Decision} result The decision stands in for an answer that was lost. */
export function undoOutcome(result) {
  if ("decision" in result) {
    return h("span", {}, `The answer was lost, but it went through: ${decisionLabel(result)[0].toLowerCase()}.`);
  }
  const { undoneRows, conflictRows, alreadyUndone, refused, conflicts } = result;
  if (alreadyUndone) return h("span", {}, "It had been undone already.");
  const named = conflicts.slice(0, NAMED_IN_RESULT).flatMap((row, at) => [at > 0 ? ", " : ": ", rowName(row)]);
  const left = conflictRows > 0 && [` ${count(conflictRows, "row")} conflicted and stayed`, ...named, "."];
  return h("span", {}, refused ? "Nothing changed." : `${count(undoneRows, "row")} went back.`, left);
}

/** @param {Undone | Decision} result */
export const isPartial = (result) => ("decision" in result ? result.partial : result.conflictRows > 0);

/**
 * Shows a dry run, asks for confirmation, and undoes the sets as one.
 * @param {Summary[]} sets @param {Visit} visit
 * @param {{ table: string, key: string }} [row] The only row to restore.
 */
export async function undo(sets, visit, row) {
  const input = { ids: sets.map((set) => set.id), ...row };
  /** @param {object} [options] @returns {Promise<Undone>} */
  const tryOut = (options) => call("sets.undo", { ...input, ...options, dry_run: true }, visit.signal);
  const dryRun = await tryOut();
  const { undoneRows } = dryRun.refused ? await tryOut({ on_conflict: "skip" }) : dryRun;
  const question = `Undo ${setsName(sets)}?`;
  if (undoneRows === 0 && (dryRun.conflictRows > 0 || dryRun.alreadyUndone)) {
    const why = dryRun.alreadyUndone ? undoOutcome(dryRun) : preview({ ...dryRun, refused: false });
    return void (await confirm({ question: "Nothing can go back", details: [setList(sets), why] }));
  }
  const rows = row ? `Only ${row.table} ${row.key} goes back to how it was.` : "The rows go back to how they were.";
  const effect = h("p", {}, `${rows} Events that have gone out are followed by compensations.`);
  const consent = dryRun.refused ? "Undo the other rows all the same" : undefined;
  const details = [setList(sets), effect, preview(dryRun)];
  if (!(await confirm({ question, details, verb: "Undo", isDangerous: true, consent }))) return;
  await perform(visit, async () => {
    const options = { on_conflict: dryRun.refused ? "skip" : undefined };
    /** @type {Undone | Decision} */
    const result = await act("sets.undo", { ...input, ...options }, newDecision(sets[0], visit, "undone"));
    return { tone: isPartial(result) ? "warn" : "good", text: undoOutcome(result) };
  });
}

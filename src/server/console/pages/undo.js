// The undo dialog, and the dry-run preview and result message that it shares with rejections.

import { act, confirm, perform } from "./actions.js";
import { call } from "./api.js";
import { rowName } from "./diff.js";
import { h, link, muted, notice } from "./dom.js";
import { count, plain, sentence } from "./words.js";

/** @import { Conflict, Undone } from "./set-model.js" */

const NAMED_IN_PREVIEW = 10;
const NAMED_IN_RESULT = 3;

/** @param {string[]} ids */
export const setsName = (ids) => (ids.length === 1 ? `change set ${ids[0]}` : count(ids.length, "change set"));

/** @param {Conflict} conflict */
function conflictLine(conflict) {
  const { message, columns = [], current, laterChangeSetId: id } = conflict;
  const values = columns.map((name) => (current && name in current ? `${name} is ${plain(current[name])}` : name));
  const detail = values.length > 0 ? ` (${values.join(", ")})` : "";
  const cause = id ? [muted(", in "), link("set", { id }, `set ${id}`)] : [];
  return h("li", {}, rowName(conflict), message && muted(`: ${message}${detail}`), cause);
}

/** @param {Conflict[]} listed @param {number} total @param {string} consequence */
export function conflictNotice(listed, total, consequence) {
  const named = listed.slice(0, NAMED_IN_PREVIEW).map(conflictLine);
  const others = total > named.length && h("li", {}, `and ${total - named.length} more`);
  const title = h("strong", {}, `${count(total, "row")} would conflict`);
  return total > 0 && notice("warn", h("div", {}, title, h("p", {}, consequence), h("ul", {}, named, others)));
}

/** @param {import("./set-model.js").ChangeSet} set */
export function refusalNotice({ id, refusal }) {
  const title = h("strong", {}, `Change set ${id} cannot be undone`);
  return refusal && notice("bad", h("div", {}, title, h("p", {}, sentence(refusal))));
}

/** @param {Undone} dryRun */
export function preview({ undoneRows, conflictRows, refused, conflicts }) {
  const consequence = refused
    ? "By the rules, no row goes back unless all do."
    : `A row that conflicts stays as it is, while ${count(undoneRows, "row")} would go back.`;
  return conflictNotice(conflicts, conflictRows, consequence);
}

/** @param {Undone} result */
export function undoOutcome({ undoneRows, conflictRows, alreadyUndone, refused, conflicts }) {
  if (alreadyUndone) return h("span", {}, "It had been undone already.");
  const named = conflicts.slice(0, NAMED_IN_RESULT).flatMap((row, at) => [at > 0 ? ", " : ": ", rowName(row)]);
  const left = conflictRows > 0 && [` ${count(conflictRows, "row")} conflicted and stayed`, ...named, "."];
  return h("span", {}, refused ? "Nothing changed." : `${count(undoneRows, "row")} went back.`, left);
}

/**
 * Asks for confirmation, then undoes the sets as one.
 * @param {string[]} ids @param {import("./api.js").Visit} visit
 * @param {{ table: string, key: string }} [row] The only row to restore.
 */
export async function undo(ids, { signal, refresh }, row) {
  /** @type {Undone} */
  const dryRun = await call("sets.undo", { ids, ...row, dry_run: true }, signal);
  const rows = row ? `Only ${row.table} ${row.key} goes back to how it was.` : "The rows go back to how they were.";
  const effect = h("p", {}, `${rows} Events that have gone out are followed by compensations.`);
  const skip = h("input", { type: "checkbox" });
  const skipping = dryRun.refused && h("label", { class: "check" }, skip, "Undo the other rows all the same");
  const details = [effect, preview(dryRun), skipping];
  if (!(await confirm({ question: `Undo ${setsName(ids)}?`, details, verb: "Undo", isDangerous: true }))) return;
  await perform({ refresh }, async () => {
    /** @type {Undone} */
    const result = await act("sets.undo", { ids, ...row, on_conflict: skip.checked ? "skip" : undefined });
    return { tone: result.conflictRows > 0 ? "warn" : "good", text: undoOutcome(result) };
  });
}

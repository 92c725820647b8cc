// The undo dialog, and the dry-run preview and result message that it shares with rejections.

import { call } from "./api.js";
import { rowName } from "./diff.js";
import { confirm, h, muted, notice, toast } from "./dom.js";
import { count, plain } from "./words.js";

/** @import { Conflict, Undone } from "./api.js" */

const NAMED_IN_PREVIEW = 10;
const NAMED_IN_RESULT = 3;

/** @param {string[]} ids */
export const setsName = (ids) => (ids.length === 1 ? `change set ${ids[0]}` : count(ids.length, "change set"));

/** @param {Conflict} conflict */
function conflictLine(conflict) {
  const { message, columns = [], current } = conflict;
  const values = columns.map((name) => (current && name in current ? `${name} is ${plain(current[name])}` : name));
  const detail = values.length > 0 ? ` (${values.join(", ")})` : "";
  return h("li", {}, rowName(conflict), message && muted(`: ${message}${detail}`));
}

/** @param {Conflict[]} listed @param {number} total @param {string} consequence */
export function conflictNotice(listed, total, consequence) {
  const named = listed.slice(0, NAMED_IN_PREVIEW).map(conflictLine);
  const others = total > named.length && h("li", {}, `and ${total - named.length} more`);
  const title = h("strong", {}, `${count(total, "row")} would conflict`);
  return total > 0 && notice("warn", h("div", {}, title, h("p", {}, consequence), h("ul", {}, named, others)));
}

/** @param {Undone} dryRun */
export function preview({ undoneRows, conflictRows, refused, conflicts }) {
  const consequence = refused
    ? "The rules let no row go back unless all do, so nothing would change."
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

/** Asks for confirmation, then undoes the sets as one. @param {string[]} ids @param {import("./api.js").Visit} visit */
export async function undo(ids, { signal, refresh }) {
  /** @type {Undone} */
  const dryRun = await call("sets.undo", { ids, dry_run: true }, signal);
  const effect = "The rows go back to how they were. Events that have gone out are followed by compensations.";
  if (!(await confirm(`Undo ${setsName(ids)}?`, [h("p", {}, effect), preview(dryRun)], "Undo", "danger"))) return;
  /** @type {Undone} */
  const result = await call("sets.undo", { ids }).finally(refresh);
  toast(undoOutcome(result), result.conflictRows > 0 ? "warn" : "good");
}

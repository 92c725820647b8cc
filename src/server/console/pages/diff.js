// Renders what a change set did to its rows, field by field, and what has become of those rows.

import { badge, button, code, facts, h, link, muted } from "./dom.js";
import { LOADED_DELTAS, isOpen } from "./set-model.js";
import { count, plain } from "./words.js";

/** @import { ChangeSet, Conflict, Delta, Row } from "./set-model.js" */

const PAGE = 200;
/** How many rows that need review are shown at first, however few others are. */
const MAX_LEADING = 20;

/** @type {Record<string, string>} */
const VERBS = { insert: "Inserted", update: "Updated", delete: "Deleted" };

/** @param {{ table: string, key: Row }} row */
export function rowName({ table, key }) {
  return h("span", {}, `${table} `, code(Object.values(key).map(plain).join(", ")));
}

/** Says why a row conflicts, with its present values. @param {Conflict} conflict */
export function conflictText({ message, columns, current, laterChangeSetId: id }) {
  const names = columns.length > 0 ? columns : Object.keys(current ?? {});
  const values = names.map((name) =>
    current && Object.hasOwn(current, name) ? `${name} is ${plain(current[name])}` : name,
  );
  const detail = values.length > 0 ? ` (${values.join(", ")})` : "";
  return h("span", {}, `${message}${detail}`, id && [", in ", link("set", { id }, `set ${id}`)]);
}

/** Returns the conflict of each row that has one. @param {ChangeSet} set */
export function conflictsOf({ deltas }) {
  const conflicts = deltas.flatMap(({ conflict }) => conflict ?? []);
  return [...new Map(conflicts.map((it) => [JSON.stringify([it.table, it.key]), it])).values()];
}

/** @param {Row} row @param {string} field @param {"del" | "ins" | "span"} tag */
function value(row, field, tag) {
  if (!Object.hasOwn(row, field)) return h("em", { class: "muted" }, "not shown");
  const cell = row[field];
  return h(tag, {}, cell === null || cell === "" ? h("em", {}, cell === null ? "null" : "empty") : plain(cell));
}

/** Renders an inserted or deleted row. @param {Row} row @param {"del" | "ins"} tag */
function wholeRow(row, tag) {
  return facts(Object.keys(row).map((field) => [field, value(row, field, tag)]));
}

/**
 * Renders an update as a table, and a button to show unchanged fields.
 * @param {Row} before @param {Row} after @param {string[]} changed Equal masks do not show whether a field changed.
 */
function comparison(before, after, changed) {
  const fields = [...new Set([...Object.keys(before), ...Object.keys(after), ...changed])];
  const line = (/** @type {string} */ field) => {
    const isChanged = changed.includes(field);
    const looksSame = JSON.stringify(before[field]) === JSON.stringify(after[field]);
    return h(
      "tr",
      { class: isChanged ? "" : "same" },
      h("th", { scope: "row" }, field, isChanged && looksSame && [" ", badge(["Changed", "warn"])]),
      h("td", {}, value(before, field, isChanged ? "del" : "span")),
      h("td", {}, value(after, field, isChanged ? "ins" : "span")),
    );
  };
  const labels = ["Field", "Before", "After"].map((label) => h("th", { scope: "col" }, label));
  const table = h("table", { class: "diff" }, h("thead", {}, h("tr", {}, labels)), h("tbody", {}, fields.map(line)));
  const same = fields.length - changed.length;
  return [table, same > 0 && button(count(same, "unchanged field"), () => table.classList.toggle("whole"), "quiet")];
}

/** Returns whether an undo or a rejection has been tried. @param {ChangeSet} set */
export const wasUndone = ({ state, decisions }) =>
  ["partial", "undone"].includes(state) || decisions.some(({ decision }) => decision !== "approved");

/** @param {Delta} delta @param {ChangeSet} set @param {boolean} marksReview */
function diff(delta, set, marksReview) {
  const { op, before, after, changed, undone, needsReview } = delta;
  const [body, toggle] =
    before && after ? comparison(before, after, changed) : [wholeRow(after ?? before ?? {}, after ? "ins" : "del")];
  // Once a set is final, later changes to its rows matter only if they kept a row from going back.
  const conflict = (isOpen(set) || wasUndone(set)) && delta.conflict;
  const badges = [
    marksReview && needsReview && !undone && badge(["Needs review", "wait"]),
    wasUndone(set)
      ? badge(undone ? ["Went back", "calm"] : ["Stayed", "warn"])
      : conflict && badge(["Conflicts", "warn"]),
  ];
  const name = h("h3", {}, h("span", {}, `${VERBS[op] ?? op} `, rowName(delta)), badges);
  const why = conflict && h("p", { class: "conflict" }, conflictText(conflict));
  return h("div", { class: "delta" }, h("div", { class: "title" }, name, toggle), why, body);
}

/**
 * Renders the set's changes. Those that stayed after an undo lead, and then those that need review.
 * @param {ChangeSet} set @param {number} first How many to show at first.
 */
export function diffs(set, first) {
  const isLeading = (/** @type {Delta} */ delta) => set.awaitsReview && delta.needsReview;
  const deltas = set.deltas.toSorted((a, b) => +a.undone - +b.undone || +isLeading(b) - +isLeading(a));
  const all = deltas.length < LOADED_DELTAS ? deltas.length : Math.max(set.rowCount, deltas.length);
  const leading = deltas.filter(isLeading).length;
  const [list, left] = [h("div"), muted()];
  const show = (/** @type {number} */ more) => {
    const shown = list.childElementCount;
    list.append(...deltas.slice(shown, shown + more).map((delta) => diff(delta, set, leading > 0 && leading < all)));
    left.textContent = `${count(all - list.childElementCount, "more change")}.`;
    showMore.hidden = list.childElementCount === deltas.length;
    footer.hidden = list.childElementCount === all;
  };
  const showMore = button("Show more", () => show(PAGE));
  const footer = h("div", { class: "bar footer" }, left, showMore);
  show(leading < all ? Math.max(first, Math.min(leading, MAX_LEADING)) : first);
  const why = set.refusal ? "The log does not list its rows." : "It has no row that you may see.";
  const nothing = deltas.length === 0 && h("p", { class: "delta muted" }, why);
  return h("div", {}, nothing, list, footer);
}

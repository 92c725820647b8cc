// Renders what a change set did to its rows, field by field.

import { badge, button, code, facts, h, muted } from "./dom.js";
import { count, plain } from "./words.js";

/** @import { Delta, Row } from "./set-model.js" */

const PAGE = 200;
/** The most deltas that the server sends of one set. */
const LOADED = 1000;

/** @type {Record<string, string>} */
const VERBS = { insert: "Inserted", update: "Updated", delete: "Deleted" };

/** @param {{ table: string, key: Row }} row */
export function rowName({ table, key }) {
  return h("span", {}, `${table} `, code(Object.values(key).map(plain).join(", ")));
}

/** @param {Row} row @param {string} field @param {"del" | "ins" | "span"} tag */
function value(row, field, tag) {
  if (!Object.hasOwn(row, field)) return null;
  const cell = row[field];
  return h(tag, {}, cell === null || cell === "" ? h("em", {}, cell === null ? "null" : "empty") : plain(cell));
}

/** Renders an inserted or deleted row. @param {Row} row @param {"del" | "ins"} tag */
function wholeRow(row, tag) {
  return facts(Object.keys(row).map((field) => [field, value(row, field, tag)]));
}

/** Renders an update as a table, and a button to show unchanged fields. @param {Row} before @param {Row} after */
function comparison(before, after) {
  const fields = [...new Set([...Object.keys(before), ...Object.keys(after)])];
  const isSame = (/** @type {string} */ field) => JSON.stringify(before[field]) === JSON.stringify(after[field]);
  const line = (/** @type {string} */ field) =>
    h(
      "tr",
      { class: isSame(field) ? "same" : "" },
      h("th", { scope: "row" }, field),
      h("td", {}, value(before, field, isSame(field) ? "span" : "del")),
      h("td", {}, value(after, field, isSame(field) ? "span" : "ins")),
    );
  const labels = ["Field", "Before", "After"].map((label) => h("th", { scope: "col" }, label));
  const table = h("table", { class: "diff" }, h("thead", {}, h("tr", {}, labels)), h("tbody", {}, fields.map(line)));
  const same = fields.filter(isSame).length;
  return [table, same > 0 && button(count(same, "unchanged field"), () => table.classList.toggle("whole"), "quiet")];
}

/** @param {Delta} delta */
function diff(delta) {
  const { op, before, after, conflicts } = delta;
  const [body, toggle] =
    before && after ? comparison(before, after) : [wholeRow(after ?? before ?? {}, after ? "ins" : "del")];
  const name = h("h3", {}, `${VERBS[op] ?? op} `, rowName(delta), " ", conflicts && badge(["Conflicts", "warn"]));
  return h("div", { class: "delta" }, h("div", { class: "title" }, name, toggle), body);
}

/**
 * @param {Delta[]} deltas @param {number} first How many to show at first.
 * @param {number} total How many the set has. Those of a large set are not all loaded.
 */
export function diffs(deltas, first, total) {
  const list = h("div", {}, deltas.slice(0, first).map(diff));
  const [left, isWhole] = [muted(), () => list.childElementCount === deltas.length];
  const more = () => list.append(...deltas.slice(list.childElementCount, list.childElementCount + PAGE).map(diff));
  const showMore = button("Show more", () => (more(), update()));
  const footer = h("div", { class: "bar footer" }, left, showMore);
  const all = deltas.length < LOADED ? deltas.length : Math.max(total, deltas.length);
  const update = () => {
    left.textContent = `${count(all - list.childElementCount, "more change")}.`;
    showMore.hidden = isWhole();
    footer.hidden = list.childElementCount === all;
  };
  update();
  return h(
    "div",
    {},
    deltas.length === 0 && h("p", { class: "delta muted" }, "It has no row that you may see."),
    list,
    footer,
  );
}

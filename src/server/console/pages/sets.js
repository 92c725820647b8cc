// The page that finds change sets.

import { call, hasCode } from "./api.js";
import { empty, h, heading, link, muted, relative, table, tabs } from "./dom.js";
import { controls, filterForm, withUtcTimes } from "./filters.js";
import { Selection } from "./selection.js";
import { SET_STATES, isOpen, setLink, stateBadge, whatWasDone } from "./set-model.js";
import { undo } from "./undo.js";
import { calendar, sentence } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Listed } from "./set-model.js"
 * @typedef {{ sets: Listed[], next: ?string, searchedTo: ?string }} Step
 */

const PAGE = 50;
/** The longest delay that `setTimeout` takes. */
const MAX_DELAY_MILLIS = 2 ** 31 - 1;

/** @param {Visit} visit */
function filters({ session, query }) {
  const { field, tableField, choice } = controls(query);
  return filterForm("sets", query, [
    h("input", { type: "hidden", name: "state", value: query.state ?? "" }),
    tableField(session.sets?.tables ?? []),
    field("Key", "key"),
    choice("Operation", "op", [["", "Any"], ...["insert", "update", "delete"].map((op) => [op, op])]),
    field("By", "actor"),
    field("Rows, at least", "min_rows", { type: "number", min: "1" }),
    session.sets?.has_log && field("Transaction", "txid"),
    field("From", "since", { type: "datetime-local" }),
    field("Until", "until", { type: "datetime-local" }),
  ]);
}

/** @param {Visit} visit */
function undoSelection(visit) {
  const { table, key } = visit.query;
  /** @type {ConstructorParameters<typeof Selection<Listed>>[0]} */
  const actions = [["Undo selected", (sets) => undo(sets, visit), "danger"]];
  if (table && key) actions.unshift(["Undo for this row only", (sets) => undo(sets, visit, { table, key }), "danger"]);
  return new Selection(actions);
}

/** Returns a checkbox that goes when the set's window closes. @param {Listed} set @param {Selection<Listed>} selection @param {AbortSignal} signal */
function undoBox(set, selection, signal) {
  const box = selection.box(set, `change set ${set.id}`);
  if (set.expiresAt && set.state !== "undoing") {
    const delay = Math.min(Date.parse(set.expiresAt) - Date.now(), MAX_DELAY_MILLIS);
    const timer = setTimeout(() => selection.remove(box), delay);
    signal.addEventListener("abort", () => clearTimeout(timer));
  }
  return box;
}

/**
 * Runs the first step of the search, and the later ones in the background until the page is full. The page's cursor is
 * in the address, so that Back returns to the same sets.
 * @param {Visit} visit
 */
async function results(visit) {
  const { session, query, signal } = visit;
  const selector = { ...withUtcTimes(query), min_rows: query.min_rows ? Number(query.min_rows) : undefined };
  const limit = Math.min(PAGE, session.page_rows);
  const selection = undoSelection(visit);
  const list = table(["", "What", "Set", "By", "Made", "Undo window closes", "State"]);
  const [status, paging] = [h("span", { class: "muted", role: "status" }), h("div", { class: "actions" })];
  const footer = h("div", { class: "bar footer" }, status, paging);
  const content = h("div", {}, h("div", { class: "card sets" }, selection.bar, list.element, footer));
  selection.bar.hidden = true;

  /** Returns the cursor of the next step, if the page needs one. @param {string | undefined} before */
  const step = async (before) => {
    /** @type {Step} */
    const { sets, next, searchedTo } = await call(
      "sets.list",
      { ...selector, before, limit: limit - list.body.rows.length },
      signal,
    );
    for (const set of sets) {
      selection.bar.hidden &&= !set.canUndo;
      list.add([
        set.canUndo && undoBox(set, selection, signal),
        whatWasDone(set),
        setLink(set.id),
        set.requester ?? muted("unknown"),
        relative(set.createdAt),
        isOpen(set) ? relative(set.expiresAt) : "–",
        stateBadge(set),
      ]);
    }
    const shown = list.body.rows.length;
    list.element.hidden = shown === 0;
    if (next !== null && shown < limit) {
      status.textContent = searchedTo ? `Searching, now at ${calendar(searchedTo)}…` : "Searching…";
      return next;
    }
    status.textContent = "";
    paging.append(
      query.before ? link("sets", { ...query, before: "" }, "Newest") : "",
      next === null ? "" : link("sets", { ...query, before: next }, "Older"),
    );
    footer.hidden = !query.before && next === null;
    if (shown === 0) {
      const title = Object.keys(query).length > 0 ? "No change set matches" : "No change sets yet";
      const why = "Each write to a deferrable table opens one. You see those that your tenant and your roles allow.";
      const key = query.key?.trim();
      const trimmed = key !== query.key && link("sets", { ...query, key }, "Try the key without its white space.");
      content.replaceChildren(empty(title, trimmed || why));
    }
  };
  const finish = async (/** @type {string | undefined} */ cursor) => {
    while (cursor) cursor = await step(cursor);
  };
  finish(await step(query.before)).catch((error) => (status.textContent = `The search stopped. ${sentence(error)}`));
  return content;
}

/** @param {Visit} visit */
export async function changeSets(visit) {
  const found = await results(visit).catch((error) => {
    if (!hasCode(error, "BAD_INPUT")) throw error;
    return empty("These filters cannot be used", sentence(error));
  });
  const states = Object.entries(SET_STATES).flatMap(([state, [label]]) =>
    state === "undoing" ? [] : [[state, label]],
  );
  return [
    heading("Change sets", "Who changed what, and whether it can still be taken back."),
    tabs("sets", visit.query, "state", [["", "All"], ...states], { ...visit.query, before: "" }),
    filters(visit),
    found,
  ];
}

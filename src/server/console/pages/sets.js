// The pages that list change sets, and that show a single set.

import { call } from "./api.js";
import { diffs } from "./diff.js";
import { address, badge, button, empty, facts, h, heading, link, muted, relative, table, toast } from "./dom.js";
import { controls, filterForm, withUtcTimes } from "./filters.js";
import { decide } from "./review.js";
import { Selection } from "./selection.js";
import { SET_STATES } from "./set-model.js";
import { conflictNotice, refusalNotice, undo } from "./undo.js";
import { calendar, sentence } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { ChangeSet, Delta } from "./set-model.js" */

const PAGE = 50;

/** @param {ChangeSet} set */
function state(set) {
  if (set.awaitsReview && set.state === "held") return badge(["Awaits review", "wait"]);
  return badge(SET_STATES[set.state] ?? [set.state, "calm"]);
}

/** @param {ChangeSet} set */
const isOpen = (set) => ["held", "partial", "undoing"].includes(set.state);

/** @param {ChangeSet} set @param {Visit["session"]} session */
const offersUndo = (set, session) =>
  isOpen(set) && !set.refusal && (!set.awaitsReview || set.requester === session.user);

/** @param {Visit} visit */
function filters({ query }) {
  const { field, choice } = controls(query);
  return filterForm("sets", query, [
    h("input", { type: "hidden", name: "state", value: query.state ?? "" }),
    field("Table", "table"),
    field("Key", "key"),
    choice("Operation", "op", [["", "Any"], ...["insert", "update", "delete"].map((op) => [op, op])]),
    field("By", "actor"),
    field("Rows, at least", "min_rows", { type: "number", min: "1" }),
    field("Transaction", "txid"),
    field("From", "since", { type: "datetime-local" }),
    field("Until", "until", { type: "datetime-local" }),
  ]);
}

/** @param {Visit} visit */
export async function changeSets(visit) {
  const { session, query, signal } = visit;
  const row = query.table && query.key ? { table: query.table, key: query.key } : undefined;
  /** @type {ConstructorParameters<typeof Selection<string>>[0]} */
  const actions = [["Undo selected", (ids) => undo(ids, visit), "danger"]];
  if (row) actions.unshift(["Undo for this row only", (ids) => undo(ids, visit, row), "danger"]);
  const selection = new Selection(actions);
  const selector = { ...withUtcTimes(query), min_rows: query.min_rows ? Number(query.min_rows) : undefined };
  const limit = Math.min(PAGE, session.page_rows);
  const list = table(["", "Set", "By", "What", "Made", "Window closes", "State"]);
  /** @type {string | undefined} */
  let before;
  const load = async () => {
    /** @type {ChangeSet[]} */
    const sets = await call("sets.list", { ...selector, before, limit }, signal);
    for (const set of sets) {
      const [name, closes] = [
        link("set", { id: set.id }, `Set ${set.id}`),
        isOpen(set) ? relative(set.expiresAt) : "–",
      ];
      list.add([
        offersUndo(set, session) && selection.box(set.id, `change set ${set.id}`),
        name,
        set.requester ?? muted("unknown"),
        set.summary,
        relative(set.createdAt),
        closes,
        state(set),
      ]);
    }
    [before, footer.hidden] = [sets.at(-1)?.id, sets.length < limit];
  };
  const footer = h("div", { class: "bar footer" }, h("span"), button("Show more", load));
  const problem = await load().catch((error) => {
    if (error.code !== "BAD_INPUT") throw error;
    return empty("These filters cannot be used", sentence(error));
  });
  const tab = (/** @type {string} */ state, /** @type {string} */ label) =>
    h(
      "a",
      { href: address("sets", { ...query, state }), "aria-current": state === (query.state ?? "") && "true" },
      label,
    );
  const states = Object.entries(SET_STATES).filter(([state]) => state !== "undoing");
  return [
    heading("Change sets", "Who changed what, and whether it can still be taken back."),
    h(
      "div",
      { class: "tabs" },
      tab("", "All"),
      states.map(([state, [label]]) => tab(state, label)),
    ),
    filters(visit),
    list.body.rows.length > 0
      ? h("div", { class: "card" }, selection.bar, list.element, footer)
      : (problem ??
        empty(
          Object.keys(query).length > 0 ? "No change set matches" : "No change sets yet",
          "Each write to a deferrable table opens one. You see those that your tenant and your roles allow.",
        )),
  ];
}

/** Returns one delta for each conflicting row. @param {Delta[]} deltas */
function conflicting(deltas) {
  return [
    ...new Map(deltas.filter((it) => it.conflicts).map((it) => [JSON.stringify([it.table, it.key]), it])).values(),
  ];
}

/** @param {Visit} visit */
export async function changeSet(visit) {
  /** @type {ChangeSet} */
  const set = await call("sets.show", { id: visit.query.id }, visit.signal);
  const decision = (/** @type {"approve" | "reject"} */ verb) => async () => {
    for (const { tone, text } of await decide(verb, [set])) await visit.refresh().then(() => toast(text, tone));
  };
  const about = facts([
    ["State", state(set)],
    ["By", set.requester ?? "unknown"],
    ["Made", set.createdAt && calendar(set.createdAt)],
    ["Transaction", set.txid],
    ["Window closes", isOpen(set) && relative(set.expiresAt)],
    ["Decision", set.decision && `${set.decision} by ${set.decidedBy ?? "an unknown user"}`],
    ["Reason", set.reason],
  ]);
  // Once a set is final, later changes to its rows do not count as conflicts.
  const deltas = set.deltas.map((delta) => ({ ...delta, conflicts: delta.conflicts && isOpen(set) }));
  const rows = conflicting(deltas);
  return [
    heading(
      `Change set ${set.id}`,
      sentence(set.summary),
      offersUndo(set, visit.session) && button("Undo", () => undo([set.id], visit), "danger"),
      set.awaitsReview && button("Reject", decision("reject"), "danger"),
      set.awaitsReview && button("Approve", decision("approve"), "solid primary"),
    ),
    h("div", { class: "card padded" }, about),
    isOpen(set) && refusalNotice(set),
    conflictNotice(
      rows,
      rows.length,
      "An undo leaves a row as it is if the row, or one that it belongs with, has changed.",
    ),
    h("section", {}, h("h2", {}, "Changes"), h("div", { class: "card" }, diffs(deltas, PAGE, set.rowCount))),
  ];
}

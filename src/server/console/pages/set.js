// The page of one change set, which follows what others do to it.

import { blockersText, decide } from "./decide.js";
import { conflictsOf, diffs, wasUndone } from "./diff.js";
import { badge, button, facts, h, heading, muted, notice, relative, toast } from "./dom.js";
import { poll } from "./poll.js";
import { decisionLabel, isOpen, loadSet, stateBadge, whatWasDone } from "./set-model.js";
import { conflictNotice, refusalNotice, undo } from "./undo.js";
import { calendar } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { ChangeSet, Decision } from "./set-model.js" */

const SHOWN_CHANGES = 50;

/** @param {Decision} decision */
function decisionLine(decision) {
  const { by, at, reason } = decision;
  const who = h("span", {}, `by ${by ?? "an unknown user"}`, at && muted(`, ${calendar(at)}`));
  return h("li", {}, h("div", {}, badge(decisionLabel(decision))), who, h("span", {}, reason && h("q", {}, reason)));
}

/** @param {ChangeSet} set @param {Visit} visit */
function sections(set, visit) {
  const decision = (/** @type {"approve" | "reject"} */ verb) => async () => {
    const [result] = await decide(verb, [set], visit);
    if (!result) return;
    await visit.refresh();
    toast(result.text, result.tone);
  };
  const about = facts([
    ["State", stateBadge(set)],
    ["By", set.requester ?? "unknown"],
    ["Made", set.createdAt && calendar(set.createdAt)],
    ["Transaction", set.txid],
    ["Undo window closes", isOpen(set) && relative(set.expiresAt)],
    ["Reason", set.decisions.every(({ reason }) => reason !== set.reason) && set.reason],
  ]);
  const conflicts = isOpen(set) && !wasUndone(set) ? conflictsOf(set) : [];
  const consequence = "An undo leaves a row as it is if the row, or one that it belongs with, has changed.";
  const blockers = blockersText(set);
  const section = (/** @type {string} */ title, /** @type {Node} */ body) => h("section", {}, h("h2", {}, title), body);
  const decisions = h(
    "div",
    { class: "card padded decisions" },
    h("ul", { class: "sinks" }, set.decisions.map(decisionLine)),
  );
  return [
    heading(
      `Change set ${set.id}`,
      whatWasDone(set),
      set.canUndo && button("Undo", () => undo([set], visit), "danger"),
      set.canDecide && button("Reject", decision("reject"), "danger"),
      set.canDecide && button("Approve", decision("approve"), "solid primary"),
    ),
    h("div", { class: "card padded" }, about),
    isOpen(set) && refusalNotice(set),
    blockers && notice("wait", blockers),
    conflictNotice(conflicts, conflicts.length, consequence),
    set.decisions.length > 0 && section("Decisions", decisions),
    section("Changes", h("div", { class: "card" }, diffs(set, SHOWN_CHANGES))),
  ];
}

/** @param {Visit} visit */
export async function changeSet(visit) {
  const { query, signal } = visit;
  const content = h("div", { class: "stack set" });
  await poll({
    signal,
    load: () => loadSet(query.id, signal),
    show: (set) => content.replaceChildren(...sections(set, visit).map((child) => child || "")),
  });
  return [content];
}

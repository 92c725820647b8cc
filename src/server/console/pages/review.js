// The review queue's page, and the dialogs that approve or reject change sets.

import { act, confirm } from "./actions.js";
import { call, hasCode } from "./api.js";
import { diffs } from "./diff.js";
import { badge, button, empty, h, heading, link, muted, notice, relative, toast } from "./dom.js";
import { Selection } from "./selection.js";
import { preview, refusalNotice, setsName, undoOutcome } from "./undo.js";
import { count, sentence } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { ChangeSet, Undone } from "./set-model.js"
 * @typedef {{ ids: string[], label: string, tone: import("./words.js").Tone, text: HTMLElement }} Outcome
 */

const SHOWN = 200;
const PREVIEW = 3;

/** @param {string[]} ids @param {unknown} error @returns {Outcome} */
const failure = (ids, error) => ({
  ids,
  label: hasCode(error, "OUTCOME_UNKNOWN") ? "Outcome unknown" : "Failed",
  tone: "bad",
  text: h("span", {}, sentence(error)),
});

function reasonField() {
  const input = h("textarea", { rows: "3", maxlength: "2000", autofocus: true });
  const field = h("label", {}, h("span", {}, "Reason ", muted("(optional)")), input);
  return { field, reason: () => input.value.trim() || undefined };
}

/** Asks for confirmation, then approves each set separately. @param {string[]} ids */
async function approve(ids) {
  const { field, reason } = reasonField();
  const effect = h("p", {}, "The held events are sent, and the changes can no longer be undone.");
  /** @type {Outcome[]} */
  const outcomes = [];
  if (!(await confirm({ question: `Approve ${setsName(ids)}?`, details: [effect, field], verb: "Approve" })))
    return outcomes;
  for (const id of ids) {
    try {
      await act("sets.approve", { id, reason: reason() });
      outcomes.push({ ids: [id], label: "Approved", tone: "good", text: h("span", {}, "Its events are released.") });
    } catch (error) {
      outcomes.push(failure([id], error));
    }
  }
  return outcomes;
}

/** Shows a dry run, then rejects the sets as one. @param {ChangeSet[]} sets @returns {Promise<Outcome[]>} */
async function reject(sets) {
  const ids = sets.map((set) => set.id);
  /** @type {Undone} */
  const dryRun = await call("sets.reject", { ids, dry_run: true, force: sets.some((set) => set.refusal) });
  const { field, reason } = reasonField();
  const force = h("input", { type: "checkbox" });
  const forcing =
    (dryRun.conflictRows > 0 || sets.some((set) => set.refusal)) &&
    h("label", { class: "check" }, force, "Reject the rest, leave the rows that conflict, and never send their events");
  const effect = h("p", {}, "The rows go back to how they were, and the held events are never sent.");
  const details = [effect, ...sets.map(refusalNotice), preview(dryRun), field, forcing];
  if (!(await confirm({ question: `Reject ${setsName(ids)}?`, details, verb: "Reject", isDangerous: true }))) return [];
  /** @type {Undone} */
  const result = await act("sets.reject", { ids, reason: reason(), force: force.checked });
  if (result.conflictRows === 0 || force.checked) {
    return [{ ids, label: "Rejected", tone: "good", text: undoOutcome(result) }];
  }
  const waiting = setsName(result.refused ? ids : result.conflictingChangeSetIds);
  const text = h("span", {}, undoOutcome(result), ` The queue keeps ${waiting}.`);
  return [{ ids, label: result.refused ? "Not rejected" : "Partly rejected", tone: "warn", text }];
}

/**
 * Approves or rejects the sets. Resolves to no outcomes if the user cancels.
 * @param {"approve" | "reject"} verb @param {ChangeSet[]} sets Oldest first.
 */
export function decide(verb, sets) {
  const ids = sets.map((set) => set.id);
  return verb === "approve" ? approve(ids) : reject(sets).catch((error) => [failure(ids, error)]);
}

/** @param {Outcome[]} outcomes */
function report(outcomes) {
  const links = (/** @type {string[]} */ ids) =>
    ids.flatMap((id, at) => [at > 0 && ", ", link("set", { id }, `Set ${id}`)]);
  const line = (/** @type {Outcome} */ { ids, label, tone, text }) =>
    h("li", {}, h("span", {}, links(ids)), h("div", {}, badge([label, tone])), text);
  return h(
    "div",
    { class: "card padded results", tabindex: "-1" },
    h("h2", {}, "Results"),
    h("ul", { class: "sinks" }, outcomes.map(line)),
  );
}

/** @param {Visit} visit */
export async function review({ session, signal }) {
  const limit = Math.min(SHOWN, session.page_rows);
  /** @type {Selection<ChangeSet> | undefined} */
  let shown;
  let isDeciding = false;
  const [results, queue] = [h("div"), h("div", { class: "stack" })];
  /** @param {"approve" | "reject"} verb @param {ChangeSet[]} sets */
  const run = async (verb, sets) => {
    if (isDeciding) return toast("The last decision is still being carried out.", "warn");
    isDeciding = true;
    const outcomes = await decide(verb, sets);
    isDeciding = false;
    if (outcomes.length === 0) return;
    if (signal.aborted) {
      const whole = outcomes.filter((it) => it.tone === "good").length;
      return toast(
        `${whole} of ${count(outcomes.length, "decision")} went through.`,
        whole < outcomes.length ? "warn" : "good",
      );
    }
    const card = report(outcomes);
    results.replaceChildren(card);
    await load().finally(() => card.focus());
  };

  /** Fetches each set's changes when it scrolls into view. @type {WeakMap<Element, () => void>} */
  const loaders = new WeakMap();
  const observer = new IntersectionObserver(
    (entries) => entries.filter((it) => it.isIntersecting).forEach(({ target }) => loaders.get(target)?.()),
    { rootMargin: "100%" },
  );
  signal.addEventListener("abort", () => observer.disconnect());

  /** @param {ChangeSet} set @param {Selection<ChangeSet>} selection */
  const item = (set, selection) => {
    const changes = h("p", { class: "delta muted unfilled" }, "Loading its changes…");
    loaders.set(changes, async () => {
      observer.unobserve(changes);
      const loaded = call("sets.show", { id: set.id }, signal).then((it) => diffs(it.deltas, PREVIEW, it.rowCount));
      changes.replaceWith(await loaded.catch((error) => h("p", { class: "delta muted" }, sentence(error))));
    });
    observer.observe(changes);
    const about = h(
      "div",
      { class: "check" },
      selection.box(set, `change set ${set.id}`),
      h(
        "h2",
        {},
        link("set", { id: set.id }, `Set ${set.id}`),
        muted(" by ", set.requester ?? "an unknown user", ", ", relative(set.createdAt)),
      ),
      set.state === "partial" && badge(["Partly undone", "warn"]),
    );
    const actions = [
      button("Reject", () => run("reject", [set]), "quiet danger"),
      button("Approve", () => run("approve", [set]), "quiet"),
    ];
    return h(
      "article",
      { class: "card waiting" },
      h("div", { class: "bar" }, about, h("div", { class: "actions" }, actions)),
      h("p", { class: "delta" }, sentence(set.summary)),
      changes,
    );
  };

  const load = async () => {
    /** @type {ChangeSet[]} */
    const sets = await call("sets.queue", { limit }, signal);
    /** @type {Selection<ChangeSet>} */
    const selection = new Selection([
      ["Reject selected", (chosen) => run("reject", chosen), "danger"],
      ["Approve selected", (chosen) => run("approve", chosen), "solid primary"],
    ]);
    selection.bar.classList.add("card", "sticky");
    const none = empty(
      "Nothing waits for review",
      "A write appears here if its events are held until approved, or if it changes more rows than hold-over allows.",
    );
    const others =
      sets.length === limit ? notice("calm", `These are ${limit} sets. Any others appear as you decide on them.`) : "";
    queue.replaceChildren(
      ...(sets.length > 0 ? [selection.bar, ...sets.map((set) => item(set, selection)), others] : [none]),
    );
    const checked = new Set(shown?.chosen().map((set) => set.id));
    selection.check((set) => checked.has(set.id));
    shown = selection;
  };
  await load();
  return [
    heading("Review queue", "These changes are in the tables already. Their events wait for a decision."),
    results,
    queue,
  ];
}

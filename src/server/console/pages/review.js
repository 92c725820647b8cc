// The review queue's page.

import { call } from "./api.js";
import { blockersText, decide, report, tally, worstFirst } from "./decide.js";
import { diffs } from "./diff.js";
import { button, empty, h, heading, link, muted, notice, relative, tabs, toast } from "./dom.js";
import { Selection } from "./selection.js";
import { loadSet, setLink, stateBadge, whatWasDone } from "./set-model.js";
import { count, sentence } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Queued } from "./set-model.js"
 * @typedef {(verb: "approve" | "reject", sets: Queued[]) => Promise<void>} Decide
 */

const PAGE = 200;
const PREVIEW = 3;

/** Returns a function that makes a placeholder, which loads a set's changes when it comes near. @param {Visit} visit */
function lazyChanges({ signal }) {
  /** @type {WeakMap<Element, string>} */
  const ids = new WeakMap();
  const render = async (/** @type {string} */ id) => {
    const set = await loadSet(id, signal);
    const blockers = blockersText(set);
    return h("div", {}, blockers && h("p", { class: "delta muted" }, blockers), diffs(set, PREVIEW));
  };
  const fill = async (/** @type {Element} */ placeholder) => {
    observer.unobserve(placeholder);
    const failure = (/** @type {unknown} */ error) => h("p", { class: "delta muted" }, sentence(error));
    placeholder.replaceWith(await render(ids.get(placeholder) ?? "").catch(failure));
  };
  const observer = new IntersectionObserver(
    (entries) => entries.filter((it) => it.isIntersecting).forEach(({ target }) => fill(target)),
    { rootMargin: "100%" },
  );
  signal.addEventListener("abort", () => observer.disconnect());
  return (/** @type {string} */ id) => {
    const placeholder = h("p", { class: "delta muted unfilled" }, "Loading its changes…");
    ids.set(placeholder, id);
    observer.observe(placeholder);
    return placeholder;
  };
}

/** @param {Queued} set @param {Selection<Queued>} selection @param {Decide} run @param {HTMLElement} changes */
function card(set, selection, run, changes) {
  const origin = muted(setLink(set.id), " by ", set.requester ?? "an unknown user", ", ", relative(set.createdAt));
  const about = h(
    "div",
    { class: "check" },
    set.canDecide && selection.box(set, `change set ${set.id}`),
    h("div", {}, h("h2", {}, whatWasDone(set), " ", set.state === "partial" && stateBadge(set)), origin),
  );
  const actions = set.canDecide
    ? [
        button("Reject", () => run("reject", [set]), "quiet danger"),
        button("Approve", () => run("approve", [set]), "quiet"),
      ]
    : muted("For another reviewer");
  return h(
    "article",
    { class: "card" },
    h("div", { class: "bar" }, about, h("div", { class: "actions" }, actions)),
    changes,
  );
}

/** @param {Record<string, string>} query */
function nothingWaits({ all, after }) {
  if (after) return empty("No more sets wait", link("review", all ? { all } : {}, "Go to the first page"));
  const how =
    "A write appears here if its events are held until approved, or if it changes more rows than hold-over allows.";
  if (all) return empty("Nothing waits for review", how);
  return empty(
    "Nothing waits for your review",
    "Sets that only others can decide are under ",
    link("review", { all: "1" }, "All waiting"),
    ".",
  );
}

/** @param {Visit} visit */
export async function review(visit) {
  const { session, query, signal } = visit;
  const { all = "", after } = query;
  const limit = Math.min(PAGE, session.page_rows);
  const changesOf = lazyChanges(visit);
  const [results, queue] = [h("div"), h("div", { class: "stack" })];
  let isDeciding = false;

  /** @type {Decide} */
  const run = async (verb, sets) => {
    if (isDeciding) return void toast("The last decision is still being carried out.", "warn");
    isDeciding = true;
    const outcomes = await decide(verb, sets, visit);
    isDeciding = false;
    if (outcomes.length === 0) return;
    if (signal.aborted) return void toast(tally(outcomes), worstFirst(outcomes)[0].tone);
    const summary = report(outcomes);
    results.replaceChildren(summary);
    // No selection outlives an action, even if the queue cannot be loaded again.
    queue.replaceChildren();
    summary.focus();
    await load().catch((error) => queue.append(notice("bad", sentence(error), button("Try again", visit.refresh))));
  };

  const load = async () => {
    /** @type {Queued[]} */
    const sets = await call("sets.queue", { limit, after, decidable: !all }, signal);
    if (sets.length === 0) return queue.replaceChildren(nothingWaits(query));
    /** @type {Selection<Queued>} */
    const selection = new Selection([
      ["Reject selected", (chosen) => run("reject", chosen), "danger"],
      ["Approve selected", (chosen) => run("approve", chosen), "solid primary"],
    ]);
    selection.bar.classList.add("card", "sticky");
    selection.bar.hidden = !sets.some((set) => set.canDecide);
    const paging = h(
      "div",
      { class: "actions" },
      after && link("review", { all }, "First page"),
      sets.length === limit && link("review", { all, after: sets[limit - 1].cursor }, "Next page"),
    );
    const footer = h(
      "div",
      { class: "bar" },
      muted(`${count(sets.length, "set")} on this page, oldest first.`),
      paging,
    );
    queue.replaceChildren(selection.bar, ...sets.map((set) => card(set, selection, run, changesOf(set.id))), footer);
  };

  await load();
  return [
    heading("Review queue", "These changes are in the tables already. Their events wait for a decision."),
    tabs(
      "review",
      query,
      "all",
      [
        ["", "Yours to decide"],
        ["1", "All waiting"],
      ],
      {},
    ),
    results,
    queue,
  ];
}

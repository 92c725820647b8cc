// Approves or rejects change sets: the dialogs, and the report of what came of it.

import { act, confirm, failure, withProgress } from "./actions.js";
import { call, hasCode } from "./api.js";
import { conflictsOf } from "./diff.js";
import { badge, h, muted, notice } from "./dom.js";
import { LOADED_DELTAS, decisionLabel, loadSet, newDecision, setLink, setsName } from "./set-model.js";
import { conflictLine, isPartial, preview, refusalNotice, setList, undoOutcome } from "./undo.js";
import { count } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Child } from "./dom.js"
 * @import { ChangeSet, Decision, Summary, Undone } from "./set-model.js"
 * @typedef {import("./actions.js").Outcome & { ids: string[], label: string }} Result
 */

const NAMED_CONFLICTS = 5;
/** More successes than this are folded away in a report. */
const LISTED_SUCCESSES = 5;

function reasonField() {
  const input = h("textarea", { rows: "3", maxlength: "2000" });
  const field = h("label", {}, h("span", {}, "Reason ", muted("(optional)")), input);
  return { field, reason: () => input.value.trim() || undefined };
}

/** @param {string[]} ids @param {unknown} error @returns {Result} */
function failed(ids, error) {
  return { ...failure(error), ids, label: hasCode(error, "OUTCOME_UNKNOWN") ? "Outcome unknown" : "Failed" };
}

/** Names the sets that still hold earlier events, if any do. @param {ChangeSet} set @param {Set<?string>} approved */
export function blockersText({ waitsBehind = [] }, approved = new Set()) {
  const names = new Set(waitsBehind.filter((id) => !approved.has(id)).map((id) => (id ? `set ${id}` : "another set")));
  return names.size > 0 && `Its events wait behind those of ${[...names].join(", ")}, which changed the same rows.`;
}

/** Says what makes approving the set risky. @param {ChangeSet} set @param {Set<?string>} approved */
function warning(set, approved) {
  const title = h("strong", {}, `Set ${set.id}`);
  const conflicts = conflictsOf(set);
  const rejection = set.decisions.findLast(({ decision }) => decision === "rejected");
  const points = [
    rejection &&
      `It was ${decisionLabel(rejection)[0].toLowerCase()} by ${rejection.by ?? "an unknown user"}. Approving sends the events of the rows that stayed.`,
    blockersText(set, approved),
    set.deltas.length >= LOADED_DELTAS && `Only its first ${count(LOADED_DELTAS, "change")} were checked.`,
    conflicts.length > 0 && `${count(conflicts.length, "row")} changed since. The events have the earlier values.`,
  ].flatMap((text) => (text ? h("p", {}, text) : []));
  const rows = conflicts.length > 0 && h("ul", {}, conflicts.slice(0, NAMED_CONFLICTS).map(conflictLine));
  return points.length > 0 && notice("warn", h("div", {}, title, points, rows));
}

/**
 * Asks for confirmation, and approves each set in its own transaction.
 * @param {ChangeSet[]} sets @param {Child} leftOut @param {Visit} visit @returns {Promise<Result[]>}
 */
async function approve(sets, leftOut, visit) {
  const { field, reason } = reasonField();
  const ids = new Set(sets.map((set) => set.id));
  const effect = h("p", {}, "The held events are released, and the changes can no longer be undone.");
  const warnings = h(
    "div",
    { class: "stack warnings" },
    sets.map((set) => warning(set, ids)),
  );
  const details = [setList(sets), leftOut, warnings.hasChildNodes() && warnings, effect, field];
  if (!(await confirm({ question: `Approve ${setsName(sets)}?`, details, verb: "Approve" }))) return [];

  /** @type {Set<?string>} */
  const approved = new Set();
  let hasStopped = false;
  /** @param {ChangeSet} set @returns {Promise<Result>} */
  const approveOne = async (set) => {
    const ids = [set.id];
    if (hasStopped) return { ids, label: "Not sent", tone: "warn", text: "The server did not take the one before." };
    try {
      /** @type {true | Decision} */
      const answer = await act("sets.approve", { id: set.id, reason: reason() }, newDecision(set, visit, "approved"));
      approved.add(set.id);
      const blockers = blockersText(set, approved);
      const lost = answer === true ? "" : "The answer was lost, but it went through. ";
      return {
        ids,
        label: "Approved",
        tone: blockers ? "wait" : "good",
        text: lost + (blockers || "Its events are released."),
      };
    } catch (error) {
      hasStopped = hasCode(error, "OUTCOME_UNKNOWN", "UNAUTHENTICATED");
      return failed(ids, error);
    }
  };
  return withProgress("Approving", sets, approveOne);
}

/** @param {boolean} hasRefusal @param {boolean} needsForce @param {Undone} dryRun */
function rejectionEffect(hasRefusal, needsForce, { conflictRows }) {
  if (hasRefusal) return "The held events are never sent, but a set that cannot be undone stays in the tables.";
  if (conflictRows === 0) return "The rows go back to how they were, and the held events are never sent.";
  const rest = needsForce ? "" : " The others stay in the queue, unless you tick the box.";
  return `The rows that do not conflict go back, and their held events are never sent.${rest}`;
}

/**
 * Shows a dry run, asks for confirmation, and rejects the sets as one.
 * @param {ChangeSet[]} sets @param {Child} leftOut @param {Visit} visit @returns {Promise<Result[]>}
 */
async function reject(sets, leftOut, visit) {
  const ids = sets.map((set) => set.id);
  const hasRefusal = sets.some((set) => set.refusal);
  /** @type {Undone} */
  const dryRun = await call("sets.reject", { ids, dry_run: true, force: hasRefusal }, visit.signal);
  const { field, reason } = reasonField();
  const forcing = "Reject the rest, leave the rows that conflict, and never send their events";
  const needsForce = hasRefusal || dryRun.refused;
  const force = h("input", { type: "checkbox" });
  const option = !needsForce && dryRun.conflictRows > 0 && h("label", { class: "check" }, force, forcing);
  const effect = h("p", {}, rejectionEffect(hasRefusal, needsForce, dryRun));
  const details = [setList(sets), leftOut, effect, ...sets.map(refusalNotice), preview(dryRun), field, option];
  const [question, consent] = [`Reject ${setsName(sets)}?`, needsForce ? forcing : undefined];
  if (!(await confirm({ question, details, verb: "Reject", isDangerous: true, consent }))) return [];

  const input = { ids, reason: reason(), force: needsForce || force.checked };
  /** @type {Undone | Decision} */
  const result = await act("sets.reject", input, newDecision(sets[0], visit, "rejected", "force-rejected"));
  if (!isPartial(result) || input.force) return [{ ids, label: "Rejected", tone: "good", text: undoOutcome(result) }];
  const isRefused = "refused" in result && result.refused;
  const kept = "decision" in result || isRefused ? ids : result.conflictingChangeSetIds;
  const text = h("span", {}, undoOutcome(result), ` The queue keeps ${setsName(kept.map((id) => ({ id })))}.`);
  return [{ ids, label: isRefused ? "Not rejected" : "Partly rejected", tone: "warn", text }];
}

/**
 * Loads the sets as they are now, since somebody may have decided one meanwhile, and offers the action for the others.
 * @param {typeof approve} action @param {Summary[]} chosen @param {Visit} visit @returns {Promise<Result[]>}
 */
async function decideWaiting(action, chosen, visit) {
  const sets = await withProgress("Checking", chosen, (set) => loadSet(set.id, visit.signal));
  const waiting = sets.filter((set) => set.canDecide);
  const gone = sets.filter((set) => !set.canDecide);
  if (gone.length === 0) return action(waiting, null, visit);

  const text = `${gone.length === 1 ? "It no longer waits" : "They no longer wait"} for your decision.`;
  const leftOut = notice("warn", h("div", {}, h("strong", {}, "Left out"), h("p", {}, text), setList(gone)));
  /** @type {Result} */
  const result = { ids: gone.map((set) => set.id), label: "Left out", tone: "warn", text };
  if (waiting.length === 0) {
    await confirm({ question: "Nothing is left to decide", details: [leftOut] });
    return [result];
  }
  const results = await action(waiting, leftOut, visit);
  return results.length > 0 ? [...results, result] : [];
}

/**
 * Resolves to no results if the user cancels, or leaves the page before confirming.
 * @param {"approve" | "reject"} verb @param {Summary[]} sets Oldest first. @param {Visit} visit
 */
export function decide(verb, sets, visit) {
  const ids = sets.map((set) => set.id);
  const report = (/** @type {unknown} */ error) => (error === visit.signal.reason ? [] : [failed(ids, error)]);
  return decideWaiting(verb === "approve" ? approve : reject, sets, visit).catch(report);
}

/** Counts the sets by what became of them, such as "Failed: 2. Approved: 198." @param {Result[]} results */
export function tally(results) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const { label, ids } of worstFirst(results)) counts.set(label, (counts.get(label) ?? 0) + ids.length);
  return [...counts].map(([label, sets]) => `${label}: ${sets}.`).join(" ");
}

/** @param {Result[]} results */
export function worstFirst(results) {
  const order = ["bad", "warn", "wait", "good"];
  return results.toSorted((a, b) => order.indexOf(a.tone) - order.indexOf(b.tone));
}

/** @param {Result[]} results */
export function report(results) {
  const links = (/** @type {string[]} */ ids) => ids.flatMap((id, at) => [at > 0 && ", ", setLink(id)]);
  const line = (/** @type {Result} */ { ids, label, tone, text }) =>
    h("li", {}, h("span", {}, links(ids)), h("div", {}, badge([label, tone])), h("span", {}, text));
  const list = (/** @type {Result[]} */ some) => some.length > 0 && h("ul", { class: "sinks" }, some.map(line));
  const successes = results.filter(({ tone }) => tone === "good");
  const isFolded = successes.length > LISTED_SUCCESSES;
  /** @type {Child} */
  const folded = isFolded && h("details", {}, h("summary", {}, `${successes.length} went through`), list(successes));
  return h(
    "div",
    { class: "card padded results", tabindex: "-1" },
    h("h2", {}, "Results ", results.length > 1 && muted(tally(results))),
    list(worstFirst(results).filter(({ tone }) => !isFolded || tone !== "good")),
    folded,
  );
}

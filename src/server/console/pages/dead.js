// The page that groups dead letters by cause, and replays or discards them.

import { act, confirm, perform } from "./actions.js";
import { call } from "./api.js";
import { captureName } from "./delivery.js";
import { badge, button, code, empty, h, heading, muted, notice, relative, table } from "./dom.js";
import { eventLink, keyLink, search } from "./events.js";
import { Selection } from "./selection.js";
import { count, plain, sentence } from "./words.js";

/**
 * @import { Exact, Visit } from "./api.js"
 * @import { Found } from "./delivery.js"
 * @typedef {{ capture: string, sink: string, error: string, events: number, newest: Exact, is_removed: boolean,
 *   is_own: boolean, blocks_keys: boolean }} Cause
 * @typedef {{ capture: string, sink: string, error?: string, state?: string, rows?: Exact[],
 *   seen?: { events: number, newest: Exact } }} Target
 */

/**
 * Asks for confirmation, replays or discards the events, and reports the result.
 * @param {"replay" | "discard"} verb @param {Target[]} targets @param {number} expected @param {() => Promise<void>} refresh
 */
export async function replayOrDiscard(verb, targets, expected, refresh) {
  const [what, sinks] = [count(expected, "event"), [...new Set(targets.map((it) => it.sink))].join(", ")];
  const isReplay = verb === "replay";
  const effect = isReplay
    ? `Each goes to ${sinks} again with its id. A dead letter stays if a later event of its row has superseded it.`
    : `They are given up for ${sinks}, and count as delivered from then on.`;
  const label = isReplay ? "Replay" : "Discard";
  const details = [h("p", {}, effect)];
  if (!(await confirm({ question: `${label} ${what}?`, details, verb: label, isDangerous: !isReplay }))) return;
  await perform({ refresh }, async () => {
    let done = 0;
    for (const target of targets) done += await act(`delivery.${verb}`, target);
    const text = `${label}ed ${count(done, "event")}.`;
    if (done >= expected) return { tone: "good", text };
    const others = isReplay
      ? "The others are superseded by later events, were taken back, or have changed meanwhile."
      : "The others have changed meanwhile.";
    return { tone: "warn", text: `${text} ${others}` };
  });
}

/** Targets all of a cause's events, except those that died after the page was loaded. @param {Cause} cause */
const whole = ({ capture, sink, error, events, newest }) => ({ capture, sink, error, seen: { events, newest } });

/** @param {Cause} cause @param {Visit} visit */
async function letters({ capture, sink, error, is_own, is_removed }, { signal, refresh }) {
  /** @param {"replay" | "discard"} verb @param {Exact[]} rows */
  const resolve = (verb, rows) => replayOrDiscard(verb, [{ capture, sink, error, rows }], rows.length, refresh);
  /** @type {Selection<Exact>} */
  const selection = new Selection([
    ["Replay selected", (rows) => resolve("replay", rows), ""],
    ["Discard selected", (rows) => resolve("discard", rows), "danger"],
  ]);
  selection.buttons[0].hidden = is_removed;
  const list = table(["", "Event", "Written", "Table", "Key", "Attempts", ""]);
  const onPage = (/** @type {Found} */ { events }) => {
    for (const event of events) {
      const actions = h(
        "div",
        { class: "actions" },
        is_own && !is_removed && button("Replay", () => resolve("replay", [event.row]), "quiet"),
        is_own && button("Discard", () => resolve("discard", [event.row]), "quiet danger"),
      );
      const box = is_own && selection.box(event.row, `event ${plain(event.id)}`);
      const attempts = `${event.sinks[0]?.attempts ?? "–"}`;
      list.add([
        box,
        eventLink(capture, event),
        relative(event.created_at),
        event.table,
        keyLink(capture, event),
        attempts,
        actions,
      ]);
    }
    return events.length;
  };
  const footer = await search("delivery.events", { capture, sink, error }, signal, onPage);
  return h("div", {}, is_own && selection.bar, list.element, footer);
}

/** @param {Cause} cause @param {Visit} visit @param {boolean} isOpen */
async function group(cause, visit, isOpen) {
  const resolve = (/** @type {"replay" | "discard"} */ verb) => () =>
    replayOrDiscard(verb, [whole(cause)], cause.events, visit.refresh);
  const source = (visit.session.delivery?.captures.length ?? 0) > 1 ? ` · ${captureName(cause.capture)}` : "";
  const about = h(
    "div",
    {},
    h("h2", {}, cause.error ? code(cause.error) : "No cause was recorded"),
    h(
      "p",
      {},
      muted(`${count(cause.events, "event")} at `, h("strong", {}, cause.sink), `${source} `),
      cause.blocks_keys && badge(["Blocks their keys", "warn"]),
      cause.is_removed && badge(["Sink removed", "calm"]),
      !cause.is_own && badge(["Another deployment's", "calm"]),
    ),
  );
  const actions = h(
    "div",
    { class: "actions" },
    cause.is_own && !cause.is_removed && button("Replay all", resolve("replay"), "solid primary"),
    cause.is_own && button("Discard all", resolve("discard"), "danger"),
  );
  const details = h("details", { open: isOpen }, h("summary", {}, "Events"));
  const load = async () => details.append(await letters(cause, visit).catch((error) => notice("bad", sentence(error))));
  if (isOpen) await load();
  else details.addEventListener("toggle", load, { once: true });
  return h("article", { class: "card cause" }, h("div", { class: "bar" }, about, actions), details);
}

/** @param {Visit} visit */
export async function deadLetters(visit) {
  /** @type {Cause[]} */
  const causes = await call("delivery.causes", {}, visit.signal);
  const live = causes.filter((cause) => cause.is_own && !cause.is_removed);
  const total = live.reduce((sum, cause) => sum + cause.events, 0);
  const all =
    live.length > 1 &&
    button("Replay every cause", () => replayOrDiscard("replay", live.map(whole), total, visit.refresh));
  return [
    heading("Dead letters", "Events that ran out of attempts, grouped by their last error.", all),
    causes.length === 0 &&
      empty(
        "No dead letters",
        "An event that a sink keeps refusing ends up here, and stays until you replay or discard it.",
      ),
    ...(await Promise.all(causes.map((cause, at) => group(cause, visit, at === 0)))),
  ];
}

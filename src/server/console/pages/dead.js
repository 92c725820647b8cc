// The page that groups dead letters by cause, and replays or discards them.

import { act, confirm, perform } from "./actions.js";
import { call } from "./api.js";
import { captureName } from "./delivery.js";
import { badge, button, code, empty, h, heading, muted, notice, relative, table } from "./dom.js";
import { eventLink, keyLink } from "./events.js";
import { poll } from "./poll.js";
import { Search } from "./search.js";
import { Selection } from "./selection.js";
import { count, plain, sentence } from "./words.js";

/**
 * @import { Exact, Visit } from "./api.js"
 * @import { Entry } from "./delivery.js"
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
    : `They are given up for ${sinks}, and show as discarded from then on.`;
  const label = isReplay ? "Replay" : "Discard";
  const details = [h("p", {}, effect)];
  if (!(await confirm({ question: `${label} ${what}?`, details, verb: label, isDangerous: !isReplay }))) return;
  await perform({ refresh }, async () => {
    let done = 0;
    const reasons = [];
    for (const target of targets) {
      /** @type {{ applied: number, reasons: string[] }} */
      const counts = await act(`delivery.${verb}`, target);
      done += counts.applied;
      reasons.push(...counts.reasons);
    }
    const text = `${label}ed ${count(done, "event")}.`;
    if (done >= expected) return { tone: "good", text };
    const others = reasons.length > 0 ? `Left out: ${reasons.join("; ")}.` : "The others have changed meanwhile.";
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
  const show = (/** @type {Entry[]} */ events) => {
    for (const event of events.slice(list.body.rows.length)) {
      const actions = h(
        "div",
        { class: "actions" },
        is_own && !is_removed && button("Replay", () => resolve("replay", [event.row]), "quiet"),
        is_own && button("Discard", () => resolve("discard", [event.row]), "quiet danger"),
      );
      const box = is_own && selection.box(event.row, `event ${plain(event.id)}`);
      const attempts = `${event.sinks[0]?.attempts ?? "–"}`;
      list.add([box, eventLink(event), relative(event.created_at), event.table, keyLink(event), attempts, actions]);
    }
  };
  // The page renders a cause again when it changes, so this list only grows.
  const search = new Search("delivery.events", { capture, sink, error }, signal, show);
  await search.start({ follows: false });
  return h("div", {}, is_own && selection.bar, list.element, search.footer);
}

/** @param {Cause} cause @param {Visit} visit @param {boolean} isOpen */
function group(cause, visit, isOpen) {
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
  if (isOpen) load();
  else details.addEventListener("toggle", load, { once: true });
  return h("article", { class: "card cause" }, h("div", { class: "bar" }, about, actions), details);
}

/** @param {Cause[]} causes @param {Visit} visit */
function replayAllButton(causes, { refresh }) {
  const live = causes.filter((cause) => cause.is_own && !cause.is_removed);
  const total = live.reduce((sum, cause) => sum + cause.events, 0);
  return live.length > 1
    ? button("Replay every cause", () => replayOrDiscard("replay", live.map(whole), total, refresh))
    : "";
}

/** @param {Visit} visit */
export async function deadLetters(visit) {
  const [all, content] = [h("span"), h("div", { class: "page" })];
  /** Each cause that is shown, by its capture, sink and error. @type {Map<string, { json: string, card: HTMLElement }>} */
  let shown = new Map();
  /** @param {Cause} cause @param {number} at @returns {[string, { json: string, card: HTMLElement }]} */
  const render = (cause, at) => {
    const [key, json] = [JSON.stringify([cause.capture, cause.sink, cause.error]), JSON.stringify(cause)];
    const earlier = shown.get(key);
    // A card with a selection stays, so that new dead letters do not clear it.
    if (earlier && (earlier.json === json || earlier.card.querySelector(":checked"))) return [key, earlier];
    const isOpen = earlier ? earlier.card.querySelector("details[open]") !== null : at === 0;
    return [key, { json, card: group(cause, visit, isOpen) }];
  };
  const none = "An event that a sink keeps refusing ends up here, and stays until you replay or discard it.";
  await poll({
    signal: visit.signal,
    load: () => call("delivery.causes", {}, visit.signal),
    show: (/** @type {Cause[]} */ causes) => {
      shown = new Map(causes.map(render));
      all.replaceChildren(replayAllButton(causes, visit));
      content.replaceChildren(...[...shown.values()].map((it) => it.card));
      if (causes.length === 0) content.append(empty("No dead letters", none));
    },
  });
  return [heading("Dead letters", "Events that ran out of attempts, grouped by their last error.", all), content];
}

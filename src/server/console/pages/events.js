// The page that lists events, and the stepwise search that fills every list of events.

import { call, hasCode } from "./api.js";
import { EVENT_STATES, captureName } from "./delivery.js";
import { badge, button, code, empty, h, heading, link, muted, relative, table } from "./dom.js";
import { controls, filterForm, withUtcTimes } from "./filters.js";
import { count, plain, sentence } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { Entry, Found } from "./delivery.js" */
/** @import { Child } from "./dom.js" */

/** A search with fewer than `MIN_RESULTS` matches continues automatically until it has scanned this many events. */
const MAX_SCAN = 1_000_000;
const MIN_RESULTS = 25;

/** @param {string} capture @param {Pick<Entry, "id" | "row">} event */
export function eventLink(capture, { id, row }) {
  return link("event", { capture, row: plain(row) }, code(plain(id)));
}

/** @param {string} capture @param {Entry} event */
export function keyLink(capture, { table, key }) {
  return key === null ? muted("none") : link("timeline", { capture, table, key }, code(key || '""'));
}

/**
 * Runs the first step of a search, and returns a footer that runs the later steps.
 * @param {string} name @param {object} input @param {AbortSignal} signal
 * @param {(found: Found, isDone: boolean) => number} onPage Renders a step. Returns how many events were new.
 * @param {number} [maxScan]
 */
export async function search(name, input, signal, onPage, maxScan = MAX_SCAN) {
  const status = h("span", { class: "muted", role: "status" });
  /** @type {Found["next"] | undefined} */
  let before;
  let scanned = 0;
  const step = async () => {
    /** @type {Found} */
    const found = await call(name, { ...input, before }, signal);
    [before, scanned] = [found.next, scanned + found.looked_at];
    const shown = onPage(found, before === null);
    footer.hidden = before === null;
    status.textContent = `Looked through the newest ${count(scanned, "event")}.`;
    return shown;
  };
  const scanMore = async (shown = 0, until = scanned + MAX_SCAN) => {
    while (before !== null && shown < MIN_RESULTS && scanned < until) shown += await step();
  };
  const more = button("Look further back", () => scanMore());
  const footer = h("div", { class: "bar footer" }, status, more);
  const shown = await step();
  more.ariaBusy = "true";
  scanMore(shown, maxScan)
    .catch((error) => (status.textContent = sentence(error)))
    .finally(() => (more.ariaBusy = null));
  return footer;
}

/** @param {Visit} visit */
function filters({ session, query }) {
  const { captures = [], sinks = [], tables = [] } = session.delivery ?? {};
  const { field, choice } = controls(query);
  const sinkNames = [...new Set([...sinks, query.sink].filter(Boolean))];
  return filterForm("events", query, [
    captures.length > 1 &&
      choice("Capture", "capture", [["", "By table"], ...captures.map((it) => [it, captureName(it)])]),
    field("Table", "table", { list: "tables" }),
    h(
      "datalist",
      { id: "tables" },
      tables.map((value) => h("option", { value })),
    ),
    field("Key", "key"),
    field("Event id", "id"),
    choice("Sink", "sink", [["", "Any"], ...sinkNames.map((it) => [it, it])]),
    choice("State", "state", [["", "Any"], ...Object.entries(EVENT_STATES).map(([state, [label]]) => [state, label])]),
    field("From", "since", { type: "datetime-local" }),
    field("Until", "until", { type: "datetime-local" }),
    captures.some((it) => it.startsWith("log:")) && field("Transaction", "txid"),
  ]);
}

/** @param {Visit} visit */
export async function events(visit) {
  const { query, session, signal } = visit;
  const list = table(["Event", "Written", "Table", "Operation", "Key", "State"]);
  const [results, note] = [h("div", { class: "card" }, list.element), h("p", { class: "muted" })];
  /** @type {Child} */
  let nothing;
  /** @param {Found} found @param {boolean} isDone */
  const onPage = ({ capture, events }, isDone) => {
    for (const event of events) {
      const stuck = event.sinks.filter((sink) => sink.error && sink.state === event.state).map((sink) => sink.name);
      const state = [badge(EVENT_STATES[event.state]), stuck.length > 0 && muted(` at ${stuck.join(", ")}`)];
      list.add([
        eventLink(capture, event),
        relative(event.created_at),
        event.table,
        event.op,
        keyLink(capture, event),
        state,
      ]);
    }
    list.element.hidden = list.body.rows.length === 0;
    const source = (session.delivery?.captures.length ?? 0) > 1 ? `Capture: ${captureName(capture)}. ` : "";
    const isPartial = capture.startsWith("log:") && !session.delivery?.retains_log;
    note.textContent = source + (isPartial ? "An event from the log is stored only while it waits or is dead." : "");
    if (isDone && list.element.hidden) {
      nothing =
        Object.keys(query).length > 0
          ? empty(
              "No event matches",
              "Try fewer filters. Delivered events are deleted once their retention has passed.",
            )
          : empty("No events yet", "Write to a table that emits events, and they appear here.");
      results.replaceWith(nothing);
    }
    return events.length;
  };
  const footer = await search("delivery.events", withUtcTimes(query), signal, onPage).catch((error) => {
    if (!hasCode(error, "BAD_INPUT", "NOT_FOUND")) throw error;
    nothing = empty("These filters cannot be used", sentence(error));
  });
  results.append(footer ?? "");
  return [heading("Events", "Newest first. A key opens its timeline."), filters(visit), note, nothing ?? results];
}

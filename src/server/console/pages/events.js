// The page that lists events.

import { hasCode } from "./api.js";
import { EVENT_STATES, captureName } from "./delivery.js";
import { badge, code, empty, h, heading, link, muted, relative, table } from "./dom.js";
import { controls, filterForm, withUtcTimes } from "./filters.js";
import { patch } from "./poll.js";
import { Search } from "./search.js";
import { plain, sentence } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { Entry } from "./delivery.js" */

/** @param {Pick<Entry, "capture" | "id" | "row">} event */
export function eventLink({ capture, id, row }) {
  return link("event", { capture, row: plain(row) }, code(plain(id)));
}

/** @param {Entry} event */
export function keyLink({ capture, table, key }) {
  return key === null ? muted("none") : link("timeline", { capture, table, key }, code(key || '""'));
}

/** @param {Visit} visit */
function filters({ session, query }) {
  const { captures = [], sinks = [], tables = [] } = session.delivery ?? {};
  const { field, tableField, choice } = controls(query);
  const sinkNames = [...new Set([...sinks, query.sink].filter(Boolean))];
  return filterForm("events", query, [
    captures.length > 1 && choice("Capture", "capture", [["", "Any"], ...captures.map((it) => [it, captureName(it)])]),
    tableField(tables),
    field("Key", "key"),
    field("Event id", "id"),
    choice("Sink", "sink", [["", "Any"], ...sinkNames.map((it) => [it, it])]),
    choice("State", "state", [["", "Any"], ...Object.entries(EVENT_STATES).map(([state, [label]]) => [state, label])]),
    field("From", "since", { type: "datetime-local" }),
    field("Until", "until", { type: "datetime-local" }),
    captures.some((it) => it.startsWith("log:")) && field("Transaction", "txid"),
  ]);
}

/** Names the sinks that the event's state is of, unless that is all of them. @param {Entry} event */
function stateCell({ state, sinks }) {
  const names = sinks.filter((sink) => sink.state === state).map((sink) => sink.name);
  const isNamed = names.length < sinks.length || sinks.some((sink) => sink.error);
  const where = names.length > 3 ? `${names.length} sinks` : names.join(", ");
  return [badge(EVENT_STATES[state]), isNamed && muted(` at ${where}`)];
}

/** @param {Entry[]} events */
function eventTable(events) {
  const list = table(["Event", "Written", "Table", "Operation", "Key", "State"]);
  for (const it of events)
    list.add([eventLink(it), relative(it.created_at), it.table, it.op, keyLink(it), stateCell(it)]);
  list.element.hidden = events.length === 0;
  return list.element;
}

/** @param {Record<string, string>} query @param {?string} hint */
function nothingFound(query, hint) {
  if (hint) return empty("No event matches", sentence(hint));
  return Object.keys(query).length > 0
    ? empty("No event matches", "Try fewer filters. Delivered events are deleted once their retention has passed.")
    : empty("No events yet", "Write to a table that emits events, and they appear here.");
}

/** @param {Visit} visit */
export async function events(visit) {
  const { query, session, signal } = visit;
  const [list, nothing] = [h("div", {}, h("table")), h("div")];
  const search = new Search("delivery.events", withUtcTimes(query), signal, (events) => {
    patch(list.childNodes[0], eventTable(events));
    results.hidden = events.length === 0 && search.next === null;
    const isEmpty = results.hidden || (events.length === 0 && search.hint !== null);
    nothing.replaceChildren(isEmpty ? nothingFound(query, search.hint) : "");
  });
  /** @type {HTMLElement} */
  const results = h("div", { class: "card", hidden: true }, list, search.footer);
  await search.start().catch((error) => {
    if (!hasCode(error, "BAD_INPUT", "NOT_FOUND")) throw error;
    nothing.replaceChildren(empty("These filters cannot be used", sentence(error)));
  });
  const hasLog = session.delivery?.captures.some(
    (it) => it.startsWith("log:") && [it, undefined].includes(query.capture),
  );
  const isPartial = hasLog && !session.delivery?.retains_log;
  return [
    heading("Events", "Newest first. A key opens its timeline."),
    filters(visit),
    isPartial && h("p", { class: "muted" }, "An event from the log is stored only while it waits or is dead."),
    h("div", {}, nothing, results),
  ];
}

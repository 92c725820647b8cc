// The pages for one event and for one key's timeline. Both show the delivery status at each sink, and its reason.

import { call, exact, hasCode } from "./api.js";
import { replayOrDiscard } from "./dead.js";
import { EVENT_STATES, captureName } from "./delivery.js";
import { badge, button, code, empty, facts, h, heading, link, muted, notice, relative, table } from "./dom.js";
import { eventLink, keyLink } from "./events.js";
import { patch, poll } from "./poll.js";
import { Search } from "./search.js";
import { calendar, count, plain } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { Delivery, Entry, Found } from "./delivery.js" */
/** @import { Child } from "./dom.js" */

/** The timeline's first step already returns the first of a key's failed and held events, so it need not scan far. */
const MAX_SCAN = 50_000;

/** @param {Entry} event */
function setLink({ change_set }) {
  return change_set !== null && link("set", { id: plain(change_set) }, `change set ${plain(change_set)}`);
}

/** @param {Entry} event @param {Delivery} sink @returns {[Child, Child[]]} */
function statusAt(event, { name, state, next_try, discarded_at, discarded_by }) {
  const blockedBy = Object.hasOwn(event.hindrances, name) ? event.hindrances[name] : null;
  if (blockedBy?.kind === "filtered") {
    return [badge(EVENT_STATES[state]), ["It will be filtered out, since it is outside this sink's subscription."]];
  }
  if (blockedBy?.kind === "paused") return [badge(["Waiting", "wait"]), ["The sink is paused."]];
  if (blockedBy?.kind === "behind") {
    return [
      badge(["Waiting", "wait"]),
      ["Behind event ", eventLink({ ...blockedBy, capture: event.capture }), `, which is ${blockedBy.state}.`],
    ];
  }
  /** @type {Record<string, Child[]>} */
  const reasons = {
    pending: ["It has not been tried yet. If that lasts, the ", link("overview", {}, "overview"), " says why."],
    retrying: next_try ? ["Backing off. Next try ", relative(next_try), "."] : ["It is about to be tried again."],
    held: ["Held by ", setLink(event) || "a change set", ", whose page says what it waits for."],
    dead: ["It is not sent again unless you replay it."],
    suppressed: ["It was never sent, since ", setLink(event) || "its change set", " was taken back."],
    delivered: [],
    filtered: ["It was not sent, since it was outside this sink's subscription."],
    discarded: [`Given up${discarded_by ? ` by ${discarded_by}` : ""}, ${calendar(discarded_at ?? "")}.`],
    "before-sink": ["It was not sent, since it was written before this sink was added."],
  };
  return [badge(EVENT_STATES[state]), reasons[state]];
}

/** @param {Entry} event @param {Visit["refresh"]} refresh */
function eventSections(event, refresh) {
  const { capture } = event;
  const sinks = table(["Sink", "State", "Failed attempts", "Last error", ""]);
  for (const sink of event.sinks) {
    const [state, reason] = statusAt(event, sink);
    const act = (/** @type {"replay" | "discard"} */ verb) => () =>
      replayOrDiscard(verb, [{ capture, sink: sink.name, state: sink.state, rows: [event.row] }], 1, refresh);
    const actions = h(
      "div",
      { class: "actions" },
      event.replayable_at.includes(sink.name) && button("Replay", act("replay")),
      event.discardable_at.includes(sink.name) && button("Discard", act("discard"), "danger"),
    );
    const why = h("p", { class: "muted" }, reason);
    sinks.add([
      h("strong", {}, sink.name),
      [state, why],
      `${sink.attempts ?? "–"}`,
      sink.error ? code(sink.error) : "–",
      actions,
    ]);
  }
  const about = facts([
    ["Table", event.table],
    ["Operation", event.op],
    ["Key", keyLink(event)],
    ["Tenant", event.tenant],
    ["Written", event.created_at && calendar(event.created_at)],
    ["Finished", event.dispatched_at && calendar(event.dispatched_at)],
    ["Capture", captureName(capture)],
    ["Part of", setLink(event)],
    [
      "Takes back",
      event.compensates !== null && link("events", { capture, id: event.compensates }, code(event.compensates)),
    ],
  ]);
  const payload =
    "payload" in event
      ? h("pre", { class: "card", tabindex: "0" }, JSON.stringify(event.payload, null, 2))
      : empty("The payload is withheld", "The table's guards do not let you read it.");
  const erased = event.erased && notice("calm", "Its values were erased, and only the key is left.");
  return [
    heading(`Event ${plain(event.id)}`, code(event.type), badge(EVENT_STATES[event.state])),
    h("div", { class: "card padded" }, about),
    h(
      "section",
      {},
      h("h2", {}, "Delivery"),
      event.sinks.length > 0
        ? h("div", { class: "card" }, sinks.element)
        : empty("There is no sink", "The event waits for one."),
    ),
    h("section", {}, h("h2", {}, "Payload ", muted("without redacted or denied fields")), erased, payload),
  ];
}

/** @param {Visit} visit */
export async function event({ query, signal, refresh }) {
  const content = h("div", { class: "page" });
  const input = { capture: query.capture, rows: [exact(query.row ?? "")] };
  /** @param {unknown} error */
  const unlessShown = (error) => {
    if (content.hasChildNodes() && hasCode(error, "NOT_FOUND")) return null;
    throw error;
  };
  const gone = "Nothing waits for it any more. An event from the log or a relay may be deleted once it is finished.";
  await poll({
    signal,
    load: () => call("delivery.event", input, signal).catch(unlessShown),
    show: (/** @type {?Found} */ found) =>
      content.replaceChildren(
        ...(found ? eventSections(found.events[0], refresh) : [empty("This event is no longer stored", gone)]),
      ),
  });
  return [content];
}

/** @param {Entry} event */
function entry(event) {
  const sink = (/** @type {Delivery} */ delivery) => {
    const [state, reason] = statusAt(event, delivery);
    const error = delivery.error && [" ", muted(`${count(delivery.attempts ?? 0, "attempt")}: `), code(delivery.error)];
    return h("li", {}, h("strong", {}, delivery.name), h("div", {}, state), h("div", {}, reason, error));
  };
  const title = h(
    "div",
    { class: "title" },
    h("h2", {}, "Event ", eventLink(event), ` ${event.op}`),
    muted(relative(event.created_at)),
  );
  return h(
    "li",
    { class: EVENT_STATES[event.state][1] },
    h("div", { class: "card padded" }, title, h("ul", { class: "sinks" }, event.sinks.map(sink))),
  );
}

/** @param {Visit} visit */
export async function timeline({ query, signal }) {
  const { capture, table, key = "" } = query;
  const [before, after] = [h("div", {}, h("ol")), h("div", {}, h("ol"))];
  const list = (/** @type {Entry[]} */ events) => h("ol", { class: "timeline" }, events.map(entry));
  const row = (/** @type {Entry} */ event) => BigInt(plain(event.row));
  const search = new Search("delivery.timeline", { capture, table, key }, signal, (events) => {
    const ordered = events.sort((a, b) => Number(row(a) - row(b)));
    // The key's oldest parked events are found at once, and the search has yet to reach those in between.
    const reached = Object.values(search.next ?? {}).map((cursor) => BigInt(plain(cursor)));
    const early = ordered.filter((event) => reached.some((cursor) => row(event) < cursor));
    const why = search.next
      ? "None has failed or is held, and none is among the events looked through so far."
      : "None was written, or all were delivered and are no longer stored.";
    gap.textContent = `${early.length > 0 ? "More" : "Earlier"} events of this key may be missing here.`;
    patch(before.childNodes[0], list(early));
    patch(
      after.childNodes[0],
      events.length > 0 ? list(ordered.slice(early.length)) : empty("No event of this key", why),
    );
  });
  const gap = h("strong");
  search.footer.classList.add("card", "gap");
  search.footer.prepend(gap);
  await search.start({ maxScan: MAX_SCAN });
  return [
    heading("Timeline", ["The events of key ", code(key), ` in ${table}, in the order in which they are sent.`]),
    h("div", {}, before, search.footer, after),
  ];
}

// The pages for one event and for one key's timeline. Both show the delivery status at each sink, and its reason.

import { call, exact } from "./api.js";
import { replayOrDiscard } from "./dead.js";
import { EVENT_STATES, captureName } from "./delivery.js";
import { badge, button, code, empty, facts, h, heading, link, muted, relative, table } from "./dom.js";
import { eventLink, keyLink, search } from "./events.js";
import { calendar, count, plain } from "./words.js";

/** @import { Visit } from "./api.js" */
/** @import { Delivery, Entry, Found } from "./delivery.js" */
/** @import { Child } from "./dom.js" */

/** The timeline's first step already returns all of a key's failed and held events, so it need not scan far. */
const MAX_SCAN = 50_000;

/** @param {Entry} event */
function setLink({ change_set }) {
  return change_set !== null && link("set", { id: plain(change_set) }, `change set ${plain(change_set)}`);
}

/** @param {string} capture @param {Entry} event @param {Delivery} sink @returns {[Child, Child[]]} */
function statusAt(capture, event, { name, state, next_try }) {
  const blockedBy = Object.hasOwn(event.hindrances, name) ? event.hindrances[name] : null;
  if (blockedBy?.kind === "filtered") {
    return [badge(["Filtered out", "calm"]), ["It is outside this sink's subscription, as that is now."]];
  }
  if (blockedBy?.kind === "behind") {
    return [
      badge(["Waiting", "wait"]),
      ["Behind event ", eventLink(capture, blockedBy), `, which is ${blockedBy.state}.`],
    ];
  }
  /** @type {Record<string, Child[]>} */
  const reasons = {
    pending: ["It has not been tried yet. If that lasts, the ", link("overview", {}, "overview"), " says why."],
    retrying: next_try ? ["Backing off. Next try ", relative(next_try), "."] : ["It is about to be tried again."],
    held: ["Held by ", setLink(event) || "a change set", " until that is approved or its window closes."],
    dead: ["It is not sent again unless you replay it."],
    suppressed: ["It was never sent, since ", setLink(event) || "its change set", " was taken back."],
    delivered: event.state === "delivered" && event.attempts > 0 ? ["Accepted, or discarded as a dead letter."] : [],
  };
  return [badge(EVENT_STATES[state]), reasons[state]];
}

/** @param {Visit} visit */
export async function event({ query, signal, refresh }) {
  /** @type {Found} */
  const found = await call("delivery.event", { capture: query.capture, rows: [exact(query.row ?? "")] }, signal);
  const [capture, event] = [found.capture, found.events[0]];
  const sinks = table(["Sink", "State", "Failed attempts", "Last error", ""]);
  for (const sink of event.sinks) {
    const [state, reason] = statusAt(capture, event, sink);
    const act = (/** @type {"replay" | "discard"} */ verb) => () =>
      replayOrDiscard(verb, [{ capture, sink: sink.name, state: sink.state, rows: [event.row] }], 1, refresh);
    const actions = h(
      "div",
      { class: "actions" },
      ["dead", "delivered"].includes(sink.state) && button("Replay", act("replay")),
      sink.state === "dead" && button("Discard", act("discard"), "danger"),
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
    ["Key", keyLink(capture, event)],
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
    h("section", {}, h("h2", {}, "Payload ", muted("without redacted or denied fields")), payload),
  ];
}

/** @param {string} capture @param {Entry} event */
function entry(capture, event) {
  const sink = (/** @type {Delivery} */ delivery) => {
    const [state, reason] = statusAt(capture, event, delivery);
    const error = delivery.error && [" ", muted(`${count(delivery.attempts ?? 0, "attempt")}: `), code(delivery.error)];
    return h("li", {}, h("strong", {}, delivery.name), h("div", {}, state), h("div", {}, reason, error));
  };
  const title = h(
    "div",
    { class: "title" },
    h("h2", {}, "Event ", eventLink(capture, event), ` ${event.op}`),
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
  /** @type {Map<bigint, Child>} */
  const entries = new Map();
  const content = h("div");
  /** @param {Found} found @param {boolean} isDone */
  const onPage = (found, isDone) => {
    const known = entries.size;
    for (const event of found.events) entries.set(BigInt(plain(event.row)), entry(found.capture, event));
    const ordered = [...entries].sort(([a], [b]) => Number(a - b)).map(([, element]) => element);
    const why = isDone
      ? "None was written, or all were delivered and are no longer stored."
      : "None has failed or is held, and none is among the events looked through so far.";
    content.replaceChildren(
      entries.size > 0 ? h("ol", { class: "timeline" }, ordered) : empty("No event of this key", why),
    );
    return entries.size - known;
  };
  const footer = await search("delivery.timeline", { capture, table, key }, signal, onPage, MAX_SCAN);
  footer.classList.add("card");
  return [
    heading("Timeline", ["The events of key ", code(key), ` in ${table}, in the order in which they are sent.`]),
    footer,
    content,
  ];
}

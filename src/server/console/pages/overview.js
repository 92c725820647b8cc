// The overview page, which refreshes itself by polling.

import { act, confirm, perform } from "./actions.js";
import { call } from "./api.js";
import { captureName } from "./delivery.js";
import { badge, button, code, empty, facts, h, heading, link, notice, prose, svg, table } from "./dom.js";
import { patch, poll, watchStaleness } from "./poll.js";
import { bytes, count, duration } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Child } from "./dom.js"
 * @typedef {{ step_seconds: number, accepted: number[], failed: number[] }} Series
 * @typedef {{ name: string, health: string, backlog: number, oldest_age_seconds: ?number, retrying: number,
 *   dead: number, paused: ?object, may_control: boolean, activity: ?Series }} Part
 * @typedef {{ health: string, what: string, error: ?string, advice: string, sink: ?string,
 *   has_dead_letters: boolean }} Finding
 * @typedef {{ slot: string, position: ?string, lag_bytes: ?number, retained_bytes: ?number, reader: ?string,
 *   snapshots_owed: string[], snapshot: ?{ table: string, rows: number, estimated_rows: ?number } }} Log
 * @typedef {{ name: string, shards: Record<string, number> }} Instance
 * @typedef {{ findings: Finding[], captures: Part[], sinks: Part[], held: number, awaiting_review: number,
 *   instances: ?Instance[],
 *   log: ?Log }} Overview
 */

/** @type {Record<string, [string, import("./words.js").Tone]>} */
const HEALTH = {
  removed: ["Removed", "calm"],
  healthy: ["Healthy", "good"],
  dead: ["Has dead letters", "warn"],
  diverged: ["Diverged", "warn"],
  outdated: ["Outdated", "warn"],
  behind: ["Behind", "warn"],
  paused: ["Paused", "warn"],
  failing: ["Failing", "bad"],
  unserved: ["Unserved", "bad"],
  stalled: ["Stalled", "bad"],
  stopped: ["Stopped", "bad"],
};

/** Each action's label, its effect, and how its success is told. */
const CONTROLS = {
  pause: ["Pause", "No instance sends to it until it is resumed. Its events wait, in order.", "Paused"],
  resume: ["Resume", "It gets the events that have waited, in order.", "Resumed"],
  retry: ["Retry now", "Its failed events are tried again without waiting for their backoff.", "Ended the backoff of"],
};

/** @param {Finding} finding */
function findingLink({ health, sink, has_dead_letters }) {
  if (has_dead_letters) return link("dead", {}, "Open dead letters");
  if (!sink) return null;
  if (health === "failing") return link("events", { sink, state: "retrying" }, "See these events");
  return ["behind", "paused"].includes(health) && link("events", { sink, state: "pending" }, "See what waits");
}

/** @param {Finding} finding */
function advice(finding) {
  const { health, what, error, advice } = finding;
  const title = h("strong", {}, prose(health === "stalled" ? `Stalled: ${what}` : what));
  return notice(
    HEALTH[health][1],
    h("div", {}, title, error && code(error), h("p", {}, prose(advice))),
    findingLink(finding),
  );
}

/** @param {Series} series */
function chart({ step_seconds, accepted, failed }) {
  const [width, height] = [5, 40];
  const scale = (height - 4) / Math.max(1, ...accepted.map((value, at) => value + failed[at]));
  const size = (/** @type {number} */ value) => (value > 0 ? Math.max(2, value * scale) : 0);
  /** @param {string} kind @param {number} at @param {number} base @param {number} tall */
  const bar = (kind, at, base, tall) =>
    tall > 0 &&
    svg("rect", {
      class: kind,
      x: `${at * width}`,
      y: `${height - base - tall}`,
      width: `${width - 1}`,
      height: `${tall}`,
    });
  const bars = accepted.flatMap((value, at) => [
    bar("accepted", at, 0, size(value)),
    bar("failed", at, size(value), size(failed[at])),
  ]);
  const total = (/** @type {number[]} */ values) => values.reduce((sum, value) => sum + value).toLocaleString("en");
  const box = `0 0 ${accepted.length * width} ${height}`;
  return h(
    "figure",
    {},
    svg("svg", { viewBox: box, preserveAspectRatio: "none", "aria-hidden": "true" }, bars),
    h(
      "figcaption",
      {},
      h("span", { class: "accepted" }, `${total(accepted)} delivered`),
      h("span", { class: "failed" }, `${total(failed)} failed`),
      h("span", {}, `${duration(accepted.length * step_seconds)}, this instance`),
    ),
  );
}

/** @param {Child} name @param {Part} part @param {Child} [more] */
function card(name, { health, backlog, oldest_age_seconds, retrying, dead, activity }, more) {
  const figures = facts([
    ["Backlog", backlog.toLocaleString("en")],
    ["Oldest", oldest_age_seconds === null ? "–" : duration(oldest_age_seconds, 1)],
    ["Retrying", retrying.toLocaleString("en")],
    ["Dead", dead.toLocaleString("en")],
  ]);
  figures.classList.add("figures");
  const title = h("div", { class: "title" }, h("h3", {}, name), badge(HEALTH[health]));
  return h("article", { class: "card part" }, title, figures, activity && chart(activity), more);
}

/** @param {Log} log */
function logFacts({ slot, position, lag_bytes, retained_bytes, reader, snapshot, snapshots_owed }) {
  const estimate = snapshot?.estimated_rows ? ` of about ${snapshot.estimated_rows.toLocaleString("en")}` : "";
  return facts([
    ["Lag", lag_bytes !== null && bytes(lag_bytes)],
    ["Retained", retained_bytes !== null && bytes(retained_bytes)],
    ["Slot", code(slot)],
    ["Position", position && code(position)],
    ["Read by", reader],
    ["Snapshot", snapshot && `${snapshot.table}: ${count(snapshot.rows, "row")}${estimate}`],
    ["Snapshots pending", snapshots_owed.join(", ")],
  ]);
}

/** @param {Instance[]} instances */
function instanceList(instances) {
  if (instances.length === 0)
    return empty("No instance is delivering", "An instance is listed while it serves a sink.");
  const list = table(["Instance", "Share of each sink's keys"]);
  for (const { name, shards } of instances) {
    list.add([
      code(name),
      Object.entries(shards)
        .map(([sink, held]) => `${sink} ${held}/64`)
        .join(" · "),
    ]);
  }
  return h("div", { class: "card" }, list.element);
}

/** @param {"pause" | "resume" | "retry"} verb @param {string} sink @param {Visit} visit */
async function control(verb, sink, visit) {
  const [label, effect, done] = CONTROLS[verb];
  if (!(await confirm({ question: `${label}: ${sink}?`, details: [h("p", {}, effect)], verb: label }))) return;
  const check = async () => {
    /** @type {Overview} */
    const { sinks } = await call("delivery.overview");
    return sinks.some((it) => it.name === sink && (it.paused !== null) === (verb === "pause")) || undefined;
  };
  await perform(visit, async () => {
    await act(`delivery.${verb}`, { sink }, verb === "retry" ? undefined : check);
    return { tone: "good", text: `${done} ${sink}.` };
  });
}

/** @param {Part} sink @param {Visit} visit */
function controlButtons({ name, paused, retrying }, visit) {
  /** @type {(keyof CONTROLS)[]} */
  const verbs = paused ? ["resume"] : retrying > 0 ? ["retry", "pause"] : ["pause"];
  const buttons = verbs.map((verb) => button(CONTROLS[verb][0], () => control(verb, name, visit)));
  // `patch` keeps a node whose attributes are unchanged, and with it the listeners.
  return h("div", { class: "actions", "data-controls": `${verbs} ${name}` }, buttons);
}

/** @param {Overview} overview @param {Visit} visit */
function sections({ findings, captures, sinks, held, awaiting_review, instances, log }, visit) {
  if (captures.length === 0) {
    // A stall can block the status queries, and a reload can fail where nothing emits events.
    if (findings.length > 0) return [h("div", { class: "stack" }, findings.map(advice))];
    return [
      empty(
        "Nothing emits events",
        prose("Set `outbox-table` in the rules, or give a table `relay` or `capture: log`."),
      ),
    ];
  }
  const section = (/** @type {string} */ title, /** @type {Child} */ body) =>
    h("section", {}, h("h2", {}, title), body);
  const calm = notice(
    "good",
    h("div", {}, h("strong", {}, "All is well"), h("p", {}, "Nothing is failing, late or dead.")),
  );
  const holds = `${count(held, "event")} ${held === 1 ? "is" : "are"} held by change sets.`;
  const reviews = `${count(awaiting_review, "change set")} ${awaiting_review === 1 ? "awaits" : "await"} review.`;
  const capture = (/** @type {Part} */ part) =>
    card(
      link("events", { capture: part.name }, captureName(part.name)),
      part,
      part.name.startsWith("log:") && log && logFacts(log),
    );
  const sink = (/** @type {Part} */ part) =>
    card(link("events", { sink: part.name }, part.name), part, part.may_control && controlButtons(part, visit));
  return [
    h("div", { class: "stack" }, findings.length > 0 ? findings.map(advice) : calm),
    h(
      "div",
      { class: "stack" },
      awaiting_review > 0 && notice("warn", h("div", {}, reviews), link("review", {}, "Review them")),
      held > 0 && notice("wait", h("div", {}, holds), link("events", { state: "held" }, "See them")),
    ),
    sinks.length > 0 ? section("Sinks", h("div", { class: "grid" }, sinks.map(sink))) : h("div"),
    section("Captures", h("div", { class: "grid" }, captures.map(capture))),
    instances ? section("Instances", instanceList(instances)) : h("div"),
  ];
}

/** @param {Visit} visit */
export async function overview(visit) {
  const { session, signal } = visit;
  const [live, content] = [h("span", {}, badge(["Live", "good"])), h("div", {}, h("div"))];
  watchStaleness((error) => {
    content.classList.toggle("stale", !!error);
    live.replaceChildren(badge(error ? ["Out of date", "bad"] : ["Live", "good"]));
  }, signal);
  await poll({
    signal,
    load: () => call("delivery.overview", {}, signal),
    show: (answer) => patch(content.childNodes[0], h("div", { class: "stack wide" }, sections(answer, visit))),
  });
  const lead = session.tenant ? `Where delivery stands for ${session.tenant}.` : "Where delivery stands.";
  return [heading("Overview", lead, live), content];
}

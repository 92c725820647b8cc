// The DOM building blocks of the pages. Strings always become text nodes, and are never parsed as HTML.

import { calendar, fromNow, sentence } from "./words.js";

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | boolean | ((event: any) => unknown)>} Properties */

const TOAST_MILLIS = 8000;

/** @template {Element} E @param {E} element @param {Properties} properties @param {(Child | Child[])[]} children */
function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Properties} [properties] @param {...(Child | Child[])} children
 */
export function h(tag, properties = {}, ...children) {
  return fill(document.createElement(tag), properties, children);
}

/** @param {string} tag @param {Properties} properties @param {...(Child | Child[])} children */
export function svg(tag, properties, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

/** @param {string} page @param {Record<string, string>} [query] */
export function address(page, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== "")).toString();
  return `#/${page}${search && "?"}${search}`;
}

/** @param {string} page @param {Record<string, string>} query @param {...Child} children */
export function link(page, query, ...children) {
  return h("a", { href: address(page, query) }, children);
}

/**
 * Renders a link for each value of one part of the page's query.
 * @param {string} page @param {Record<string, string>} query @param {string} name
 * @param {string[][]} choices Each is a value and its label.
 * @param {Record<string, string>} kept The rest of each link's query.
 */
export function tabs(page, query, name, choices, kept) {
  const tab = (/** @type {string[]} */ [value, label]) =>
    h(
      "a",
      { href: address(page, { ...kept, [name]: value }), "aria-current": value === (query[name] ?? "") && "true" },
      label,
    );
  return h("div", { class: "tabs" }, choices.map(tab));
}

/** @param {Child} title @param {Child | Child[]} lead @param {...Child} actions */
export function heading(title, lead, ...actions) {
  const text = h("div", {}, h("h1", { tabindex: "-1" }, title), h("p", {}, lead));
  return h("div", { class: "heading" }, text, h("div", { class: "actions" }, actions));
}

/** @param {[string, import("./words.js").Tone]} labelAndTone */
export function badge([label, tone]) {
  return h("span", { class: `badge ${tone}` }, label);
}

/** @param {string} text */
export const code = (text) => h("code", {}, text);

/** @param {...Child} children */
export const muted = (...children) => h("span", { class: "muted" }, children);

/** Renders the text between backticks as code. @param {string} text */
export function prose(text) {
  return text.split("`").map((part, at) => (at % 2 ? code(part) : part));
}

/** Renders a relative time, which `keepTimesCounting` updates every second. @param {?string} time */
export function relative(time) {
  return time ? h("time", { datetime: time, title: calendar(time) }, fromNow(time)) : muted("unknown");
}

export function keepTimesCounting() {
  setInterval(() => {
    for (const time of document.querySelectorAll("time")) {
      const text = fromNow(time.dateTime);
      if (time.textContent !== text) time.textContent = text;
    }
  }, 1000);
}

/** @param {string} title @param {...(Child | Child[])} explanation */
export function empty(title, ...explanation) {
  return h("div", { class: "card empty" }, h("h2", {}, title), h("p", {}, ...explanation));
}

/** @param {import("./words.js").Tone} tone @param {...(Child | Child[])} children */
export function notice(tone, ...children) {
  return h("div", { class: `notice ${tone}` }, ...children);
}

/** @param {[string, Child | Child[]][]} pairs Pairs without a value are left out. */
export function facts(pairs) {
  const fact = (/** @type {[string, Child | Child[]]} */ [name, value]) =>
    value ? h("div", {}, h("dt", {}, name), h("dd", {}, value)) : null;
  return h("dl", { class: "facts" }, pairs.map(fact));
}

/** On a narrow screen each row is shown as a block, so each cell carries its label. @param {string[]} labels */
export function table(labels) {
  const body = h("tbody");
  const head = h(
    "tr",
    {},
    labels.map((label) => (label ? h("th", { scope: "col" }, label) : h("td"))),
  );
  return {
    element: h("table", { class: "list" }, h("thead", {}, head), body),
    body,
    /** @param {(Child | Child[])[]} cells */
    add: (cells) =>
      body.append(
        h(
          "tr",
          {},
          cells.map((cell, at) => h("td", { "data-label": labels[at] }, h("div", {}, cell))),
        ),
      ),
  };
}

/** @param {Child} message @param {import("./words.js").Tone} [tone] */
export function toast(message, tone = "good") {
  const element = notice(tone, message);
  document.querySelector(".toasts")?.replaceChildren(element);
  if (tone === "good") setTimeout(() => element.remove(), TOAST_MILLIS);
  else element.append(h("button", { type: "button", onclick: () => element.remove() }, "Dismiss"));
  return element;
}

/**
 * Creates a button that ignores clicks while its action runs, and shows a toast if the action fails.
 * @param {string} label @param {() => unknown} action @param {string} [style]
 */
export function button(label, action, style = "") {
  const element = h("button", { type: "button", class: style }, label);
  element.addEventListener("click", async () => {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      if (!(error instanceof DOMException && error.name === "AbortError")) toast(sentence(error), "bad");
    } finally {
      element.ariaBusy = null;
    }
  });
  return element;
}

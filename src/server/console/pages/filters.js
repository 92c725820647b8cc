// The form that filters a list. Its values are the page's query.

import { address, h, link } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** @param {Record<string, string>} query */
export function controls(query) {
  return {
    /** @param {string} label @param {string} name @param {Record<string, string>} [more] */
    field: (label, name, more) =>
      h("label", {}, label, h("input", { name, value: query[name] ?? "", autocomplete: "off", ...more })),
    /** @param {string[]} names The tables to suggest. */
    tableField: (names) =>
      h(
        "label",
        {},
        "Table",
        h("input", { name: "table", value: query.table ?? "", autocomplete: "off", list: "tables" }),
        h(
          "datalist",
          { id: "tables" },
          names.map((value) => h("option", { value })),
        ),
      ),
    /** @param {string} label @param {string} name @param {string[][]} choices Each is a value and its label. */
    choice: (label, name, choices) => {
      const options = choices.map(([value, text]) => h("option", { value, selected: value === query[name] }, text));
      return h("label", {}, label, h("select", { name }, options));
    },
  };
}

/** @param {string} page @param {Record<string, string>} query @param {Child[]} fields */
export function filterForm(page, query, fields) {
  const onsubmit = (/** @type {SubmitEvent} */ submission) => {
    submission.preventDefault();
    const values = [...new FormData(form)].map(([name, value]) => [
      name,
      name === "key" ? value : String(value).trim(),
    ]);
    const target = address(page, Object.fromEntries(values));
    if (target === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
    location.hash = target;
  };
  const actions = h(
    "div",
    { class: "actions" },
    h("button", { class: "solid primary" }, "Search"),
    Object.keys(query).length > 0 && link(page, {}, "Clear"),
  );
  const form = h("form", { class: "card filters", role: "search", onsubmit }, fields, actions);
  return form;
}

/** Returns the query with its local times in UTC. @param {Record<string, string>} query */
export function withUtcTimes(query) {
  const toUtc = (/** @type {string | undefined} */ local) => local && (new Date(local).toJSON() ?? local);
  return { ...query, since: toUtc(query.since), until: toUtc(query.until) };
}

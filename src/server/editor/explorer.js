// Renders the schema as a tree, and searches it.

import { create } from "./dom.js";
import { membersOf, rowFieldsOf, typeName, typeText } from "./schema.js";

/** @import {Field, Schema} from "./schema.js" */

/**
 * Renders one field. Its children are created when it is first opened, since types can be recursive.
 * @param {Schema} schema
 * @param {Field} field
 * @returns {HTMLElement}
 */
function fieldLine(schema, field) {
  const args = (field.args ?? []).map((it) => ({ ...it, name: `(${it.name})` }));
  const children = [...args, ...membersOf(schema, typeName(field))];
  const label = [field.name, create("span", ` ${typeText(field.type)}`)];
  const line = children.length ? create("details", create("summary", ...label)) : create("div", ...label);
  line.className = "field";
  line.addEventListener("toggle", () => line.append(...children.map((it) => fieldLine(schema, it))), { once: true });
  return line;
}

/**
 * Returns the columns and relationships that a root field reads or writes, each name once.
 * @param {Schema} schema
 * @param {Field} root
 * @returns {Field[]}
 */
function columnsOf(schema, root) {
  const rows = rowFieldsOf(schema, root);
  const isPage = rows.length > 0 && root.args?.some((it) => it.name === "limit");
  const all = isPage ? rows : [...(root.args ?? []), root].flatMap((it) => membersOf(schema, typeName(it)));
  return [...new Map(all.map((it) => [it.name, it])).values()];
}

/**
 * Renders the root fields whose names contain `search`, and the columns that do, as `table.column`.
 * @param {Schema} schema
 * @param {string} search
 * @returns {HTMLElement[]}
 */
export function schemaTree(schema, search) {
  const wanted = search.trim().toLowerCase();
  /** @type {(name: string) => boolean} */
  const matches = (name) => name.toLowerCase().includes(wanted);
  /** @type {(root: Field) => Field[]} */
  const found = (root) => {
    const columns = wanted ? columnsOf(schema, root) : [];
    const named = columns.filter((it) => matches(wanted.includes(".") ? `${root.name}.${it.name}` : it.name));
    return [...(matches(root.name) ? [root] : []), ...named.map((it) => ({ ...it, name: `${root.name}.${it.name}` }))];
  };
  const sections = ["Query", "Mutation"].flatMap((type) => {
    const lines = membersOf(schema, type)
      .flatMap(found)
      .map((it) => fieldLine(schema, it));
    return lines.length ? [create("h2", type), ...lines] : [];
  });
  return sections.length ? sections : [create("p", "No field matches.")];
}

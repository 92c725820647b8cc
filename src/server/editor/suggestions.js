// Works out what the schema allows at the cursor.

import { membersOf, typeName } from "./schema.js";
import { isName, tokenize } from "./syntax.js";

/** @import {Field, Schema} from "./schema.js" */

/**
 * The document, or a bracket that is still open.
 * @typedef {object} Scope
 * @property {"document" | "variables" | "selections" | "inputs" | "list"} kind Inputs are arguments or an object's fields.
 * @property {Field[]} fields The fields or inputs that may be named here.
 * @property {string} type The type of what comes next: the selections after a `{`, or a value.
 * @property {Field[]} [args] The arguments of the last field or directive.
 */

const KEYWORDS = ["query", "mutation", "fragment"];
/** @type {Field[]} */
const CONDITION = [{ name: "if", type: { kind: "SCALAR", name: "Boolean" } }];

/**
 * Returns the innermost scope after `words`.
 * @param {Schema} schema
 * @param {string[]} words
 * @returns {Scope}
 */
function scopeAfter(schema, words) {
  /** @type {Scope} */
  let scope = { kind: "document", fields: [], type: "Query" };
  /** @type {Scope[]} */
  const outer = [];
  for (const [at, word] of words.entries()) {
    const hasSelections = scope.kind === "document" || scope.kind === "selections";
    if (word === "{" || word === "(" || (word === "[" && scope.kind !== "variables")) {
      outer.push(scope);
      scope = innerScope(schema, scope, word);
    } else if (word === "}" || word === ")" || (word === "]" && scope.kind === "list")) {
      scope = outer.pop() ?? scope;
      if (scope.kind === "document" && word === "}") scope.type = "Query";
    } else if (hasSelections && startsTypeCondition(words, at)) {
      scope.type = word;
    } else if (scope.kind === "document") {
      if (word === "mutation" && startsDefinition(words, at)) scope.type = "Mutation";
    } else if (word.startsWith("@")) {
      scope.args = CONDITION;
    } else if (word === "...") {
      scope.type = outer.at(-1)?.type ?? "";
    } else if (scope.kind !== "list" && isName(word)) {
      const field = scope.fields.find((it) => it.name === word);
      scope.type = typeName(field);
      scope.args = field?.args;
    }
  }
  return scope;
}

/**
 * @param {Schema} schema
 * @param {Scope} scope
 * @param {string} bracket
 * @returns {Scope}
 */
function innerScope(schema, { kind, type, args = [] }, bracket) {
  if (bracket === "[") return { kind: "list", fields: [], type };
  if (bracket === "(") return { kind: kind === "document" ? "variables" : "inputs", fields: args, type: "" };
  const hasSelections = kind === "document" || kind === "selections";
  return { kind: hasSelections ? "selections" : "inputs", fields: membersOf(schema, type), type: "" };
}

/** @type {(words: string[], at: number) => boolean} */
const startsDefinition = (words, at) => at === 0 || words[at - 1] === "}";

/** @type {(words: string[], at: number) => boolean} */
const startsTypeCondition = (words, at) =>
  words[at - 1] === "on" && (words[at - 2] === "..." || words[at - 3] === "fragment");

/** @type {(names: string[]) => Field[]} */
const named = (names) => [...new Set(names)].map((name) => ({ name }));

/**
 * Returns all that may follow `words`. `document` has the words of the whole text, which declare what can be reused.
 * @param {Schema} schema
 * @param {string[]} words
 * @param {string[]} document
 * @returns {Field[]}
 */
function candidates(schema, words, document) {
  const scope = scopeAfter(schema, words);
  const last = words.at(-1);
  /** @type {(...kinds: string[]) => Field[]} */
  const types = (...kinds) => [...schema.values()].filter((it) => kinds.includes(it.kind) && !it.name.startsWith("__"));
  if (startsTypeCondition(words, words.length)) return types("OBJECT");
  if (scope.kind === "document") return startsDefinition(words, words.length) ? named(KEYWORDS) : [];
  if (scope.kind === "variables") return last === ":" || last === "[" ? types("SCALAR", "ENUM", "INPUT_OBJECT") : [];
  if (last === "...") return named(["on", ...document.filter((_, at) => document[at - 1] === "fragment")]);
  if (scope.kind === "selections") return [...scope.fields, ...named(["__typename", "@include", "@skip"])];
  if (scope.kind === "inputs" && last !== ":") return scope.fields;
  const values = scope.type === "Boolean" ? named(["true", "false"]) : (schema.get(scope.type)?.enumValues ?? []);
  return [...values, ...named(document.filter((word, at) => word.startsWith("$") && document[at + 1] === ":"))];
}

/**
 * Returns the part of a word before the cursor, and what could replace it. Names that start with it come first.
 * @param {Schema} schema
 * @param {string} text
 * @param {number} cursor
 * @returns {{typed: string, suggestions: Field[]}}
 */
export function suggest(schema, text, cursor) {
  const tokens = tokenize(text.slice(0, cursor));
  const last = tokens.at(-1);
  const touching = last && last.start + last.text.length === cursor ? last.text : "";
  // Nothing is suggested in a comment, a string or a number.
  if (/^[#"\d-]/.test(touching)) return { typed: "", suggestions: [] };
  const typed = /^[\w$@]/.test(touching) ? touching : "";
  const [words = [], document = []] = [typed ? tokens.slice(0, -1) : tokens, tokenize(text)].map((all) =>
    all.map((it) => it.text).filter((it) => !it.startsWith("#")),
  );
  /** @type {(field: Field) => number} */
  const position = (field) => field.name.toLowerCase().indexOf(typed.toLowerCase());
  /** @type {(field: Field) => number} */
  const rank = (field) => (field.name === typed ? 0 : position(field) === 0 ? 1 : 2);
  const suggestions = candidates(schema, words, document).filter((it) => position(it) >= 0);
  return { typed, suggestions: suggestions.sort((a, b) => rank(a) - rank(b)) };
}

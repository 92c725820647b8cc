// Reads a GraphQL document, which may be unfinished.

/** @typedef {{text: string, start: number}} Token */

const TOKEN = /#.*|"""(?:\\"""|[^])*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|-?\d[\w.+-]*|[$@]\w*|\w+|\.\.\.|[^\s,]/g;

/**
 * Includes comments. A variable or a directive is one token with its `$` or `@`.
 * @param {string} text
 * @returns {Token[]}
 */
export function tokenize(text) {
  return Array.from(text.matchAll(TOKEN), (match) => ({ text: match[0], start: match.index }));
}

/**
 * @param {string} text
 * @returns {boolean}
 */
export function isName(text) {
  return /^[A-Za-z_]/.test(text);
}

/**
 * Returns the named operations, each with the position at which it starts.
 * @param {string} text
 * @returns {{name: string, start: number}[]}
 */
export function operationsIn(text) {
  const operations = [];
  /** @type {Token[]} The current definition's tokens before its selections. */
  let head = [];
  let depth = 0;
  for (const token of tokenize(text).filter((it) => !it.text.startsWith("#"))) {
    if (depth === 0) head.push(token);
    const [keyword] = head;
    if (depth === 0 && head.length === 2 && keyword && keyword.text !== "fragment" && isName(token.text)) {
      operations.push({ name: token.text, start: keyword.start });
    }
    if (token.text === "{" || token.text === "(") depth += 1;
    if (token.text === "}" || token.text === ")") depth = Math.max(0, depth - 1);
    if (token.text === "}" && depth === 0) head = [];
  }
  return operations;
}

// Sends requests. Variables and responses stay text, because parsing them would round numbers that have many digits.

/**
 * Returns the token in a pasted text, which may be a whole header, and may have quotes.
 * @param {string} pasted
 * @returns {string}
 */
export function bareToken(pasted) {
  return pasted
    .replace(/["']/g, "")
    .replace(/^\s*(authorization\s*:\s*)?(bearer\s+)?/i, "")
    .replace(/\s/g, "");
}

/**
 * @param {{token: string, query: string, variables?: string, operationName?: string}} request
 * @returns {Promise<Response>}
 */
export function post({ token, query, variables = "{}", operationName }) {
  const headers = new Headers({ "content-type": "application/json" });
  if (token) headers.set("authorization", `Bearer ${token}`);
  const body = `${JSON.stringify({ query, operationName }).slice(0, -1)},"variables":${variables}}`;
  return fetch(location.pathname, { method: "POST", headers, body });
}

/**
 * @param {string} json
 * @returns {string}
 */
export function indent(json) {
  let depth = 0;
  const line = () => `\n${"  ".repeat(depth)}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]|\s+/g, (part) => {
    if (part === "{" || part === "[") {
      depth += 1;
      return part + line();
    }
    if (part === "}" || part === "]") {
      depth = Math.max(0, depth - 1);
      return line() + part;
    }
    if (part === ",") return part + line();
    return part === ":" ? ": " : part.trim();
  });
}

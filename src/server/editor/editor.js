/**
 * @typedef {{kind: string, name: string | null, ofType?: TypeRef | null}} TypeRef
 * @typedef {{name: string, type?: TypeRef, args?: Field[]}} Field
 * @typedef {{name: string, fields: Field[] | null, inputFields: Field[] | null, enumValues: Field[] | null}} Type
 */

const INTROSPECTION = `{ __schema { types {
  name enumValues { name } inputFields { name type { ...Ref } } fields { name type { ...Ref } args { name type { ...Ref } } }
} } }
fragment Ref on __Type { kind name ofType { kind name ofType { kind name ofType { kind name } } } }`;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
function element(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

const token = element("token", HTMLInputElement);
const search = element("search", HTMLInputElement);
const query = element("query", HTMLTextAreaElement);
const variables = element("variables", HTMLTextAreaElement);
const schema = element("schema", HTMLElement);
const response = element("response", HTMLElement);
const statusLine = element("status", HTMLElement);
const runButton = element("run", HTMLButtonElement);

/** @type {Map<string, Type>} */
let types = new Map();

/**
 * Variables and responses are kept as text, because parsing them would round numbers that have many digits.
 * @param {string} text
 * @param {string} variablesJson
 * @returns {Promise<Response>}
 */
function post(text, variablesJson) {
  const headers = new Headers({ "content-type": "application/json" });
  if (token.value.trim()) headers.set("authorization", `Bearer ${token.value.trim()}`);
  const body = `{"query":${JSON.stringify(text)},"variables":${variablesJson}}`;
  return fetch(location.pathname, { method: "POST", headers, body });
}

/**
 * @param {string} json
 * @returns {string}
 */
function indent(json) {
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

/** @returns {Promise<void>} */
async function run() {
  if (runButton.disabled) return;
  runButton.disabled = true;
  statusLine.textContent = "running";
  const started = performance.now();
  try {
    const variablesJson = variables.value.trim() || "{}";
    JSON.parse(variablesJson);
    const answer = await post(query.value, variablesJson);
    response.textContent = indent(await answer.text());
    statusLine.textContent = `HTTP ${answer.status}, ${Math.round(performance.now() - started)} ms`;
  } catch (error) {
    statusLine.textContent = error instanceof SyntaxError ? "the variables are not JSON" : "no answer";
    response.textContent = String(error);
  }
  runButton.disabled = false;
}

/**
 * @param {TypeRef | null | undefined} type
 * @returns {string}
 */
function typeName(type) {
  if (type?.kind === "NON_NULL") return `${typeName(type.ofType)}!`;
  return type?.kind === "LIST" ? `[${typeName(type.ofType)}]` : (type?.name ?? "");
}

/**
 * @param {TypeRef | undefined} type
 * @returns {Field[]}
 */
function fieldsOf(type) {
  const named = types.get(typeName(type).replace(/\W/g, ""));
  return named?.fields ?? named?.inputFields ?? named?.enumValues ?? [];
}

/**
 * @param {string} tag
 * @param {(string | Node)[]} children
 * @returns {HTMLElement}
 */
function create(tag, ...children) {
  const created = document.createElement(tag);
  created.append(...children);
  return created;
}

/**
 * Renders one field of the schema. Its children are created when it is first opened, since types can be recursive.
 * @param {Field} field
 * @returns {HTMLElement}
 */
function fieldLine(field) {
  const parts = [...(field.args ?? []).map((it) => ({ ...it, name: `(${it.name})` })), ...fieldsOf(field.type)];
  const label = [field.name, create("span", ` ${typeName(field.type)}`)];
  const line = parts.length ? create("details", create("summary", ...label)) : create("div", ...label);
  line.className = "field";
  line.addEventListener("toggle", () => line.append(...parts.map(fieldLine)), { once: true });
  return line;
}

/** @returns {void} */
function showSchema() {
  schema.replaceChildren();
  for (const root of ["Query", "Mutation"]) {
    const fields = types.get(root)?.fields?.filter((it) => it.name.toLowerCase().includes(search.value.toLowerCase()));
    if (fields?.length) schema.append(create("h2", root), ...fields.map(fieldLine));
  }
}

/** @returns {void} */
function suggestQuery() {
  const table = types.get("Query")?.fields?.[0];
  const data = fieldsOf(table?.type).find((it) => it.name === "data");
  const columns = fieldsOf(data?.type).filter((it) => fieldsOf(it.type).length === 0);
  if (table && columns.length && !query.value) {
    query.value = `{\n  ${table.name}(limit: 10) {\n    total\n    data { ${columns.map((it) => it.name).join(" ")} }\n  }\n}\n`;
  }
}

/** @returns {Promise<void>} */
async function loadSchema() {
  sessionStorage.setItem("token", token.value);
  try {
    /** @type {{data?: {__schema: {types: Type[]}}, errors?: {message: string}[]}} */
    const answer = await (await post(INTROSPECTION, "{}")).json();
    if (!answer.data) throw new Error(token.value ? answer.errors?.[0]?.message : "Paste a token to see the schema.");
    types = new Map(answer.data.__schema.types.map((type) => [type.name, type]));
    showSchema();
    suggestQuery();
  } catch (error) {
    types = new Map();
    schema.replaceChildren(create("p", error instanceof Error ? error.message : String(error)));
  }
}

// A URL's fragment is never sent to a server, and so never logged. A link can therefore carry a token in it.
token.value = new URLSearchParams(location.hash.slice(1)).get("token") ?? sessionStorage.getItem("token") ?? "";
history.replaceState(null, "", location.pathname);
query.value = sessionStorage.getItem("query") ?? "";

token.addEventListener("change", loadSchema);
search.addEventListener("input", showSchema);
query.addEventListener("input", () => sessionStorage.setItem("query", query.value));
runButton.addEventListener("click", run);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) void run();
});
void loadSchema();

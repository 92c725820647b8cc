// The query editor's page: its inputs, which outlast a reload, and the running of an operation.

import { Completion } from "./completion.js";
import { create, element } from "./dom.js";
import { schemaTree } from "./explorer.js";
import { bareToken, indent, post } from "./request.js";
import { INTROSPECTION, firstQuery } from "./schema.js";
import { operationsIn } from "./syntax.js";

/** @import {Schema, Type} from "./schema.js" */

const token = element("token", HTMLInputElement);
const search = element("search", HTMLInputElement);
const query = element("query", HTMLTextAreaElement);
const variables = element("variables", HTMLTextAreaElement);
const operation = element("operation", HTMLSelectElement);
const explorer = element("schema", HTMLElement);
const response = element("response", HTMLElement);
const statusLine = element("status", HTMLElement);
const runButton = element("run", HTMLButtonElement);
const completion = new Completion(query, element("suggestions", HTMLElement));

/** @type {Schema} */
let schema = new Map();

/** @returns {Promise<void>} */
async function run() {
  if (runButton.disabled) return;
  runButton.disabled = true;
  statusLine.textContent = "running";
  const started = performance.now();
  try {
    const json = variables.value.trim() || "{}";
    JSON.parse(json);
    const operationName = operation.hidden ? undefined : operation.value;
    const answer = await post({ token: bareToken(token.value), query: query.value, variables: json, operationName });
    response.textContent = indent(await answer.text());
    statusLine.textContent = `HTTP ${answer.status}, ${Math.round(performance.now() - started)} ms`;
  } catch (error) {
    const isUnsent = error instanceof SyntaxError;
    statusLine.textContent = isUnsent ? "the variables are not JSON" : "no answer, so a mutation may have committed";
    response.textContent = String(error);
  }
  runButton.disabled = false;
}

/** Offers a choice if the document has several operations, and chooses the one at the cursor. */
function showOperations() {
  const operations = operationsIn(query.value);
  const atCursor = operations.findLast((it) => it.start <= query.selectionStart) ?? operations[0];
  operation.replaceChildren(...operations.map((it) => new Option(it.name, it.name, false, it === atCursor)));
  operation.hidden = operations.length < 2;
}

/** Moves the cursor to the chosen operation, so that the two agree when the text area gets the focus again. */
function goToOperation() {
  const start = operationsIn(query.value)[operation.selectedIndex]?.start ?? 0;
  query.setSelectionRange(start, start);
}

function showSchema() {
  if (schema.size) explorer.replaceChildren(...schemaTree(schema, search.value));
}

/**
 * @param {string} bearer
 * @returns {Promise<Schema>}
 */
async function fetchSchema(bearer) {
  const reply = await post({ token: bearer, query: INTROSPECTION });
  if (reply.status === 401 && !bearer) throw new Error("Paste a token to see the schema.");
  /** @type {{data?: {__schema: {types: Type[]}}, errors?: {message: string}[]}} */
  const answer = await reply.json();
  if (!answer.data) throw new Error(answer.errors?.[0]?.message);
  return new Map(answer.data.__schema.types.map((type) => [type.name, type]));
}

/** @returns {Promise<void>} */
async function loadSchema() {
  const bearer = bareToken(token.value);
  const loaded = await fetchSchema(bearer).catch((error) => String(error instanceof Error ? error.message : error));
  // The answer for an earlier token can arrive last.
  if (bearer !== bareToken(token.value)) return;
  schema = typeof loaded === "string" ? new Map() : loaded;
  completion.schema = schema;
  if (typeof loaded === "string") explorer.replaceChildren(create("p", loaded));
  showSchema();
  query.value ||= firstQuery(schema);
}

// A URL's fragment is never sent to a server, and so never logged. A link can therefore carry a token in it.
const linkedToken = new URLSearchParams(location.hash.slice(1)).get("token");
if (linkedToken !== null) sessionStorage.setItem(token.id, linkedToken);
history.replaceState(null, "", location.pathname);

for (const input of [token, query, variables]) {
  input.value = sessionStorage.getItem(input.id) ?? "";
  input.addEventListener("input", () => sessionStorage.setItem(input.id, input.value));
}
// A reload must not choose a later operation, which may be a mutation.
query.setSelectionRange(0, 0);

token.addEventListener("change", loadSchema);
search.addEventListener("input", showSchema);
operation.addEventListener("change", goToOperation);
for (const event of ["input", "click", "keydown", "keyup"]) query.addEventListener(event, showOperations);
// A quick mutation ends before the second click of a double click, or before a held key repeats.
runButton.addEventListener("click", (event) => event.detail > 1 || run());
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    if (!event.repeat) void run();
  } else if (event.repeat && event.target === runButton) {
    event.preventDefault();
  }
});
showOperations();
void loadSchema();

// Calls the server's console API. This is the only module that fetches.

/**
 * @typedef {number | { rawJSON: string }} Exact A number that keeps every digit, even beyond a double's precision.
 * @typedef {{ deployment: ?string, user: ?string, tenant: ?string, page_rows: number, request_millis: number,
 *   delivery: ?import("./delivery.js").Choices, sets: ?import("./set-model.js").Choices }} Session
 */

/**
 * What a page is given.
 * @typedef {object} Visit
 * @property {Session} session
 * @property {Record<string, string>} query The query in the URL's fragment.
 * @property {AbortSignal} signal Aborts when the user leaves the page, or it is rendered again.
 * @property {() => Promise<void>} refresh Renders the page that is open again.
 */

const TOKEN = "afterword-console-token";
/** How much longer than the server's `request-time` a call waits, so that the server's own timeout comes first. */
const GRACE_MILLIS = 5000;
const { rawJSON } = /** @type {JSON & { rawJSON: (text: string) => Exact }} */ (JSON);

let requestMillis = 0;
/** @type {(error: CallError) => void} */
let onUnauthenticated = () => {};

export class CallError extends Error {
  /**
   * @param {string} code One of the API's error codes, or `NO_ANSWER`.
   * @param {string} message
   * @param {boolean} [isInDoubt] The server may have carried the call out all the same.
   */
  constructor(code, message, isInDoubt = false) {
    super(message);
    this.code = code;
    this.isInDoubt = isInDoubt;
  }
}

export const noAnswer = (message = "Afterword does not answer") => new CallError("NO_ANSWER", message, true);

/** @param {unknown} error @param {...string} codes */
export const hasCode = (error, ...codes) => error instanceof CallError && codes.includes(error.code);

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  /** @param {string} text */
  set: (text) => sessionStorage.setItem(TOKEN, text.trim().replace(/^bearer\s+/i, "")),
  forget: () => sessionStorage.removeItem(TOKEN),
  /** Sets what happens when the server refuses the token of any call. @param {typeof onUnauthenticated} handler */
  whenRefused: (handler) => void (onUnauthenticated = handler),
};

/** @param {string} digits */
export function exact(digits) {
  if (!/^-?(0|[1-9]\d*)$/.test(digits)) throw new CallError("BAD_INPUT", "this address names no event");
  return rawJSON(digits);
}

/** @param {string} _ @param {unknown} value @param {{ source: string }} [context] */
function keepDigits(_, value, context) {
  return typeof value === "number" && context && String(value) !== context.source ? rawJSON(context.source) : value;
}

/** @param {string} name @param {object} input @param {AbortSignal} signal */
async function post(name, input, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  const bearer = token.get();
  if (bearer) headers.set("authorization", `Bearer ${encodeURIComponent(bearer)}`);
  const response = await fetch(`console/api/${name}`, { method: "POST", headers, body: JSON.stringify(input), signal });
  const isJson = response.headers.get("content-type") === "application/json";
  return { status: response.status, answer: isJson ? JSON.parse(await response.text(), keepDigits) : undefined };
}

/**
 * Rejects with a `CallError`, or with the signal's reason. A call that changes something goes through `act`.
 * @param {string} name @param {object} [input] @param {AbortSignal} [signal] @returns {Promise<any>}
 */
export async function call(name, input = {}, signal) {
  const timeout = AbortSignal.timeout(requestMillis + GRACE_MILLIS);
  const { status, answer } = await post(name, input, AbortSignal.any(signal ? [signal, timeout] : [timeout])).catch(
    () => {
      signal?.throwIfAborted();
      throw noAnswer();
    },
  );
  if (status === 200 && answer !== undefined) return answer;
  if (typeof answer?.code !== "string") throw noAnswer(`something other than Afterword answered, with HTTP ${status}`);
  const error = new CallError(answer.code, answer.message, answer.is_in_doubt);
  if (error.code === "UNAUTHENTICATED") onUnauthenticated(error);
  throw error;
}

/** The server answers this call without its database. @param {AbortSignal} [signal] */
export async function loadSession(signal) {
  /** @type {Session} */
  const session = await call("session", {}, signal);
  requestMillis = session.request_millis;
  return session;
}

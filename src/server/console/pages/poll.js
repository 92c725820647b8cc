// Keeps a page up to date, and tells it when that fails.

import { loadSession, noAnswer } from "./api.js";

const PAUSE_MILLIS = 2000;
const MAX_PAUSE_MILLIS = 60_000;
/** The pause is this many times as long as an answer takes, which bounds the load of an expensive call. */
const PAUSE_FACTOR = 10;
/** An answer is overdue once it has taken this much longer than the earlier ones. */
const OVERDUE_MILLIS = 4000;

/** The error of each running poll whose last load has failed or is overdue. @type {Map<object, unknown>} */
const failures = new Map();
const staleness = new EventTarget();

/** Resolves after the time, or as soon as the tab is shown. @param {number} millis @returns {Promise<void>} */
export function pause(millis) {
  return new Promise((resolve) => {
    const finish = () => {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", finish);
      resolve();
    };
    const timer = setTimeout(finish, millis);
    if (document.hidden) document.addEventListener("visibilitychange", finish);
  });
}

/**
 * Tells the listener why the page may be out of date, whenever that changes: a load has failed, or is overdue.
 * @param {(error: unknown) => void} listener Gets `undefined` once every poll is answered again.
 * @param {AbortSignal} [signal]
 */
export function watchStaleness(listener, signal) {
  staleness.addEventListener("change", () => listener(failures.values().next().value), { signal });
}

/**
 * Loads and shows an answer, and then repeats that in the background while the tab is visible. Resolves to the first
 * answer, and rejects only if the first load fails.
 * @template T
 * @param {object} options
 * @param {AbortSignal} options.signal Ends the polling.
 * @param {() => Promise<T>} options.load
 * @param {(answer: T) => void} [options.show] Gets the first answer, and each that differs from the one before.
 * @param {number} [options.maxPause]
 */
export async function poll({ signal, load, show, maxPause = MAX_PAUSE_MILLIS }) {
  let shownJson = "";
  /** How long the last two answers took. The shorter counts, so that one slow answer does not delay the next. */
  let took = [0, 0];
  const update = async () => {
    const started = performance.now();
    const answer = await load();
    signal.throwIfAborted();
    took = [took[1], performance.now() - started];
    const json = JSON.stringify(answer);
    if (json !== shownJson) show?.(answer);
    shownJson = json;
    return answer;
  };
  const setFailure = (/** @type {unknown} */ error) => {
    if (error && !signal.aborted) failures.set(update, error);
    else if (!failures.delete(update)) return;
    staleness.dispatchEvent(new Event("change"));
  };
  const repeat = async () => {
    for (;;) {
      await pause(Math.min(Math.max(PAUSE_MILLIS, Math.min(...took) * PAUSE_FACTOR), maxPause));
      if (signal.aborted) return;
      if (document.hidden) continue;
      const overdue = setTimeout(() => setFailure(noAnswer()), Math.min(...took, maxPause) + OVERDUE_MILLIS);
      await update().then(() => setFailure(null), setFailure);
      clearTimeout(overdue);
    }
  };
  const first = await update();
  signal.addEventListener("abort", () => setFailure(null));
  repeat();
  return first;
}

/**
 * Polls the session, so that every page learns within seconds of a silent server or an expired token.
 * @param {AbortSignal} signal
 */
export const watchSession = (signal) => poll({ signal, load: () => loadSession(signal), maxPause: PAUSE_MILLIS });

/**
 * Makes `old` look like `fresh`, and replaces only the nodes that differ, which keeps the focus and selected text. A
 * node that stays keeps its listeners, so use this only where those do not depend on the answer.
 * @param {Node} old @param {Node} fresh
 */
export function patch(old, fresh) {
  if (!old.cloneNode().isEqualNode(fresh.cloneNode()) || old.childNodes.length !== fresh.childNodes.length) {
    old.parentNode?.replaceChild(fresh, old);
  } else {
    [...fresh.childNodes].forEach((child, at) => patch(old.childNodes[at], child));
  }
}

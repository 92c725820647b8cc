// Keeps a page up to date, and tells it when that fails.

import { loadSession, noAnswer } from "./api.js";

const PAUSE_MILLIS = 2000;
const MAX_PAUSE_MILLIS = 60_000;
/** The pause is this many times as long as the last answer took, which bounds the load of an expensive call. */
const PAUSE_FACTOR = 10;
/** An answer is overdue once it has taken this much longer than the last one. */
const OVERDUE_MILLIS = 4000;

/** The `showStale` of each running poll. @type {Set<(error: unknown) => void>} */
const polls = new Set();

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
 * Loads and shows an answer, and then repeats that in the background while the tab is visible. Rejects only if the
 * first load fails.
 * @template T
 * @param {object} options
 * @param {AbortSignal} options.signal Ends the polling.
 * @param {() => Promise<T>} options.load
 * @param {(answer: T) => void} options.show Gets the first answer, each that differs, and the first after `showStale`.
 * @param {(error: unknown) => void} [options.showStale] What is shown may no longer be true: a load has failed or is
 *   overdue, or the server has stopped answering.
 * @param {number} [options.maxPause]
 */
export async function poll({ signal, load, show, showStale, maxPause = MAX_PAUSE_MILLIS }) {
  /** The answer that is shown, as JSON, unless it is stale. @type {?string} */
  let shown = null;
  let took = 0;
  const update = async () => {
    const started = performance.now();
    const answer = await load();
    signal.throwIfAborted();
    took = performance.now() - started;
    const json = JSON.stringify(answer);
    if (json !== shown) show(answer);
    shown = json;
  };
  const markStale = (/** @type {unknown} */ error) => {
    shown = null;
    if (!signal.aborted) showStale?.(error);
  };
  const repeat = async () => {
    polls.add(markStale);
    for (;;) {
      await pause(Math.min(Math.max(PAUSE_MILLIS, took * PAUSE_FACTOR), maxPause));
      if (signal.aborted) break;
      if (document.hidden) continue;
      const overdue = setTimeout(() => markStale(noAnswer()), Math.min(took, maxPause) + OVERDUE_MILLIS);
      await update().catch(markStale);
      clearTimeout(overdue);
    }
    polls.delete(markStale);
  };
  await update();
  repeat();
}

/**
 * Polls the session, so that every page learns within seconds of a silent server or an expired token.
 * @param {AbortSignal} signal
 * @param {(error: unknown) => void} report Gets the reason for the silence, or `null` when the server answers.
 */
export async function watchServer(signal, report) {
  /** @type {unknown} */
  let reported = null;
  const showStale = (/** @type {unknown} */ error) => {
    // This poll is among `polls`, and gets the error back.
    if (error === reported) return;
    report((reported = error));
    for (const markStale of polls) markStale(error);
  };
  /** @type {import("./api.js").Session[]} */
  const latest = [];
  const show = (/** @type {import("./api.js").Session} */ session) => {
    latest[0] = session;
    report(null);
  };
  await poll({ signal, load: () => loadSession(signal), show, showStale, maxPause: PAUSE_MILLIS });
  return latest[0];
}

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

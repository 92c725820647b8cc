// How a page changes something: it asks with `confirm`, and sends with `act`, within `perform`.

import { CallError, call, hasCode, loadSession } from "./api.js";
import { h, toast } from "./dom.js";
import { pause } from "./poll.js";
import { sentence } from "./words.js";

/**
 * @import { Visit } from "./api.js"
 * @import { Child } from "./dom.js"
 * @typedef {{ tone: import("./words.js").Tone, text: Child }} Outcome
 */

const CHECK_PAUSE_MILLIS = 1000;
/** An action may still be running when its answer is lost, so a check that finds no effect is repeated. */
const CHECKS = 4;
const MAX_CHECK_MILLIS = 120_000;

/** Opens a modal dialog, which is removed when it closes. @param {string} title @param {...(Child | Child[])} children */
function openDialog(title, ...children) {
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, h("h2", {}, title), ...children);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Asks the user to confirm an irreversible action.
 * @param {object} options
 * @param {string} options.question
 * @param {Child[]} options.details
 * @param {string} [options.verb] Without it, the action cannot work, and the dialog only says why.
 * @param {boolean} [options.isDangerous]
 * @param {string} [options.consent] The label of a box that the user has to tick first.
 * @returns {Promise<boolean>}
 */
export function confirm({ question, details, verb, isDangerous, consent }) {
  const style = isDangerous ? "solid danger" : "solid primary";
  const cancel = h(
    "button",
    { type: "button", autofocus: true, onclick: () => dialog.close() },
    verb ? "Cancel" : "Close",
  );
  const agree = h(
    "button",
    { type: "button", class: style, disabled: !!consent, onclick: () => dialog.close("yes") },
    verb,
  );
  const box = h("input", { type: "checkbox", onchange: () => agree.toggleAttribute("disabled") });
  const tick = consent && h("label", { class: "check" }, box, consent);
  /** @type {HTMLDialogElement} */
  const dialog = openDialog(question, details, tick, h("div", { class: "actions" }, cancel, verb && agree));
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes")));
}

/**
 * Does the work for each item in turn. With several items, a dialog shows how far it has got.
 * @template T, R
 * @param {string} title @param {T[]} items @param {(item: T) => Promise<R>} work
 */
export async function withProgress(title, items, work) {
  const [bar, status] = [h("progress", { max: `${items.length}` }), h("p", { class: "muted" })];
  const dialog = items.length > 1 ? openDialog(`${title}…`, bar, status) : null;
  const results = [];
  try {
    for (const item of items) {
      bar.value = results.length;
      status.textContent = `${results.length} of ${items.length}`;
      results.push(await work(item));
    }
  } finally {
    dialog?.close();
  }
  return results;
}

/**
 * Sends a call that changes something, once. If its answer is lost, this says so, and checks when the server answers
 * again. Unless the check finds the effect, it rejects with the code `OUTCOME_UNKNOWN`.
 * @param {string} name @param {object} input
 * @param {() => Promise<unknown>} [check] Reads the action's effect, and returns what stands in for the answer.
 * @returns {Promise<any>}
 */
export async function act(name, input, check) {
  try {
    return await call(name, input);
  } catch (error) {
    if (!(error instanceof CallError && error.isInDoubt)) throw error;
  }
  const checking = toast("Outcome unknown: the answer was lost. Checking…", "warn");
  const deadline = performance.now() + MAX_CHECK_MILLIS;
  let checks = 0;
  try {
    while (checks < (check ? CHECKS : 1) && performance.now() < deadline) {
      await pause(CHECK_PAUSE_MILLIS);
      try {
        const found = await (check ? check() : loadSession().then(() => undefined));
        if (found !== undefined) return found;
        checks += 1;
      } catch (error) {
        if (hasCode(error, "UNAUTHENTICATED")) throw error;
      }
    }
  } finally {
    checking.remove();
  }
  const finding = checks === 0 ? "it could not be checked" : check ? "it has had no effect so far" : "see the page";
  throw new CallError("OUTCOME_UNKNOWN", `outcome unknown: the answer was lost, and ${finding}`);
}

/** @param {unknown} error @returns {Outcome} */
export function failure(error) {
  return { tone: hasCode(error, "OUTCOME_UNKNOWN") ? "warn" : "bad", text: sentence(error) };
}

/**
 * Runs confirmed work, renders the page again whatever came of it, and reports the outcome.
 * @param {Pick<Visit, "refresh">} visit @param {() => Promise<Outcome>} work
 */
export async function perform({ refresh }, work) {
  const { tone, text } = await work().catch(failure);
  await refresh();
  toast(text, tone);
}

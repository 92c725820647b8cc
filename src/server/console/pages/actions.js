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

/**
 * Asks the user to confirm an irreversible action.
 * @param {{ question: string, details: Child[], verb: string, isDangerous?: boolean }} options
 * @returns {Promise<boolean>}
 */
export function confirm({ question, details, verb, isDangerous }) {
  const style = isDangerous ? "solid danger" : "solid primary";
  const cancel = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel");
  const agree = h("button", { type: "button", class: style, onclick: () => dialog.close("yes") }, verb);
  const buttons = h("div", { class: "actions" }, cancel, agree);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": question }, h("h2", {}, question), details, buttons);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/**
 * Sends a call that changes something, once. If its answer is lost, this says so, and checks when the server answers
 * again. Unless the check finds the effect, it rejects with the code `OUTCOME_UNKNOWN`.
 * @template T
 * @param {string} name @param {object} input
 * @param {() => Promise<T | undefined>} [check] Reads the action's effect, and returns what stands in for the answer.
 * @returns {Promise<T>}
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

// The entry point: routes the URL's fragment to a page, and keeps the frame around it.

import { hasCode, token } from "./api.js";
import { deadLetters } from "./dead.js";
import { address, button, empty, h, keepTimesCounting, link, notice, prose } from "./dom.js";
import { event, timeline } from "./event.js";
import { events } from "./events.js";
import { overview } from "./overview.js";
import { watchSession, watchStaleness } from "./poll.js";
import { review } from "./review.js";
import { account, signInForm, takeTokenFromAddress } from "./session.js";
import { changeSet } from "./set.js";
import { changeSets } from "./sets.js";
import { sentence } from "./words.js";

/** @import { Session, Visit } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {{ title: string, isDelivery: boolean, pages: Record<string, (visit: Visit) => Promise<Child[]>> }} Section */

/** A section's link in the navigation opens its first page. @type {Section[]} */
const SECTIONS = [
  { title: "Overview", isDelivery: true, pages: { overview } },
  { title: "Events", isDelivery: true, pages: { events, event, timeline } },
  { title: "Dead letters", isDelivery: true, pages: { dead: deadLetters } },
  { title: "Change sets", isDelivery: false, pages: { sets: changeSets, set: changeSet } },
  { title: "Review queue", isDelivery: false, pages: { review } },
];

const [main, nav, user, banner, toasts] = ["main", "nav", ".account", ".banner", ".toasts"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);
let current = new AbortController();
let isSignedOut = false;

/** @param {Session} session @param {Section} [open] */
function frame(session, open) {
  const entry = (/** @type {Section} */ section) =>
    h("a", { href: address(Object.keys(section.pages)[0]), "aria-current": section === open && "page" }, section.title);
  nav.replaceChildren(...SECTIONS.filter((it) => session.delivery || !it.isDelivery).map(entry));
  user.replaceChildren(...account(session));
  document.title = [open?.title, "Afterword"].filter(Boolean).join(" · ");
}

/** @param {unknown} error */
function showStaleness(error) {
  banner.replaceChildren(...(error ? [notice("bad", `${sentence(error)} This page may be out of date.`)] : []));
}

/** @param {string} path @param {Omit<Visit, "session">} visit @returns {Promise<Child[]>} */
async function page(path, visit) {
  const session = await watchSession(visit.signal);
  const name = path || (session.delivery ? "overview" : "review");
  const section = SECTIONS.find((it) => Object.hasOwn(it.pages, name));
  frame(session, section);
  if (!section) return [empty("There is no such page", link("", {}, "Go to the start"))];
  if (!section.isDelivery && !session.sets) {
    const how = "Give a table `deferrable: enabled` in the rules, and its writes can be undone or reviewed.";
    return [empty("No table has change sets", prose(how))];
  }
  return section.pages[name]({ ...visit, session });
}

/** @param {unknown} error */
function failedPage(error) {
  if (hasCode(error, "ACCESS_DENIED")) return empty("You cannot see this page", sentence(error));
  if (hasCode(error, "NOT_FOUND")) return empty("Not found", sentence(error));
  const card = empty("This page could not be loaded", sentence(error));
  card.append(button("Try again", show));
  return card;
}

/** @param {Child[]} children */
function fillMain(children) {
  main.replaceChildren(...children.map((child) => child || ""));
  main.ariaBusy = null;
  /** @type {?HTMLElement} */ (main.querySelector("h1[tabindex], input"))?.focus({ preventScroll: true });
}

async function show() {
  if (isSignedOut) return;
  current.abort();
  const { signal } = (current = new AbortController());
  const [, path, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  main.ariaBusy = "true";
  const query = Object.fromEntries(new URLSearchParams(search));
  const children = await page(path, { query, signal, refresh: show }).catch((error) => [failedPage(error)]);
  if (!signal.aborted) fillMain(children);
}

/** Replaces all that the user was shown with the sign-in form. @param {unknown} error */
function showSignIn(error) {
  if (isSignedOut) return;
  isSignedOut = true;
  current.abort();
  document.querySelector("dialog")?.close();
  for (const part of [nav, user, banner, toasts]) part.remove();
  document.title = "Afterword";
  fillMain([signInForm(token.get() && sentence(error))]);
  token.forget();
}

/** How far each history entry was scrolled, by the number in its state. @type {Map<number, number>} */
const scrolled = new Map();

/** Returns the number of the present history entry, and gives a new entry one. @returns {number} */
function historyEntry() {
  if (history.state === null) history.replaceState(Math.random(), "");
  return history.state;
}

takeTokenFromAddress();
let entry = historyEntry();
history.scrollRestoration = "manual";
addEventListener("hashchange", async () => {
  if (takeTokenFromAddress()) {
    document.body.replaceChildren();
    return location.reload();
  }
  document.querySelector("dialog")?.close();
  scrolled.set(entry, scrollY);
  entry = historyEntry();
  await show();
  scrollTo(0, scrolled.get(entry) ?? 0);
});
token.whenRefused(showSignIn);
watchStaleness(showStaleness);
keepTimesCounting();
show();

// The entry point: signs the user in, and routes the URL's fragment to a page.

import { Refusal, call, token } from "./api.js";
import { deadLetters } from "./dead.js";
import { address, button, code, empty, h, keepTimesCounting, link, muted, notice } from "./dom.js";
import { event, timeline } from "./event.js";
import { events } from "./events.js";
import { overview } from "./overview.js";
import { review } from "./review.js";
import { changeSet, changeSets } from "./sets.js";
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

const [main, nav, account] = ["main", "nav", ".account"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);
let current = new AbortController();

/** @param {?Session} session @param {Section} [open] */
function frame(session, open) {
  const entry = (/** @type {Section} */ section) =>
    h("a", { href: address(Object.keys(section.pages)[0]), "aria-current": section === open && "page" }, section.title);
  nav.replaceChildren(...SECTIONS.filter((it) => session && (session.delivery || !it.isDelivery)).map(entry));
  const signOut = () => {
    token.forget();
    return show();
  };
  const where = [session?.tenant, session?.deployment].filter(Boolean).join(" · ");
  const who = session && h("div", {}, h("strong", {}, session.user ?? "Anonymous"), muted(where));
  account.replaceChildren(who ?? "", session && token.get() ? button("Sign out", signOut, "quiet") : "");
  document.title = [open?.title, "Afterword"].filter(Boolean).join(" · ");
}

/** @param {?string} refusal */
function signIn(refusal) {
  const field = h("input", { type: "password", name: "token", required: true, autocomplete: "off" });
  const onsubmit = (/** @type {SubmitEvent} */ submission) => {
    submission.preventDefault();
    token.set(field.value);
    show();
  };
  return h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" }, "Paste the token that you use for the API. It is kept until you close this tab."),
    refusal && h("div", { role: "alert" }, notice("bad", refusal)),
    h("label", {}, "Token", field),
    h("button", { class: "solid primary" }, "Sign in"),
    h("p", { class: "muted" }, "To make one: ", code("afterword token --sub you --role operator")),
  );
}

/** @param {string} path @param {Omit<Visit, "session">} visit @returns {Promise<Child[]>} */
async function page(path, visit) {
  /** @type {Session} */
  const session = await call("session", {}, visit.signal);
  const name = path || (session.delivery ? "overview" : "review");
  const section = SECTIONS.find((it) => Object.hasOwn(it.pages, name));
  frame(session, section);
  if (!section) return [empty("There is no such page", link("", {}, "Go to the start"))];
  if (!section.isDelivery && !session.has_sets) {
    const how = [
      "Give a table ",
      code("deferrable: enabled"),
      " in the rules, and its writes can be undone or reviewed.",
    ];
    return [empty("No table has change sets", how)];
  }
  return section.pages[name]({ ...visit, session });
}

/** @param {unknown} error */
function failure(error) {
  const reason = error instanceof Refusal ? error.code : "";
  if (reason === "UNAUTHENTICATED") {
    const refusal = token.get() && sentence(error);
    token.forget();
    frame(null);
    return signIn(refusal);
  }
  /** @type {Record<string, string>} */
  const titles = { ACCESS_DENIED: "You cannot see this page", NOT_FOUND: "Not found" };
  const card = empty(titles[reason] ?? "This page could not be loaded", sentence(error));
  if (!titles[reason]) card.append(button("Try again", show));
  return card;
}

async function show() {
  current.abort();
  const { signal } = (current = new AbortController());
  if (location.hash.startsWith("#token=")) {
    token.set(location.hash.slice("#token=".length));
    history.replaceState(null, "", address(""));
  }
  const [, path, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  main.ariaBusy = "true";
  const query = Object.fromEntries(new URLSearchParams(search));
  const children = await page(path, { query, signal, refresh: show }).catch((error) => [
    !signal.aborted && failure(error),
  ]);
  if (signal.aborted) return;
  main.replaceChildren(...children.map((child) => child || ""));
  main.ariaBusy = null;
  /** @type {?HTMLElement} */ (main.querySelector("h1[tabindex], input"))?.focus({ preventScroll: true });
}

addEventListener("hashchange", async () => {
  document.querySelector("dialog")?.close();
  await show();
  scrollTo(0, 0);
});
keepTimesCounting();
show();

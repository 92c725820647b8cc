// Signing in and out. Each loads the document again, so that nothing of one user's is left for the next.

import { token } from "./api.js";
import { address, button, code, h, muted, notice } from "./dom.js";

/** @param {?string} refusal Why the last token was refused. */
export function signInForm(refusal) {
  const field = h("input", { type: "password", name: "token", required: true, autocomplete: "off" });
  const onsubmit = (/** @type {SubmitEvent} */ submission) => {
    submission.preventDefault();
    token.set(field.value);
    form.remove();
    location.reload();
  };
  const form = h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" }, "Paste the token that you use for the API. It is kept until you close this tab."),
    refusal && h("div", { role: "alert" }, notice("bad", refusal)),
    h("label", {}, "Token", field),
    h("button", { class: "solid primary" }, "Sign in"),
    h("p", { class: "muted" }, "To make one: ", code("afterword token --sub you --role operator")),
  );
  return form;
}

/** Moves a token from a `#token=` address into the tab's storage, and returns whether there was one. */
export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return false;
  token.set(location.hash.slice("#token=".length));
  history.replaceState(null, "", address(""));
  return true;
}

function signOut() {
  token.forget();
  history.replaceState(null, "", address(""));
  location.reload();
}

/** Renders who is signed in. @param {import("./api.js").Session} session */
export function account({ user, tenant, deployment }) {
  const where = [tenant, deployment].filter(Boolean).join(" · ");
  const who = h("div", {}, h("strong", {}, user ?? "Anonymous"), muted(where));
  return token.get() ? [who, button("Sign out", signOut, "quiet")] : [who];
}

// Lets the user select items of a list, and act on them together.

import { button, h } from "./dom.js";

/** A group of checkboxes, with a bar of actions that apply to the checked items. @template T */
export class Selection {
  /** @type {Map<HTMLInputElement, T>} */
  #boxes = new Map();
  /** @type {HTMLInputElement} */
  #all = h("input", { type: "checkbox", onchange: () => this.check(() => this.#all.checked) });
  #label = h("span");

  /** @param {[string, (chosen: T[]) => unknown, string][]} actions Each is a label, a handler and a CSS class. */
  constructor(actions) {
    this.buttons = actions.map(([label, action, style]) => button(label, () => action(this.chosen()), style));
    const all = h("label", { class: "check" }, this.#all, this.#label);
    this.bar = h("div", { class: "bar" }, all, h("div", { class: "actions" }, this.buttons));
    this.#update();
  }

  /** @param {T} item @param {string} name */
  box(item, name) {
    const box = h("input", { type: "checkbox", "aria-label": `Select ${name}`, onchange: () => this.#update() });
    this.#boxes.set(box, item);
    this.#update();
    return box;
  }

  /** Withdraws an item that can no longer be acted on. @param {HTMLInputElement} box */
  remove(box) {
    box.remove();
    this.#boxes.delete(box);
    this.#update();
  }

  chosen() {
    return [...this.#boxes].filter(([box]) => box.checked).map(([, item]) => item);
  }

  /** @param {(item: T) => boolean} isChosen */
  check(isChosen) {
    for (const [box, item] of this.#boxes) box.checked = isChosen(item);
    this.#update();
  }

  #update() {
    const chosen = this.chosen().length;
    this.#all.checked = chosen > 0 && chosen === this.#boxes.size;
    this.#all.indeterminate = chosen > 0 && !this.#all.checked;
    this.#label.textContent = chosen > 0 ? `${chosen} selected` : "Select all";
    for (const each of this.buttons) each.disabled = chosen === 0;
  }
}

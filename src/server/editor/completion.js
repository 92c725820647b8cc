// Shows suggestions in a list at the cursor of a text area, and inserts the chosen one.

import { create } from "./dom.js";
import { typeText } from "./schema.js";
import { suggest } from "./suggestions.js";

/** @import {Field, Schema} from "./schema.js" */

const MAX_SHOWN = 100;

export class Completion {
  /** @type {Schema} */
  schema = new Map();
  /** @type {Field[]} */
  #suggestions = [];
  #typed = "";
  #chosen = 0;
  #input;
  #list;

  /**
   * @param {HTMLTextAreaElement} input
   * @param {HTMLElement} list
   */
  constructor(input, list) {
    this.#input = input;
    this.#list = list;
    input.addEventListener("input", (event) => {
      const key = event instanceof InputEvent && event.inputType === "insertText" ? event.data : null;
      const isCorrection = event instanceof InputEvent && event.inputType === "deleteContentBackward";
      if (/^[\w$@]$/.test(key ?? "") || (isCorrection && !list.hidden && this.#typed.length > 1)) this.#open();
      else this.#close();
    });
    input.addEventListener("keydown", (event) => {
      if (!event.isComposing && this.#handleKey(event)) event.preventDefault();
    });
    input.addEventListener("blur", () => this.#close());
    input.addEventListener("pointerdown", () => this.#close());
    input.addEventListener("scroll", () => list.hidden || this.#place());
    // A click in the list must not take the focus from the text area, which would close the list first.
    list.addEventListener("mousedown", (event) => event.preventDefault());
  }

  /**
   * @param {KeyboardEvent} event
   * @returns {boolean} Whether the key was used.
   */
  #handleKey({ key, ctrlKey, metaKey, shiftKey }) {
    if (key === " " && ctrlKey) {
      this.#open();
      return true;
    }
    if (this.#list.hidden) return false;
    const count = this.#suggestions.length;
    if (key === "ArrowDown" || key === "ArrowUp") {
      this.#choose((this.#chosen + (key === "ArrowDown" ? 1 : count - 1)) % count);
      return true;
    }
    const isComplete = this.#suggestions[this.#chosen]?.name === this.#typed;
    if ((key === "Enter" || key === "Tab") && !ctrlKey && !metaKey && !shiftKey && !isComplete) {
      this.#insert(this.#chosen);
      return true;
    }
    if (["Escape", "Enter", "ArrowLeft", "ArrowRight", "Home", "End", "PageUp", "PageDown"].includes(key))
      this.#close();
    return false;
  }

  #open() {
    const { typed, suggestions } = suggest(this.schema, this.#input.value, this.#input.selectionEnd);
    if (suggestions.every((it) => it.name === typed)) return this.#close();
    this.#typed = typed;
    this.#suggestions = suggestions.slice(0, MAX_SHOWN);
    const options = this.#suggestions.map((field, index) => {
      const option = create("li", field.name, create("span", typeText(field.type)));
      option.id = `suggestion-${index}`;
      option.setAttribute("role", "option");
      option.addEventListener("click", () => this.#insert(index));
      return option;
    });
    this.#list.replaceChildren(...options);
    this.#list.hidden = false;
    this.#place();
    this.#choose(0);
  }

  #close() {
    this.#list.hidden = true;
    this.#input.removeAttribute("aria-activedescendant");
  }

  /** @param {number} index */
  #choose(index) {
    this.#chosen = index;
    for (const [at, option] of [...this.#list.children].entries()) {
      option.setAttribute("aria-selected", String(at === index));
    }
    this.#list.children[index]?.scrollIntoView({ block: "nearest" });
    this.#input.setAttribute("aria-activedescendant", `suggestion-${index}`);
  }

  /** @param {number} index */
  #insert(index) {
    const { value, selectionEnd } = this.#input;
    const rest = this.#typed ? value.slice(selectionEnd).search(/\W|$/) : 0;
    this.#input.setSelectionRange(selectionEnd - this.#typed.length, selectionEnd + rest);
    // Unlike `setRangeText`, this keeps the undo history.
    document.execCommand("insertText", false, this.#suggestions[index]?.name);
    this.#close();
  }

  /** A text area does not tell where its cursor is drawn, so this measures a copy of the text before the word. */
  #place() {
    const input = this.#input;
    const word = create("span", "x");
    const copy = create("pre", input.value.slice(0, input.selectionEnd - this.#typed.length), word);
    copy.className = "measured";
    document.body.append(copy);
    const area = input.getBoundingClientRect();
    const { left, top, height } = word.getBoundingClientRect();
    copy.remove();
    const x = Math.min(area.left + left - input.scrollLeft, innerWidth - this.#list.offsetWidth);
    const y = area.top + top - input.scrollTop;
    const fitsBelow = y + height + this.#list.offsetHeight <= innerHeight;
    this.#list.style.left = `${Math.max(0, x)}px`;
    this.#list.style.top = `${fitsBelow ? y + height : y - this.#list.offsetHeight}px`;
  }
}

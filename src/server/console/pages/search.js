// The stepwise search that fills every list of events, and keeps it up to date.

import { call } from "./api.js";
import { button, h } from "./dom.js";
import { poll } from "./poll.js";
import { count, plain, sentence } from "./words.js";

/**
 * @import { Entry, Found } from "./delivery.js"
 * @typedef {{ first: Found, restarts: boolean, asked: string[], fresh: Entry[] }} Reloaded
 */

/** A search with fewer than `MIN_RESULTS` matches continues automatically until it has scanned this many events. */
const MAX_SCAN = 1_000_000;
const MIN_RESULTS = 25;
/** The server's limits: the events in one step, and the rows that one call may name. */
const [STEP_RESULTS, MAX_ROWS] = [50, 1000];

/** @param {Entry} event */
const identity = ({ capture, row }) => `${capture} ${plain(row)}`;

export class Search {
  /** Newest first. @type {Map<string, Entry>} */
  #events = new Map();
  /** Where the next step starts, or `null` after the last. @type {Found["next"]} */
  next = null;
  /** @type {Found["hint"]} */
  hint = null;
  /** @type {Found["newest"]} */
  #newest = {};
  #scanned = 0;
  #steps = 0;
  #status = h("span", { class: "muted", role: "status" });
  #more = button("Look further back", () => this.#scan(0, MAX_SCAN));
  /** Runs the later steps. */
  footer = h("div", { class: "bar footer" }, this.#status, this.#more);

  /**
   * @param {string} name @param {object} input @param {AbortSignal} signal
   * @param {(events: Entry[]) => void} show Gets all that has been found, whenever that changes.
   */
  constructor(name, input, signal, show) {
    /** @type {(more?: object) => Promise<Found>} */
    this.ask = (more) => call(name, { ...input, ...more }, signal);
    this.signal = signal;
    this.show = show;
  }

  /** Resolves once the first step is shown. @param {{ follows?: boolean, maxScan?: number }} [options] */
  async start({ follows = true, maxScan = MAX_SCAN } = {}) {
    const show = (/** @type {Reloaded} */ reloaded) => {
      this.#update(reloaded);
      if (!reloaded.restarts || this.#more.ariaBusy) return;
      this.#more.ariaBusy = "true";
      this.#scan(this.#events.size, maxScan)
        .catch((error) => (this.#status.textContent = sentence(error)))
        .finally(() => (this.#more.ariaBusy = null));
    };
    if (follows) await poll({ signal: this.signal, load: () => this.#reload(), show });
    else show(await this.#reload());
  }

  /** Repeats the first step, and asks for the older events that are shown. @returns {Promise<Reloaded>} */
  async #reload() {
    const first = await this.ask({ newest: this.#newest });
    // A full list of one step stays that long, as new events push old ones out.
    const restarts = this.#steps === 0 || first.has_gap || (this.#steps === 1 && first.events.length >= STEP_RESULTS);
    const repeated = new Set(first.events.map(identity));
    const older = restarts ? [] : [...this.#events.values()].filter((it) => !repeated.has(identity(it)));
    const fresh = [];
    for (const capture of new Set(older.map((it) => it.capture))) {
      const rows = older.filter((it) => it.capture === capture).map((it) => it.row);
      while (rows.length > 0) fresh.push(...(await this.ask({ capture, rows: rows.splice(0, MAX_ROWS) })).events);
    }
    return { first, restarts, asked: older.map(identity), fresh };
  }

  /** @param {Reloaded} reloaded */
  #update({ first, restarts, asked, fresh }) {
    if (restarts) this.#events.clear();
    if (restarts || first.next === null) [this.next, this.#scanned, this.#steps] = [first.next, first.looked_at, 1];
    const current = new Map([...fresh, ...first.events].map((it) => [identity(it), it]));
    const gone = new Set(asked.filter((it) => !current.has(it)));
    const all = [...first.events, ...this.#events.values()].filter((it) => !gone.has(identity(it)));
    this.#events = new Map(all.map((it) => [identity(it), current.get(identity(it)) ?? it]));
    [this.#newest, this.hint] = [first.newest, first.hint];
    this.#render();
  }

  /** @param {number} found @param {number} maxScan */
  async #scan(found, maxScan) {
    const until = this.#scanned + maxScan;
    while (this.next !== null && found < MIN_RESULTS && this.#scanned < until) {
      const before = this.next;
      const step = await this.ask({ before });
      // The search has started again from the newest event.
      if (JSON.stringify(before) !== JSON.stringify(this.next)) continue;
      const known = this.#events.size;
      for (const event of step.events) this.#events.set(identity(event), event);
      found += this.#events.size - known;
      [this.next, this.#scanned, this.#steps] = [step.next, this.#scanned + step.looked_at, this.#steps + 1];
      this.#render();
    }
  }

  #render() {
    this.footer.hidden = this.next === null;
    this.#status.textContent = `Looked through the newest ${count(this.#scanned, "event")}.`;
    this.show([...this.#events.values()]);
  }
}

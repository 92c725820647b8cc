// Formats numbers, times and errors for display.

/** @typedef {"good" | "calm" | "wait" | "warn" | "bad"} Tone */

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

/** Returns a string unchanged, and any other value as JSON. @param {unknown} value */
export function plain(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** @param {number} number @param {string} noun */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/** Formats a duration in its largest units, such as "2 h 5 min". @param {number} seconds @param {number} [units] */
export function duration(seconds, units = 2) {
  const first = UNITS.findIndex(([, size]) => seconds >= size || size === 1);
  const parts = UNITS.slice(first, first + units).map(([name, size], at) => {
    const amount = Math.floor((at === 0 ? seconds : seconds % UNITS[first + at - 1][1]) / size);
    return amount > 0 || at === 0 ? `${amount} ${name}` : "";
  });
  return parts.join(" ").trim();
}

/** @param {string} time */
export function fromNow(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  if (Math.abs(seconds) < 1) return "now";
  return seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds, 1)} ago`;
}

/** @param {string} time */
export function calendar(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** @param {number} number */
export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 4);
  return `${(number / 1024 ** power).toFixed(power > 0 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Turns the server's lower-case error message into a sentence. @param {unknown} error */
export function sentence(error) {
  const message = error instanceof Error ? error.message : String(error);
  return `${message.charAt(0).toUpperCase()}${message.slice(1).replaceAll("`", "")}.`;
}

// The small things that the fleet's lists and a worker's details are both made of.

import { element } from "./dom.js";

const TONES = {
  good: ["ready", "live", "current"],
  warn: [
    ...["starting", "paused", "draining", "cordoned", "waiting", "incomplete", "unconfirmed"],
    ...["below minimum", "lagging", "silent"],
  ],
  bad: ["unhealthy", "gone", "crash", "lost", "invalid", "down", "not ready", "stale", "offline", "signed out"],
};
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];
// These would reorder or hide the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const numbers = new Intl.NumberFormat("en");
let dates;
let serverAhead = 0;

/** Ages go by the server's clock, which is nearer to the fleet's than a laptop's is. */
export const setClock = (seconds) => (serverAhead = seconds - Date.now() / 1000);
export const now = () => Date.now() / 1000 + serverAhead;

export const number = (value) => numbers.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "plain";
export const pill = (state) => element(`span.pill.${tone(state)}`, state);
export const quiet = (...children) => element("span.quiet", children);
export const line = (...children) => element("div", children);

const printable = (text) => text.replace(UNPRINTABLE, (each) => `\\u${each.charCodeAt().toString(16).padStart(4, 0)}`);
/** Anything that a user wrote. A right-to-left name then reorders nothing beside it. */
export const text = (value, tag = "bdi") => value && element(tag, printable(value));
export const code = (value) => text(value, "bdi.code");
export const chips = (values) => values.map((value) => text(value, "bdi.chip"));

export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => Math.abs(seconds) >= size) ?? UNITS.at(-1);
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

/** How long ago a time was, or how far off it is, with the date on hover. */
export function age(time, { before = "", after = "", ahead = false } = {}) {
  if (!time) return null;
  dates ??= new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
  const date = new Date(time * 1000);
  const span = duration(ahead ? time - now() : now() - time);
  return element("time", { datetime: date.toISOString(), title: dates.format(date) }, before + span + after);
}

/** An address on this page. Empty parameters are left out. */
export const link = (parameters) => `?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
// main.js adds the filter when this link is followed, so that typing changes no row.
export const workerLink = (name) => element("a.worker", { href: link({ worker: name }) }, code(name));
export const modelLink = ({ scope, name }) => element("a.model", { href: link({ scope, model: name }) }, text(name));

export function capacity({ max_num_seqs: sequences, total_kv_blocks: blocks }) {
  return [sequences && `${number(sequences)} seqs`, blocks && `${number(blocks)} KV blocks`].filter(Boolean).join(", ");
}

export function eventItem(event, withWorker = true) {
  return element(
    `li.event.${event.trouble && event.kind !== "gap" ? "bad" : "plain"}`,
    { "data-key": event.key },
    element(
      "div.split",
      element("span.facts", element("strong", event.kind), withWorker && text(event.model)),
      quiet(age(event.time, { after: " ago" })),
    ),
    line(text(event.message), event.by && quiet(", by ", text(event.by))),
    withWorker && event.worker && element("div.quiet.facts", workerLink(event.worker), code(event.url)),
  );
}

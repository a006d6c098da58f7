// The fleet: what is wrong first, and then the lists. The server has filtered, sorted and cut each of them.

import { element } from "./dom.js";
import {
  age,
  capacity,
  chips,
  code,
  counted,
  duration,
  eventItem,
  line,
  link,
  modelLink,
  number,
  pill,
  quiet,
  text,
  tone,
  workerLink,
} from "./parts.js";

export function drawFleet(view, isLive) {
  const section = (name) => drawSection(name, view.sections[name]);
  const lists = element("div.lists", ["drains", "excluded", "models", "groups", "workers"].map(section));
  const side = element("aside", ["events", "frontends", "manifests"].map(section));
  return [narrowing(view.filter), summary(view, isLive), section("problems"), element("div.columns", lists, side)];
}

/** It speaks of the whole fleet, whatever the filter. */
export function headline({ down, idle, below_minimum: below, sections: { models, problems } }) {
  const some = (count) => `${number(count)} of ${counted(models.total, "model")} ${count === 1 ? "is" : "are"}`;
  if (down) return { tone: "bad", title: `${some(down)} down` };
  if (below) return { tone: "warn", title: `${some(below)} below minimum` };
  if (!models.total) return { tone: "plain", title: "No model is registered" };
  const all = models.total === 1 ? "The one model is ready" : `All ${number(models.total)} models are ready`;
  const title = idle ? `${some(models.total - idle)} ready, and ${number(idle)} idle` : all;
  return { tone: problems.total ? "warn" : "good", title };
}

function summary(view, isLive) {
  const { tone, title } = headline(view);
  const tile = ([name, label]) => {
    const { total, unknown } = view.sections[name];
    const count = element("strong", unknown ? "?" : number(total));
    return (
      (total > 0 || SECTIONS[name].none) &&
      element("a", { href: `#${name}` }, count, total === 1 ? label.replace(/s$/, "") : label)
    );
  };
  const labels = {
    workers: "routable",
    excluded: "not routable",
    drains: "drains",
    frontends: "frontends",
    events: "events",
  };
  return element(
    `div.summary.${isLive ? tone : "plain"}`,
    element("h1", isLive ? title : `Last known: ${title.toLowerCase()}`),
    element("nav", Object.entries(labels).map(tile)),
  );
}

function narrowing({ terms, error }) {
  const removal = ({ term, without }) =>
    element("a.term", { href: link({ q: without }), title: "Remove this condition" }, text(term));
  if (!terms.length) return null;
  return element(
    "div.narrowing",
    { id: "narrowing" },
    error ? element("p.mistake", { role: "alert" }, "The filter is not applied: ", text(error)) : quiet("Showing only"),
    terms.map(removal),
    element("a", { href: "?" }, "Clear"),
  );
}

function drawSection(name, { rows, matching, total, unknown }) {
  const { title, draw, none, isKept } = SECTIONS[name];
  if (total ? !(matching || isKept) : !none) return null;
  const count = matching < total ? `${number(matching)} of ${number(total)}` : number(total);
  const empty = unknown ? "They can't be read from etcd now." : total ? "The filter matches none." : none;
  const more = { "data-action": "more", "data-section": name, "data-rows": rows.length };
  return element(
    "section",
    { id: name },
    element("h2", title, " ", !unknown && quiet(count)),
    element(
      "div.card",
      rows.length ? draw(rows) : element("p.quiet", empty),
      rows.length < matching && element("button", more, `Show more (${number(matching - rows.length)} left)`),
    ),
  );
}

const table = (columns) => (rows) => {
  const cells = Object.entries(columns);
  const cell =
    (row) =>
    ([title, draw]) =>
      element("td", { "data-title": title }, draw(row));
  return element(
    "div.scroll",
    element(
      "table",
      element(
        "thead",
        element(
          "tr",
          cells.map(([title]) => element("th", { "data-title": title }, title)),
        ),
      ),
      element(
        "tbody",
        rows.map((row) => element("tr", { "data-key": row.key ?? row.name }, cells.map(cell(row)))),
      ),
    ),
  );
};
const list = (item) => (rows) =>
  element(
    "ul",
    rows.map((row) => item(row)),
  );
const item = (row, ...children) => element("li", { "data-key": row.key ?? row.name }, children);

const identity = (row) => [line(workerLink(row.name)), element("div.quiet", code(row.url))];
const state = (row) => pill(row.unconfirmed ? "unconfirmed" : row.state);
const served = (row) => [line(text(row.model)), row.role !== "aggregated" && element("div.quiet", row.role)];

/** The first few, and a link to the worker for the rest. */
function some(row, field) {
  const more = row[`more_${field}`];
  return [chips(row[field]), more > 0 && element("a.more", { href: link({ worker: row.name }) }, `+${number(more)}`)];
}

function problem(row) {
  const cause = (each) =>
    element(
      "div.cause",
      line(each.state && [pill(each.state), " "], text(each.reason)),
      element(
        "div.quiet.facts",
        each.worker && workerLink(each.worker),
        code(each.url),
        each.others > 0 && element("span", `and ${number(each.others)} more`),
        Math.abs(each.since - row.since) > 60 && age(each.since, { before: "for " }),
      ),
    );
  return element(
    `li.problem.${tone(row.state)}`,
    { "data-key": row.key },
    element("div.when", pill(row.state), age(row.since, { before: "for " }) ?? quiet("start unknown")),
    element(
      "div.what",
      element("div.facts", row.namespace ? modelLink(row) : text(row.name, "strong"), quiet(text(row.namespace))),
      row.notes.map((note) => element("div.quiet", text(note))),
    ),
    element(
      "div.why",
      row.causes.map(cause),
      row.more_workers > 0 && quiet(`and ${counted(row.more_workers, "other worker")}`),
    ),
  );
}

function frontend(row) {
  return item(
    row,
    element("div.split", element("span.facts", element("strong", text(row.kind)), text(row.name)), pill(row.state)),
    element(
      "div.quiet.facts",
      code(row.host),
      element("span", row.scope ? ["scope ", text(row.scope)] : "every scope"),
      row.lag > 0 && element("span", `${duration(row.lag)} behind`),
      row.using > 0 && element("span", `has requests on ${counted(row.using, "leaving worker")}`),
    ),
  );
}

function manifest(row) {
  return item(
    row,
    element(
      "div.split",
      element("span.facts", modelLink(row), quiet(text(row.namespace))),
      row.unconfirmed && pill("unconfirmed"),
    ),
    element("div.quiet", `at least ${number(row.min_ready)} ready`),
    row.splits.map(({ percent, where }) => line(`${percent}% to `, chips(where))),
  );
}

// An empty section is left out, unless it has a text for `none`. One that `isKept` stays when the filter empties it.
const SECTIONS = {
  problems: { title: "Problems", isKept: true, draw: list(problem) },
  drains: {
    title: "Running drains",
    draw: table({
      Worker: identity,
      Model: served,
      "Waits for": (row) => row.waiting_for.map((each) => line(text(each))),
      For: (row) => age(row.since),
    }),
  },
  excluded: {
    title: "Not routable",
    draw: table({
      Worker: identity,
      State: state,
      Model: served,
      Reason: (row) => text(row.reason),
      For: (row) => age(row.since),
    }),
  },
  models: {
    title: "Models",
    none: "No worker has a card, and no model is declared.",
    draw: table({
      Model: (row) => element("div.facts", modelLink(row), quiet(text(row.namespace))),
      State: (row) => pill(row.state),
      Workers: (row) => chips(Object.entries(row.roles).map(([role, count]) => `${number(count)} ${role}`)),
      Capacity: (row) => [
        capacity(row.capacity),
        row.differing.length > 0 && element("div.quiet", "cards differ in ", text(row.differing.join(", "))),
      ],
    }),
  },
  groups: {
    title: "Groups",
    draw: table({
      Group: (row) => code(row.name),
      State: (row) => pill(row.state),
      Members: (row) => text(row.lacks || `${row.size} of ${row.size}`),
      Capacity: (row) => capacity(row.capacity),
    }),
  },
  workers: {
    title: "Routable workers",
    none: "No worker is routable.",
    isKept: true,
    draw: table({
      Worker: identity,
      State: state,
      Model: served,
      Taints: (row) => some(row, "taints"),
      Adapters: (row) => some(row, "adapters"),
      For: (row) => age(row.since),
    }),
  },
  events: { title: "Events", draw: list(eventItem) },
  frontends: { title: "Frontends", none: "No frontend has announced itself.", draw: list(frontend) },
  manifests: { title: "Manifests", none: "No model is declared.", draw: list(manifest) },
};

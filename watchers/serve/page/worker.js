// All that is known of one worker.

import { element } from "./dom.js";
import { age, capacity, chips, code, eventItem, line, number, pill, quiet, text, workerLink } from "./parts.js";

export function drawWorker({ name, found, events }) {
  const close = element("button", { "data-action": "close" }, "Close");
  return [
    element(
      "div.details",
      { "data-key": name },
      element("div.split", element("h2", code(name)), close),
      found ? standing(found) : element("p", "It is not registered now."),
      part("Events", element("ul", events.map((each) => eventItem(each, false)))),
      found?.card && part("Card", element("pre", { tabindex: 0 }, found.card)),
    ),
  ];
}

const part = (title, ...children) => element("section", { "data-key": title }, element("h3", title), children);

function standing(worker) {
  const { mark, group_state: group } = worker;
  const holds = Object.entries(mark?.holds ?? {});
  const facts = {
    Address: code(worker.url),
    Model: text(worker.model),
    Aliases: chips(worker.aliases ?? []),
    Role: worker.role,
    Weight: worker.weight && String(worker.weight),
    Capacity: worker.capacity && capacity(worker.capacity),
    "In flight": worker.in_flight !== null && number(worker.in_flight),
    Labels: chips(Object.entries(worker.labels).map((pair) => pair.join("="))),
    Taints: chips(worker.taints ?? mark?.taints ?? []),
    Group: group && [
      line(code(group.name)),
      line(text(group.lacks)),
      group.members.filter(Boolean).map((each) => line(workerLink(each))),
    ],
    "Not seen": worker.caveats.map((each) => line(text(each))),
    "Bad records": worker.bad_records.map((each) => line(code(each.name), " ", text(each.reason))),
  };
  const known = Object.entries(facts).filter(([, value]) => value && value.length !== 0);
  return [
    element("p.facts", pill(worker.unconfirmed ? "unconfirmed" : worker.state), age(worker.since, { before: "for " })),
    worker.reason && element("p.reason", text(worker.reason)),
    element(
      "dl",
      known.map(([title, value]) => element("div", { "data-key": title }, element("dt", title), element("dd", value))),
    ),
    holds.length > 0 && part("Holds", element("ul", holds.map(hold))),
    worker.adapters?.length > 0 &&
      part(`Adapters (${number(worker.adapters.length)})`, element("div.many", chips(worker.adapters))),
  ];
}

function hold([name, { reason, by, since, until }]) {
  return element(
    "li",
    { "data-key": name },
    element("div.facts", element("strong", text(name)), text(reason || "no reason given")),
    element(
      "div.quiet.facts",
      by && element("span", "by ", text(by)),
      age(since, { before: "for " }),
      age(until, { before: "expires in ", ahead: true }),
    ),
  );
}

// Asks the server what to show for this address, and asks again for as long as the page is open.
// It holds no connection between answers: a browser has only six for all its tabs.

import { element, patch } from "./dom.js";
import { drawFleet, headline } from "./fleet.js";
import { duration, link, now, setClock, text, tone } from "./parts.js";
import { drawWorker } from "./worker.js";

const PATIENCE_MS = 6000;
const HIDDEN_PAUSE = 5;
const MORE_ROWS = 200;

const [filter, main, dialog] = ["#filter", "main", "dialog"].map((each) => document.querySelector(each));
const limits = new Map();
let view; // The last answer.
let asking, timer;

async function ask() {
  clearTimeout(timer);
  asking?.abort();
  const mine = (asking = new AbortController());
  const giveUp = setTimeout(() => mine.abort(), view ? PATIENCE_MS : 5 * PATIENCE_MS);
  const { answer, ...trouble } = await fetchView(mine.signal);
  clearTimeout(giveUp);
  if (asking !== mine) return;
  timer = setTimeout(ask, 1000 * (document.hidden ? HIDDEN_PAUSE : 1));
  if (answer) take(answer);
  draw(answer ? view : trouble);
}

async function fetchView(signal) {
  const query = new URLSearchParams([...new URLSearchParams(location.search), ...limits]);
  try {
    const response = await fetch(new URL(`page/view?${query}`, location.origin + location.pathname), { signal });
    if (response.ok) return { answer: await response.json() };
    if (response.status === 401) return { status: "signed out", error: "The server no longer takes your token." };
    const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain");
    const cause = isOurs ? (await response.text()).trim() : `${response.status} ${response.statusText}`;
    return { status: "offline", error: `The server says: ${cause}.` };
  } catch {
    return { status: "offline", error: "The server can't be reached." };
  }
}

function take(answer) {
  view = answer;
  setClock(view.now);
  // Parameters such as `role=decode` become part of the filter, where they can be seen and edited.
  if (filter.value !== view.filter.text) filter.value = view.filter.text;
  const plain = link({ q: filter.value, worker: view.worker?.name });
  if (plain !== (location.search || "?")) history.replaceState(null, "", plain + location.hash);
}

function draw({ status, error }) {
  Object.assign(document.querySelector("#status"), { textContent: status, className: `pill ${tone(status)}` });
  patch(document.querySelector("#banner"), [banner(status, error)]);
  document.title = `${status !== "live" ? status : headline(view).title} · rollbook`;
  if (!view) return;
  document.querySelector("#revision").textContent = `revision ${view.revision}`;
  main.classList.toggle("outdated", status !== "live");
  patch(main, drawFleet(view, status === "live"));
  if (view.worker) patch(dialog, [banner(status, error), ...drawWorker(view.worker)]);
  if (dialog.open !== Boolean(view.worker)) view.worker ? dialog.showModal() : dialog.close();
}

function banner(status, error) {
  if (status === "live") return null;
  const cause = status === "stale" ? ["This view is stale: ", text(error), "."] : text(error);
  const shown = view
    ? `The last known view is ${duration(now() - view.confirmed)} old.`
    : "There is nothing to show yet.";
  const signIn = status === "signed out" && element("button", { "data-action": "sign in" }, "Sign in");
  return element("p.banner", cause, " ", shown, signIn);
}

function go(search) {
  history.pushState(null, "", search);
  ask();
}

filter.addEventListener("input", () => {
  limits.clear();
  history.replaceState(null, "", link({ q: filter.value }));
  ask();
});

document.addEventListener("click", (event) => {
  const { action, section, rows } = event.target.closest("button")?.dataset ?? {};
  if (action === "sign in") location.reload();
  if (action === "close" || event.target === dialog) dialog.close();
  if (action === "more") {
    limits.set(`rows.${section}`, Number(rows) + MORE_ROWS);
    ask();
  }
  const row = getSelection().isCollapsed && event.target.closest("tr");
  const anchor = event.target.closest("a[href^='?']") ?? (row && row.querySelector("a.worker"));
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const worker = new URLSearchParams(anchor.search).get("worker");
  if (!worker) scrollTo(0, 0);
  go(worker ? link({ q: filter.value, worker }) : anchor.getAttribute("href"));
});

dialog.addEventListener("close", () => {
  if (!view.worker) return;
  view.worker = null;
  go(link({ q: filter.value }));
});

addEventListener("popstate", ask);
document.addEventListener("visibilitychange", () => document.hidden || ask());
filter.value = new URLSearchParams(location.search).get("q") ?? "";
ask();

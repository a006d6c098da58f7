// Text from cards reaches the document only as text nodes, never as markup.

const PAGE = 100; // Rows drawn at first, so that a large fleet costs no more to draw than a small one.
const MOST_CHIPS = 8;
const MOST_CHANGES = 50;
const LONGEST_SILENCE_MS = 6000;
const TONES = {
  good: ["ready", "live"],
  warn: ["starting", "paused", "draining", "cordoned", "waiting", "incomplete", "unconfirmed"],
  bad: ["unhealthy", "gone", "invalid", "not ready", "stale", "offline"],
};

const entries = new Map();
const limits = {};
let byKind = {};
let models = [];
let changes = [];

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "";
const pill = (state) => element("span", `pill ${tone(state)}`, state);
const quiet = (text) => element("span", "quiet", text);
const code = (text) => element("span", "code", text);
const clock = (seconds) => (seconds ? quiet(new Date(seconds * 1000).toLocaleTimeString()) : "");

function chips(texts = []) {
  const more = texts.length > MOST_CHIPS ? quiet(`+${texts.length - MOST_CHIPS}`) : "";
  return element("span", "", ...texts.slice(0, MOST_CHIPS).map((text) => element("span", "chip", text)), more);
}

function capacity({ max_num_seqs: sequences, total_kv_blocks: blocks }) {
  const parts = [sequences && `${sequences.toLocaleString()} seqs`, blocks && `${blocks.toLocaleString()} KV blocks`];
  return parts.filter(Boolean).join(", ") || quiet("–");
}

const COLUMNS = {
  models: {
    Model: (m) => element("strong", "", m.name),
    Namespace: (m) => m.namespace,
    State: (m) => pill(m.ready ? "ready" : "not ready"),
    Workers: (m) => chips(Object.entries(m.roles).map(([role, count]) => `${count} ${role}`)),
    Capacity: (m) => capacity(m.capacity),
    Notes: (m) =>
      [...m.lacks, ...m.below_minimum, m.differing.length && `cards differ in ${m.differing.join(", ")}`]
        .filter(Boolean)
        .join("; "),
  },
  workers: {
    Worker: (w) => element("span", "", code(w.name), element("br", ""), element("span", "code quiet", w.url)),
    State: (w) => pill(w.unconfirmed ? "unconfirmed" : w.state),
    Model: (w) => w.model,
    Role: (w) => w.role,
    Taints: (w) => chips(w.taints),
    Adapters: (w) => chips(w.adapters),
    Capacity: (w) => capacity(w.capacity),
  },
  groups: {
    Group: (g) => code(g.name),
    State: (g) => pill(g.ready ? "ready" : "not ready"),
    Members: (g) => g.lacks || `${g.size} of ${g.size}`,
    Capacity: (g) => capacity(g.capacity),
  },
  excluded: {
    Name: (e) => element("span", "", code(e.name), element("br", ""), element("span", "code quiet", e.url)),
    State: (e) => pill(e.state),
    Model: (e) => e.model ?? "",
    Reason: (e) => e.reason,
    Since: (e) => clock(e.since),
  },
  changes: { Time: (c) => clock(c.time), Name: (c) => code(c.name), Change: (c) => c.text },
};

function searchable(row) {
  const values = Object.values(row).flat().filter((value) => typeof value === "string");
  return (row.searchText ??= values.join(" ").toLowerCase());
}

function drawSection(id, rows, words) {
  const matching = words.length ? rows.filter((row) => words.every((word) => searchable(row).includes(word))) : rows;
  const shown = matching.slice(0, limits[id] ?? PAGE);
  const columns = Object.entries(COLUMNS[id]);
  const head = element("tr", "", ...columns.map(([title]) => element("th", "", title)));
  const body = shown.map((row) => element("tr", "", ...columns.map(([, cell]) => element("td", "", cell(row)))));
  const table = element("table", "", element("thead", "", head), element("tbody", "", ...body));
  const card = element("div", "card", shown.length ? table : element("p", "quiet", rows.length ? "No match" : "None"));
  if (shown.length < matching.length) {
    const more = element("button", "", `Show more (${(matching.length - shown.length).toLocaleString()} left)`);
    more.onclick = () => {
      limits[id] = shown.length + 5 * PAGE;
      draw();
    };
    card.append(more);
  }
  const section = byId(id);
  const count = `${words.length ? `${matching.length.toLocaleString()} of ` : ""}${rows.length.toLocaleString()}`;
  const heading = element("h2", "", section.firstChild.firstChild.textContent, quiet(count));
  // Redrawing what has not changed would lose the reader's selection.
  if (!heading.isEqualNode(section.children[0]) || !card.isEqualNode(section.children[1])) {
    section.replaceChildren(heading, card);
  }
  section.hidden = id === "groups" && !rows.length;
}

function draw() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const { workers = [], groups = [], excluded = [] } = byKind;
  for (const [id, rows] of Object.entries({ models, workers, groups, excluded, changes })) drawSection(id, rows, words);
}

function describe(old, now) {
  if (!now) return "left";
  if (now.kind === "groups") return old?.lacks === now.lacks ? "" : now.lacks || "ready";
  if (old?.state !== now.state || old.reason !== now.reason) return now.reason ? `${now.state}: ${now.reason}` : now.state;
  const lists = ["taints", "adapters"].filter((field) => String(old[field]) !== String(now[field]));
  return lists.map((field) => `${field}: ${now[field]?.join(", ") || "none"}`).join("; ") || "updated";
}

function take(event) {
  if (event.whole) entries.clear();
  const fresh = [];
  for (const [name, entry] of Object.entries(event.entries)) {
    const text = !event.whole && fresh.length < MOST_CHANGES && describe(entries.get(name), entry);
    if (text) fresh.push({ time: Date.now() / 1000, name, text });
    if (entry) entries.set(name, entry);
    else entries.delete(name);
  }
  changes = [...fresh, ...changes].slice(0, MOST_CHANGES);
  models = event.models;
  byKind = {};
  for (const name of [...entries.keys()].sort()) (byKind[entries.get(name).kind] ??= []).push(entries.get(name));
  draw();
}

function showStatus(status, warning) {
  Object.assign(byId("status"), { textContent: status, className: `pill ${tone(status)}` });
  Object.assign(byId("banner"), { textContent: warning, hidden: !warning });
}

function follow() {
  const source = new EventSource(`events${location.search}`);
  const retry = () => {
    source.close();
    clearTimeout(silence);
    const shown = models.length || entries.size ? "This is the last known view." : "There is nothing to show yet.";
    showStatus("offline", `The server can't be reached, or has not synced with etcd. ${shown}`);
    setTimeout(follow, 1000);
  };
  let silence = setTimeout(retry, 5 * LONGEST_SILENCE_MS);
  source.onerror = retry;
  source.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    clearTimeout(silence);
    silence = setTimeout(retry, LONGEST_SILENCE_MS);
    const stale = `This view is stale: etcd last confirmed it ${Math.round(event.age)} s ago (${event.error}).`;
    showStatus(event.status, event.status === "live" ? "" : stale);
    byId("revision").textContent = `revision ${event.revision}`;
    if (event.entries) take(event);
  };
}

byId("filter").addEventListener("input", draw);
follow();

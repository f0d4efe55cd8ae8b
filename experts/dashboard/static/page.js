// Draws /view, which experts/dashboard/view.py describes, once a second.
import { h, patch } from "./dom.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const FIRST_SPANS = 6; // of a group, until the reader asks for all
const FIRST_NAMES = 12; // of those that nobody serves
const NUMBERED_CELLS = 128; // a longer strip has no room for indices
const MIN_SAMPLES = 15; // across a chart, so that its first seconds are not stretched
const STATES = new Set(["serving", "hung", "left out", "unreachable", "gone"]); // any other is on its way in or out

const main = document.querySelector("main");
const expanded = new Set();
let view = null;
let lost = false;
let chosen = null;
let pointed; // the span under the pointer, whose cells stand out
let byWork = false;
let asked = 0;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const samples = () => Math.max(MIN_SAMPLES, most(Object.values(view.loads).map((loads) => loads.length)));

function period() {
  const seconds = samples() * view.sample_s;
  return seconds < 120 ? `last ${seconds} s` : `last ${Math.round(seconds / 60)} min`;
}

/** Percentages, the newest at the right edge. A null breaks the line. */
function chart(values) {
  const width = samples() - 1;
  const runs = [[]];
  values.forEach((value, i) => {
    if (value === null) runs.push([]);
    else runs.at(-1).push([width + 1 - values.length + i, 100 - value]);
  });
  const drawn = runs.filter((run) => run.length);
  const line = drawn.map((run) => `M${run[0]}L${run.join(" ")}`).join("");
  const area = drawn.map((run) => `M${run[0][0]},100L${run.join(" ")}V100Z`).join("");
  return h(
    "svg.chart",
    { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": "load over time" },
    h("path.area", { d: area }),
    h("path.line", { d: line }),
  );
}

function tiles() {
  const total = sum(view.groups.map((group) => group.total));
  const served = sum(view.groups.map((group) => group.served));
  const spans = view.groups.flatMap((group) => group.spans);
  const alone = sum(spans.map((span) => (span.serving === 1 ? span.pools.length : 0)));
  const down = ["hung", "unreachable", "gone"].filter((state) => view.servers[state]);
  const histories = Object.values(view.loads);
  const length = most(histories.map((loads) => loads.length));
  const mean = Array.from({ length }, (_, i) => {
    const known = histories.map((loads) => loads.at(i - length) ?? null).filter((load) => load !== null);
    return known.length ? Math.round(sum(known) / known.length) : null;
  });
  const tile = (label, value, detail, bad) =>
    h("div.tile", {}, h("span.label", {}, label), h("b", {}, value), h(bad ? "span.bad" : "span", {}, detail));
  const lacking = served < total;
  return h(
    "section.tiles",
    {},
    tile(
      "Servers",
      `${view.servers.up}`,
      down.map((state) => `${view.servers[state]} ${state}`).join(", ") || (view.servers.up ? "all answer" : "none"),
      down.length,
    ),
    tile(
      "Experts served",
      [served.toLocaleString("en"), h("small", {}, ` of ${total.toLocaleString("en")}`)],
      lacking ? `${(total - served).toLocaleString("en")} unserved` : "no gaps",
      lacking,
    ),
    tile(
      "Replicas",
      sum(spans.map((span) => span.serving * span.pools.length)).toLocaleString("en"),
      alone ? `${count(alone, "expert")} with no spare` : served ? "each expert has a spare" : "none",
    ),
    tile("Mean load", mean.at(-1) == null ? "–" : `${mean.at(-1)}%`, chart(mean)),
  );
}

function alerts() {
  const alert = (title, ...rest) => h("p.alert", {}, h("b", {}, title), ...rest);
  const unserved = view.groups.flatMap((group) => group.unserved);
  return h(
    "section.alerts",
    { role: "alert" },
    lost && alert("The dashboard does not answer", "This is the last that it showed."),
    !lost && view.error && alert("The swarm cannot be read", `These are the last records seen: ${view.error}`),
    unserved.length > 0 &&
      alert(
        "Nobody serves",
        unserved.slice(0, FIRST_NAMES).map((name) => h("code.unserved", {}, name)),
        unserved.length > FIRST_NAMES && `and ${unserved.length - FIRST_NAMES} more`,
      ),
  );
}

function describe(cell) {
  if (cell.count > 1) return `${count(cell.count, "expert")} from ${cell.uid}: never seen`;
  if (!cell.serving) return `${cell.uid}: ${cell.seen ? "nobody serves it now" : "never seen"}`;
  const ailing = cell.ailing ? `, ${cell.ailing} not serving` : "";
  return `${cell.uid}: ${count(cell.serving, "replica")}${ailing}, ${compact.format(cell.demand)} a second`;
}

function coverage(group) {
  const cells = group.strips.flatMap((strip) => strip.cells);
  const layered = group.strips.length > 1;
  const numbered = !layered && cells.length <= NUMBERED_CELLS;
  const hottest = most(cells.map((cell) => cell.demand));
  const entry = cells.find((cell) => cell.uid === chosen) ?? cells[0];
  const lit = new Set(group.spans.find((span) => span.name === pointed)?.pools);
  const button = (cell, prefix) => {
    // A root, or one hot expert would leave all others in the palest shade.
    const heat = Math.max(1, Math.ceil(4 * Math.sqrt(cell.demand / (hottest || 1))));
    const level = cell.serving && (byWork ? heat : Math.min(cell.serving, 4));
    const faded = lit.size && !lit.has(cell.uid);
    return h(
      `button.cell.level${level}.${level && cell.ailing ? "ailing" : ""}.${faded ? "faded" : ""}`,
      {
        "data-pool": cell.uid,
        title: describe(cell),
        "aria-label": describe(cell),
        "aria-pressed": cell.uid === chosen,
        tabindex: cell === entry ? 0 : -1,
      },
      numbered && (cell.count > 1 ? "…" : cell.uid.slice(prefix.length)),
    );
  };
  const strips = group.strips.map(({ prefix, cells }) =>
    h(
      "div.strip",
      {},
      layered && h("span.layer", { title: prefix }, prefix.split(".").at(-2)),
      h("div.cells", {}, cells.map((cell) => button(cell, prefix))),
    ),
  );
  const key = (classes, text) => h("span.key", {}, h(`i.cell.${classes}`, {}), text);
  const mode = (name, on) => h("button", { "data-shade": name, "aria-pressed": on }, name);
  const columns = most(group.strips.map((strip) => strip.cells.length));
  return h(
    `div.coverage.${layered ? "layered" : numbered ? "numbered" : "dense"}`,
    { style: `--columns: ${columns}; --gap: ${columns > 64 ? 0 : 2}px` },
    h("div.strips", {}, strips),
    h(
      "div.legend",
      {},
      h("span.switch", {}, mode("replicas", !byWork), mode("work", byWork)),
      (byWork ? ["little", "", "", "most"] : ["1", "2", "3", "4+"]).map((text, i) => key(`level${i + 1}`, text)),
      key("level1.ailing", "one is not serving"),
      key("level0", "unserved"),
    ),
  );
}

function replicaRow(replica, span) {
  const bar = (kind, share) =>
    h(
      `div.bar.${kind}`,
      { title: `share of ${kind}` },
      h("span.track", {}, h("i", { style: `width: ${(100 * (share ?? 0)).toFixed(1)}%` })),
      h("span.number", {}, percent(share)),
    );
  const facts = [replica.server, replica.device, replica.train !== "frozen" && replica.train];
  return h(
    `div.replica.${STATES.has(replica.state) ? replica.state.replace(" ", "-") : "waiting"}`,
    { "data-server": replica.server },
    h(
      "div.who",
      { title: `${replica.host}, ${replica.address}` },
      h("b.host", {}, replica.host),
      h("span", {}, [...facts, span.mixed && replica.identity].filter(Boolean).join(" · ")),
    ),
    h("span.state", { title: replica.slows || undefined }, replica.state),
    replica.note
      ? h("p.note", { title: replica.note }, replica.note)
      : h("div.shares", {}, bar("work", replica.work_share), bar("capacity", replica.capacity_share)),
    h(
      "div.rates",
      {},
      h("b", {}, compact.format(replica.demand)),
      h("span", {}, `can do ${replica.capacity === null ? "?" : compact.format(replica.capacity)}`),
    ),
    h("div.load", {}, chart(view.loads[replica.server] ?? []), h("span.number", {}, percent(replica.load))),
  );
}

function spanBlock(span, picked) {
  const facts = [
    span.pools.length > 1 && count(span.pools.length, "expert"),
    span.serving > 0 && `${count(span.serving, "replica")}${span.pools.length > 1 ? " each" : ""}`,
    span.serving > 0 && (span.demand ? `${compact.format(span.demand)} ${span.unit}/s in all` : "idle"),
  ];
  return h(
    `div.span.${picked ? "picked" : ""}`,
    { "data-span": span.name },
    h(
      "div.title",
      {},
      h("h3", {}, span.name),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      !span.serving && h("span.bad", {}, "nobody serves it"),
      span.mixed && h("span.warn", {}, "replicas differ in identity"),
      picked && h("button.link", { "data-pool": span.name }, "back to all"),
    ),
    span.replicas.map((replica) => replicaRow(replica, span)),
  );
}

function groupCard(group) {
  const has = (uid) => group.strips.some((strip) => strip.cells.some((cell) => cell.uid === uid));
  const picked = view.chosen?.name === chosen && has(chosen);
  const troubled = (span) => span.mixed || span.serving < span.replicas.length;
  const all = expanded.has(group.name);
  // Trouble is never folded away.
  const spans = picked ? [view.chosen] : group.spans.filter((span, i) => all || i < FIRST_SPANS || troubled(span));
  const hidden = picked ? 0 : group.spans.length - spans.length;
  const layers = group.strips.length > 1 ? `${group.strips.length} layers · ` : "";
  return h(
    "section.group",
    {},
    h(
      "div.heading",
      {},
      h("h2", {}, group.name),
      h(group.served < group.total ? "span.bad" : "span", {}, `${layers}${group.served} of ${group.total} served`),
    ),
    group.total > 1 && coverage(group),
    spans.length > 0 &&
      h(
        "div.columns",
        {},
        h("span.who", {}, "Replica"),
        h("span.shares", {}, "Share of", h("i.work", {}), "work", h("i.capacity", {}), "capacity"),
        h("span.rates", {}, `${spans[0].unit}/s`),
        h("span.load", {}, `Load, ${period()}`),
      ),
    spans.map((span) => spanBlock(span, picked)),
    (hidden > 0 || (all && !picked)) &&
      h("button.link.more", { "data-group": group.name }, all ? "Show fewer" : `Show ${hidden} more`),
  );
}

function draw() {
  const pulse = document.getElementById("pulse");
  const state = lost ? "offline" : view.error ? "stale" : "live";
  if (pulse.className !== state) pulse.className = pulse.textContent = state;
  if (!view) return;
  document.getElementById("namespace").textContent = view.namespace;
  const missing = sum(view.groups.map((group) => group.total - group.served));
  document.title = missing ? `${missing} unserved · Swarm` : "Swarm";
  const empty = h(
    "section.group.empty",
    {},
    h("h2", {}, "No experts are served in this swarm and namespace"),
    h("p", {}, "A server appears here a few seconds after it starts:"),
    h("code", {}, "experts serve ffn.0 --module model.py:make --peers ADDRESS"),
  );
  patch(main, [tiles(), alerts(), ...(view.groups.length ? view.groups.map(groupCard) : [empty])]);
}

async function refresh() {
  const turn = ++asked;
  const query = chosen === null ? "" : `?${new URLSearchParams({ pool: chosen })}`;
  const answer = await fetch(`view${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  if (turn !== asked) return; // a click has asked since
  lost = !answer;
  view = answer ?? view;
  draw();
}

main.addEventListener("click", ({ target }) => {
  const { pool, group, shade } = target.closest("button")?.dataset ?? {};
  if (pool !== undefined) {
    chosen = pool === chosen ? null : pool;
    return refresh();
  }
  if (group !== undefined && !expanded.delete(group)) expanded.add(group);
  if (shade !== undefined) byWork = shade === "work";
  draw();
});

document.addEventListener("pointerover", ({ target }) => {
  const span = target.closest(".span:not(.picked)")?.dataset.span;
  if (span === pointed) return;
  pointed = span;
  draw();
});

// A strip is one stop for Tab, and the arrows move within it.
main.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || !event.target.matches("button.cell")) return;
  const cells = [...event.target.closest(".strips").querySelectorAll("button.cell")];
  cells[cells.indexOf(event.target) + step]?.focus();
  event.preventDefault();
});

async function poll() {
  try {
    if (!document.hidden || !view) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}
poll();

// Asks for /view once a second, draws it, and answers clicks and keys.
import { h, patch } from "./dom.js";
import { duration, sum } from "./format.js";
import { groupCard } from "./pools.js";
import { foundExperts, results } from "./search.js";
import { serversCard } from "./servers.js";
import { state } from "./state.js";
import { alerts, tiles } from "./summary.js";

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 3000; // for the title alone; a browser may make it a minute
const TIMEOUT_MS = 5000;

const main = document.querySelector("main");
const search = document.getElementById("search");
let asked = 0;
let revealing = false; // the picked pool is to be scrolled into view, once it is drawn

const cellOf = (uid) => main.querySelector(`[data-cell="${CSS.escape(uid)}"]`);

function drawHealth() {
  const { view, lost, answeredAt } = state;
  const old = lost ? "offline" : view.stale && "stale";
  const cutOff = view && (view.lost_entry_points.length || view.servers.unlisted || view.servers.unreachable);
  const health = old || (cutOff ? "degraded" : "live");
  const pulse = document.getElementById("pulse");
  if (pulse.className !== health) pulse.className = pulse.textContent = health;
  const age = old && view ? `data is ${duration(view.age_s + (Date.now() - answeredAt) / 1000)} old` : "";
  document.getElementById("age").textContent = age;
  const missing = view ? sum(view.groups.map((group) => group.total - group.served)) : 0;
  document.title = [health !== "live" && health, missing && `${missing} unserved`, "Swarm"].filter(Boolean).join(" · ");
}

function emptyCard() {
  return h(
    "section.group.empty",
    {},
    h("h2", {}, "No experts are served in this swarm and namespace"),
    h("p", {}, "A server appears here a few seconds after it starts:"),
    h("code", {}, `experts serve ffn.0 --module model.py:make ${state.view.join}`),
  );
}

/** An element is patched by its position, so after `change` the focused one may stand for something else. */
function keepingFocus(change) {
  const meaning = ({ className, dataset }) => [dataset.cell === undefined && className, JSON.stringify(dataset)].join();
  const before = main.contains(document.activeElement) && meaning(document.activeElement);
  change();
  if (!before || before === meaning(document.activeElement)) return;
  const same = [...main.querySelectorAll("button")].find((button) => meaning(button) === before);
  (same ?? cellOf(state.chosen) ?? main.querySelector("[data-back]"))?.focus({ preventScroll: true });
}

function draw() {
  const { view } = state;
  if (!view && !state.lost) return;
  drawHealth();
  if (!view || document.hidden) return;
  document.getElementById("namespace").textContent = view.namespace;
  const found = foundExperts();
  const cards = view.groups.length ? view.groups.map((group) => groupCard(group, found)) : [emptyCard()];
  keepingFocus(() => patch(main, [results(found), tiles(), alerts(), ...cards, serversCard()].filter(Boolean)));
  if (revealing && view.chosen?.name === state.chosen) {
    revealing = false;
    main.querySelector(".picked")?.scrollIntoView({ block: "nearest" });
  }
}

async function refresh() {
  const turn = ++asked;
  const query = state.chosen === null ? "" : `?${new URLSearchParams({ pool: state.chosen })}`;
  const answer = await fetch(`view${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  if (turn !== asked) return; // a click has asked since
  state.lost = !answer;
  if (answer) Object.assign(state, { view: answer, answeredAt: Date.now() });
  draw();
}

function readAddress() {
  state.chosen = new URLSearchParams(location.search).get("pool");
  state.pointed = undefined;
  revealing = state.chosen !== null;
}

/** With null, goes back to all pools, and leaves the focus on the cell of the one that was picked. */
function pick(pool) {
  if (pool === null) cellOf(state.chosen)?.focus();
  if (pool !== state.chosen) {
    history.pushState(null, "", pool === null ? location.pathname : `?${new URLSearchParams({ pool })}`);
  }
  readAddress();
  if (pool === null) draw();
  else refresh();
}

function find(text) {
  search.value = text;
  state.query = text.trim();
  draw();
}

/** The cell that a key leads to, or undefined for any other key. At an edge it is `cell` itself. */
function neighbour(cell, key) {
  const row = [...cell.parentElement.children];
  const column = row.indexOf(cell);
  const along = { ArrowLeft: column - 1, ArrowRight: column + 1, Home: 0, End: row.length - 1 }[key];
  if (along !== undefined) return row[along] ?? cell;
  const step = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!step) return undefined;
  const strips = [...cell.closest(".strips").querySelectorAll(".cells")];
  if (strips.length === 1) return row[column + step * row.filter((one) => one.offsetTop === row[0].offsetTop).length] ?? cell;
  const next = strips[strips.indexOf(cell.parentElement) + step];
  return next?.children[column] ?? next?.lastChild ?? cell;
}

main.addEventListener("click", ({ target }) => {
  const { cell, pool, back, find: server, group, shade } = target.closest("button")?.dataset ?? {};
  if (back !== undefined || cell === state.chosen) return pick(null);
  if ((cell ?? pool) !== undefined) return pick(cell ?? pool);
  if (server !== undefined) {
    pick(null);
    search.focus();
    return find(server);
  }
  if (group !== undefined && !state.expanded.delete(group)) state.expanded.add(group);
  if (shade !== undefined) state.byWork = shade === "work";
  draw();
});

document.addEventListener("pointerover", ({ target, pointerType }) => {
  const span = target.closest(".span:not(.picked)")?.dataset.span;
  if (span === state.pointed || pointerType === "touch") return;
  state.pointed = span;
  draw();
});

search.addEventListener("input", () => find(search.value));

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const next = target.matches("button.cell") && neighbour(target, key);
  if (event.altKey || event.ctrlKey || event.metaKey || event.isComposing) return;
  if (next) {
    target.tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  } else if (key === "Escape" && state.chosen !== null && !(target === search && search.value)) pick(null);
  else if (key === "Escape") find("");
  else if (key === "Enter" && target === search) main.querySelector(".found .chip")?.click();
  else if (key === "/" && target !== search) search.focus();
  else return;
  event.preventDefault();
});

window.addEventListener("popstate", () => {
  readAddress();
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}
readAddress();
poll();

// One cell for each expert of a group.
import { h } from "./dom.js";
import { compact, count, most } from "./format.js";
import { cellsOf, state } from "./state.js";

const NUMBERED_CELLS = 128; // a longer strip has no room for indices

function describe(cell) {
  if (cell.count > 1) return `${count(cell.count, "expert")} from ${cell.uid}: never seen`;
  if (!cell.serving) return `${cell.uid}: ${cell.seen ? "nobody serves it now" : "never seen"}`;
  const ailing = cell.ailing ? `, ${cell.ailing} more in doubt` : "";
  return `${cell.uid}: ${count(cell.serving, "replica")}${ailing}, ${compact(cell.demand)} a second`;
}

export function coverage(group, found) {
  const { chosen, pointed, byWork } = state;
  const cells = cellsOf(group);
  const layered = group.strips.length > 1;
  const numbered = !layered && cells.length <= NUMBERED_CELLS;
  const hottest = most(cells.map((cell) => cell.demand));
  const named = (uid) => cells.find((cell) => cell.uid === uid);
  const entry = named(document.activeElement.dataset.cell) ?? named(chosen) ?? cells[0]; // the one stop for Tab
  const lit = new Set(group.spans.find((span) => span.name === pointed)?.pools);
  const button = (cell, prefix) => {
    // A root, or one hot expert would leave all others in the palest shade.
    const heat = Math.max(1, Math.ceil(4 * Math.sqrt(cell.demand / (hottest || 1))));
    const level = cell.serving && (byWork ? heat : Math.min(cell.serving, 4));
    const title = describe(cell);
    const faded = (lit.size && !lit.has(cell.uid)) || (found && !found.has(cell.uid));
    return h(
      `button.cell.level${level}.${level && cell.ailing ? "ailing" : ""}.${faded ? "faded" : ""}`,
      {
        "data-cell": cell.uid,
        title,
        "aria-label": title,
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
      key("level1.ailing", "a replica is in doubt"),
      key("level0", "unserved"),
    ),
  );
}

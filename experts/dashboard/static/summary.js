// The top of the page: the totals, and all that is wrong.
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, most, sum, whole } from "./format.js";
import { nearlyFull } from "./servers.js";
import { allCells, cellsOf, state } from "./state.js";

const FIRST_NAMES = 12; // in one alert

export function tiles() {
  const { view } = state;
  const total = sum(view.groups.map((group) => group.total));
  const served = sum(view.groups.map((group) => group.served));
  const spans = view.groups.flatMap((group) => group.spans);
  const alone = sum(spans.map((span) => (span.usable === 1 ? span.pools.length : 0)));
  const down = ["hung", "unreachable", "unlisted", "gone"].filter((name) => view.servers[name]);
  const histories = Object.values(view.loads);
  const length = most(histories.map((loads) => loads.length));
  const mean = Array.from({ length }, (_, i) => {
    const known = histories.map((loads) => loads.at(i - length) ?? null).filter((load) => load !== null);
    return known.length ? Math.round(sum(known) / known.length) : null;
  });
  const tile = (label, value, detail, bad) =>
    h("div.tile", {}, h("span.label", {}, label), h("b", {}, value), h(bad ? "span.bad" : "span", {}, detail));
  const lacking = served < total;
  const sized = view.groups.every((group) => group.sized);
  const complete = !total ? "none" : sized ? "no gaps" : "no gaps seen; model size unknown";
  return h(
    "section.tiles",
    {},
    tile(
      "Servers",
      `${view.servers.up}`,
      down.map((name) => `${view.servers[name]} ${name}`).join(", ") || (view.servers.up ? "all answer" : "none"),
      down.length,
    ),
    tile(
      "Experts served",
      [`${whole(served)} `, h("small", {}, `of ${whole(total)}`)],
      lacking ? `${whole(total - served)} unserved` : complete,
      lacking,
    ),
    tile(
      "Replicas",
      whole(sum(spans.map((span) => span.serving * span.pools.length))),
      alone ? `${count(alone, "expert")} with no spare` : served ? "each expert has a spare" : "none",
    ),
    tile("Mean load", mean.at(-1) == null ? "–" : `${mean.at(-1)}%`, chart(mean)),
  );
}

/** The first expert of a range such as `model.*.8:16`. */
function firstOf(name, group) {
  if (cellsOf(group).some((cell) => cell.uid === name)) return name;
  const first = name.replace(/:\d+$/, "");
  return first.startsWith(group.name) ? group.strips[0].prefix + first.slice(group.name.length) : first;
}

export function alerts() {
  const { view, lost, chosen } = state;
  const alert = (kind, title, ...rest) => h(`p.alert.${kind}`, {}, h("b", {}, title), ...rest);
  const list = (kind, title, items, chip) =>
    items.length > 0 &&
    alert(kind, title, items.slice(0, FIRST_NAMES).map(chip), items.length > FIRST_NAMES && `and ${items.length - FIRST_NAMES} more`);
  const servers = (kind, title, test) =>
    list(kind, title, view.hosts.filter(test), (one) =>
      h("button.chip", { "data-find": one.server }, `${one.server} on ${one.host}`),
    );
  const unserved = view.groups.flatMap((group) => group.unserved.map((name) => [name, group]));
  const leftOut = view.hosts.flatMap((one) => one.left_out.map((uid) => [uid, one.host]));
  return h(
    "section.alerts",
    { role: "alert" },
    lost && alert("", "The dashboard does not answer", "This is the last that it showed."),
    !lost && view.stale && alert("", "The swarm cannot be read", `These are the last records seen: ${view.error || "a lookup is late"}`),
    list("warn", "No answer from the entry point, so nobody can join through it", view.lost_entry_points, (one) => h("code", {}, one)),
    list("", "Nobody serves", unserved, ([name, group]) =>
      h("button.chip.unserved", { "data-pool": firstOf(name, group) }, name),
    ),
    servers("", "Its device hangs", (one) => one.state === "hung"),
    list("", "Left out for giving NaN or inf", leftOut, ([uid, host]) =>
      h("button.chip", { "data-pool": uid }, `${uid} on ${host}`),
    ),
    servers("warn", "The dashboard cannot reach", (one) => one.state === "unreachable"),
    servers("warn", "Alive but not listed, so clients may not find", (one) => one.state === "unlisted"),
    servers("warn", "Memory is nearly full", nearlyFull),
    chosen !== null &&
      !allCells().some((cell) => cell.uid === chosen) &&
      alert("warn", "No expert has this name", h("code", {}, chosen), h("button.link", { "data-back": "" }, "back to all")),
  );
}

// A group's card: its coverage, and the replicas of its pools.
import { chart, period } from "./chart.js";
import { coverage } from "./coverage.js";
import { h } from "./dom.js";
import { compact, count, percent, whole } from "./format.js";
import { track, who } from "./servers.js";
import { cellsOf, state } from "./state.js";

const FIRST_SPANS = 6; // of a group, until the reader asks for all
const STATES = new Set(["serving", "hung", "left out", "unreachable", "unlisted", "gone"]); // any other is on its way in or out

function replicaRow(replica, span) {
  const bar = (kind, share) =>
    h(
      `div.bar.${kind}`,
      { title: `share of ${kind}` },
      track(share ?? 0),
      h("span.number", {}, percent(share)),
    );
  return h(
    `div.replica.${STATES.has(replica.state) ? replica.state.replace(" ", "-") : "waiting"}`,
    { "data-server": replica.server },
    who(replica, replica.train !== "frozen" && replica.train, span.mixed && replica.identity),
    h("span.state", { title: replica.slows || undefined }, replica.state),
    replica.note
      ? h("p.note", { title: replica.note }, replica.note)
      : h("div.shares", {}, bar("work", replica.work_share), bar("capacity", replica.capacity_share)),
    h(
      "div.rates",
      {},
      h("b", {}, compact(replica.demand)),
      h("span", {}, `can do ${replica.capacity === null ? "?" : compact(replica.capacity)}`),
    ),
    h("div.load", {}, chart(state.view.loads[replica.server] ?? []), h("span.number", {}, percent(replica.load))),
  );
}

function spanBlock(span, picked) {
  const facts = [
    span.pools.length > 1 && count(span.pools.length, "expert"),
    span.serving > 0 && `${count(span.serving, "replica")}${span.pools.length > 1 ? " each" : ""}`,
    span.serving > 0 && span.demand !== null && (span.demand ? `${compact(span.demand)} ${span.unit}/s in all` : "idle"),
  ];
  return h(
    `div.span.${picked ? "picked" : ""}`,
    { "data-span": span.name },
    h(
      "div.title",
      {},
      h("h3", {}, picked ? span.name : h("button.name", { "data-pool": span.pools[0] }, span.name)),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      !span.serving && h("span.bad", {}, "nobody serves it"),
      span.mixed && h("span.warn", {}, "replicas differ in identity"),
      picked && h("button.link", { "data-back": "" }, "back to all"),
    ),
    span.replicas.map((replica) => replicaRow(replica, span)),
  );
}

export function groupCard(group, found) {
  const { view, chosen, expanded } = state;
  const cells = cellsOf(group);
  const picked = view.chosen?.name === chosen && cells.some((cell) => cell.uid === chosen);
  if (found && !picked && !cells.some((cell) => found.has(cell.uid))) return null;
  const wanted = group.spans.filter((span) => !found || span.pools.some((uid) => found.has(uid)));
  const troubled = (span) => span.mixed || span.replicas.some((one) => one.state !== "serving");
  const all = expanded.has(group.name);
  // Trouble is never folded away.
  const spans = picked ? [view.chosen] : wanted.filter((span, i) => all || i < FIRST_SPANS || troubled(span));
  const hidden = picked ? 0 : wanted.length - spans.length;
  const layers = group.strips.length > 1 ? `${group.strips.length} layers · ` : "";
  return h(
    "section.group",
    {},
    h(
      "div.heading",
      {},
      h("h2", {}, group.name),
      h(group.served < group.total ? "span.bad" : "span", {}, `${layers}${whole(group.served)} of ${whole(group.total)} served`),
    ),
    group.total > 1 && coverage(group, found),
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

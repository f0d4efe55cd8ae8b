// Each server once, with its device's memory.
import { h } from "./dom.js";
import { gibibytes } from "./format.js";
import { findsServer } from "./search.js";
import { state } from "./state.js";

const FULL = 0.9; // as in the alert ExpertsMemoryNearlyFull

const filled = (one) => (one.memory_bytes ? Math.min(1, one.memory_used_bytes / one.memory_bytes) : 0);

export const nearlyFull = (one) => filled(one) > FULL;

export const track = (share) => h("span.track", {}, h("i", { style: `width: ${(100 * share).toFixed(1)}%` }));

/** Of a server or a replica. */
export function who(one, ...facts) {
  return h(
    "div.who",
    {},
    h("button.name.host", { "data-find": one.server, title: one.host }, one.host),
    h("span", {}, [one.server, one.address, one.device, ...facts].filter(Boolean).join(" · ")),
  );
}

function serverRow(one) {
  const known = one.memory_bytes > 0 && one.memory_used_bytes !== null;
  return h(
    `div.server.${one.state}`,
    {},
    who(one),
    h("span.state", {}, one.state),
    h(
      `div.bar.memory.${nearlyFull(one) ? "full" : ""}`,
      {},
      track(filled(one)),
      h("span.number", {}, known ? `${gibibytes(one.memory_used_bytes)} of ${gibibytes(one.memory_bytes)} GiB` : "–"),
    ),
  );
}

export function serversCard() {
  const matching = state.view.hosts.filter(findsServer);
  const shown = matching.length ? matching : state.view.hosts;
  return (
    shown.length > 0 &&
    h(
      "section.group",
      {},
      h("div.heading", {}, h("h2", {}, "Servers"), h("span", {}, "and what each uses of its device's memory")),
      h("div.hosts", {}, shown.map(serverRow)),
    )
  );
}

// What the search field finds: experts by a part of their name, and servers with all that they host.
import { h } from "./dom.js";
import { count } from "./format.js";
import { allCells, state } from "./state.js";

const FIRST_NAMES = 12;

const holds = (text) => text.toLowerCase().includes(state.query.toLowerCase());

export const findsServer = (one) => [one.server, one.host, one.address].some(holds);

/** A set of names, with an exact match first. Null without a search. */
export function foundExperts() {
  if (!state.query) return null;
  const named = allCells().map((cell) => cell.uid).filter(holds);
  const ending = named.filter((uid) => uid === state.query || uid.endsWith(`.${state.query}`));
  const spans = state.view.groups.flatMap((group) => group.spans);
  const hosted = spans.filter((span) => span.replicas.some(findsServer)).flatMap((span) => span.pools);
  return new Set([...ending, ...named, ...hosted]);
}

export function results(found) {
  const first = [...(found ?? [])].slice(0, FIRST_NAMES);
  return h(
    "section.results",
    {},
    found &&
      h(
        "p.alert.found",
        {},
        h("b", {}, found.size ? `${count(found.size, "expert")} found` : "Nothing found"),
        first.map((uid) => h("button.chip", { "data-pool": uid }, uid)),
        found.size > first.length && "…",
      ),
  );
}

// Load over time.
import { h } from "./dom.js";
import { duration, most } from "./format.js";
import { state } from "./state.js";

const MIN_SAMPLES = 15; // across a chart, so that its first seconds are not stretched

const samples = () => Math.max(MIN_SAMPLES, most(Object.values(state.view.loads).map((loads) => loads.length)));

export const period = () => `last ${duration(samples() * state.view.sample_s)}`;

/** Percentages, the newest at the right edge. A null breaks the line. */
export function chart(values) {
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

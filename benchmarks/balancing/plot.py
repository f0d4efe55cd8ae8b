"""Draws the table of scenarios."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from balancing.simulator import IDEAL, OURS

Table = Mapping[str, Mapping[str, float]]  # by scenario, then by policy


def draw(throughputs: Table, p99s_s: Table, path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    names = list(throughputs)
    for policy, marker in zip(throughputs[names[0]], "osv^DP|", strict=True):
        color = {OURS: "crimson", IDEAL: "black"}.get(policy)
        size, alpha, order = (110, 1.0, 3) if color else (36, 0.7, 4)
        shares = [100 * throughputs[name][policy] for name in names]
        ratios = [p99s_s[name][policy] / p99s_s[name][IDEAL] for name in names]
        for axes, values in ((left, shares), (right, ratios)):
            axes.scatter(values, names, size, color, marker=marker, alpha=alpha, zorder=order, label=policy)
            axes.grid(alpha=0.3)
    left.set_xlabel("throughput at saturation, % of capacity (higher is better)")
    right.set_xlabel("p99 latency at 80% load, times the ideal's (lower is better)")
    right.set_xscale("log")
    left.invert_yaxis()
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)

"""Our balancing policy against five others and the ideal, as Markdown tables.

python benchmarks/balance.py [--plot docs/img/balancing.png]    simulated: about two minutes
python benchmarks/balance.py --real [--hedge]                   real processes beside the simulator
python benchmarks/balance.py --pick-cost
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import mean

from balancing.baselines import BASELINES
from balancing.pick_cost import pick_cost_us
from balancing.results import Served, latency_s, shed_s, throughput
from balancing.scenarios import SCENARIOS, Scenario
from balancing.simulator import OURS, POLICIES, simulate


def row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def simulated(seed: int, plot: Path | None) -> None:
    shares: dict[str, dict[str, float]] = {}
    p99s_s: dict[str, dict[str, float]] = {}
    sheds_s: dict[str, float] = {}
    heading("Throughput at saturation, % of summed capacity:", "scenario", *POLICIES, "ours / best rival")
    for scenario in SCENARIOS:
        cells = shares[scenario.name] = {}
        for policy in POLICIES:
            calls = simulate(scenario, policy, True, seed)
            cells[policy] = throughput(scenario, calls)
            if any(machine.slows for machine in scenario.machines):
                sheds_s[policy] = shed_s(scenario, calls)
        lead = cells[OURS] / max(cells[policy] for policy in BASELINES)
        row([scenario.name, *(f"{100 * share:.1f}" for share in cells.values()), f"{lead:.3f}"])
    heading("p99 latency at 80% load, ms:", "scenario", *POLICIES, "ours / best rival")
    for scenario in SCENARIOS:
        cells = p99s_s[scenario.name] = {
            policy: latency_s(scenario, simulate(scenario, policy, False, seed), 0.99) for policy in POLICIES
        }
        lead = cells[OURS] / min(cells[policy] for policy in BASELINES)
        row([scenario.name, *(f"{1000 * p99_s:,.0f}" for p99_s in cells.values()), f"{lead:.2f}"])
    heading("Seconds until a replica that slows tenfold has lost its excess share:", *POLICIES)
    row(f"{seconds:.2f}".replace("inf", "never") for seconds in sheds_s.values())
    if plot:
        from balancing.plot import draw  # only this needs matplotlib

        draw(shares, p99s_s, plot)


def figures(scenario: Scenario, saturated: bool, calls: list[Served]) -> dict[str, float]:
    if not saturated:
        return {f"p{n} at 80% load, ms": 1000 * latency_s(scenario, calls, n / 100) for n in (50, 99)}
    found = {"throughput, % of set rates": 100 * throughput(scenario, calls)}
    return found if scenario.steady else found | {"excess share lost, s": shed_s(scenario, calls)}


def real(seed: int, hedge: bool) -> None:
    from balancing.real import RUNS, run_all  # only this needs torch

    overhead, runs = run_all(seed, hedge)
    device_ms, link_ms = (1000 * seconds for seconds in overhead)
    print(f"A lone call's overhead: {device_ms:.2f} ms on the device and {link_ms:.2f} ms outside it.")
    heading("Real processes:", "scenario", "figure", "real", "simulated", "difference")
    for repeats, (scenario, saturated, count) in zip(runs, RUNS, strict=True):
        twins = [simulate(overhead.charge(scenario), OURS, saturated, seed + n) for n in range(count)]
        found, modelled = (
            [figures(scenario, saturated, calls) for calls in side] for side in (repeats, twins)
        )
        for name in found[0]:
            value, expected = (mean(run[name] for run in side) for side in (found, modelled))
            row([scenario.name, name, f"{value:.2f}", f"{expected:.2f}", f"{expected / value - 1:+.1%}"])


def pick_cost() -> None:
    heading("Microseconds:", "replicas", "other clients", "pick, median", "pick, mean", "finish, median")
    for replicas in (10, 1000):
        for crowded in (False, True):
            costs = (f"{cost:.1f}" for cost in pick_cost_us(replicas, crowded))
            row([f"{replicas:,}", "yes" if crowded else "no", *costs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--real", action="store_true")
    mode.add_argument("--pick-cost", action="store_true")
    mode.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--hedge", action="store_true", help="real calls hedge, though simulated ones cannot")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.real:
        real(options.seed, options.hedge)
    elif options.pick_cost:
        pick_cost()
    else:
        simulated(options.seed, options.plot)

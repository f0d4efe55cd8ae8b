"""How well `--auto` places experts under Zipf-skewed routing on unequal servers.

By default, a seeded simulation of the real planner against a linear-program bound. With --real, RemoteMoE on
server processes whose experts sleep, against a fixed even placement with the same memory.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy
import torch
from scipy import optimize, sparse
from torch import nn

from balancer import placement
from balancer.placement import Verdict, verdict
from balancer.placement.load import Host, Target, smooth, steady
from experts import RemoteMoE, local_swarm

SIZES = [(16, 3), (64, 4), (64, 8), (256, 8), (768, 4)]  # experts and servers
ROOM = [1.1, 1.5]  # the swarm's memory, in copies of every expert
SPEEDS = (1, 2, 4, 8)  # what a server's speed is drawn from
ROUNDS = 40  # before the shift of demand, and again after it
STEADY = 10  # the last rounds of each half, which are scored
CHEAP = 100  # (expert, server) pairs up to which branch and bound tightens the bound
NODES = 200  # of its tree: a limit on time would not repeat
ROWS = 4000  # routed in one round; demand is measured from this sample
NOISE = 0.03  # of each measurement of a server's speed
DIM = 16


def zipf(count: int, skew: float, rng: random.Random) -> list[float]:
    weights = [rank**-skew for rank in range(1, count + 1)]
    rng.shuffle(weights)
    total = sum(weights)
    return [weight / total for weight in weights]


def even(count: int, servers: int, slots: int) -> list[set[int]]:
    """Every expert has the same number of replicas, give or take one."""
    return [{(at * count // servers + step) % count for step in range(slots)} for at in range(servers)]


def throughput(shares: list[float], speeds: list[float], slots: int, hosted: list[set[int]] | None) -> float:
    """Rows a second with the best split. With `hosted=None` replicas may be fractions, which is a bound.

    The variables are each (expert, server)'s share of the device's time, then of a replica, then the rate.
    """
    count, servers = len(shares), len(speeds)
    if hosted and len(set().union(*hosted)) < count:
        return 0.0
    by_server = sparse.kron(numpy.ones((1, count)), sparse.eye(servers))
    by_expert = sparse.kron(sparse.eye(count), numpy.ones((1, servers)))
    served, pairs = sparse.kron(sparse.eye(count), numpy.array([speeds])), sparse.eye(count * servers)
    rows = [
        ([-served, None, numpy.array(shares)[:, None]], [0] * count),
        ([by_server, None, None], [1] * servers),
        ([pairs, -pairs, None], [0] * (count * servers)),
        ([None, by_server, None], [slots] * servers),
        ([None, -by_expert, None], [-1] * count),
    ]
    held = [(0, int(not hosted or e in hosted[s])) for e in range(count) for s in range(servers)]
    result = optimize.linprog(
        [0] * (2 * len(held)) + [-1],
        sparse.bmat([blocks for blocks, _ in rows]),
        [limit for _, limits in rows for limit in limits],
        bounds=[*held, *held, (0, None)],
    )
    return float(-result.fun)


def best(shares: list[float], speeds: list[float], slots: int) -> float:
    """A proven bound on the rate with whole replicas, by branch and bound on the least top level.

    The variables are each (expert, server)'s share of the expert's rows, then its replica, then the level.
    """
    count, servers = len(shares), len(speeds)
    pairs, size = sparse.eye(count * servers), count * servers
    by_server = sparse.kron(numpy.ones((1, count)), sparse.eye(servers))
    by_expert = sparse.kron(sparse.eye(count), numpy.ones((1, servers)))
    loads, able = sparse.kron([shares], sparse.eye(servers)), numpy.array(speeds)[:, None] / sum(speeds)
    rows = [
        ([-by_expert, None, None], [-1] * count),
        ([loads, None, -able], [0] * servers),
        ([pairs, -pairs, None], [0] * size),
        ([None, by_server, None], [slots] * servers),
    ]
    result = optimize.milp(
        [0] * (2 * size) + [1],
        constraints=optimize.LinearConstraint(
            sparse.bmat([blocks for blocks, _ in rows]), ub=[limit for _, limits in rows for limit in limits]
        ),
        integrality=[0] * size + [1] * size + [0],
        bounds=optimize.Bounds(0, [1] * (2 * size) + [numpy.inf]),
        options={"node_limit": NODES},
    )
    return sum(speeds) / float(result.mip_dual_bound)


class Half(NamedTuple):
    auto: float  # of the bound
    relaxed: float  # the same rate, of the linear program with fractions of replicas
    even: float  # of the bound
    loads: int  # once steady


def simulate(count: int, servers: int, room: float, skew: float, seed: int) -> list[Half]:
    """All servers start empty, and in every round all decide at once, on the same old view.

    A target reaches the other servers a round after its leader set it.
    """
    rng, sampler = random.Random(seed), numpy.random.default_rng(seed)
    speeds = [float(rng.choice(SPEEDS)) for _ in range(servers - 2)] + [SPEEDS[0], SPEEDS[-1]]
    rng.shuffle(speeds)
    slots = math.ceil(room * count / servers)
    sizes = {str(expert): 1 for expert in range(count)}
    hosted: dict[str, set[str]] = {f"{seed}-{at}": set() for at in range(servers)}
    targets: dict[str, Target] = {}
    search = random.Random(seed)  # of its own, so that the planner cannot change the scenario
    demand: Mapping[str, float] = {}
    known: Mapping[str, float] = {}  # the servers' speeds
    results = []
    for _ in range(2):
        shares = zipf(count, skew, rng)
        bound, rate, rates, loads = throughput(shares, speeds, slots, None), 0.0, [], 0
        scored = None
        for step in range(ROUNDS):
            counted = step >= ROUNDS - STEADY
            if scored != (current := [set(map(int, own)) for own in hosted.values()]):
                rate, scored = throughput(shares, speeds, slots, current), current
            rates.append(rate)
            rows = sampler.multinomial(ROWS, shares)
            demand = smooth(demand, {str(e): rate * int(n) / ROWS for e, n in enumerate(rows)})
            noisy = [speed * rng.gauss(1, NOISE) for speed in speeds]
            known = steady(known, dict(zip(hosted, noisy, strict=True)))
            view = {key: Host(known[key], frozenset(own), sizes, slots) for key, own in hosted.items()}
            leaders, told = {key: placement.leader(key, targets) for key in view}, targets
            targets = {
                key: placement.aim(key, view, demand, told.get(key, {}), search)
                for key in view
                if leaders[key] == key
            }
            moves = {
                key: placement.plan(key, view, demand, (targets if leader == key else told)[leader])
                for key, leader in leaders.items()
            }
            for key, move in moves.items():
                for expert in move.drop:
                    others = [other for other in view if other != key and expert in view[other].experts]
                    leaving = [other for other in others if expert in moves[other].drop]
                    if verdict(key, set(others) - set(leaving), leaving) is not Verdict.STAY:
                        hosted[key].remove(expert)
                added = move.add[: slots - len(hosted[key])]
                hosted[key].update(added)
                loads += counted * len(added)
        fixed = throughput(shares, speeds, slots, even(count, servers, slots))
        tight = min(bound, best(shares, speeds, slots)) if count * servers <= CHEAP else bound
        mean = statistics.mean(rates[-STEADY:])
        results.append(Half(mean / tight, mean / bound, fixed / tight, loads))
    return results


def report_simulation(seeds: range, skew: float) -> None:
    scores = "auto: mean | worst | after a shift: mean | worst | relaxed: worst"
    print(f"| experts | servers | memory | {scores} | even | loads |")
    print("|---" * 10 + "|")
    everything: list[Half] = []
    for count, servers in SIZES:
        for room in ROOM:
            runs = [simulate(count, servers, room, skew, seed) for seed in seeds]
            halves, cells = [half for run in runs for half in run], [str(count), str(servers), f"{room}x"]
            for same in zip(*runs, strict=True):
                autos = [half.auto for half in same]
                cells += [f"{statistics.mean(autos):.0%}", f"{min(autos):.0%}"]
            cells.append(f"{min(half.relaxed for half in halves):.0%}")
            cells.append(f"{statistics.mean(half.even for half in halves):.0%}")
            cells.append(f"{statistics.mean(half.loads for half in halves) / STEADY:.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)
            everything += halves
    autos = [half.auto for half in everything]
    print(
        f"\nMean {statistics.mean(autos):.1%}, worst {min(autos):.1%}; "
        f"{sum(auto >= 0.9 for auto in autos)} of {len(autos)} reach 90% of the bound, "
        f"and {sum(half.relaxed >= 0.9 for half in everything)} of the relaxed bound."
    )


class Sleeper(nn.Module):
    """Its server's speed is not part of its identity."""

    identity_ignores = ("rows_per_s",)

    def __init__(self, index: int, rows_per_s: float) -> None:
        super().__init__()
        self.scale, self.rows_per_s = nn.Parameter(torch.full((DIM,), 1.0 + index)), rows_per_s

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(len(x) / self.rows_per_s)
        return x * self.scale

    def example_inputs(self, rows: int) -> tuple[torch.Tensor]:
        return (torch.randn(rows, DIM),)


class FixedRouter(nn.Module):
    def __init__(self, chosen: torch.Tensor) -> None:
        super().__init__()
        self.chosen = chosen

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.chosen, torch.ones(len(tokens), 1)


def report_real(seed: int, skew: float, settle_s: float) -> None:
    count, speeds, slots, tokens, timed_s = 16, [1000.0, 2000.0, 4000.0], 8, 2048, 5.0
    shares, fixed = zipf(count, skew, random.Random(seed)), even(count, len(speeds), slots)
    torch.manual_seed(seed)
    chosen, x = torch.multinomial(torch.tensor(shares), tokens, True)[:, None], torch.randn(tokens, DIM)
    bound = throughput(shares, speeds, slots, None)
    print(f"Bound: {bound:.0f} tokens/s")

    def tokens_per_s(moe: RemoteMoE, seconds: float) -> float:
        start, calls = time.monotonic(), 0
        while time.monotonic() - start < seconds:
            torch.testing.assert_close(moe(x), x * (1.0 + chosen))
            calls += 1
        return calls * tokens / (time.monotonic() - start)

    for name, options in [("even", {}), ("auto", {"auto": True, "memory": slots * DIM * 4})]:
        with local_swarm({}, replicas=0, threads=1) as swarm, torch.no_grad():
            for speed, own in zip(speeds, fixed, strict=True):
                experts = {f"moe.{e}": Sleeper(e, speed) for e in (range(count) if options else own)}
                swarm.add_server(experts, wait=False, **options)
            for server in swarm.servers:
                server.wait_ready()
            moe = RemoteMoE(
                dht=swarm.dht,
                uid_prefix="moe.",
                in_features=DIM,
                num_experts=count,
                router=FixedRouter(chosen),
            )
            tokens_per_s(moe, settle_s if options else 3.0)
            rate = tokens_per_s(moe, timed_s)
            stats = [expert.expert_balancer.stats() for expert in moe.experts]
            hosted = [
                {e for e in range(count) if any(one.id == server.id for one in stats[e])}
                for server in swarm.servers
            ]
            print(
                f"{name}: {rate:.0f} tokens/s, {rate / bound:.0%} of the bound; "
                f"its placement allows {throughput(shares, speeds, slots, hosted) / bound:.0%}; "
                f"{sum(one.failures for pool in stats for one in pool)} failures",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="use server processes")
    parser.add_argument("--seeds", type=int, default=3, help="simulated runs of each size")
    parser.add_argument("--seed", type=int, default=0, help="of the routing; in simulation, the first")
    parser.add_argument("--skew", type=float, default=1.0, help="Zipf's exponent")
    parser.add_argument("--settle", type=float, default=30.0, help="seconds of calls before --auto is timed")
    args = parser.parse_args()
    if args.real:
        report_real(args.seed, args.skew, args.settle)
    else:
        report_simulation(range(args.seed, args.seed + args.seeds), args.skew)


if __name__ == "__main__":
    main()

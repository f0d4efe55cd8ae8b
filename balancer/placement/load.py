"""What the planner knows: each server's speed and memory, each expert's demand, and the load they make."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

Target = Mapping[str, frozenset[str]]  # the experts that each server is to host

_NEWS = 0.3  # the weight of one round: a shift shows in three, and noise is more than halved
_FORGOTTEN = 1e-3  # rows a second
_FITS = 5  # alternations: one is exact when all experts cost the same

_SWEEPS = 30  # most placements settle in five; a chain of servers takes longer
_SETTLED = 1e-5  # of the strain: levels are then right to a fraction of a percent
_POWER = 16  # lower powers let one slow server stay well above the rest

Change = tuple[str, str, bool]  # a server, an expert, and whether it then hosts it
Undo = tuple[dict[str, float], dict[str, dict[str, float]]]


class Host(NamedTuple):
    speed: float  # the demand that would keep its device busy
    experts: frozenset[str]
    sizes: Mapping[str, int] = {}  # of its candidates, in bytes; a server with none does not move
    budget: int = 0

    def free(self, experts: Iterable[str]) -> int:
        """The bytes that hosting `experts` would leave."""
        return self.budget - sum(self.sizes.get(expert, 0) for expert in experts)

    def make_room(self, expert: str, free: int, spares: Sequence[str]) -> tuple[int, int]:
        """How many of the first `spares` must go for `expert`, and the bytes left: negative if it fails."""
        count, free = 0, free - self.sizes[expert]
        while free < 0 and count < len(spares):
            count, free = count + 1, free + self.sizes.get(spares[count], 0)
        return count, free


class Move(NamedTuple):
    drop: list[str]
    add: list[str]  # the most needed first; they fit once all of `drop` have gone


def smooth(known: Mapping[str, float], latest: Mapping[str, float]) -> dict[str, float]:
    """Each expert's rows a second, after one more round of measurements."""
    mixed = {e: (1 - _NEWS) * known.get(e, 0.0) + _NEWS * latest.get(e, 0.0) for e in {*known, *latest}}
    return {expert: rate for expert, rate in mixed.items() if rate > _FORGOTTEN}


def steady(known: Mapping[str, float], latest: Mapping[str, float]) -> dict[str, float]:
    """The speed of each server in `latest`. A search would take every error in one for a gain."""
    return {key: (1 - _NEWS) * known.get(key, speed) + _NEWS * speed for key, speed in latest.items()}


def speeds_and_costs(
    capacities: Mapping[tuple[str, str], float], servers: Collection[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Fits the capacity of each (server, expert) as the server's speed over the cost of the expert's row.

    A server with no capacity gets the mean speed. An expert with none is left out, and its cost is about 1.
    """
    logs = {pair: math.log(capacity) for pair, capacity in capacities.items()}
    speeds: dict[str, float] = {}
    costs: dict[str, float] = {}
    for _ in range(_FITS):
        by_server, by_expert = defaultdict(list), defaultdict(list)
        for (server, expert), value in logs.items():
            by_server[server].append(value + costs.get(expert, 0.0))
        speeds = {server: fmean(values) for server, values in by_server.items()}
        for (server, expert), value in logs.items():
            by_expert[expert].append(speeds[server] - value)
        costs = {expert: fmean(values) for expert, values in by_expert.items()}
    usual = fmean(speeds.values()) if speeds else 0.0
    return (
        {server: math.exp(speeds.get(server, usual)) for server in servers},
        {expert: math.exp(cost) for expert, cost in costs.items()},
    )


class Flow:
    """How demand spreads over a placement when clients level the servers, and what a change would gain.

    A server's level is its load over its speed: the share of time that it is busy.
    """

    def __init__(
        self, speeds: Mapping[str, float], hosted: Mapping[str, Collection[str]], demand: Mapping[str, float]
    ) -> None:
        self.speeds, self.demand = speeds, demand
        self.loads = dict.fromkeys(speeds, 0.0)
        self.shares: dict[str, dict[str, float]] = {}  # by expert, then by each server that hosts it
        for server in sorted(hosted):
            for expert in sorted(hosted[server]):
                self.shares.setdefault(expert, {})[server] = 0.0
        for expert, shares in self.shares.items():
            self._pour(expert, list(shares))
        self._settle()

    def level(self, server: str) -> float:
        return self.loads[server] / self.speeds[server]

    def top(self) -> float:
        return max(map(self.level, self.speeds))

    def strain(self) -> float:
        """Close to the top level, but it also falls when the second busiest server is relieved."""
        powers = sum([(load / self.speeds[server]) ** _POWER for server, load in self.loads.items()])
        return float((powers / len(self.loads)) ** (1 / _POWER))

    def apply(self, changes: Sequence[Change], also: Iterable[str] = ()) -> Undo:
        """Spreads only the experts that change, and `also`. None of them may be left without a server."""
        shares = {expert: self.shares[expert] for expert in [*(expert for _, expert, _ in changes), *also]}
        undo, holders = (dict(self.loads), shares), {expert: list(held) for expert, held in shares.items()}
        for server, expert, hosts in changes:
            (holders[expert].append if hosts else holders[expert].remove)(server)
        # Those with one server have no choice, so they go first and the others flow around them.
        for expert in sorted(holders, key=lambda expert: len(holders[expert])):
            self._pour(expert, holders[expert])
        return undo

    def revert(self, undo: Undo) -> None:
        self.loads, shares = undo
        self.shares.update(shares)

    def _settle(self) -> None:
        shared = [e for e, shares in self.shares.items() if len(shares) > 1 and self.demand.get(e)]
        for _ in range(_SWEEPS):
            before = self.strain()
            for expert in shared:
                self._pour(expert, list(self.shares[expert]))
            if abs(before - self.strain()) <= _SETTLED * before:
                break

    def _pour(self, expert: str, servers: list[str]) -> None:
        """Takes the expert's demand off, and fills the lowest of `servers` with it."""
        loads, speeds = self.loads, self.speeds
        for server, share in self.shares[expert].items():
            loads[server] -= share
        total, speed, level = self.demand.get(expert, 0.0), 0.0, 0.0
        if len(servers) == 1:
            self.shares[expert] = {servers[0]: total}
            loads[servers[0]] += total
            return
        shares = self.shares[expert] = dict.fromkeys(servers, 0.0)
        if not total:
            return
        for server in sorted(servers, key=self.level):
            if speed and self.level(server) >= level:
                break
            total, speed = total + loads[server], speed + speeds[server]
            level = total / speed
        for server in servers:
            shares[server] = max(0.0, level * speeds[server] - loads[server])
            loads[server] += shares[server]

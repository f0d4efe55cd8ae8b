"""Puts what replicas publish on one scale, for the placement planner."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean

_NEWS = 0.3  # the weight of one round: a shift shows in three, and noise is more than halved
_FORGOTTEN = 1e-3  # rows a second
_FITS = 5  # alternations: one is exact when all experts cost the same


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

"""Turns the calls of one run, simulated or real, into figures."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from balancing.scenarios import Scenario


class Served(NamedTuple):
    started_at: float  # the first attempt
    finished_at: float
    rows: int
    machine: int


def throughput(scenario: Scenario, calls: Sequence[Served]) -> float:
    """Rows served, over the rows that the machines could have served at their set rates."""
    start_s, end_s = scenario.warm_s, scenario.end_s
    edges = sorted({start_s, end_s, *(at for at in scenario.slow_s if start_s < at < end_s)})
    possible = sum(scenario.capacity(a) * (b - a) for a, b in pairwise(edges))
    return sum(call.rows for call in calls if start_s <= call.finished_at < end_s) / possible


def latency_s(scenario: Scenario, calls: Sequence[Served], quantile: float) -> float:
    times = sorted(c.finished_at - c.started_at for c in calls if c.started_at >= scenario.warm_s)
    return times[int(quantile * len(times))]


def shed_s(scenario: Scenario, calls: Sequence[Served]) -> float:
    """How long the slowed machine takes to lose 90% of its excess share of the last second's rows."""
    at, machine = next((at, m) for at, m in enumerate(scenario.machines) if m.slows)
    start_s, end_s = scenario.slow_s
    before, fair = (scenario.rate(machine, now) / scenario.capacity(now) for now in (-1, start_s))
    for step in range(int((end_s - start_s) * 20)):
        now = start_s + step / 20
        sent = [call for call in calls if now - 1 <= call.started_at < now]
        rows = sum(call.rows for call in sent)
        if rows and sum(c.rows for c in sent if c.machine == at) / rows <= fair + (before - fair) / 10:
            return now - start_s
    return math.inf

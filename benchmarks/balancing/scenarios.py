"""The pools and the traffic that every policy faces."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

LOAD = 0.8  # of the capacity at each moment, in the runs that measure latency


@dataclass(frozen=True)
class Machine:
    rows_per_s: float
    latency_s: float = 0.0005  # there and back
    overhead_s: float = 0.0  # of each call, on the device
    overstates: float = 1.0
    fails: bool = False  # every call, at once
    slows: bool = False  # tenfold, during the scenario's `slow_s`


@dataclass(frozen=True)
class Scenario:
    name: str
    machines: tuple[Machine, ...]
    clients: int = 1
    callers: int = 32  # at saturation, over all clients: each sends a call as its last one returns
    sizes: tuple[int, ...] = (8,)  # rows, drawn uniformly
    churn_per_s: float = 0.0  # servers killed, each replaced by a new one
    warm_s: float = 15.0  # not measured: every client of 200 has then made some calls
    measured_s: float = 30.0
    slow_s: tuple[float, float] = (22.0, 34.0)

    @property
    def end_s(self) -> float:
        return self.warm_s + self.measured_s

    @property
    def steady(self) -> bool:
        return not self.churn_per_s and not any(machine.slows for machine in self.machines)

    def rate(self, machine: Machine, now: float) -> float:
        slow = machine.slows and self.slow_s[0] <= now < self.slow_s[1]
        return machine.rows_per_s / 10 if slow else machine.rows_per_s

    def capacity(self, now: float) -> float:
        return sum(self.rate(machine, now) for machine in self.machines if not machine.fails)

    def arrivals(self, seed: int) -> Iterator[tuple[float, int, int]]:
        """Poisson calls at `LOAD`, the same for every policy: time, client and rows."""
        rng, now, mean_rows = Random(seed), 0.0, sum(self.sizes) / len(self.sizes)
        usual, slowed = self.capacity(-1), self.capacity(self.slow_s[0])
        while True:
            capacity = slowed if self.slow_s[0] <= now < self.slow_s[1] else usual
            now += rng.expovariate(LOAD * capacity / mean_rows)
            if now >= self.end_s:
                return
            yield now, rng.randrange(self.clients), rng.choice(self.sizes)


def _pool(**fastest: float | bool) -> tuple[Machine, ...]:
    return Machine(400), Machine(800), replace(Machine(1600), **fastest)  # type: ignore[arg-type]


MIXED = (1,) * 12 + (8,) * 7 + (92,)  # a mean of 8 rows, with over half of them in one call of 20

SCENARIOS = (
    Scenario("1:2:4", _pool()),
    Scenario("1:100", (Machine(28), Machine(2800))),
    Scenario("slows tenfold, recovers", _pool(slows=True)),
    Scenario("overstates tenfold", (Machine(400, overstates=10), Machine(800), Machine(1600))),
    Scenario("fails fast", (*_pool(), Machine(1600, fails=True))),
    Scenario("distant", (Machine(400), Machine(800, latency_s=0.05), Machine(1600)), callers=48),
    Scenario("mixed sizes", _pool(), sizes=MIXED),
    Scenario("8 clients", _pool(), clients=8),
    Scenario("200 clients", _pool(), clients=200, callers=200),
    Scenario(
        "200 clients, overstates",
        (Machine(400, overstates=10), Machine(800), Machine(1600)),
        clients=200,
        callers=200,
    ),
    Scenario(
        "1,000 replicas, churn",
        tuple(Machine(1.5 * 2 ** (at % 3)) for at in range(1000)),
        callers=4000,
        churn_per_s=2.0,
        warm_s=30.0,
    ),
)

"""The policies to beat. Each skips a replica that fails or is busy until the next DHT read."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple, Protocol

from balancer.calls.measure import Offer, Outcome, Report, Work


class Policy(Protocol):
    def update(self, offers: Mapping[str, Offer], now: float) -> None: ...
    def set_reachable(self, replica_id: str, reachable: bool) -> None: ...
    def pick(self, work: Work, now: float, avoid: Container[str] = ()) -> Any: ...
    def finish(self, ticket: Any, outcome: Outcome, now: float, report: Report | None = None) -> None: ...


class Booking(NamedTuple):
    replica_id: str
    rows: float
    at: float


class Baseline:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.capacities: dict[str, float] = {}
        self.ids: list[str] = []
        self.banned: set[str] = set()
        self.dead: set[str] = set()

    def update(self, offers: Mapping[str, Offer], now: float) -> None:
        self.capacities = {key: offer.capacity or 1.0 for key, offer in offers.items()}
        self.ids = list(offers)
        self.dead &= offers.keys()
        self.banned = set(self.dead)
        self.refresh(now)

    def set_reachable(self, replica_id: str, reachable: bool) -> None:
        self.dead.add(replica_id)  # no simulated server comes back
        self.banned.add(replica_id)

    def pick(self, work: Work, now: float, avoid: Container[str] = ()) -> Booking | None:
        for _ in range(50):
            if (key := self.next(work, now)) not in self.banned and key not in avoid:
                break
        else:
            if not (left := [key for key in self.ids if key not in avoid and key not in self.dead]):
                return None
            key = self.rng.choice(left)
        self.booked(key)
        return Booking(key, work.rows, now)

    def finish(self, ticket: Booking, outcome: Outcome, now: float, report: Report | None = None) -> None:
        if outcome is not Outcome.DONE:
            self.banned.add(ticket.replica_id)
        self.learn(ticket, now, report)

    def next(self, work: Work, now: float) -> str:
        raise NotImplementedError

    def refresh(self, now: float) -> None: ...
    def booked(self, key: str) -> None: ...
    def learn(self, ticket: Booking, now: float, report: Report | None) -> None: ...


class RoundRobin(Baseline):
    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self._turn = rng.randrange(10**6)

    def next(self, work: Work, now: float) -> str:
        self._turn += 1
        return self.ids[self._turn % len(self.ids)]


class WeightedRandom(Baseline):
    def refresh(self, now: float) -> None:
        self._weights = list(accumulate(self.capacities.values()))

    def next(self, work: Work, now: float) -> str:
        return self.rng.choices(self.ids, cum_weights=self._weights)[0]


class Swarm(Baseline):
    """A heap of expected finish times, advanced by size over a moving average of the speed seen.

    The average starts from published capacity. Overlapping calls are timed from the previous reply, as in
    hivemind's PerformanceEMA, so that our own queue does not look like slowness.
    """

    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self._heap: list[tuple[float, float, str]] = []
        self._row_s: dict[str, float] = {}
        self._replied_at: dict[str, float] = {}

    def refresh(self, now: float) -> None:
        self._heap = [entry for entry in self._heap if entry[2] in self.capacities]
        floor, listed = min(self._heap)[0] if self._heap else 0.0, {entry[2] for entry in self._heap}
        self._heap += [(floor, self.rng.random(), key) for key in self.ids if key not in listed]
        heapq.heapify(self._heap)
        self._row_s = {key: self._row_s.get(key, 1 / rate) for key, rate in self.capacities.items()}

    def next(self, work: Work, now: float) -> str:
        due, _, key = self._heap[0]
        heapq.heapreplace(self._heap, (due + work.rows * self._row_s[key], self.rng.random(), key))
        return key

    def learn(self, ticket: Booking, now: float, report: Report | None) -> None:
        if report and (key := ticket.replica_id) in self._row_s:
            seconds = now - max(ticket.at, self._replied_at.get(key, 0.0))
            self._row_s[key] += 0.1 * (seconds / ticket.rows - self._row_s[key])
            self._replied_at[key] = now


class PeakEwma(Baseline):
    """The better of two by latency a row x (in flight + 1). Estimates start from published capacity."""

    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self._peaks: dict[str, tuple[float, float]] = {}
        self._in_flight: dict[str, int] = defaultdict(int)

    def refresh(self, now: float) -> None:
        self._peaks = {key: self._peaks.get(key, (1 / rate, now)) for key, rate in self.capacities.items()}

    def next(self, work: Work, now: float) -> str:
        def cost(key: str) -> float:
            row_s, at = self._peaks[key]
            return row_s * _kept(now - at) * (self._in_flight[key] + 1)

        for _ in range(10):  # both should be healthy, or there is no choice
            if self.banned.isdisjoint(pair := self.rng.sample(self.ids, min(2, len(self.ids)))):
                break
        return min(pair, key=cost)

    def booked(self, key: str) -> None:
        self._in_flight[key] += 1

    def learn(self, ticket: Booking, now: float, report: Report | None) -> None:
        self._in_flight[key := ticket.replica_id] -= 1
        if report and key in self._peaks:
            (row_s, at), sample_s = self._peaks[key], (now - ticket.at) / ticket.rows
            self._peaks[key] = max(sample_s, sample_s + (row_s - sample_s) * _kept(now - at)), now


def _kept(seconds: float) -> float:
    return math.exp(-seconds / 10)  # Finagle's decay time


class GrpcWrr(Baseline):
    """Earliest deadline first, by the rows per busy second that replies report, reweighed each second.

    gRPC ignores a replica's reports for 10 s and uses the mean weight. That only hurts it in these
    scenarios, so here it starts from published capacity and believes the first report.
    """

    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self._row_s: dict[str, float] = {}
        self._heap: list[tuple[float, float, str]] = []
        self._reweigh_at = self._clock = 0.0

    def refresh(self, now: float) -> None:
        # Phases carry over: drawn afresh, they would bias a client that makes a call or two a second.
        phases = {key: (due - self._clock) / period for due, period, key in self._heap}
        self._reweigh_at, self._heap, self._clock = now + 1, [], 0.0
        for key, capacity in self.capacities.items():
            period = self._row_s.get(key, 1 / capacity)
            self._heap.append((phases.get(key, self.rng.random()) * period, period, key))
        heapq.heapify(self._heap)

    def next(self, work: Work, now: float) -> str:
        if now >= self._reweigh_at:
            self.refresh(now)
        self._clock, period, key = self._heap[0]
        heapq.heapreplace(self._heap, (self._clock + period, period, key))
        return key

    def learn(self, ticket: Booking, now: float, report: Report | None) -> None:
        if report:
            sample_s = report.compute_s / ticket.rows
            row_s = self._row_s.get(ticket.replica_id, sample_s)
            self._row_s[ticket.replica_id] = row_s + 0.2 * (sample_s - row_s)


BASELINES: dict[str, type[Baseline]] = {
    "round-robin": RoundRobin,
    "weighted random": WeightedRandom,
    "SWARM": Swarm,
    "peak-EWMA": PeakEwma,
    "gRPC WRR": GrpcWrr,
}

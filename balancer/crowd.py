"""Shares a pool with other clients, whose requests show only in replies and published load.

News of a queue is stale before a client can use it, and clients that all chase the best replica swamp it.
So each draws by the shares that would give every replica the same latency if all clients drew by them.
The shares depend on the pool's total demand, which the draws do not move, so they do not oscillate.
"""

from collections.abc import Sequence

from balancer.measure import Replica
from balancer.values import Report

_MEMORY = 30  # replies
_CROWDED = 0.15  # of replies show other clients' work; with fewer, queues are too rare to herd into
_OWN_MARGIN = 1.5  # our own backlog is only predicted, so a report must exceed it clearly
_MAX_DEMAND = 0.98  # of capacity: the shares are then all but proportional
_NEWS_CALLS = 2.0  # how many calls' time the news of an empty queue lasts
_BISECTIONS = 14  # the latency to 0.1%


class Crowd:
    def __init__(self) -> None:
        self.present = False
        self._replies = 0
        self._seen = 0.0  # the share of replies that showed other clients' work
        self._rows = 1.0  # of a typical request
        self._latency_s = 0.0  # of a typical request, had we nothing else in flight
        self.load = 0.0  # of the whole pool, as published

    def observe(self, replica: Replica, rows: float, report: Report, now: float) -> None:
        """Called once the request no longer counts as in flight."""
        device = replica.device
        own_s = device.in_flight_s
        device.others_s, device.heard_at = max(0.0, report.backlog_s - own_s), now
        self._replies += 1
        weight = 1 / min(self._replies, _MEMORY)
        self._seen += weight * ((report.backlog_s > _OWN_MARGIN * own_s + 1e-6) - self._seen)
        self._rows += weight * (rows - self._rows)
        self._latency_s += weight * (device.latency_s + device.others_s + report.compute_s - self._latency_s)
        self.present = self._seen > _CROWDED

    def publish(self, replicas: Sequence[Replica]) -> None:
        if replicas:
            load = sum(r.load / r.row_s for r in replicas) / sum(1 / r.row_s for r in replicas)
            self.load = (self.load + load) / 2 if self.load else load

    def latency_s(self, replica: Replica, cost_s: float, now: float) -> float:
        """The last report while it is fresh, and then the latency that the shares give everyone."""
        device = replica.device
        age_s = now - device.heard_at
        lasts_s = device.others_s + _NEWS_CALLS * (replica.fixed_s + self._rows * replica.row_s)
        trust = lasts_s / (lasts_s + age_s) if lasts_s else 0.0
        trust *= trust
        own_s = (device.wait_s(now) - device.latency_s) * replica.caution + device.owed_s
        return own_s + trust * (device.latency_s + device.others_s + cost_s) + (1 - trust) * self._latency_s

    def shares(self, replicas: Sequence[Replica]) -> list[float]:
        """Calls a second for each, taking a replica as a queue whose latency is 1 / its spare rate."""
        rows = max(self._rows, 1e-3)
        lanes = [(1 / (r.fixed_s + rows * r.row_s), r.device.latency_s) for r in replicas]
        total = sum(rate for rate, _ in lanes)
        # Published load lags a burst by seconds, and the replies do not.
        demand = total * min(max(self.load, 0.85 * self._seen), _MAX_DEMAND)

        def taken(latency_s: float) -> list[float]:
            return [
                rate - 1 / (latency_s - link_s) if (latency_s - link_s) * rate > 1 else 0.0
                for rate, link_s in lanes
            ]

        low_s = 1 / max(rate for rate, _ in lanes)
        high_s = max(link_s for _, link_s in lanes) + len(lanes) / (total - demand) + low_s
        for _ in range(_BISECTIONS):
            middle_s = (low_s * high_s) ** 0.5
            low_s, high_s = (middle_s, high_s) if sum(taken(middle_s)) < demand else (low_s, middle_s)
        return taken(high_s)

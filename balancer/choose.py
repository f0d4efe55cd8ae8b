"""Chooses the replica for each request."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from random import Random

from balancer.values import Offer, Outcome, Report, Work

_REST_S = (0.5, 30.0)  # after the first failure, and at most; Envoy's base is 30 s


@dataclass
class _Replica:
    offer: Offer
    served_s: float  # all the work that it was given, in its own seconds
    in_flight_s: float = 0.0
    failures_in_a_row: int = 0
    rests_until: float = -math.inf
    reachable: bool = True


@dataclass(frozen=True)
class Ticket:
    """A request that is booked on a replica. Each must be passed to `Balancer.finish` once."""

    replica_id: str
    cost_s: float
    state: _Replica


class Balancer:
    """One client's view of one pool. Not thread-safe."""

    def __init__(self, rng: Random, backward_factor: float = 2.5) -> None:
        self._rng = rng
        self._backward_factor = backward_factor
        self._replicas: dict[str, _Replica] = {}
        self._mean_capacity = 1.0

    def update(self, offers: Mapping[str, Offer], now: float) -> None:
        """Replaces the pool's members and what they publish."""
        level_s = min((replica.served_s for replica in self._replicas.values()), default=0.0)
        self._replicas = {
            key: self._replicas.get(key) or _Replica(offer, level_s) for key, offer in offers.items()
        }
        for key, offer in offers.items():
            self._replicas[key].offer = offer
        known = [offer.capacity for offer in offers.values() if offer.capacity]
        self._mean_capacity = sum(known) / len(known) if known else 1.0

    def set_reachable(self, replica_id: str, reachable: bool, now: float) -> None:
        """An unreachable replica is never picked."""
        if replica := self._replicas.get(replica_id):
            replica.reachable = reachable

    def resting(self, replica_id: str, now: float) -> bool:
        return now < self._replicas[replica_id].rests_until

    def pick(self, work: Work, now: float, avoid: Container[str] = ()) -> Ticket | None:
        """Books the best replica outside `avoid`. A resting one is used only if there is no other."""
        usable = [(key, r) for key, r in self._replicas.items() if r.reachable and key not in avoid]
        if not usable:
            return None

        def rank(entry: tuple[str, _Replica]) -> tuple[bool, float]:
            replica = entry[1]
            phase_s = self._rng.random() * self._cost_s(replica, work)
            return now < replica.rests_until, replica.served_s + replica.in_flight_s + phase_s

        key, chosen = min(usable, key=rank)
        for replica in self._replicas.values():
            if not replica.reachable or now < replica.rests_until:  # time off earns no credit
                replica.served_s = max(replica.served_s, chosen.served_s)
        return self.book(key, work, now)

    def book(self, replica_id: str, work: Work, now: float) -> Ticket | None:
        """Books a request that must go to this replica. None if it has left the pool."""
        if not (replica := self._replicas.get(replica_id)):
            return None
        cost_s = self._cost_s(replica, work)
        replica.served_s += cost_s
        replica.in_flight_s += cost_s
        return Ticket(replica_id, cost_s, replica)

    def finish(self, ticket: Ticket, outcome: Outcome, now: float, report: Report | None = None) -> None:
        replica = ticket.state
        replica.in_flight_s -= ticket.cost_s
        if outcome is Outcome.DONE:
            replica.failures_in_a_row, replica.rests_until = 0, -math.inf
        elif outcome not in (Outcome.ABANDONED, Outcome.BUSY):
            replica.rests_until = now + min(_REST_S[0] * 2 ** min(replica.failures_in_a_row, 16), _REST_S[1])
            replica.failures_in_a_row += 1

    def _cost_s(self, replica: _Replica, work: Work) -> float:
        passes = work.forward + work.backward * self._backward_factor
        return passes * work.rows / (replica.offer.capacity or self._mean_capacity)

"""Gets pieces served: books each on a replica, sends one request to each server, and retries what fails."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from balancer.calls.measure import Work
from experts.client.convoy import Convoy
from experts.client.failover import Patience, Search
from experts.client.flight import Flight, fly_all
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.errors import ExpertsError, NoReplicaError
from experts.moe.choices import Piece

T = TypeVar("T")

MakeFlight = Callable[[Convoy, list[Piece]], Flight[T]]


class PoolGone(ExpertsError):
    """An expert that may be skipped has no replica left."""


class Pass(NamedTuple):
    """How the pieces of one pass are booked."""

    work: Callable[[int], Work]  # from rows
    divide: bool  # a piece may still be split over its replicas
    on_gone: Callable[[Piece], None] | None  # None waits for a replica


class Dispatcher:
    """One pass, forward or backward."""

    def __init__(self, pools: Sequence[Pool], patience: Patience, how: Pass) -> None:
        self._pools, self._patience, self._how = pools, patience, how
        self._searches: dict[Piece, Search] = {}

    def serve(self, pieces: list[Piece], make_flight: MakeFlight[T]) -> list[T]:
        """Each server's value. Raises RemoteExpertError or NoReplicaError."""
        values: list[T] = []
        while pieces:
            groups = self._book(pieces)
            try:
                flights = [(make_flight(convoy, own), own) for convoy, own in groups]
            except BaseException:  # such as a replay whose inputs were changed in place
                for convoy, _ in groups:
                    convoy.end(InterruptedError())
                raise
            done, pieces = self.fly(flights)
            values += done
        return values

    def fly(self, flights: Sequence[tuple[Flight[T], Sequence[Piece]]]) -> tuple[list[T], list[Piece]]:
        """The values of those that were served, and the pieces of the others."""
        fly_all([flight for flight, _ in flights])
        failed = [(flight, piece) for flight, pieces in flights if flight.setback for piece in pieces]
        for flight, piece in failed:
            self._search(piece).note(flight)
        return [flight.value for flight, _ in flights if not flight.setback], [piece for _, piece in failed]

    def _book(self, pieces: list[Piece]) -> list[tuple[Convoy, list[Piece]]]:
        fresh = [piece for piece in pieces if piece not in self._searches]
        wanted = [(self._pools[piece.expert], self._how.work(len(piece.slots))) for piece in fresh]
        planned = dict(zip(fresh, Pool.split_jointly(wanted, whole=not self._how.divide), strict=True))
        booked = [pair for piece, leases in planned.items() for pair in _cut(piece, leases)]
        try:
            for piece in pieces:
                if not planned.get(piece):
                    booked += self._find(piece)
        except BaseException:
            for lease, _ in booked:
                lease.end(InterruptedError())
            raise
        by_server: dict[str, tuple[list[Lease], list[Piece]]] = {}
        for lease, piece in booked:
            leases, own = by_server.setdefault(lease.replica.id, ([], []))
            leases.append(lease)
            own.append(piece)
        return [(Convoy(leases), own) for _, (leases, own) in sorted(by_server.items())]

    def _find(self, piece: Piece) -> list[tuple[Lease, Piece]]:
        """For a piece that has met trouble. Nothing, if its pool is gone and may be skipped."""
        pool, work = self._pools[piece.expert], self._how.work(len(piece.slots))
        try:
            return [(self._search(piece).lease(work, wait_if_empty=not self._how.on_gone), piece)]
        except NoReplicaError:
            if not self._how.on_gone or pool.alive:
                raise
            self._how.on_gone(piece)
            return []

    def _search(self, piece: Piece) -> Search:
        if piece not in self._searches:
            self._searches[piece] = Search(self._pools[piece.expert], self._patience)
        return self._searches[piece]


def _cut(piece: Piece, leases: Sequence[Lease]) -> list[tuple[Lease, Piece]]:
    if len(leases) < 2:
        return [(lease, piece) for lease in leases]
    stops = list(itertools.accumulate(int(lease.rows) for lease in leases))
    slots = [piece.slots[start:stop] for start, stop in itertools.pairwise([0, *stops])]
    return [(lease, Piece(piece.expert, own)) for lease, own in zip(leases, slots, strict=True)]

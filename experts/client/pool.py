"""Books work on the live replicas of one expert."""

import os
import random
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from balancer.calls.choose import Balancer, Ticket
from balancer.calls.measure import Devices, Outcome, Quote, Work
from balancer.calls.split import divide_jointly
from experts.client.compression import Compression
from experts.client.lease import Lease, Replica
from experts.client.ledger import Ledger
from experts.client.membership import Membership, Roster
from experts.client.tally import expert_tally
from experts.swarm.upstream import DHT
from experts.wire.frames import Header


class _Shared:
    """Pools on one server share its device, so a process's balancers keep one account, under one lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.devices = Devices()
        self.rng = random.Random()


_shared = _Shared()
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class ReplicaStats(NamedTuple):
    id: str
    capacity: float | None  # as published, in rows per second
    state: str  # "serving", "resting" or "unreachable"
    rows: float  # served for this client
    calls: int
    failures: int


class Pool(Membership):
    """Thread-safe, and does no I/O."""

    def __init__(self, dht: DHT, uid: str, update_period_s: float, backward_factor: float) -> None:
        self.tally = expert_tally(uid)
        self.random_modes: set[bool] = set()  # the values of `training` in which the expert draws
        self.description: Header = {}  # a replica's reply to INFO
        self.trainer: Any = None  # while a RemoteOptimizer has this pool
        self.compression: Compression | None = None
        self.ledger: Ledger | None = None
        self.missed_backward = self.weights_loaded = False
        self._settings = (update_period_s, backward_factor)
        super().__init__(dht, uid, update_period_s)  # last, since news may arrive at once
        with _shared.lock:
            _pools.add(self)

    def copy(self) -> "Pool":
        twin = type(self)(self.dht, self.uid, *self._settings)
        with twin._lock:
            twin.identity, twin.settled, twin._seen = self.identity, self.settled, self._seen
            twin.compression = self.compression
            twin._admit()
        return twin

    def credit(self) -> Header | None:
        """What a backward that trains is filed under. None if it has nobody to train for."""
        if self.train == "async":
            return {"id": secrets.token_hex(8)}
        self.missed_backward |= not self.ledger
        return self.ledger.credit() if self.ledger else None

    def pick(self, work: Work, avoid: Container[str] = ()) -> Lease | None:
        """Books the best replica, or returns None if there is none right now."""
        with self._lock:
            now = self._review()
            while ticket := self._balancer.pick(work, now, avoid):
                if not (replica := self._replicas[ticket.replica_id]).link.down:
                    return self._lease(replica, ticket, work)
                self._unbook([ticket], [replica], now)
            return None

    def split(self, work: Work) -> list[Lease]:
        """Books the rows on as many replicas as pays: possibly one, or none if there is none right now."""
        with self._lock:
            now = self._review()
            while tickets := self._balancer.split(work, now):
                if leases := self._lease_all(tickets, work, now):
                    return leases
            return []

    @staticmethod
    def split_jointly(wanted: Sequence[tuple["Pool", Work]], whole: bool) -> list[list[Lease]]:
        """Books work on several pools so that the servers that they share finish together.

        A pool with no healthy replica gets no lease.
        """
        with _shared.lock:
            lanes = []
            for pool, work in wanted:
                now = pool._review()
                found = pool._balancer.lanes(work, now)
                lanes.append({key: lane for key, lane in found.items() if not pool._replicas[key].link.down})
            plans = divide_jointly([int(work.rows) for _, work in wanted], lanes, whole)
            return [
                pool._book_plan(work, plan, now) for (pool, work), plan in zip(wanted, plans, strict=True)
            ]

    def _book_plan(self, work: Work, plan: Mapping[str, int], now: float) -> list[Lease]:
        leases = []
        for key, rows in plan.items():
            part = (
                work
                if len(plan) == 1
                else work._replace(rows=rows, nbytes=int(work.nbytes * rows / work.rows))
            )
            leases.append(self._lease(self._replicas[key], self._balancer.book(key, part, now), part))
        return leases

    def quotes(self, work: Work, avoid: Container[str]) -> tuple[dict[str, Replica], dict[str, Quote]]:
        """The members, and what those that can be used right now would cost: in a large pool, a sample."""
        with self._lock:
            now, members = self._review(), self._replicas
            return members, self._balancer.quotes(
                work, now, lambda key: key not in avoid and not members[key].link.down
            )

    def hedge_after_s(self, lease: Lease) -> float | None:
        if len(self._replicas) < 2 or not lease.ticket:
            return None
        with self._lock:
            return self._balancer.hedge_after_s(lease.ticket)

    def hedge(self, work: Work, avoid: Container[str]) -> Lease | None:
        """Books a second copy of a request, if the budget allows."""
        with self._lock:
            now = self._review()
            ticket = self._balancer.hedge(work, now, avoid)
            return next(iter(self._lease_all([ticket], work, now)), None) if ticket else None

    def retry_delay_s(self) -> float:
        with self._lock:
            return self._balancer.retry_delay_s(time.monotonic())

    def book(self, replica: Replica, work: Work) -> Lease:
        """Books a request that only this replica can serve, even if it has left the pool."""
        with self._lock:
            now = self._settle_debts()
            return self._lease(replica, self._balancer.book(replica.id, work, now), work)

    def stats(self) -> list[ReplicaStats]:
        with self._lock:
            now = time.monotonic()
            return [
                ReplicaStats(r.id, r.capacity, self._state(r, now), r.rows, r.calls, r.failures)
                for r in self._replicas.values()
            ]

    def _state(self, replica: Replica, now: float) -> str:
        if replica.link.down:
            return "unreachable"
        return "resting" if self._balancer.resting(replica.id, now) else "serving"

    def _lease_all(self, tickets: list[Ticket], work: Work, now: float) -> list[Lease]:
        """Nothing, if another pool has found one of their servers to be down."""
        replicas = [self._replicas[ticket.replica_id] for ticket in tickets]
        down = [replica for replica in replicas if replica.link.down]
        if not down:
            return [
                self._lease(replica, ticket, work) for replica, ticket in zip(replicas, tickets, strict=True)
            ]
        self._unbook(tickets, down, now)
        return []

    def _unbook(self, tickets: list[Ticket], down: list[Replica], now: float) -> None:
        for ticket in tickets:
            self._balancer.finish(ticket, Outcome.ABANDONED, now)
        for replica in down:
            self._set_down(replica)

    def _lease(self, replica: Replica, ticket: Ticket | None, work: Work) -> Lease:
        self._in_flight += 1
        return Lease(self, replica, ticket, work)

    def forgive(self, ticket: Ticket) -> None:
        self._forgiven.append(ticket)  # no lock: a finalizer may call this while its thread holds it

    def end(self, lease: Lease, outcome: Outcome) -> None:
        replica = lease.replica
        with self._lock:
            now = time.monotonic()
            self._in_flight -= 1
            if lease.ticket:
                self._balancer.finish(lease.ticket, outcome, now, lease.report)
            if outcome is Outcome.DONE:
                self.settled = True
                if lease.rows and not lease.work.backward:
                    replica.rows += lease.rows
                    replica.calls += 1
                if lease.ticket and lease.work.owes_backward and not lease.owes:
                    self._balancer.cancel_backward(lease.ticket, now)
            elif outcome not in (Outcome.ABANDONED, Outcome.BUSY):
                replica.failures += 1
                if replica.link.down:
                    self._set_down(replica)

    def _set_down(self, replica: Replica) -> None:
        self._down.add(replica)
        self._balancer.set_reachable(replica.id, False)
        if self._chosen is not None:
            self._admit()

    def _review(self) -> float:
        """Lets back the replicas that answer pings again. Returns the time."""
        self.check_open()
        now = self._settle_debts()
        if self._down:
            for replica in [replica for replica in self._down if not replica.link.down]:
                self._down.remove(replica)
                self._balancer.set_reachable(replica.id, True)
            if not self.settled:
                self._admit()
        return now

    def _settle_debts(self) -> float:
        now = time.monotonic()
        while self._forgiven:
            self._balancer.cancel_backward(self._forgiven.popleft(), now)
        return now

    def _install(self, roster: Roster) -> None:
        super()._install(roster)
        self._balancer.revise(roster.offers, roster.news, self._settle_debts())

    def _reset(self) -> None:
        self._balancer = Balancer(_shared.rng, self._settings[1], _shared.devices)
        self._forgiven: deque[Ticket] = deque()  # as many as there were held graphs
        super()._reset()

    def _find_lock(self) -> threading.Lock:
        return _shared.lock


def open_pools() -> list[Pool]:
    with _shared.lock:
        return [pool for pool in _pools if not pool._closed]


def _after_fork() -> None:
    """A forked child goes on with the replicas that its parent knew."""
    global _shared
    _shared = _Shared()
    for pool in list(_pools):
        pool.trainer = pool.ledger = None  # its backwards would take the ids of the parent's next ones
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)

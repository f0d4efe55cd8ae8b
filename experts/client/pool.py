"""The live replicas of one expert: who is in, who is left out and why, and who is booked."""

import logging
import os
import random
import secrets
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from balancer.choose import Balancer, Ticket
from balancer.devices import Devices
from balancer.joint import divide_jointly
from balancer.values import Offer, Outcome, Quote, Work
from experts.client.compression import Compression
from experts.client.lease import Lease, Replica
from experts.client.ledger import Ledger
from experts.client.tally import expert_tally
from experts.errors import ExpertsError
from experts.swarm.dialing import reach
from experts.swarm.discover import FIRST_LOOKUP_S, Directory
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.frames import Header
from experts.wire.link import Link
from experts.wire.version import Version

logger = logging.getLogger(__name__)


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


class Pool:
    """Thread-safe. Nothing here does I/O: the directory's thread brings the news."""

    def __init__(self, dht: DHT, uid: str, update_period_s: float, backward_factor: float) -> None:
        self.dht = dht
        self.uid = uid
        self.tally = expert_tally(uid)
        self.directory = Directory.of(dht)
        self.identity: str | None = None
        self.settled = False  # a call has succeeded, so the identity can no longer change
        self.random_modes: set[bool] = set()  # the values of `training` in which the expert draws
        self.description: Header = {}  # a replica's reply to INFO
        self.splittable = False  # there are several replicas, and all say that rows are independent
        self.train: str | None = None  # the servers' mode, once one has been seen
        self.unit = "rows"  # of its capacity
        self.trainer: Any = None  # while a RemoteOptimizer has this pool
        self.compression: Compression | None = None
        self.ledger: Ledger | None = None
        self.missed_backward = self.weights_loaded = False
        self._seen = self._newest = Version()  # in replies, and in the records
        self._chosen: set[str] | None = None  # the members that the trainer named
        self._published: dict[str, Replica] = {}
        self._settings = (update_period_s, backward_factor)
        self._records: list[ReplicaRecord] = []
        self._replicas: dict[str, Replica] = {}
        self._down: set[Replica] = set()
        self._warned: set[str] = set()
        self._looked_up = self._closed = False
        self._first_lookup_by = time.monotonic() + FIRST_LOOKUP_S
        self._reset()
        with _shared.lock:
            _pools.add(self)
        self._watch = self.directory.watch(uid, _weakly(self._on_records), update_period_s)

    def copy(self) -> "Pool":
        twin = type(self)(self.dht, self.uid, *self._settings)
        with twin._lock:
            twin.identity, twin.settled, twin._seen = self.identity, self.settled, self._seen
            twin.compression = self.compression
            twin._admit()
        return twin

    def close(self) -> None:
        self._watch.close()
        with self._lock:
            self._closed, self._records = True, []
            self._admit()
            self._changed.notify_all()

    @property
    def floor(self) -> Version | None:
        """The oldest weights that a call may run on."""
        if self.train != "sync":
            return None
        return self._seen if self._chosen is not None else max(self._seen, self._newest)

    def saw(self, version: Version | None) -> None:
        if version and version > self._seen and self._chosen is None:
            self._seen = version

    def follow(self, version: Version, members: Collection[str] | None) -> None:
        """Takes a trainer's word for where the pool stands, and who is in it."""
        self._seen, chosen = version, None if members is None else set(members)
        if chosen != self._chosen:
            with self._lock:
                self._chosen, self.settled = chosen, True
                self._admit()

    def credit(self) -> Header | None:
        """What a backward that trains is filed under. None if it has nobody to train for."""
        if self.train == "async":
            return {"id": secrets.token_hex(8)}
        self.missed_backward |= not self.ledger
        return self.ledger.credit() if self.ledger else None

    def published(self) -> dict[str, Replica]:
        """Every replica of our identity, whatever its state."""
        return self._published

    def check_open(self) -> None:
        if self._closed:
            raise ExpertsError(f"this client of {self.uid} has been closed")

    def pick(self, work: Work, avoid: Container[str] = ()) -> Lease | None:
        """Books the best replica, or returns None if there is none right now."""
        with self._lock:
            now = self._review()
            while ticket := self._balancer.pick(work, now, avoid):
                if leases := self._lease_all([ticket], work, now):
                    return leases[0]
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

    def awaits_first_lookup(self) -> bool:
        return not self._looked_up and time.monotonic() < self._first_lookup_by

    @property
    def alive(self) -> bool:
        return any(not replica.link.down for replica in self._replicas.values())

    def await_alive(self) -> bool:
        """Whether it has a replica. Waits only for the DHT's first answer."""
        while self.awaits_first_lookup():
            self.wait(0.05)
        return self.alive

    def wait(self, timeout_s: float) -> None:
        """Returns when the pool's records change, or after `timeout_s`."""
        with self._lock:
            self._changed.wait(timeout_s)

    def members(self) -> list[Replica]:
        with self._lock:
            return list(self._replicas.values())

    def left_out(self) -> dict[str, str]:
        """Why each replica that is published but not a member is not used."""
        with self._lock:
            return {
                record.id: self._objection(record)
                or f"it is {record.state} ({record.note or 'not up to date'})"
                for record in self._records
                if record.id not in self._replicas
            }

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
        for ticket in tickets:
            self._balancer.finish(ticket, Outcome.ABANDONED, now)
        for replica in down:
            self._set_down(replica, now)
        return []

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
                    self._balancer.forgive(lease.ticket, now)
            elif outcome not in (Outcome.ABANDONED, Outcome.BUSY):
                replica.failures += 1
                if replica.link.down:
                    self._set_down(replica, now)

    def _set_down(self, replica: Replica, now: float) -> None:
        self._down.add(replica)
        self._balancer.set_reachable(replica.id, False, now)
        if self._chosen is not None:
            self._admit()

    def _review(self) -> float:
        """Lets back the replicas that answer pings again. Returns the time."""
        self.check_open()
        now = self._settle_debts()
        if self._down:
            for replica in [replica for replica in self._down if not replica.link.down]:
                self._down.remove(replica)
                self._balancer.set_reachable(replica.id, True, now)
            if not self.settled:
                self._admit()
        return now

    def _settle_debts(self) -> float:
        now = time.monotonic()
        while self._forgiven:
            self._balancer.forgive(self._forgiven.popleft(), now)
        return now

    def _on_records(self, records: list[ReplicaRecord]) -> None:
        with self._lock:
            if not self._closed:
                self._records, self._looked_up = records, True
                self._settle_debts()
                self._admit()
                self._changed.notify_all()

    def _admit(self) -> None:
        if not self.settled and not self._in_flight:
            self.identity = self._most_common_identity()
        published = {}
        for record in self._records:
            if not (why := self._objection(record)):
                known = self._published.get(record.id)
                if known and known.record.address == record.address:
                    known.record = record
                else:
                    known = Replica(record, self._link_to(record))
                published[record.id], self.train, self.unit = known, record.train, record.unit
            elif record.id not in self._warned:
                self._warned.add(record.id)
                logger.warning("not using replica %s of %s: %s", record.id, self.uid, why)
        self._published = published
        self._newest = Version(*max((r.record.version for r in published.values()), default=Version()))
        members = {key: replica for key, replica in published.items() if key in (self._chosen or ())}
        if all(replica.link.down for replica in members.values()):  # a replica that is behind will say so
            members |= {
                key: replica for key, replica in published.items() if replica.record.state == "serving"
            }
        self._replicas = members
        self.splittable = len(members) > 1 and all(replica.record.rowwise for replica in members.values())
        self._down &= set(members.values())
        self._warned &= {record.id for record in self._records}
        self._dead &= {record.id for record in self._records}
        self._balancer.update(
            {key: _offer(replica.record) for key, replica in members.items()}, time.monotonic()
        )

    def _link_to(self, record: ReplicaRecord) -> Link:
        return reach(self.dht, record.id, record.address, record.p2p)

    def _most_common_identity(self) -> str | None:
        """Ties go to the oldest server, so that all clients agree. The record of a dead one has no vote."""
        self._dead |= {replica.id for replica in self._down}
        usable = [record for record in self._records if record.protocol == frames.VERSION]
        voters = [record for record in usable if record.id not in self._dead] or usable
        votes = Counter(record.identity for record in sorted(voters, key=lambda record: record.started))
        return votes.most_common(1)[0][0] if votes else None

    def _objection(self, record: ReplicaRecord) -> str | None:
        if record.protocol != frames.VERSION:
            return f"it speaks protocol version {record.protocol}, and this client speaks {frames.VERSION}"
        if record.identity != self.identity:
            return (
                f"its identity is {record.identity} and this client uses {self.identity}: "
                "their weights, code or arguments differ"
            )
        return None

    def _reset(self) -> None:
        self._lock = _shared.lock  # taken by itself: Ctrl-C within a Condition's Python could leave it held
        self._changed = threading.Condition(self._lock)
        self._balancer = Balancer(_shared.rng, self._settings[1], _shared.devices)
        self._forgiven: deque[Ticket] = deque()  # as many as there were held graphs
        self._in_flight = 0
        self._down = set()
        self._dead: set[str] = set()
        self._admit()


def open_pools() -> list[Pool]:
    with _shared.lock:
        return [pool for pool in _pools if not pool._closed]


def _offer(record: ReplicaRecord) -> Offer:
    return Offer(record.capacity, record.backward_capacity, record.fixed_s, record.load)


def _weakly(method: Callable[[list[ReplicaRecord]], None]) -> Callable[[list[ReplicaRecord]], None]:
    """So that a forgotten pool is freed at once, and not by some later garbage collection."""
    reference = weakref.WeakMethod(method)

    def call(records: list[ReplicaRecord]) -> None:
        if live := reference():
            live(records)

    return call


def _after_fork() -> None:
    """A forked child goes on with the replicas that its parent knew."""
    global _shared
    _shared = _Shared()
    for pool in list(_pools):
        pool.trainer = pool.ledger = None  # its backwards would take the ids of the parent's next ones
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)

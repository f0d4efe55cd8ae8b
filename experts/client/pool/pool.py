"""Books work on the live replicas of one expert, and tells the balancer how it went."""

import copy
import math
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from balancer.calls.choose import Balancer, Ticket
from balancer.calls.measure import Devices, Outcome, Quote, Report, Work
from balancer.calls.split import divide_jointly
from experts.client.pool.adapter import CarriedAdapter
from experts.client.pool.carried import Carried, MovedBuffers
from experts.client.pool.ledger import Ledger
from experts.client.pool.membership import Membership
from experts.client.pool.replica import Replica, expert_tally
from experts.errors import Busy, ConnectionLost, DeviceKilled, ReplicaFault, TimedOut
from experts.swarm.upstream import DHT
from experts.wire.link import stuck
from experts.wire.messages import TrainingMode, Version

_DONE = Outcome.DONE  # looking a member up costs as much as the counting
_STUCK_REST_S = 0.1  # renewed by every choice while the server is stuck
_NOT_FINITE_REST_S = 30.0  # by then its own record says that it is left out
_BLAMELESS = (Outcome.ABANDONED, Outcome.BUSY)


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


class Reservation(NamedTuple):
    """Work on one replica. It must go into a Booking, which releases it."""

    pool: "Pool"
    replica: Replica
    ticket: Ticket | None  # None if the replica has left the pool, or its booking has one ticket for all
    work: Work


class Pool:
    """Thread-safe, and does no I/O."""

    _membership_class = Membership

    def __init__(self, dht: DHT, uid: str, update_period_s: float, backward_factor: float) -> None:
        self.uid, self.tally = uid, expert_tally(uid)
        self.random_modes: set[TrainingMode] = set()  # the modes in which the expert draws
        self.carried: Carried | None = None  # the weights that calls use, if not the pool's
        # What carried or earlier weights are called since a load. A replay must ask for that.
        self.renamed: dict[str | Version, Version] = {}
        self.buffers: MovedBuffers | None = None
        self.adapter: CarriedAdapter | None = None
        self.adapter_index: int | None = None  # its slice, if the adapter's tensors are a stack of experts'
        self.make_handles: weakref.WeakMethod[Callable[[bool], object]] | None = None  # its module's
        self.job: str | None = None  # that this client was given, or last trained under
        self._settings = (update_period_s, backward_factor)
        self._reset()
        self.membership = self._membership_class(dht, uid, update_period_s, self._balancer, _shared.lock)
        with _shared.lock:
            _pools.add(self)

    def carry(self, carried: Carried | None) -> None:
        self.carried, self.buffers = carried, None if carried else self.buffers
        self.membership.admit_behind(carried is not None)

    def version_of(self, buffers: MovedBuffers) -> Version | None:
        return buffers.version and self.renamed.get(buffers.version, buffers.version)

    def stepped(self, before: Version, after: Version, alone: bool) -> None:
        """A lone trainer's buffers outlive its own step. Ranks take the pool's, so that they agree."""
        buffers = self.buffers
        is_kept = buffers and alone and self.version_of(buffers) in (None, before)
        self.buffers, self.renamed = MovedBuffers(buffers.values, after) if buffers and is_kept else None, {}

    def __deepcopy__(self, memo: dict[int, object]) -> "Pool":
        twin = memo[id(self)] = type(self)(self.membership.dht, self.uid, *self._settings)
        twin.membership.inherit(self.membership)
        twin.adapter, twin.adapter_index = copy.deepcopy(self.adapter, memo), self.adapter_index
        return twin

    def close(self) -> None:
        self.membership.close()

    def pick(self, work: Work, avoid: Container[str] = ()) -> Reservation | None:
        """The best replica, or None if there is none right now."""
        with _shared.lock:
            now = self._review()
            while ticket := self._balancer.pick(work, now, avoid):
                if reserved := self._reserve([ticket], now):
                    return reserved[0]
            return None

    def split(self, work: Work, most: int) -> list[Reservation]:
        """The rows on as many replicas as pays: possibly one, or none if there is none right now."""
        with _shared.lock:
            now = self._review()
            while tickets := self._balancer.split(work, now, most):
                if reserved := self._reserve(tickets, now):
                    return reserved
            return []

    @staticmethod
    def split_jointly(wanted: Sequence[tuple["Pool", Work]], whole: bool) -> list[list[Reservation]]:
        """Work on several pools, so that the servers that they share finish together.

        A pool with no healthy replica gets nothing.
        """
        with _shared.lock:
            lanes = []
            for pool, work in wanted:
                now = pool._review()
                found, members = pool._balancer.lanes(work, now), pool.membership.members
                lanes.append({key: lane for key, lane in found.items() if not members[key].link.down})
            plans = divide_jointly([int(work.rows) for _, work in wanted], lanes, whole)
            return [
                [
                    pool._reserve_on(pool.membership.members[key], _some_rows(work, rows), now)
                    for key, rows in plan.items()
                ]
                for (pool, work), plan in zip(wanted, plans, strict=True)
            ]

    @staticmethod
    def book_by_server(wanted: Sequence[tuple["Pool", Work]]) -> dict[str, tuple[list[int], "Booking"]]:
        """Forwards that are not worth dividing, on healthy replicas. Otherwise it books nothing.

        For each server: which of `wanted` it gets, and their booking. That has one ticket for them all.
        """
        found: dict[str, tuple[list[int], list[Reservation]]] = {}
        with _shared.lock:
            now = time.monotonic()
            for at, replica in enumerate(Pool._place(wanted, now)):
                pool, work = wanted[at]
                if replica.link.down or replica.tally.ejected or pool.membership.down or pool._cancelled:
                    return {}
                positions, reserved = found.get(replica.id) or found.setdefault(replica.id, ([], []))
                positions.append(at)
                reserved.append(Reservation(pool, replica, None, work))
            for _, reserved in found.values():
                rows, nbytes = 0.0, 0
                for pool, _, _, work in reserved:
                    pool.membership.in_flight += 1
                    rows, nbytes = rows + work.rows, nbytes + work.nbytes
                pool, replica, _, work = reserved[0]
                ticket = pool._balancer.book(replica.id, Work(rows, nbytes, *work[2:]), now)
                reserved[0] = Reservation(pool, replica, ticket, work)
        return {key: (own[0], Booking(own[1], one_ticket=True)) for key, own in found.items()}

    @staticmethod
    def _place(wanted: Sequence[tuple["Pool", Work]], now: float) -> list[Replica]:
        """A replica for each, or none at all."""
        members = [pool.membership.members for pool, _ in wanted]
        counts = list(map(len, members))
        if set(counts) == {1}:  # there is nothing to choose
            return [replica for own in members for replica in own.values()]
        waits_s: dict[str, float] = {}
        placed_s: dict[str, float] = {}
        chosen = {}
        for at in sorted(range(len(wanted)), key=counts.__getitem__):  # those with no choice first
            pool, work = wanted[at]
            if stuck or not (server := pool._balancer.place(work, now, waits_s, placed_s)):
                return []
            chosen[at] = members[at][server]
        return [chosen[at] for at in range(len(wanted))]

    def reserve(self, replica: Replica, work: Work) -> Reservation:
        """For a request that only this replica can serve, even if it has left the pool."""
        with _shared.lock:
            return self._reserve_on(replica, work, self._cancel_backwards())

    def quotes(self, work: Work, avoid: Container[str]) -> tuple[Mapping[str, Replica], Mapping[str, Quote]]:
        """The members, and what those that can be used right now would cost: in a large pool, a sample."""
        with _shared.lock:
            now, members = self._review(), self.membership.members
            return members, self._balancer.quotes(
                work, now, lambda key: key not in avoid and not members[key].link.down
            )

    def retry_delay_s(self) -> float:
        """Spends one retry of the budget, and returns how long it must wait: zero while that lasts."""
        with _shared.lock:
            return self._balancer.budget.retry_delay_s(time.monotonic())

    def stats(self) -> list[ReplicaStats]:
        with _shared.lock:
            now, found = time.monotonic(), []
            for key, one in self.membership.members.items():
                healthy = "resting" if self._balancer.resting(key, now) else "serving"
                state = "unreachable" if one.link.down else healthy
                found.append(ReplicaStats(key, one.capacity, state, one.rows, one.calls, one.failures))
            return found

    def _reserve(self, tickets: list[Ticket], now: float) -> list[Reservation]:
        """Nothing, if another pool has found one of their servers to be down."""
        membership, reserved = self.membership, []
        for ticket in tickets:
            if (replica := membership.members[ticket.replica_id]).link.down:
                for unused in tickets:
                    self._balancer.finish(unused, Outcome.ABANDONED, now)
                membership.set_down(replica)
                return []
            reserved.append(Reservation(self, replica, ticket, ticket.work))
        membership.in_flight += len(reserved)
        return reserved

    def _reserve_on(self, replica: Replica, work: Work, now: float) -> Reservation:
        self.membership.in_flight += 1
        return Reservation(self, replica, self._balancer.book(replica.id, work, now), work)

    def _release(self, reservation: Reservation, outcome: Outcome, report: Report | None) -> None:
        _, replica, ticket, work = reservation
        self.membership.in_flight -= 1
        if not ticket and outcome is not _DONE and outcome not in _BLAMELESS:  # each replica is rested
            ticket = self._balancer.book(replica.id, work, time.monotonic())
        if ticket:
            self._balancer.finish(ticket, outcome, time.monotonic(), report)
        elif outcome is _DONE:
            self._balancer.budget.served += 1
        _count(replica, outcome, work)
        if outcome is _DONE:
            self.membership.settled = True
            if work.rows and not work.backward:
                replica.rows += work.rows
                replica.calls += 1
        elif outcome not in _BLAMELESS:
            replica.failures += 1
            if replica.link.down:
                self.membership.set_down(replica)

    def _review(self) -> float:
        """Comes before any choice. Returns the time."""
        if self.membership.down or self.membership.closed:
            self.membership.check_open()
            self.membership.let_back()
        for server in list(stuck) if stuck else ():
            self._balancer.rest(server, time.monotonic() + _STUCK_REST_S)
        return self._cancel_backwards()

    def _cancel_backwards(self) -> float:
        now = time.monotonic()
        while self._cancelled:
            self._balancer.cancel_backward(self._cancelled.popleft(), now)
        return now

    def _reset(self) -> None:
        """Makes anew what a forked child cannot inherit."""
        self.ledger: Ledger | None = None  # of a `sync` expert
        self._balancer = Balancer(_shared.rng, self._settings[1], _shared.devices)
        self._cancelled: deque[Ticket] = deque()  # as many as there were held graphs


class Booking:
    """One request's work on one or several replicas of one server. Its `with` block releases it.

    `in_turn` are the replicas of a span of blocks, which run one after another. Reserving only the first
    of them tells as much of the server, in far less time. So it is with `one_ticket`: the first reservation's
    then stands for the work of all.
    """

    def __init__(
        self, reservations: list[Reservation], in_turn: Sequence[Replica] = (), one_ticket: bool = False
    ) -> None:
        self.reservations = reservations
        self.replicas = list(in_turn) or [reservation.replica for reservation in reservations]
        self.report: Report | None = None  # what the reply said of the server's load
        self._in_turn, self._one_ticket, self._released = bool(in_turn), one_ticket, False

    def __enter__(self) -> "Booking":
        return self

    def __exit__(self, *error: object) -> None:
        if not self._released:
            self.release(InterruptedError())

    def add(self, reservation: Reservation) -> None:
        self.reservations.append(reservation)
        self.replicas.append(reservation.replica)

    def release(self, error: BaseException | None) -> None:
        """Tells the balancer how the request went. Only the first time counts."""
        if self._released or not self.reservations:
            return
        outcome = _DONE if error is None else outcome_of(error)
        reports = self._reports(self.report) if self.report and len(self.replicas) > 1 else None
        with _shared.lock:
            self._released = True
            for at, reservation in enumerate(self.reservations):
                reservation.pool._release(reservation, outcome, reports[at] if reports else self.report)
            for replica in self.replicas[len(self.reservations) :]:
                _count(replica, outcome, self.reservations[0].work)

    def cancel_backward(self) -> None:
        """The balancer expects one after a forward that leaves a graph. Takes no lock: finalizers call it."""
        for pool, _, ticket, _ in self.reservations:
            if ticket:
                pool._cancelled.append(ticket)

    def has_spares(self) -> bool:
        """Whether other replicas could do all of its work. Its own may have left their pools meanwhile."""
        for pool, replica, _, _ in self.reservations:
            if len(members := pool.membership.members) <= (replica.id in members):
                return False
        return True

    def overdue_after_s(self) -> float:
        """How long after it was sent the request is far later than predicted."""
        reserved = self._ticketed() if self._one_ticket else sum(self.fractions()[: len(self.reservations)])
        unreserved = 1 / reserved
        with _shared.lock:
            return max(
                pool._balancer.budget.overdue_after_s(
                    unreserved * pool._balancer.predicted_s(t) if t else 0.0
                )
                for pool, _, t, _ in self.reservations
            )

    def hedge_after_s(self) -> float:
        """How long after it was sent a lone request is unusually late."""
        pool, _, ticket, _ = self.reservations[0]
        with _shared.lock:
            return (pool._balancer.hedge_after_s(ticket) if ticket else None) or math.inf

    def may_repeat(self, reason: str, spend: bool) -> bool:
        """Whether the budget allows a second copy of the request. `reason` is "late", "NaN" or "inf"."""
        with _shared.lock:
            budgets = [reservation.pool._balancer.budget for reservation in self.reservations]
            allowances = [one.hedges if reason == "late" else one.rechecks[reason] for one in budgets]
            allowed = [own for own, one in zip(allowances, budgets, strict=True) if own.allows(one.served)]
            for allowance in allowed if spend else ():
                allowance.spend()
            return bool(allowed)

    def blame_not_finite(self) -> None:
        """Leaves its replicas out, and has their server do the same for every client."""
        with _shared.lock:
            for pool, replica, _, work in self.reservations:
                pool._balancer.rest(replica.id, time.monotonic() + _NOT_FINITE_REST_S)
                replica.failures += 1
                _count(replica, Outcome.FAILED, work)
        self.replicas[0].link.report_not_finite(replica.uid for replica in self.replicas)

    def rows(self) -> list[float]:
        """Of each replica."""
        reserved = [reservation.work.rows for reservation in self.reservations]
        return reserved + reserved[:1] * (len(self.replicas) - len(reserved))

    def fractions(self) -> list[float]:
        """Each replica's part of the request's time, as their records predict it."""
        pairs = zip(self.replicas, self.rows(), strict=True)
        costs = [one.record.fixed_s + rows / (one.record.capacity or 1) for one, rows in pairs]
        total = sum(costs)
        return [cost / total if total else 1 / len(costs) for cost in costs]

    def _ticketed(self) -> float:
        """The part of the request's time that its one ticket stands for: all rows, and one fixed cost."""
        _, replica, ticket, _ = self.reservations[0]
        fixed_s, rows_s = (
            replica.record.fixed_s,
            (ticket.rows if ticket else 1) / (replica.record.capacity or 1),
        )
        return (fixed_s + rows_s) / (len(self.replicas) * fixed_s + rows_s)

    def _reports(self, report: Report) -> list[Report]:
        """Experts are told of their share of a batch. Blocks, of their own time, and the rest as a wait."""
        queue_s, compute_s, backlog_s, _ = report
        if self._one_ticket:
            own_s = compute_s * self._ticketed()
            return [Report(queue_s + compute_s - own_s, own_s, backlog_s)] * len(self.replicas)
        return [
            Report(queue_s + compute_s * (1 - own), compute_s * own, backlog_s)
            if self._in_turn
            else Report(queue_s, compute_s, backlog_s, own)
            for own in self.fractions()[: len(self.reservations)]
        ]


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Busy):
        return Outcome.BUSY
    if isinstance(error, ConnectionLost | DeviceKilled):
        return Outcome.CRASHED
    if isinstance(error, TimedOut):
        return Outcome.TIMED_OUT
    return Outcome.FAILED if isinstance(error, ReplicaFault) else Outcome.ABANDONED


def open_pools() -> list[Pool]:
    with _shared.lock:
        return [pool for pool in _pools if not pool.membership.closed]


def _some_rows(work: Work, rows: int) -> Work:
    return work if rows == work.rows else work._replace(rows=rows, nbytes=int(work.nbytes * rows / work.rows))


def _count(replica: Replica, outcome: Outcome, work: Work) -> None:
    tally = replica.tally
    if outcome is _DONE:
        tally.ejected = False
        tally.forward_rows += work.forward * work.rows
        tally.backward_rows += work.backward * work.rows
    elif outcome not in _BLAMELESS and not tally.ejected:
        tally.ejected = True
        tally.expert.ejections += 1


def _after_fork() -> None:
    """A forked child goes on with its parent's replicas, but not its ledgers, whose ids it would repeat."""
    global _shared
    _shared = _Shared()
    for pool in list(_pools):
        pool._reset()
        pool.membership.reset(pool._balancer, _shared.lock)


os.register_at_fork(after_in_child=_after_fork)

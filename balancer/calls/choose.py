"""Chooses the replica for each request, and books it there."""

import math
from bisect import bisect
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from itertools import accumulate
from random import Random

from balancer.calls.measure import (
    Crowd,
    Device,
    Devices,
    Estimate,
    Offer,
    Outcome,
    Quote,
    Report,
    Work,
    believable,
    crowding,
    debt_s,
    lane,
    quote,
    soonest,
)
from balancer.calls.retry import Budget
from balancer.calls.split import MAX_PARTS, PART_S, Lane, divide

_SCANNED = 16  # a pool up to this size is read whole, and a larger one is sampled
_SAMPLED = 12  # the best of 12 is nearly always idle at 80% load: 0.8 ** 12 is 7%
_QUOTED = 32  # free replicas of a block that a route chooses among: more than a pick's, as spans must meet
_CROWD_DRAWS = 3  # more would trust stale news enough to herd
_CROWD_MARGIN = 0.8  # a later draw must promise this fraction of the first one's latency
_MAX_PRESSURE = 5.0  # how many times a queue counts at 80% load and above
_PROBE_EVERY = 250  # picks: rare enough to stay out of the 99th percentile
_PROBE_PATIENCE = 100.0  # a replica is left alone this many times its cost, so probes take 1% of our time
_HEDGE = (2.0, 0.005)  # times the predicted latency, plus a floor above a scheduler's slice
_LONG_S = 0.5  # a shorter request is never overdue
_REWEIGH_S = 1.0  # gRPC's period for recomputing weights
_UPDATED_WHOLE = 256  # replicas: a pool up to this size takes a millisecond
_MAX_NEWS = 0.125  # of a larger pool, before its means are taken anew: they can have moved that much
_MAX_UNFADED_S = 30.0  # or in a quiet pool a replica that was once slow would stay so

_STRIDE = (5**0.5 - 1) / 2  # steps of the golden ratio never bunch


class Ticket:
    """A request that is booked on a replica. Each must be passed to `Balancer.finish` once."""

    __slots__ = ("booked_at", "due_at", "owed_s", "replica", "replica_id", "rows", "work")

    def __init__(self, replica: Estimate, work: Work, booked_at: float, due_at: float, owed_s: float) -> None:
        self.replica = replica
        self.replica_id = replica.id
        self.work = work
        self.rows = work.rows
        self.booked_at = booked_at
        self.due_at = due_at
        self.owed_s = owed_s


class Balancer:
    """One client's view of one pool. Not thread-safe, nor are two that share `devices`."""

    def __init__(self, rng: Random, backward_factor: float = 2.5, devices: Devices | None = None) -> None:
        self._rng = rng
        self._backward_factor = backward_factor
        self._devices = Devices() if devices is None else devices
        self._replicas: dict[str, Estimate] = {}
        self._order: list[Estimate] = []  # in a small pool, the last used comes last
        self._ranked: list[Estimate] | None = None  # for quotes, since the last update
        self._crowd = Crowd()
        self.budget = Budget()
        self._informed = False  # the latest request that was served came with a report
        self._dealt_s = 0.0
        self._picks = self._news = 0
        self._mean_capacity = 1000.0  # a guess; replies correct it
        self._pressure = 1.0
        self._updated_at = self._reweigh_at = -math.inf
        self._lottery = Lottery(rng)

    def update(self, offers: Mapping[str, Offer], now: float) -> None:
        """Replaces the pool's members and what they publish."""
        if known := [rate for offer in offers.values() if (rate := believable(offer.capacity))]:
            self._mean_capacity = sum(known) / len(known)
        for key, replica in self._replicas.items():
            if key in offers:
                replica.fade(now - self._updated_at, now)
        members = {key: self._publish(key, offer, now) for key, offer in offers.items()}
        if members.keys() != self._replicas.keys():
            self._order = list(members.values())
            self._rng.shuffle(self._order)  # or all clients would break ties alike
        self._replicas, self._updated_at, self._news = members, now, 0
        self._crowd.publish(self._order)
        # Joining a queue also delays the calls that will come before it empties.
        self._pressure = 1 / max(1 - self._crowd.load, 1 / _MAX_PRESSURE)
        self._forget_draws()

    def revise(self, offers: Mapping[str, Offer], news: Collection[str], now: float) -> None:
        """An `update` in which only `news` have come, changed or gone. A large pool reads no others."""
        self._news += len(news)
        stale = self._news > _MAX_NEWS * len(self._order) or now - self._updated_at > _MAX_UNFADED_S
        if stale or len(self._order) <= _UPDATED_WHOLE:
            self.update(offers, now)
            return
        if gone := {self._replicas.pop(key) for key in news if key not in offers and key in self._replicas}:
            self._order = [replica for replica in self._order if replica not in gone]
        for key in (key for key in news if key in offers):
            replica = self._publish(key, offers[key], now)
            if key not in self._replicas:
                self._replicas[key] = replica
                self._order.insert(self._rng.randint(0, len(self._order)), replica)
        self._forget_draws()

    def device(self, replica_id: str) -> Device:
        """Of any server, whether or not it is in this pool. One that nobody holds is forgotten."""
        return self._devices.get(replica_id) or self._devices.setdefault(replica_id, Device())

    def set_reachable(self, replica_id: str, reachable: bool) -> None:
        """An unreachable replica is never picked."""
        if replica := self._replicas.get(replica_id):
            replica.set_reachable(reachable)
            self._reweigh_at = -math.inf

    def resting(self, replica_id: str, now: float) -> bool:
        return (replica := self._replicas.get(replica_id)) is not None and now < replica.rests_until

    def pick(self, work: Work, now: float, avoid: Container[str] = ()) -> Ticket | None:
        """Books the best replica outside `avoid`. A resting one is used only if there is no other."""
        replica = self._choose(work, now, avoid) or self._last_resort(work, now, avoid)
        return self._book(replica, work, now) if replica else None

    def book(self, replica_id: str, work: Work, now: float) -> Ticket | None:
        """Books a request that must go to this replica. None if it has left the pool."""
        replica = self._replicas.get(replica_id)
        return self._book(replica, work, now) if replica else None

    def split(self, work: Work, now: float, most: int = MAX_PARTS) -> list[Ticket]:
        """Books parts that should finish together: one if more would not pay, none if nobody is usable."""
        if not (first := self._choose(work, now, ()) or self._last_resort(work, now, ())):
            return []
        rows = int(work.rows)
        # Half of what the rows cost on the best replica is the most that a second part can gain.
        if rows < 2 or rows * (first.row_s + work.nbytes / rows * first.device.byte_s) < PART_S:
            return [self._book(first, work, now)]
        replicas = self._order
        if len(replicas) > 2 * MAX_PARTS:
            replicas = list(dict.fromkeys([first, *self._draw(2 * MAX_PARTS, now)]))
        replicas = [r for r in replicas if r.out_until <= now]
        lanes = [lane(r, work, now, self._crowd.present) for r in replicas]
        counts = divide(rows, lanes, most) if lanes else {}
        if not counts or (len(counts) == 1 and self._informed):  # until then `first` is only whose turn it is
            return [self._book(first, work, now)]
        return [
            self._book(replicas[at], work._replace(rows=count, nbytes=work.nbytes * count // rows), now)
            for at, count in counts.items()
        ]

    def lanes(self, work: Work, now: float) -> dict[str, Lane]:
        """How each healthy replica would take these rows, for a plan that is then booked with `book`."""
        replicas = self._order if len(self._order) <= 2 * MAX_PARTS else self._draw(2 * MAX_PARTS, now)
        return {r.id: lane(r, work, now, self._crowd.present) for r in replicas if r.out_until <= now}

    def place(
        self, work: Work, now: float, waits_s: dict[str, float], placed_s: dict[str, float]
    ) -> str | None:
        """The server that would finish a small forward first, among several pools' that are placed in turn.

        They share `waits_s` and `placed_s`, so each server is looked at once. None if it takes a plan.
        """
        best, best_s, best_cost_s = None, math.inf, 0.0
        for replica in self._order if len(self._order) <= _SCANNED else ():
            if replica.out_until <= now:
                if (wait_s := waits_s.get(key := replica.id)) is None:
                    own = lane(replica, work, now, self._crowd.present)
                    wait_s = waits_s[key] = own.start_s - own.fixed_s
                cost_s = replica.fixed_s + work.rows * replica.row_s + work.nbytes * replica.device.byte_s
                # The first rows on a server cost the client one more request.
                if (finish_s := wait_s + placed_s.get(key, PART_S) + cost_s) < best_s:
                    best, best_s, best_cost_s = replica, finish_s, cost_s
        if not best or best.failures_in_a_row:
            return None
        if len(self._order) > 1 and (work.owes_backward or (work.rows > 1 and best_cost_s > PART_S)):
            return None
        placed_s[best.id] = placed_s.get(best.id, 0.0) + best_cost_s
        return best.id

    def quotes(
        self, work: Work, now: float, usable: Callable[[str], bool] = lambda _: True
    ) -> dict[str, Quote]:
        """Of reachable and usable replicas, for a route that is then booked with `book`.

        A large pool stops once it has quoted enough that are healthy and have no call of ours.
        """
        found, free = {}, 0
        for replica in self._order if len(self._order) <= _QUOTED else self._ranking():
            if replica.reachable and usable(replica.id):
                found[replica.id] = quote(replica, work, now)
                free += not replica.device.calls and replica.out_until <= now
                if free == _QUOTED:
                    break
        return found

    def finish(self, ticket: Ticket, outcome: Outcome, now: float, report: Report | None = None) -> None:
        replica, work = ticket.replica, ticket.work
        if outcome is not Outcome.DONE:
            self._unserved(ticket, outcome, now)
            replica.leave(work, now)
            return
        self.budget.served += 1
        if replica.failures_in_a_row and replica.succeed(ticket.booked_at):
            replica.start_slowly()
            self._reweigh_at = -math.inf
        if work.rows:
            self._informed = report is not None
        if report is None:
            replica.leave(work, now)
            return
        self.budget.longest_for_s -= (served_s := report.queue_s + report.compute_s)
        if served_s > _LONG_S and (2 * served_s > self.budget.longest_s or self.budget.longest_for_s <= 0):
            self.budget.note_long(served_s)
        batch = work._replace(rows=work.rows / report.share) if 0 < report.share < 1 else work
        if replica.observe(batch, report.compute_s):
            self._reweigh_soon()
        link_s = now - ticket.booked_at - report.queue_s - report.compute_s
        replica.device.observe_link(work.nbytes, link_s)
        replica.leave(work, now)
        self._crowd.observe(replica, work.rows, report, now)

    def cancel_backward(self, ticket: Ticket, now: float) -> None:
        """The backward that was owed since this forward is about to be booked, or will never come."""
        device = ticket.replica.device
        device.owed_s, ticket.owed_s = max(0.0, device.owed_s - ticket.owed_s), 0.0

    def predicted_s(self, ticket: Ticket) -> float:
        """From its booking to its reply."""
        predicted_s = ticket.due_at - ticket.booked_at
        if self._crowd.present:
            predicted_s += self._crowd.latency_s(ticket.replica, 0.0, ticket.booked_at)
        return predicted_s

    def hedge_after_s(self, ticket: Ticket) -> float | None:
        """How long after booking a request is late enough to hedge. None if it should never be."""
        if len(self._order) < 2 or not self._informed:
            return None
        return _HEDGE[0] * self.predicted_s(ticket) + _HEDGE[1]

    def rest(self, replica_id: str, until: float) -> None:
        """Makes it the last resort, for a reason that none of this pool's requests has shown."""
        if replica := self._replicas.get(replica_id):
            replica.rests_until = max(replica.rests_until, until)
            replica.out_until = max(replica.out_until, until)

    def _publish(self, key: str, offer: Offer, now: float) -> Estimate:
        if (replica := self._replicas.get(key)) is None:
            replica = Estimate(key, self.device(key))
            replica.listed_at = now
            if self._informed:
                replica.start_slowly()
        replica.publish(offer, believable(offer.capacity) or self._mean_capacity, self._backward_factor)
        return replica

    def _forget_draws(self) -> None:
        self._lottery.weigh([], [])  # lets go of those that left
        self._ranked, self._reweigh_at = None, -math.inf

    def _choose(self, work: Work, now: float, avoid: Container[str]) -> Estimate | None:
        """The best healthy replica."""
        order = self._order
        small = len(order) <= _SCANNED
        if not self._informed:
            return self._in_turn(order if small else self._draw(1, now), work, now, avoid)
        self._picks += 1
        if self._picks % _PROBE_EVERY == 0 and small and (stale := self._stalest(work, now, avoid)):
            return stale
        if self._crowd.present:
            return self._among_others(work, now, avoid)
        best = soonest(order if small else self._draw(_SAMPLED, now), work, now, avoid, self._pressure)
        if best and small and best is not order[-1]:
            order.remove(best)
            order.append(best)
        return best

    def _in_turn(
        self, replicas: Sequence[Estimate], work: Work, now: float, avoid: Container[str]
    ) -> Estimate | None:
        """With no reports to go by, deals work in proportion to capacity, from a random phase."""
        rows = work.rows or 1
        best, best_s = None, math.inf
        for replica in replicas:
            if replica.out_until <= now and replica.id not in avoid:
                replica.dealt_s = max(replica.dealt_s, self._dealt_s)  # time off earns no credit
                score_s = replica.dealt_s + replica.device.wait_s(now)
                score_s += self._rng.expovariate(1.0) * rows * replica.row_s
                if score_s < best_s:
                    best, best_s = replica, score_s
        if best:
            best.dealt_s += rows * best.row_s
            self._dealt_s = min(r.dealt_s for r in replicas if r.out_until <= now and r.id not in avoid)
        return best

    def _among_others(self, work: Work, now: float, avoid: Container[str]) -> Estimate | None:
        """The replica whose turn it is by the crowd's shares, unless news says that another is better."""
        best, best_s = None, math.inf
        for replica in self._draw(_CROWD_DRAWS, now):
            if replica.out_until <= now and replica is not best and replica.id not in avoid:
                score_s = self._crowd.latency_s(replica, replica.cost_s(work), now)
                if score_s < best_s:
                    best, best_s = replica, score_s * _CROWD_MARGIN
        return best

    def _stalest(self, work: Work, now: float, avoid: Container[str]) -> Estimate | None:
        """A replica that is never picked could never show that it has got better."""
        idle = [
            r
            for r in self._order
            if r.out_until <= now
            and r.id not in avoid
            and not r.device.calls
            and now - max(r.tried_at, r.listed_at) > _PROBE_PATIENCE * (r.cost_s(work) + r.device.latency_s)
        ]
        return min(idle, key=lambda r: r.tried_at, default=None)

    def _last_resort(self, work: Work, now: float, avoid: Container[str]) -> Estimate | None:
        """The draws missed, or no healthy replica is left. A pool is never ejected whole."""
        if best := soonest(self._order, work, now, avoid, self._pressure):
            return best
        usable = [r for r in self._order if r.reachable and r.id not in avoid]
        return min(usable, key=lambda r: (r.failures_in_a_row, r.device.wait_s(now)), default=None)

    def _draw(self, count: int, now: float) -> list[Estimate]:
        if now >= self._reweigh_at:
            self._reweigh_at = now + _REWEIGH_S
            healthy = [r for r in self._order if r.reachable and r.rests_until <= now]
            crowded = healthy and self._crowd.present and self._informed
            shares = self._crowd.shares(healthy) if crowded else [1 / r.row_s for r in healthy]
            self._lottery.weigh(healthy, shares)
        return self._lottery.draw(count)

    def _ranking(self) -> list[Estimate]:
        """A draw by spare capacity. The lot is the server's, so the blocks of a chain rank servers alike."""
        if self._ranked is None:
            for replica in self._order:
                replica.device.lot = replica.device.lot or self._rng.expovariate(1.0)
            self._ranked = sorted(self._order, key=lambda r: r.device.lot * r.row_s * crowding(r))
        return self._ranked

    def _reweigh_soon(self) -> None:
        """A large pool waits for the period: weighing it is dear, and one replica matters little."""
        if len(self._order) <= _SCANNED:
            self._reweigh_at = -math.inf

    def _book(self, replica: Estimate, work: Work, now: float) -> Ticket:
        if replica.failures_in_a_row:
            replica.probe(now)
        owed_s = 0.0
        if work.owes_backward:
            owed_s = debt_s(replica, work)
            replica.device.owed_s += owed_s
        return Ticket(replica, work, now, replica.enter(work, replica.cost_s(work), now), owed_s)

    def _unserved(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        replica = ticket.replica
        self.cancel_backward(ticket, now)
        if outcome is Outcome.BUSY:
            replica.refuse(now)
        elif outcome is not Outcome.ABANDONED:
            replica.fail(ticket.booked_at, now)
            self._reweigh_soon()
        elif self._informed and (late_s := now - ticket.due_at) > (cost_s := replica.cost_s(ticket.work)):
            # It would have taken at least this long: in a crowd, probably in the queue.
            if self._crowd.present:
                replica.device.others_s, replica.device.heard_at = late_s, now
            else:
                replica.observe(ticket.work, cost_s + late_s)


class Lottery:
    """Draws replicas by weight, more evenly than chance would."""

    def __init__(self, rng: Random) -> None:
        self._random = rng.random
        self._phase = rng.random()  # so that a client's very first draw is by weight too
        self._replicas: Sequence[Estimate] = ()
        self._bounds: list[float] = []

    def weigh(self, replicas: Sequence[Estimate], weights: Sequence[float]) -> None:
        total = sum(weights)
        self._replicas, self._bounds = replicas, [bound / total for bound in accumulate(weights[:-1])]

    def draw(self, count: int) -> list[Estimate]:
        """With replacement. The first follows a fixed stride from call to call, and the rest are random."""
        replicas, bounds, random = self._replicas, self._bounds, self._random
        if not replicas:
            return []
        self._phase = (self._phase + _STRIDE) % 1
        drawn = [replicas[bisect(bounds, self._phase)]]
        for _ in range(count - 1):
            drawn.append(replicas[bisect(bounds, random())])
        return drawn

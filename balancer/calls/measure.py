"""What a client knows of each replica, its server and the other clients, and what it predicts from that."""

import math
from collections.abc import Container, Sequence
from enum import Enum, auto
from typing import NamedTuple
from weakref import WeakValueDictionary

from balancer.calls.split import PART_S, Lane

_BULK_BYTES = 65536  # half a millisecond at 1 Gbit/s: smaller requests time the latency, larger the bandwidth
_RISE, _FALL = 0.1, 0.5  # weights of a link sample: noise only adds time, so good news counts for more

_REST_S = (0.5, 30.0)  # after the first failure, and at most; Envoy's base is 30 s
_BUSY_S = 0.05  # a few calls' time: a full queue has room again soon

_SURPRISE = 2.0  # beyond this ratio a timing is a change of speed, and not noise
_WEIGHT, _SURPRISE_WEIGHT = 0.2, 0.8  # of one timing, on a log scale: a tenfold change is learned in two
_MAX_RATIO = 30.0  # the most that one timing is believed
_HOLD_S = (5.0, 60.0)  # a correction stands this long a timing, and at most: less swamps an overstater
_HALF_LIFE_S = 15.0  # of the correction after that, so that one stall is forgotten in a minute
_SLOW_START = (4.0, 0.7)  # a newcomer's queue counts four times, and less with each reply: gone after four
_RANGE = (1e-12, 1e12)  # of any rate, time or ratio: wild figures must not end as zero or infinity

_MEMORY = 30  # replies
_CROWDED = 0.15  # of replies show other clients' work; with fewer, queues are too rare to herd into
_OWN_MARGIN = 1.5  # our own backlog is only predicted, so a report must exceed it clearly
_MAX_DEMAND = 0.98  # of capacity: the shares are then all but proportional
_NEWS_CALLS = 2.0  # how many calls' time the news of an empty queue lasts
_BISECTIONS = 14  # the latency to 0.1%

_TIE = 0.97  # replicas this close take turns, which keeps their estimates fresh
_OWED_WEIGHT = 0.5  # an owed backward may come before this request, or long after it
_BUSY_PRICE = 20.0  # a part on a busy replica must gain this many fixed costs, so under 5% is wasted
_RESTING_S = 10.0  # added to the quote of a replica that has failed lately, so that it is the last resort
_MAX_LOAD = 0.75  # a quote grows at most fourfold with load, some of which is our own
_LOAD_LAG_S = 8.0  # for so long a published load may show work that is over
_OWN_LOAD = 0.1  # what our own load counts for: enough that our sessions spread over equal servers


class Offer(NamedTuple):
    """What a replica publishes."""

    capacity: float | None  # forward rows per busy second; None until it has measured one
    backward_capacity: float | None = None
    fixed_s: float = 0.0  # what a call costs before its first row
    load: float = 0.0  # the share of recent time that its device was busy


class Work(NamedTuple):
    """One request."""

    rows: float
    nbytes: int = 0  # of the request; the reply is taken to be as large
    forward: bool = True
    backward: bool = False  # with `forward`, a replay
    owes_backward: bool = False  # a backward will probably follow on the same replica


class Report(NamedTuple):
    """What a reply says about the server."""

    queue_s: float  # this request's wait for the device
    compute_s: float  # its time on the device
    backlog_s: float  # the work, from all clients, that was still waiting when the reply left
    share: float = 1.0  # this request's fraction of the rows in the batch that `compute_s` timed


class Quote(NamedTuple):
    """What one block of a chain would cost on one server."""

    hop_s: float  # getting there, and waiting for the device: paid once for neighbouring blocks
    fixed_s: float
    rows_s: float
    byte_s: float = 0.0  # for one more byte, in one direction


class Outcome(Enum):
    DONE = auto()
    ABANDONED = auto()  # cancelled, or the inputs were bad: no fault of the replica
    BUSY = auto()
    FAILED = auto()  # a fault that it survived
    TIMED_OUT = auto()
    CRASHED = auto()  # the server went away while it had the request


class Device:
    """A server's queue and link. Shared by all the pools of one client that have a replica there."""

    def __init__(self) -> None:
        self.calls = 0  # ours, in flight
        self.in_flight_s = 0.0  # their predicted time on the device
        self.due_at = -math.inf  # when the last of their replies should be here
        self.newest_due_at = -math.inf  # the same for the newest alone, had it met no queue
        self.owed_s = 0.0  # backward that will probably come
        self.others_s = 0.0  # other clients' backlog, as last reported
        self.heard_at = -math.inf
        self.latency_s = 0.0  # there and back
        self.distance_s = 0.0  # of that, what pings have shown, and so is never forgotten
        self.pinged_at = -math.inf
        self.byte_s = 0.0  # per byte of request, its reply included
        self.lot = 0.0  # drawn once it is in a pool too large to quote whole
        self._link_samples = 0
        self._faded_at = -math.inf

    def wait_s(self, now: float) -> float:
        """What a request sent now would spend on latency, and behind our own requests."""
        wait_s = self.due_at - now
        if wait_s < 0 and self.calls:  # a reply is late: expect it to be as late again
            return self.latency_s - wait_s
        return wait_s if wait_s > self.latency_s else self.latency_s

    def release(self, cost_s: float, now: float) -> None:
        """One of our requests has ended, so the prediction starts afresh from those that are left."""
        self.calls -= 1
        if self.calls:
            self.in_flight_s -= cost_s
            self.due_at = max(now + self.in_flight_s, self.newest_due_at)
        else:
            self.in_flight_s, self.due_at = 0.0, now

    def fade(self, kept: float, since: float, now: float) -> None:
        """Forgets some of a slow link, unless another pool has used it or has done so since `since`."""
        if max(self.heard_at, self._faded_at) <= since:
            self.latency_s = self.distance_s + (self.latency_s - self.distance_s) * kept
            self.byte_s, self._faded_at = self.byte_s * kept, now

    def observe_distance(self, seconds: float) -> None:
        """Learns from a ping. What calls have taken beyond the distance stands."""
        self.latency_s = max(seconds, self.latency_s - max(0.0, self.distance_s - seconds))
        self.distance_s = seconds

    def observe_link(self, nbytes: int, seconds: float) -> None:
        self._link_samples += 1
        rise = max(_RISE, 1 / (self._link_samples + 1))  # the first sample also paid for dialling
        if nbytes >= _BULK_BYTES and seconds > self.latency_s:
            error = (seconds - self.latency_s) / nbytes - self.byte_s
            self.byte_s += error * (rise if error > 0 else _FALL)
        else:
            error = max(0.0, seconds - nbytes * self.byte_s) - self.latency_s
            self.latency_s += error * (rise if error > 0 else _FALL)
            if self.latency_s < self.distance_s:
                self.distance_s = self.latency_s


Devices = WeakValueDictionary[str, Device]  # by replica id; an entry goes with its last pool and ticket


class Health:
    """Ejects a replica that fails, and lets it back one probe at a time."""

    def __init__(self) -> None:
        self.out_until = -math.inf  # for any reason; until then it is picked only as a last resort
        self.rests_until = -math.inf
        self.failures_in_a_row = 0
        self.reachable = True
        self._failed_at = -math.inf

    def set_reachable(self, reachable: bool) -> None:
        self.reachable = reachable
        self.out_until = self.rests_until if reachable else math.inf

    def fail(self, booked_at: float, now: float) -> None:
        """Requests that were in flight together count as one failure."""
        if booked_at >= self._failed_at or not self.failures_in_a_row:
            self.failures_in_a_row += 1
        self._failed_at = now
        self.rests_until = now + self._rest_s()
        self.out_until = max(self.out_until, self.rests_until)

    def refuse(self, now: float) -> None:
        self.out_until = max(self.out_until, now + _BUSY_S)

    def probe(self, now: float) -> None:
        """A replica that has failed gets one request, and no more until that one is served."""
        self.out_until = max(self.out_until, now + self._rest_s())

    def succeed(self, booked_at: float) -> bool:
        """Returns whether it is back. A request sent before the failure proves nothing."""
        if booked_at < self._failed_at:
            return False
        self.failures_in_a_row, self.rests_until = 0, -math.inf
        self.set_reachable(self.reachable)
        return True

    def _rest_s(self) -> float:
        return min(_REST_S[0] * (1 << min(self.failures_in_a_row - 1, 16)), _REST_S[1])


def believable(figure: float | None) -> float | None:
    """None for a figure that is missing, zero or absurd."""
    return figure if figure and _RANGE[0] <= figure <= _RANGE[1] else None


class Estimate(Health):
    """What a request costs on one replica: the published figures, corrected by the replies.

    A forward takes `fixed_s + rows * row_s`, and a backward `backward_ratio` times as long a row.
    """

    def __init__(self, replica_id: str, device: Device) -> None:
        super().__init__()
        self.id = replica_id
        self.device = device
        self.fixed_s = self.row_s = 0.0
        self.backward_ratio = 1.0
        self.load = 0.0
        self.caution = 1.0
        self.tried_at = self.listed_at = -math.inf
        self.dealt_s = 0.0  # the work that it was dealt in turn, in its own seconds
        self._published = (0.0, 0.0, 1.0)
        self._timings = 0  # since the last surprise
        self._in_flight_passes = 0
        self._in_flight_rows = [0.0, 0.0]  # forward, backward
        self._in_flight_s = 0.0

    def cost_s(self, work: Work) -> float:
        """The request's time on the device."""
        passes = work.forward + work.backward
        rows = work.rows * (work.forward + work.backward * self.backward_ratio)
        return passes * self.fixed_s + rows * self.row_s

    def publish(self, offer: Offer, capacity: float, backward_factor: float) -> None:
        """`capacity` is the offer's, or a stand-in."""
        backward_capacity = believable(offer.capacity) and believable(offer.backward_capacity)
        ratio = capacity / backward_capacity if backward_capacity else backward_factor
        new_fixed_s = believable(offer.fixed_s) or 0.0
        fixed_s, row_s, old_ratio = self._published
        self.fixed_s = _rebase(self.fixed_s, fixed_s, new_fixed_s)
        self.row_s = _rebase(self.row_s, row_s, 1 / capacity)
        self.backward_ratio = _rebase(self.backward_ratio, old_ratio, ratio)
        self._published = (new_fixed_s, 1 / capacity, ratio)
        self.load = min(believable(offer.load) or 0.0, 1.0)

    def fade(self, seconds: float, now: float) -> None:
        """When a replica has long had no request, what its replies taught counts for less."""
        if self.device.calls or now - self.tried_at < min(_HOLD_S[0] * (1 + self._timings), _HOLD_S[1]):
            return
        kept = 0.5 ** (seconds / _HALF_LIFE_S)
        fixed_s, row_s, _ = self._published
        self.row_s = row_s * (self.row_s / row_s) ** kept
        self.fixed_s = fixed_s * (self.fixed_s / fixed_s) ** kept if fixed_s else 0.0
        self.device.fade(kept, now - seconds, now)

    def start_slowly(self) -> None:
        self.caution = _SLOW_START[0]

    def observe(self, work: Work, compute_s: float) -> bool:
        """Learns from one timing. Returns whether it was a surprise."""
        if self.caution > 1:
            self.caution = max(1.0, self.caution * _SLOW_START[1])
        predicted_s = self.cost_s(work)
        if work.rows <= 0 or not believable(compute_s) or predicted_s <= 0:
            return False
        ratio = min(max(compute_s / predicted_s, 1 / _MAX_RATIO), _MAX_RATIO)
        surprise = not 1 / _SURPRISE < ratio < _SURPRISE
        weight = _SURPRISE_WEIGHT if surprise and self._timings else max(_WEIGHT, 1 / (self._timings + 1))
        self._timings = 1 if surprise else self._timings + 1
        step = ratio**weight
        # Each term takes the blame in proportion to its share, so tiny calls say little about rows.
        fixed_share = (work.forward + work.backward) * self.fixed_s / predicted_s
        self.fixed_s *= step**fixed_share
        if work.forward:
            self.row_s = _bounded(self.row_s * step ** (1 - fixed_share))
        else:
            self.backward_ratio = _bounded(self.backward_ratio * step ** (1 - fixed_share))
        return surprise

    def enter(self, work: Work, cost_s: float, now: float) -> float:
        """Counts a request as in flight. Returns when its reply should be here."""
        rows, nbytes, forward, backward, _ = work
        self._in_flight_passes += forward + backward
        if forward:
            self._in_flight_rows[0] += rows
        if backward:
            self._in_flight_rows[1] += rows
        self._in_flight_s += cost_s
        self.tried_at = now
        device = self.device
        due_at = device.newest_due_at = now + device.latency_s + nbytes * device.byte_s + cost_s
        if device.calls:
            behind_at = device.due_at + cost_s
            if device.due_at < now:  # a new request must not hide that an old one is late
                behind_at = due_at + now - device.due_at
            if behind_at > due_at:
                due_at = behind_at
        device.due_at = due_at
        device.calls += 1
        device.in_flight_s += cost_s
        return due_at

    def leave(self, work: Work, now: float) -> None:
        """Ends a request, and prices those still in flight at the latest speed."""
        rows = self._in_flight_rows
        self._in_flight_passes -= work.forward + work.backward
        rows[0] -= work.rows * work.forward
        rows[1] -= work.rows * work.backward
        if not self._in_flight_passes:
            rows[0] = rows[1] = 0.0
        left_s = self._in_flight_passes * self.fixed_s
        left_s += (rows[0] + rows[1] * self.backward_ratio) * self.row_s
        self.device.release(self._in_flight_s - left_s, now)
        self._in_flight_s = left_s


def _bounded(figure: float) -> float:
    return min(max(figure, _RANGE[0]), _RANGE[1])


def _rebase(ours: float, old: float, new: float) -> float:
    """A published figure that moves towards ours tells us nothing new; any other move is followed."""
    if not (ours and old and new):
        return new
    if (new - old) * (ours - old) <= 0:
        return _bounded(ours * new / old)
    return max(ours, new) if new > old else min(ours, new)


class Crowd:
    """The pool's other clients, whose requests show only in replies and published load.

    News of a queue is stale before a client can use it, and clients that all chase the best replica swamp it.
    So each draws by the shares that would give every replica the same latency if all clients drew by them.
    The shares depend on the pool's total demand, which the draws do not move, so they do not oscillate.
    """

    def __init__(self) -> None:
        self.present = False
        self._replies = 0
        self._seen = 0.0  # the share of replies that showed other clients' work
        self._rows = 1.0  # of a typical request
        self._latency_s = 0.0  # of a typical request, had we nothing else in flight
        self.load = 0.0  # of the whole pool, as published

    def observe(self, replica: Estimate, rows: float, report: Report, now: float) -> None:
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

    def publish(self, replicas: Sequence[Estimate]) -> None:
        if replicas:
            load = sum(r.load / r.row_s for r in replicas) / sum(1 / r.row_s for r in replicas)
            self.load = (self.load + load) / 2 if self.load else load

    def latency_s(self, replica: Estimate, cost_s: float, now: float) -> float:
        """The last report while it is fresh, and then the latency that the shares give everyone."""
        device = replica.device
        age_s = now - device.heard_at
        lasts_s = device.others_s + _NEWS_CALLS * (replica.fixed_s + self._rows * replica.row_s)
        trust = lasts_s / (lasts_s + age_s) if lasts_s else 0.0
        trust *= trust
        own_s = (device.wait_s(now) - device.latency_s) * replica.caution + device.owed_s
        return own_s + trust * (device.latency_s + device.others_s + cost_s) + (1 - trust) * self._latency_s

    def shares(self, replicas: Sequence[Estimate]) -> list[float]:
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


def soonest(
    replicas: Sequence[Estimate], work: Work, now: float, avoid: Container[str], pressure: float
) -> Estimate | None:
    """The healthy replica that would finish first. Every call passes here, so `Device.wait_s` is inlined."""
    rows, nbytes, forward, backward, owes_backward = work
    backward = backward or owes_backward
    best, best_s = None, math.inf
    for replica in replicas:
        score_s = replica.fixed_s + rows * replica.row_s
        if backward:
            score_s = score_s * forward + replica.fixed_s + rows * replica.row_s * replica.backward_ratio
        if score_s >= best_s:
            continue
        device = replica.device
        wait_s = device.latency_s
        if device.calls:
            queue_s = device.due_at - now
            if queue_s < 0:
                wait_s -= queue_s
            elif queue_s > wait_s:
                wait_s += (queue_s - wait_s) * pressure
            wait_s *= replica.caution
        score_s += wait_s + device.owed_s + nbytes * device.byte_s
        if score_s < best_s and replica.out_until <= now and replica.id not in avoid:
            best, best_s = replica, score_s * _TIE
    return best


def lane(replica: Estimate, work: Work, now: float, crowded: bool) -> Lane:
    """For a part of a split call. `crowded` says that other clients use the pool."""
    device = replica.device
    backward = work.backward or work.owes_backward
    passes, trips = work.forward + backward, 1 + work.owes_backward
    others_s = device.others_s if crowded else 0.0
    wait_s = device.wait_s(now) * replica.caution + others_s + device.owed_s
    start_s = wait_s + passes * replica.fixed_s + (trips - 1) * device.latency_s
    row_s = replica.row_s * (work.forward + backward * replica.backward_ratio)
    price_s = passes * PART_S
    if device.calls or crowded:
        price_s = _BUSY_PRICE * passes * (PART_S + replica.fixed_s) + wait_s - device.latency_s
    return Lane(
        start_s,
        row_s + trips * work.nbytes / work.rows * device.byte_s,
        price_s,
        passes * replica.fixed_s,
    )


def quote(replica: Estimate, work: Work, now: float) -> Quote:
    """For one block of a chain."""
    device, slowdown = replica.device, crowding(replica)
    if now - device.heard_at < _LOAD_LAG_S and not device.others_s:
        # Our last reply met no other work, so the load is ours, and would follow us to any other server.
        slowdown = 1 + _OWN_LOAD * replica.load
    hop_s = device.wait_s(now) + device.owed_s * _OWED_WEIGHT + work.nbytes * device.byte_s
    hop_s += _RESTING_S if replica.out_until > now else 0.0
    fixed_s = (work.forward + work.backward) * replica.fixed_s
    return Quote(hop_s, fixed_s * slowdown, (replica.cost_s(work) - fixed_s) * slowdown, device.byte_s / 2)


def debt_s(replica: Estimate, work: Work) -> float:
    """What the backward that will follow `work` adds to later requests' wait."""
    return _OWED_WEIGHT * (replica.fixed_s + work.rows * replica.row_s * replica.backward_ratio)


def crowding(replica: Estimate) -> float:
    return 1 / (1 - min(replica.load, _MAX_LOAD))

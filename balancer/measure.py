"""What a request costs on one replica: the published figures, corrected by the replies."""

import math

from balancer.devices import Device
from balancer.health import Health
from balancer.values import Offer, Work

_SURPRISE = 2.0  # beyond this ratio a timing is a change of speed, and not noise
_WEIGHT, _SURPRISE_WEIGHT = 0.2, 0.8  # of one timing, on a log scale: a tenfold change is learned in two
_MAX_RATIO = 30.0  # the most that one timing is believed
_HOLD_S = (5.0, 60.0)  # a correction stands this long a timing, and at most: less swamps an overstater
_HALF_LIFE_S = 15.0  # of the correction after that, so that one stall is forgotten in a minute
_SLOW_START = (4.0, 0.7)  # a newcomer's queue counts four times, and less with each reply: gone after four
_RANGE = (1e-12, 1e12)  # of any rate, time or ratio: wild figures must not end as zero or infinity


def believable(figure: float | None) -> float | None:
    """None for a figure that is missing, zero or absurd."""
    return figure if figure and _RANGE[0] <= figure <= _RANGE[1] else None


class Replica(Health):
    """A forward takes `fixed_s + rows * row_s`, and a backward `backward_ratio` times as long a row."""

    def __init__(self, replica_id: str, device: Device) -> None:
        super().__init__()
        self.id = replica_id
        self.device = device
        self.fixed_s = self.row_s = 0.0
        self.backward_ratio = 1.0
        self.load = 0.0
        self.caution = 1.0
        self.tried_at = -math.inf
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

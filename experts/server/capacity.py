"""How fast a replica is: timed at the start, and corrected by every call after."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

_MEMORY_S = 1.0  # of busy time: a slowdown shows within a couple of announcements
_MAX_SURPRISE = 4.0  # one stalled call (a page-in, a debugger) must not wreck the estimate
_MAX_ROWS = 4096  # enough to hide the fixed cost of any layer worth hosting
_FIXED_TRIALS = 30  # one row takes less than a scheduler's slice, so most trials on a busy host are noise
_STEADY_S = 0.03  # a timing this long is well above timer and scheduler noise
_LONG_S = 0.25  # past this, start-up time matters more than precision


class Meter:
    """Models a call as `fixed_s + rows * row_s`."""

    def __init__(self) -> None:
        self.fixed_s = 0.0
        self.row_s = 0.0
        self._samples = 0

    @property
    def rows_per_s(self) -> float | None:
        return 1 / self.row_s if self.row_s else None

    def predict_s(self, rows: float) -> float:
        return self.fixed_s + rows * self.row_s

    def calibrate(self, one_row_s: float, rows: int, seconds: float) -> None:
        self.row_s = max(seconds, 1e-9) / rows
        self.fixed_s = max(one_row_s - self.row_s, 1e-6)
        self._samples = 50

    def observe(self, rows: float, seconds: float) -> None:
        if rows <= 0 or seconds <= 0:
            return
        self._samples += 1
        if self._samples <= 2:  # the very first call also pays for lazy initialisation
            self.fixed_s = min(seconds / 2, 1e-4)
            self.row_s = (seconds - self.fixed_s) / rows
            return
        predicted_s = self.predict_s(rows)
        weight = min(0.5, max(1 - math.exp(-seconds / _MEMORY_S), 1 / self._samples, 0.01))
        step = weight * (min(seconds / predicted_s, _MAX_SURPRISE) - 1)
        # Each term takes the blame in proportion to its share, so tiny calls say little about rows.
        fixed_share = self.fixed_s / predicted_s
        self.fixed_s *= 1 + step * fixed_share
        self.row_s *= 1 + step * (1 - fixed_share)


@dataclass
class Speed:
    """Shared by a server's replicas of one architecture."""

    forward: Meter = field(default_factory=Meter)
    backward: Meter = field(default_factory=Meter)

    def calibrate(self, trial: Callable[[int], tuple[float, float | None] | None]) -> None:
        """`trial(rows)` gives the seconds of a forward and of its backward, or None if too large."""
        first = last = _best(trial, 1, _FIXED_TRIALS)
        if not first or not last:
            return
        rows = 1
        while rows < _MAX_ROWS and not _enough(first[0], last[0]):
            if not (larger := _best(trial, rows * 4, 3)):
                break
            rows, last = rows * 4, larger
        self.forward.calibrate(first[0], rows, last[0])
        if first[1] is not None and last[1] is not None:
            self.backward.calibrate(first[1], rows, last[1])


def _enough(first_s: float, last_s: float) -> bool:
    return (
        last_s >= max(_STEADY_S, 10 * first_s) or last_s >= max(_LONG_S, 3 * first_s) or last_s > 8 * _LONG_S
    )


def _best(
    trial: Callable[[int], tuple[float, float | None] | None], rows: int, most: int
) -> tuple[float, float | None] | None:
    """The fastest of a few trials: noise only ever adds time."""
    timings: list[tuple[float, float | None]] = []
    stop = time.monotonic() + _LONG_S
    while len(timings) < 2 or (len(timings) < most and time.monotonic() < stop):
        if not (timing := trial(rows)):
            return None
        timings.append(timing)
    backwards = [backward_s for _, backward_s in timings if backward_s is not None]
    return min(forward_s for forward_s, _ in timings), min(backwards, default=None)

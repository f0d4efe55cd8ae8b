"""What a server measures and publishes: each replica's speed and demand, and its device's load."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_MEMORY_S = 1.0  # of busy time: a slowdown shows within a couple of announcements
_MAX_SURPRISE = 4.0  # one stalled call (a page-in, a debugger) must not wreck the estimate
_MAX_ROWS = 4096  # enough to hide the fixed cost of any layer worth hosting
_FIXED_TRIALS = 30  # one row takes less than a scheduler's slice, so most trials on a busy host are noise
_STEADY_S = 0.03  # a timing this long is well above timer and scheduler noise
_LONG_S = 0.25  # past this, start-up time matters more than precision

_PERIOD_S = 1.0  # half the time between announcements, so that each has a new figure
_IDLE = 0.05  # less counts as 0, or each recheck would have every watcher decode all the records again
_TELLING = 0.3  # a load below this is mostly the server's own chores


class Meter:
    """Models a call as `fixed_s + rows * row_s`: timed at the start, and corrected by every call after."""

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


class Load:
    """How busy the device has lately been, and how much of the host's processor its work takes.

    Time spent waiting for a core counts as wanted. Or servers that compete would each seem to need so little
    that they should overlap, and would never have the cores to themselves to learn better.
    """

    def __init__(self) -> None:
        self.ratio = 0.0
        self.cpu_share = 0.0
        self._calls_share = 0.0  # the most yet seen, since the waits of a thread that has ended are lost
        self._mark = (time.monotonic(), 0.0)
        self._cpu_mark: _CpuTimes | None = _cpu_times()

    def end_trials(self) -> None:
        """The device has been busy since construction. Trials are small, so calls overrule what they show."""
        self.cpu_share = self._share_since_mark(time.monotonic() - self._mark[0])
        self._mark, self._cpu_mark = (time.monotonic(), 0.0), None

    def update(self, busy_s: float) -> None:
        """`busy_s` is the device's time on calls since the start."""
        (then, busy_then_s), now = self._mark, time.monotonic()
        if now - then < _PERIOD_S:
            return
        self._mark = (now, busy_s)
        ratio = min(1.0, (busy_s - busy_then_s) / (now - then))
        self.ratio = round(ratio, 2) if ratio >= _IDLE else 0.0
        if self.ratio < _TELLING:
            self._cpu_mark = None  # reading it costs by the thread, which an idle server is spared
        elif self._cpu_mark is None:
            self._cpu_mark = _cpu_times()
        else:
            share = self._share_since_mark(busy_s - busy_then_s)
            self.cpu_share = self._calls_share = max(self._calls_share, share)

    def _share_since_mark(self, busy_s: float) -> float:
        then, now = self._cpu_mark, _cpu_times()
        assert then
        self._cpu_mark = now
        wanted_s = now.ran_s - then.ran_s + max(0.0, now.waited_s - then.waited_s)
        return round(min(1.0, wanted_s / max(busy_s, 1e-3) / (os.cpu_count() or 1)), 2)


class _CpuTimes(NamedTuple):
    ran_s: float
    waited_s: float  # for a core. Only Linux tells


def _cpu_times() -> _CpuTimes:
    waited_ns = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            waited_ns += int(path.read_text().split()[1])
    return _CpuTimes(time.process_time(), waited_ns / 1e9)


class Demand:
    """The rows a second that each replica has lately been asked for."""

    def __init__(self) -> None:
        self._marked_at = time.monotonic()
        self._rows: dict[str, int] = {}
        self._rates: dict[str, float] = {}

    def rates(self, rows: Mapping[str, int]) -> dict[str, float]:
        """From each replica's total. It counts from when it is first seen here."""
        now = time.monotonic()
        marks = {uid: min(count, self._rows.get(uid, count)) for uid, count in rows.items()}
        if (seconds := now - self._marked_at) >= _PERIOD_S:
            self._rates = {uid: round((rows[uid] - marks[uid]) / seconds, 2) for uid in rows}
            self._marked_at, marks = now, dict(rows)
        self._rows = marks
        return self._rates

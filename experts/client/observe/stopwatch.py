"""Times requests, copies and waits while a profile is open. With none open, `running` is None."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from experts.client.pool.pool import Booking
from experts.errors import Busy
from experts.wire.frames import Header, Op
from experts.wire.tcp import OP_NAMES

STAGES = ("copy", "wire", "queue", "compute", "replay", "commit")

Key = tuple[str, str]  # an expert and a server
CLIENT: Key = ("", "")  # for time that belongs to no one replica

Activity = tuple[Key, str]  # and a stage
LOCAL: Activity = (CLIENT, "local")

running: "Stopwatch | None" = None  # for the whole process, since autograd has threads of its own
_UNTIMED = nullcontext()


class Mark(NamedTuple):
    at: float
    shared_s: float


class Timeline:
    """Divides wall time among requests that overlap. `seconds` is how long each activity took.

    `waited_s` adds up to the wall time. There, a moment is shared equally by the requests that are out, so a
    straggler bears the time that it is out alone.
    With none out, it goes to the newest of `open`, which the caller keeps.
    """

    def __init__(self, now: float) -> None:
        self.seconds: defaultdict[Activity, float] = defaultdict(float)
        self.waited_s: defaultdict[Activity, float] = defaultdict(float)
        self.open = [LOCAL]
        self._began = self._now = now
        self._out = 0
        self._shared_s = 0.0  # what a request that had been out all along would have borne

    @property
    def wall_s(self) -> float:
        return self._now - self._began

    def advance(self, now: float) -> None:
        passed_s, self._now = now - self._now, now
        if self._out:
            self._shared_s += passed_s / self._out
        else:
            self.seconds[self.open[-1]] += passed_s
            self.waited_s[self.open[-1]] += passed_s

    def depart(self, now: float) -> Mark:
        self.advance(now)
        self._out += 1
        return Mark(now, self._shared_s)

    def arrive(self, mark: Mark, now: float, spent_s: Mapping[Activity, float]) -> None:
        self.advance(now)
        self._out -= 1
        weight = (self._shared_s - mark.shared_s) / (sum(spent_s.values()) or 1)
        for activity, seconds in spent_s.items():
            self.seconds[activity] += seconds
            self.waited_s[activity] += seconds * weight


class Stopwatch:
    """Thread-safe. What is still under way when it stops is left out."""

    def __init__(self) -> None:
        self.timeline = Timeline(time.monotonic())
        self.rows: defaultdict[Key, float] = defaultdict(float)  # of forwards
        self._stopped = False
        self._lock = threading.Lock()

    def stop(self) -> None:
        with self._lock:
            self.timeline.advance(time.monotonic())
            self._stopped = True

    @contextmanager
    def span(self, activity: Activity) -> Iterator[None]:
        with self._lock:
            self._advance()
            self.timeline.open.append(activity)
        try:
            yield
        finally:
            with self._lock:
                self._advance()
                self.timeline.open.remove(activity)

    def depart(self) -> Mark | None:
        with self._lock:
            return None if self._stopped else self.timeline.depart(time.monotonic())

    def arrive(self, lap: "Lap", mark: Mark, error: BaseException | None) -> None:
        with self._lock:
            if not self._stopped:
                now = time.monotonic()
                self.timeline.arrive(mark, now, lap.divide(now - mark.at, error))
                booking = lap.booking
                if error is None and booking.reservations and not booking.reservations[0].work.backward:
                    for replica, rows in zip(booking.replicas, booking.rows(), strict=True):
                        self.rows[replica.uid, replica.id] += rows

    def _advance(self) -> None:
        if not self._stopped:
            self.timeline.advance(time.monotonic())


class Lap:
    """One request's time, from `begin` to `end`."""

    def __init__(self, watch: Stopwatch, booking: Booking, op: Op, header: Header) -> None:
        self.booking = booking
        self._watch, self._op, self._header = watch, OP_NAMES[op], header
        self._mark: Mark | None = None

    def begin(self) -> None:
        if self._op != "other":  # such as a trainer's heartbeat, which nothing waits for
            self._mark = self._watch.depart()

    def end(self, error: BaseException | None) -> None:
        if self._mark:
            self._watch.arrive(self, self._mark, error)

    def divide(self, seconds: float, error: BaseException | None) -> dict[Activity, float]:
        """Among its stages, and the replicas that it was for."""
        spent: defaultdict[Activity, float] = defaultdict(float)
        stages = self._stages(seconds, error)
        for uid, share in self._shares():
            for stage, own_s in stages.items():
                spent[(uid, self.booking.replicas[0].id), stage] += share * own_s
        return spent

    def _stages(self, seconds: float, error: BaseException | None) -> dict[str, float]:
        if self._op == "commit":
            return {"commit": seconds}
        work, report = self.booking.reservations[0].work, self.booking.report
        if isinstance(error, Busy):
            return {"queue": seconds}
        if error is not None or (work.forward and work.backward):
            return {"replay": seconds}
        queue_s, compute_s = (report.queue_s, report.compute_s) if report else (0.0, 0.0)
        wire_s = max(0.0, seconds - queue_s - compute_s)
        return {"wire": wire_s, "queue": queue_s, "compute": compute_s}

    def _shares(self) -> list[tuple[str, float]]:
        if self._op == "commit":
            return [(part["uid"], 1 / len(self._header["parts"])) for part in self._header["parts"]]
        return list(zip([one.uid for one in self.booking.replicas], self.booking.fractions(), strict=True))


def timed(stage: str, key: Key = CLIENT) -> AbstractContextManager[None]:
    """The block's time goes to `stage`, but for the requests within it, which are timed by themselves."""
    return watch.span((key, stage)) if (watch := running) else _UNTIMED


def timed_copy(tensors: Sequence[torch.Tensor]) -> AbstractContextManager[None]:
    """It first waits for their devices, or the copy would be blamed for the local work queued before it."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu} if running else ():
        torch.accelerator.synchronize(device)
    return timed("copy")


def _after_fork() -> None:
    global running
    running = None


os.register_at_fork(after_in_child=_after_fork)

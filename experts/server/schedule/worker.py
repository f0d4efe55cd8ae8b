"""Whose turn it is on the device.

One job or batch runs at a time, because random generators belong to the process. A job that finds the device
idle runs on the thread that brought it, which saves two hand-offs; the worker's own thread runs the rest.
"""

import contextvars
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from experts import cores
from experts.errors import BatchKilled, Busy, ReplicaFault
from experts.limits import CEILING_S
from experts.server.schedule.queue import Caller, FairQueue, QueuedTask, Task

T = TypeVar("T")

_MAX_GUESTS = 4  # each thread that computes keeps an OpenMP team and CUDA workspaces of its own
_PULSE_S = 0.5  # how often a guest's client is told that we are alive
_OVERDUE = (2.0, 0.5)  # times a turn's predicted time, plus a floor above the pauses of a busy host
_QUICK = 0.25  # of a turn's predicted time: the most that a job in one of its pauses may be predicted to take
_HUNG_S = 300.0  # overdue: a first call that compiles its kernels has no prediction, and takes minutes


class _Turn(NamedTuple):
    started_at: float
    cost_s: float
    caller: Caller | None
    paused_s: float = 0.0  # for other jobs


class Worker:
    """`prepare` is called once on each thread, before it first computes.

    `after_error` is called in the turn of a job that has failed, and returns an error if that job has killed
    the device.
    """

    def __init__(self, prepare: Callable[[], None], thread_safe: bool = True) -> None:
        self._prepare, self.thread_safe = prepare, thread_safe
        self.after_error: Callable[[], Exception | None] = lambda: None
        self._prepared = contextvars.Context()  # as `prepare` leaves it
        self._queue = FairQueue()
        self._turn: _Turn | None = None
        self._guests: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._busy_s = 0.0
        self._is_paused = False
        self._stopped = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._serve, name="experts-worker", daemon=True)
        self._thread.start()

    def busy_s(self) -> float:
        """Time spent computing since the start."""
        with self._lock:
            return self._busy_s + (time.monotonic() - self._turn.started_at if self._turn else 0.0)

    def backlog_s(self) -> float:
        """The predicted time of all the work that is waiting or running."""
        turn = self._turn
        left_s = turn.started_at + turn.paused_s + turn.cost_s - time.monotonic() if turn else 0.0
        return max(0.0, self._queue.cost_s) + max(0.0, left_s)

    def stuck_s(self) -> float:
        """For how long the present turn has been overdue, or 0. A healthy call can be, if it surprises."""
        if not (turn := self._turn):
            return 0.0
        return max(
            0.0, time.monotonic() - turn.started_at - turn.paused_s - _OVERDUE[0] * turn.cost_s - _OVERDUE[1]
        )

    def hung_s(self) -> float:
        """The same, but 0 until the turn's caller has given up on it, or it is minutes overdue."""
        turn, stuck_s = self._turn, self.stuck_s()
        if turn and stuck_s and (stuck_s > _HUNG_S or (turn.caller and turn.caller.abandoned())):
            return stuck_s if self._turn is turn else 0.0
        return 0.0

    def submit(self, job: QueuedTask, as_guest: bool = True) -> None:
        """Queues the job, or runs it before returning."""
        if not job.task.on_device:
            threading.Thread(target=_run_aside, args=[job], name="experts-chore", daemon=True).start()
            return
        thread = threading.current_thread()
        with self._lock:
            if self._stopped:
                raise Busy("it is shutting down")
            known = thread in self._guests
            if self._turn or self._queue or not as_guest or not (known or len(self._guests) < _MAX_GUESTS):
                self._queue.push(job)
                if not self._turn:
                    self._changed.notify()
                return
            self._turn = _Turn(job.queued_at, job.cost_s, job.caller)
        if not known and self._prepare_for([job]):
            self._guests.add(thread)
        if not job.error:
            cores.computing = thread.native_id or 0
            self._run_alone(job)
        self._end_turn([job])

    def call(self, function: Callable[[], T]) -> T:
        """Runs the server's own `function` in a turn on the device."""
        self.submit(job := QueuedTask(Task(function, 0.0), "", None), as_guest=False)
        if not job.wait(CEILING_S):
            raise Busy(f"its device was not free within {CEILING_S:g} s")
        result: T = job.result()
        return result

    def call_beside(self, function: Callable[[], T]) -> T:
        """For copies to and from the device. They wait for a turn only if it takes one thread at a time."""
        return function() if self.thread_safe else self.call(function)

    def has_quick(self) -> bool:
        """Whether a job waits that may run in a pause of the present turn."""
        if self._is_paused or not self._queue:
            return False
        with self._lock:
            return self._next_quick() is not None

    def run_quick(self) -> float:
        """Runs that job on this thread, whose turn it is. Returns the seconds that it took."""
        began_at = time.monotonic()
        with self._lock:
            if not (first := self._next_quick()):
                return 0.0
            jobs, self._is_paused = self._queue.pop(first), True
        try:
            self._prepared.copy().run(self._run, jobs)  # with none of the paused job's variables
        finally:
            paused_s = time.monotonic() - began_at
            with self._lock:
                assert self._turn
                self._turn = self._turn._replace(paused_s=self._turn.paused_s + paused_s)
                self._is_paused = False
            for job in jobs:
                job.finish()
        return paused_s

    def stop(self, timeout_s: float) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify()
        if timeout_s:  # with none, a job may call this
            self._thread.join(timeout_s)

    def _next_quick(self) -> QueuedTask | None:
        return self._queue.next_quick(_QUICK * self._turn.cost_s) if self._turn else None

    def _serve(self) -> None:
        prepared = False
        while jobs := self._next():
            cores.computing = threading.get_native_id()
            if prepared := prepared or self._prepare_for(jobs):
                self._run(jobs)
            self._end_turn(jobs)
            del jobs  # or their tensors would stay until the next ones

    def _prepare_for(self, jobs: Sequence[QueuedTask]) -> bool:
        """If this thread cannot be prepared, its jobs fail, and it is tried again for the next ones."""
        try:
            self._prepare()
        except BaseException as error:
            for job in jobs:
                job.error = ReplicaFault(f"it cannot compute on a new thread: {error!r:.200}")
            return False
        self._prepared = contextvars.copy_context()
        return True

    def _next(self) -> list[QueuedTask]:
        with self._lock:
            while self._turn or not self._queue:
                if self._stopped and not self._queue:
                    return []
                if not self._changed.wait(_PULSE_S):
                    cores.rest()  # a second team of threads would shorten the spins of the one at work
                    if self._turn and self._turn.caller:
                        self._turn.caller.beat()
            first, *mates = jobs = self._queue.pop()
            cost_s = first.cost_s + sum(job.extra_s for job in mates)
            self._turn = _Turn(time.monotonic(), cost_s, first.caller)
            return jobs

    def _run(self, jobs: Sequence[QueuedTask]) -> None:
        # Asking costs a system call and the GIL, which only a call that has waited long is worth.
        stale_before = time.monotonic() - _PULSE_S / 10
        for job in jobs:
            stale = job.queued_at < stale_before and job.task.cancellable
            if self._stopped or (stale and job.caller and job.caller.abandoned()):
                job.error = Busy("the call was cancelled")
        live = [job for job in jobs if not job.error]
        if len(live) > 1:
            if _run_together(live):
                return
            if killed := self.after_error():
                for job in live:
                    job.error = BatchKilled(*killed.args)
                return
        for job in live:
            self._run_alone(job)

    def _run_alone(self, job: QueuedTask) -> None:
        job.run()
        if job.error:
            job.error = self.after_error() or job.error

    def _end_turn(self, jobs: Sequence[QueuedTask]) -> None:
        with self._lock:
            assert self._turn
            self._busy_s += time.monotonic() - self._turn.started_at
            paused_s, self._turn = self._turn.paused_s, None
            if self._queue:
                self._changed.notify()
        for job in jobs:
            job.started_at += paused_s  # to its client, that is time in the queue
            job.finish()


def _run_aside(job: QueuedTask) -> None:
    job.run()
    job.finish()


def _run_together(jobs: Sequence[QueuedTask]) -> bool:
    parts = [job.task.batchable for job in jobs if job.task.batchable]
    started_at = time.monotonic()
    replies = parts[0].run_all([part.item for part in parts])
    if replies is None:
        return False
    finished_at, rows = time.monotonic(), sum(part.rows for part in parts)
    for job, part, reply in zip(jobs, parts, replies, strict=True):
        job.reply, job.share = reply, part.rows / rows
        job.started_at, job.finished_at = started_at, finished_at
    return True

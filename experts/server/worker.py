"""The bounded queue in front of the device, and whose turn it is.

One job runs at a time, because random generators belong to the process. A job that finds the device idle
runs on the thread that brought it, which saves two hand-offs; the worker's own thread runs the rest.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from experts.errors import Busy
from experts.wire.frames import Frame

_MAX_GUESTS = 4  # each thread that computes keeps an OpenMP team and CUDA workspaces of its own
_PULSE_S = 0.5  # how often a guest's client is told that we are alive


class Caller(Protocol):
    def abandoned(self) -> bool: ...

    def beat(self) -> None:
        """Tells the client that its request is still being worked on. Never blocks or raises."""


class Job:
    """One request's turn on the device."""

    def __init__(self, run: Callable[[], Frame], cost_s: float, urgent: bool, caller: Caller) -> None:
        self.run = run
        self.cost_s = cost_s  # predicted
        self.urgent = urgent  # backward frees memory, so it goes first
        self.caller = caller
        self.queued_at = self.started_at = self.finished_at = time.monotonic()
        self.reply: Frame | None = None
        self.error: BaseException | None = None
        self._pending = threading.Lock()  # a bare lock wakes its waiter sooner than an Event does
        self._pending.acquire()

    def wait(self, timeout_s: float) -> bool:
        return self._pending.acquire(timeout=timeout_s)

    def finish(self) -> None:
        self._pending.release()


class Worker:
    """`prepare` is called once on each thread, before it first computes."""

    def __init__(self, max_calls: int, max_bytes: int, prepare: Callable[[], None]) -> None:
        self._max_calls, self._max_bytes = max_calls, max_bytes
        self._prepare = prepare
        self._calls = self._bytes = 0
        self._jobs: deque[Job] = deque()
        self._queued_s = 0.0
        self._running: Job | None = None
        self._guests: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._busy_s = 0.0
        self._refusal: str | None = None
        self._stopped = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._serve, name="experts-worker", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return not self._calls

    def busy_s(self) -> float:
        """Time spent computing since the start."""
        with self._lock:
            return self._busy_s + (time.monotonic() - self._running.started_at if self._running else 0.0)

    def backlog_s(self) -> float:
        """How long a request that came now would wait."""
        running = self._running
        left_s = running.started_at + running.cost_s - time.monotonic() if running else 0.0
        return max(0.0, self._queued_s) + max(0.0, left_s)

    def admit(self, nbytes: int, urgent: bool) -> None:
        """Holds room for a request, from before its tensors are read until `leave`. Raises Busy."""
        with self._lock:
            if not urgent:
                if self._refusal:
                    raise Busy(self._refusal)
                if self._calls >= self._max_calls or (self._calls and self._bytes + nbytes > self._max_bytes):
                    raise Busy(f"its queue is full ({self._calls} calls, {self._bytes} bytes)")
            self._calls += 1
            self._bytes += nbytes

    def leave(self, nbytes: int) -> None:
        with self._lock:
            self._calls -= 1
            self._bytes -= nbytes

    def submit(self, job: Job) -> None:
        """Queues the job, or runs it before returning."""
        thread = threading.current_thread()
        with self._lock:
            if self._stopped:
                raise Busy("it is shutting down")
            known = thread in self._guests
            if self._running or self._jobs or not (known or len(self._guests) < _MAX_GUESTS):
                self._jobs.append(job)
                self._queued_s += job.cost_s
                if not self._running:
                    self._changed.notify()
                return
            self._running = job
            if not known:
                self._guests.add(thread)
        if not known:
            self._prepare()
        self._run(job)

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    def stop(self, timeout_s: float) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify()
        self._thread.join(timeout_s)

    def _serve(self) -> None:
        self._prepare()
        while job := self._next():
            self._run(job, cancelled=self._stopped or job.caller.abandoned())
            del job  # or its tensors would stay until the next one

    def _next(self) -> Job | None:
        with self._lock:
            while self._running or not self._jobs:
                if self._stopped and not self._jobs:
                    return None
                if not self._changed.wait(_PULSE_S) and self._running:
                    self._running.caller.beat()
            job = self._running = next((job for job in self._jobs if job.urgent), self._jobs[0])
            self._jobs.remove(job)
            self._queued_s = self._queued_s - job.cost_s if self._jobs else 0.0
            job.started_at = time.monotonic()
            return job

    def _run(self, job: Job, cancelled: bool = False) -> None:
        try:
            if cancelled:
                raise Busy("the call was cancelled")
            job.reply = job.run()
        except BaseException as error:  # even SystemExit from a module must not end the thread
            job.error = error
        with self._lock:
            job.finished_at = time.monotonic()
            self._busy_s += job.finished_at - job.started_at
            self._running = None
            if self._jobs:
                self._changed.notify()
        job.finish()

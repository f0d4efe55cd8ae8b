"""The bounded queue in front of the device, and the one thread that computes.

One thread, because random generators belong to the process and each thread that computes
would get an OpenMP team and CUDA workspaces of its own.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from experts.errors import Busy
from experts.wire.frames import Frame


class Job:
    """One request's turn on the device."""

    def __init__(self, run: Callable[[], Frame], cost_s: float, urgent: bool, abandoned: Callable[[], bool]):
        self.run = run
        self.cost_s = cost_s  # predicted
        self.urgent = urgent  # backward frees memory, so it goes first
        self.abandoned = abandoned
        self.queued_at = self.started_at = self.finished_at = time.monotonic()
        self.reply: Frame | None = None
        self.error: BaseException | None = None
        self._pending = threading.Lock()  # a bare lock wakes its waiter sooner than an Event does
        self._pending.acquire()

    def wait(self, timeout_s: float) -> bool:
        return self._pending.acquire(timeout=timeout_s)

    def finish(self) -> None:
        self.finished_at = time.monotonic()
        self._pending.release()


class Worker:
    def __init__(self, max_calls: int, max_bytes: int, prepare: Callable[[], None]) -> None:
        self._max_calls, self._max_bytes = max_calls, max_bytes
        self._calls = self._bytes = 0
        self._jobs: deque[Job] = deque()
        self._queued_s = 0.0
        self._running: Job | None = None
        self._busy_s = 0.0
        self._refusal: str | None = None
        self._stopped = False
        self._changed = threading.Condition(threading.Lock())
        self._thread = threading.Thread(target=self._run, args=[prepare], name="experts-worker", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return not self._calls

    def busy_s(self) -> float:
        """Time spent computing since the start."""
        with self._changed:
            return self._busy_s + (time.monotonic() - self._running.started_at if self._running else 0.0)

    def backlog_s(self) -> float:
        """How long a request that came now would wait."""
        running = self._running
        left_s = running.started_at + running.cost_s - time.monotonic() if running else 0.0
        return max(0.0, self._queued_s) + max(0.0, left_s)

    @contextmanager
    def place(self, nbytes: int, urgent: bool) -> Iterator[None]:
        """Holds room for a request, from before its tensors are read until its reply is sent."""
        with self._changed:
            if not urgent:
                if self._refusal:
                    raise Busy(self._refusal)
                if self._calls >= self._max_calls or (self._calls and self._bytes + nbytes > self._max_bytes):
                    raise Busy(f"its queue is full ({self._calls} calls, {self._bytes} bytes)")
            self._calls += 1
            self._bytes += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._bytes -= nbytes

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._stopped:
                raise Busy("it is shutting down")
            self._jobs.append(job)
            self._queued_s += job.cost_s
            self._changed.notify()

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    def stop(self, timeout_s: float) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join(timeout_s)

    def _run(self, prepare: Callable[[], None]) -> None:
        prepare()
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            while not self._jobs:
                if self._stopped:
                    return False
                self._queued_s = 0.0
                self._changed.wait()
            job = next((job for job in self._jobs if job.urgent), self._jobs[0])
            self._jobs.remove(job)
            self._queued_s -= job.cost_s
            job.started_at = time.monotonic()
            self._running = job
        try:
            if self._stopped or job.abandoned():
                raise Busy("the call was cancelled")
            job.reply = job.run()
        except BaseException as error:  # even SystemExit from a module must not end this thread
            job.error = error
        with self._changed:
            self._busy_s += time.monotonic() - job.started_at
            self._running = None
        job.finish()
        return True

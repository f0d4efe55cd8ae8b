"""Continuous batching: one thread decodes a token for every running job, and lets others join in between."""

import logging
import threading
from collections import deque
from collections.abc import Sequence

import torch

from experts.errors import NoReplicaError, few
from experts.gateway.decoders import Decoder
from experts.gateway.jobs import Job
from experts.gateway.limits import Limits
from experts.gateway.problems import Problem, Unavailable

logger = logging.getLogger(__name__)

_READ_TOKENS = 512  # of prompts between two decoding steps, and in one step: running jobs wait for them
_PADDING = 24  # tokens that cost about as much as one more step
_JOIN_S = 5.0


class Engine:
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder, self._limits = decoder, limits
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # by row
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="experts-engine", daemon=True)
        self._thread.start()

    def load(self) -> tuple[int, int]:
        """How many jobs are running, and how many are waiting."""
        with self._changed:
            return sum(not job.over for job in self._running), sum(not job.over for job in self._waiting)

    def check(self) -> None:
        """Raises Unavailable if a job would be turned away now."""
        if missing := self._decoder.missing():
            raise Unavailable(f"no server has {few(missing)}")
        if (count := sum(self.load())) >= self._limits.max_batch + self._limits.max_queue:
            raise Unavailable(f"the queue is full: {count} requests are running or waiting")

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check()
            self._waiting = deque(one for one in (*self._waiting, job) if not one.over)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join(_JOIN_S)

    def _run(self) -> None:
        with torch.inference_mode():
            while not self._stopped:
                try:
                    old = self._regroup()
                    self._read_prompts(old)
                    self._decode(old)
                except Exception as error:  # or every later request would wait for ever
                    logger.exception("a batch failed")
                    self._fail(self._running, error)
        self._fail([*self._running, *self._waiting], NoReplicaError("the gateway is shutting down"))
        self._decoder.arrange([])

    def _regroup(self) -> int:
        """Lets jobs leave and join, waiting if there are none. Returns how many were running before."""
        order = list(range(len(self._running)))
        for row in reversed(order):
            if self._running[row].over:  # the last row fills the gap, so that no other moves
                order[row] = order[-1]
                order.pop()
        if not order:
            self._decoder.arrange([])
        with self._changed:
            before, self._running = len(self._running), [self._running[row] for row in order]
            while not (self._running or self._waiting or self._stopped):
                self._changed.wait()
            new: list[Job] = []
            while self._waiting and len(order) + len(new) < self._limits.max_batch:
                if sum(len(job.prompt) for job in new) >= _READ_TOKENS:
                    break
                if not (job := self._waiting.popleft()).over:
                    new.append(job)
            self._running += sorted(new, key=lambda job: len(job.prompt))
        if new or len(order) < before:
            self._decoder.arrange(order + [-1] * len(new))
        return len(order)

    def _read_prompts(self, first: int) -> None:
        """Prompts of like length are read together, and a long one in parts."""
        while rest := self._running[first:]:
            count = next((n for n in range(1, len(rest)) if not _go_together(rest[: n + 1])), len(rest))
            texts = [[*self._decoder.lead, *job.prompt] for job in rest[:count]]
            width = _READ_TOKENS if count == 1 else len(texts[-1])
            try:
                for at in range(0, len(texts[-1]), width):
                    logits = self._decoder.step(first, [text[at : at + width] for text in texts])
            except Exception as error:  # the other rows are as they were
                self._fail(rest[:count], error)
            else:
                for job, own in zip(rest, logits, strict=False):
                    job.advance(own)
            first += count

    def _decode(self, old: int) -> None:
        # A newcomer that has failed has no tokens to follow, so it leaves before the next step.
        jobs = self._running[:old] if any(job.over for job in self._running[old:]) else self._running
        if all(job.over for job in jobs):
            return
        try:
            logits = self._decoder.step(0, [[job.latest] for job in jobs])
        except NoReplicaError as error:
            # If every block has a server, they are full: with fewer rows the others may fit.
            self._fail(jobs if self._decoder.missing() else jobs[len(jobs) // 2 :], error)
            return
        for job, own in zip(jobs, logits, strict=True):
            job.advance(own)

    @staticmethod
    def _fail(jobs: Sequence[Job], error: Exception) -> None:
        message = str(error.args[0]) if error.args else type(error).__name__  # without a server's traceback
        for job in jobs:
            job.fail(Unavailable(message) if isinstance(error, NoReplicaError) else Problem(message))


def _go_together(jobs: Sequence[Job]) -> bool:
    """`jobs` has the longest prompt last."""
    padded = len(jobs) * len(jobs[-1].prompt)
    return padded <= _READ_TOKENS and padded - sum(len(job.prompt) for job in jobs) <= _PADDING

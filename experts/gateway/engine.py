"""Continuous batching: one thread decodes a token for every running job, and lets others join in between."""

import logging
import threading
from collections import deque
from collections.abc import Sequence

import torch

from experts.errors import NoReplicaError, few
from experts.gateway.decoders import CacheFull, Decoder
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.gateway.problems import Problem, Unavailable

logger = logging.getLogger(__name__)

_PREFILL_TOKENS = 512  # of prompts between two decoding steps, and in one step: running jobs wait for them
_PADDING = 24  # tokens that cost about as much as one more step
_JOIN_S = 5.0  # the thread ends at once unless a step is waiting for a server


class Engine:
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder, self._limits = decoder, limits
        self._waiting: deque[GenerationJob] = deque()
        self._running: list[GenerationJob] = []  # by row: those that decode, and then those still being read
        self._places = limits.max_batch  # fewer, for a while, after the servers' caches were full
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

    def submit(self, job: GenerationJob) -> None:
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
                    self._admit()
                    try:
                        self._prefill()
                        self._free_rows()
                        self._decode()
                    except CacheFull:
                        self._preempt()
                    self._free_rows()
                except Exception as error:  # or every later request would wait for ever
                    logger.exception("a batch failed")
                    self._fail(self._running, error)
                    self._keep([])
        self._fail([*self._running, *self._waiting], NoReplicaError("the gateway is shutting down"))
        self._decoder.close()

    def _admit(self) -> None:
        """Gives rows to waiting jobs. Waits if there is nothing to do."""
        with self._changed:
            while not (self._running or self._waiting or self._stopped):
                self._places = self._limits.max_batch
                self._changed.wait()
            if self._running and self._running[-1].prefilled is not None:
                return
            old, new = len(self._running), list[GenerationJob]()
            while self._waiting and old + len(new) < self._places:
                if sum(len(job.tokens) for job in new) >= _PREFILL_TOKENS or (new and new[-1].preempted):
                    break
                if not (job := self._waiting.popleft()).over:
                    new.append(job)
            self._running += sorted(new, key=lambda job: len(job.tokens))
        if new:
            self._decoder.arrange([*range(old), *[-1] * len(new)])

    def _prefill(self) -> None:
        """Prompts of like length are read together, and a long one a part at a time."""
        first = self._count_decoding()
        while rest := self._running[first:]:
            count = next((n for n in range(1, len(rest)) if not _batchable(rest[: n + 1])), len(rest))
            texts = [[*self._lead(job), *job.tokens][job.prefilled :] for job in rest[:count]]
            adapters = [job.adapter for job in rest[:count]]
            partly = self._decoder.reads_in_parts and len(rest) == 1 and len(texts[0]) > _PREFILL_TOKENS
            try:
                if partly:
                    ahead = len(texts[0]) - _PREFILL_TOKENS
                    logits = self._decoder.step(first, [texts[0][:_PREFILL_TOKENS]], ahead, adapters)
                else:
                    logits = self._decoder.step(first, texts, 0, adapters)
            except CacheFull:
                raise
            except Exception as error:  # the other rows are as they were
                self._fail(rest[:count], error)
                for job in rest[:count]:
                    job.prefilled = None
            else:
                for job, own in zip(rest, logits, strict=False):
                    job.prefilled = (job.prefilled or 0) + _PREFILL_TOKENS if partly else None
                    if not partly:
                        job.advance(own)
            first += count

    def _decode(self) -> None:
        if limit := self._decoder.rereads_past:
            for row in reversed(range(self._count_decoding())):
                if len(self._lead(self._running[row])) + len(self._running[row].tokens) == limit + 1:
                    self._requeue(row)
        if jobs := self._running[: self._count_decoding()]:
            try:
                logits = self._decoder.step(
                    0, [job.tokens[-1:] for job in jobs], 0, [job.adapter for job in jobs]
                )
            except NoReplicaError as error:
                self._fail(jobs, error)
                return
            for job, own in zip(jobs, logits, strict=True):
                job.advance(own)

    def _free_rows(self) -> None:
        """Frees the rows of the jobs that are over."""
        decoding = self._count_decoding()
        order = list(range(decoding))
        for row in reversed(range(decoding)):
            if self._running[row].over:  # the last row fills the gap, so that no other moves
                order[row] = order[-1]
                order.pop()
        order += [row for row in range(decoding, len(self._running)) if not self._running[row].over]
        if gone := len(self._running) - len(order):
            self._places = min(self._places + gone, self._limits.max_batch)
            self._keep(order)

    def _preempt(self) -> None:
        """Every row has the room of the longest, so that one waits, and is read anew when another leaves."""
        rows = range(len(self._running))
        longest = max(reversed(rows), key=lambda row: len(self._running[row].tokens))
        self._running[longest].preempted, self._places = True, len(rows) - 1
        self._requeue(longest)

    def _requeue(self, row: int) -> None:
        job = self._running[row]
        job.prefilled = 0
        with self._changed:
            self._waiting.appendleft(job)
            self._keep([other for other in range(len(self._running)) if other != row])

    def _keep(self, order: Sequence[int]) -> None:
        with self._changed:
            self._running = [self._running[row] for row in order]
        self._decoder.arrange(order)

    def _lead(self, job: GenerationJob) -> list[int]:
        return self._decoder.adapters.leads[job.adapter]

    def _count_decoding(self) -> int:
        return next(
            (row for row, job in enumerate(self._running) if job.prefilled is not None), len(self._running)
        )

    @staticmethod
    def _fail(jobs: Sequence[GenerationJob], error: Exception) -> None:
        message = str(error.args[0]) if error.args else type(error).__name__  # without a server's traceback
        for job in jobs:
            job.fail(Unavailable(message) if isinstance(error, NoReplicaError) else Problem(message))


def _batchable(jobs: Sequence[GenerationJob]) -> bool:
    """`jobs` has the longest prompt last."""
    padded = len(jobs) * len(jobs[-1].tokens)
    return padded <= _PREFILL_TOKENS and padded - sum(len(job.tokens) for job in jobs) <= _PADDING

"""Continuous batching: one thread decodes a token for every running job, and lets others join in between.

A job that has ended leaves its row behind, idle, for a later prompt that begins with the same tokens.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from weakref import WeakSet

import torch

from experts.errors import NoReplicaError
from experts.gateway.decoders import CacheFull, Decoder
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.gateway.prefixes import MIN_TOKENS, CachedPrefix, longest_match
from experts.gateway.problems import Problem, Unavailable

logger = logging.getLogger(__name__)

_PREFILL_TOKENS = 512  # of prompts between two decoding steps, and in one step: running jobs wait for them
_PADDING = 24  # tokens that cost about as much as one more step
_WORTH_TOKENS = 64  # so many are worth waiting a step for, or copying a row to keep
_MAX_IDLE_ROWS = 256  # each new prompt is compared with all of them
_KEEP_S = 540.0  # an idle row: just under what servers allow an idle session
_TEND_S = 1.0  # a server that dies under idle rows is noticed this soon
_TRUST_S = 60.0  # the speed of a route that it has left: or a batch that was once slow would stay unused


class Batch:
    """The `index`th of `batches`, which share the memory for idle rows."""

    def __init__(self, decoder: Decoder, limits: Limits, index: int, batches: Sequence["Batch"]) -> None:
        self._step_s, self._predicted_at = 0.0, 0.0  # while it had a route and was not the only batch
        self._decoder, self._limits, self._index, self._batches = decoder, limits, index, batches
        self._waiting: deque[GenerationJob] = deque()
        self._running: list[GenerationJob] = []  # by row: those that decode, and then those still being read
        self._rows: list[CachedPrefix] = []  # theirs, and then the idle ones, from the last used on
        self._admitted: WeakSet[GenerationJob] = WeakSet()
        self._places = limits.max_batch  # fewer, for a while, after the servers' caches were full
        self._tend_at = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="experts-engine", daemon=True)
        self._thread.start()

    @property
    def step_s(self) -> float | None:
        """As lately predicted for one token."""
        return self._step_s if self._step_s and time.monotonic() < self._predicted_at + _TRUST_S else None

    def load(self) -> tuple[int, int]:
        """How many jobs are running, and how many are waiting."""
        with self._changed:
            return sum(not job.over for job in self._running), sum(not job.over for job in self._waiting)

    def unread(self, job: GenerationJob) -> int:
        """About how many of its tokens it would have to read here."""
        wanted = self._prefix_of(job)
        with self._changed:
            others = [*self._rows, *map(self._prefix_of, self._waiting)] if self._reuses() else []
        return wanted.lead + len(job.tokens) - max(map(wanted.shared_with, others), default=0)

    def shares_route(self) -> bool:
        return self._decoder.shares_route()

    def submit(self, job: GenerationJob) -> None:
        with self._changed:
            self._waiting = deque(one for one in (*self._waiting, job) if not one.over)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _run(self) -> None:
        with torch.inference_mode():
            while not self._stopped:
                try:
                    self._tend()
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
                    self._arrange([], [])
        self._fail([*self._running, *self._waiting], NoReplicaError("the gateway is shutting down"))
        self._decoder.close()

    def _tend(self) -> None:
        """Looks after the route and the idle rows now and then. Waits if there is nothing to do."""
        with self._changed:
            if not (self._running or self._waiting or self._stopped):
                self._places = self._limits.max_batch
                self._changed.wait(max(0.0, self._tend_at - time.monotonic()) if self._rows else None)
        if time.monotonic() < self._tend_at or self._stopped:
            return
        if len(self._batches) > 1:
            if 0 < self._index < self._decoder.count_routes():
                self._decoder.spread()
            if step_s := self._decoder.step_s():
                self._step_s, self._predicted_at = step_s, time.monotonic()
        has_more = not (self._running or self._waiting) and bool(self._rows) and self._decoder.tend()
        self._tend_at = time.monotonic() + (0.0 if has_more else _TEND_S)
        if (idle := self._worth_keeping(self._idle())) != self._idle():
            self._arrange(self._by_row(), idle)

    def _admit(self) -> None:
        """Gives rows to waiting jobs, each with what some row already holds of its prompt."""
        if self._running and self._running[-1].prefilled is not None:
            return
        new: list[tuple[GenerationJob, CachedPrefix]] = []
        copies: dict[CachedPrefix, tuple[int, int]] = {}
        with self._changed:
            if not self._waiting or len(self._running) >= self._places:
                return
            idle, reuses = self._idle(), self._reuses()
            held = [(prefix, self._decoder.ready(row)) for row, prefix in enumerate(self._rows) if reuses]
            while self._waiting and len(self._running) + len(new) < self._places:
                if sum(self._left(job) for job, _ in new) >= _PREFILL_TOKENS or (
                    new and new[-1][0].preempted
                ):
                    break
                if (job := self._waiting[0]).over:
                    self._waiting.popleft()
                    continue
                row, count = longest_match(prefix := self._prefix_of(job), held, self._decoder.rewinds)
                coming = (prefix.shared_with(other) for _, other in new if reuses and self._decoder.rewinds)
                if max(coming, default=0) >= count + _WORTH_TOKENS:
                    break  # until that one has been read
                if count and (source := self._rows[row]) in idle:
                    idle.remove(source)
                    if self._decoder.lengths()[row] - count >= min(count, _WORTH_TOKENS):
                        source.used_at = time.monotonic()
                        idle.insert(0, source)
                if job not in self._admitted:
                    self._admitted.add(job)
                    job.cached_tokens = max(0, count - prefix.lead)
                job.prefilled, copies[prefix] = count, (row, count)
                new.append((self._waiting.popleft(), prefix))
            running = [*self._by_row(), *sorted(new, key=lambda pair: self._left(pair[0]))]
            self._running = [job for job, _ in running]  # at once, so that `load` misses none
        if new:
            self._arrange(running, idle, copies)

    def _prefill(self) -> None:
        """Prompts of like length are read together, and a long one a part at a time."""
        first = self._count_decoding()
        while rest := self._running[first:]:
            left = list(map(self._left, rest))
            count = next((n for n in range(1, len(rest)) if not _batchable(left[: n + 1])), len(rest))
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
                for row, job in enumerate(rest[:count], first):
                    job.prefilled, self._rows[row].limit = None, 0
            else:
                for row, (job, own) in enumerate(zip(rest, logits, strict=False), first):
                    job.prefilled = (job.prefilled or 0) + _PREFILL_TOKENS if partly else None
                    if not partly:
                        self._advance(row, own)
            first += count

    def _decode(self) -> None:
        if limit := self._decoder.rereads_past:
            for row in reversed(range(self._count_decoding())):
                if len(self._lead(self._running[row])) + len(self._running[row].tokens) == limit + 1:
                    self._requeue(row, self._idle())
        if jobs := self._running[: self._count_decoding()]:
            try:
                logits = self._decoder.step(
                    0, [job.tokens[-1:] for job in jobs], 0, [job.adapter for job in jobs]
                )
            except NoReplicaError as error:
                self._fail(jobs, error)
                return
            for row, own in enumerate(logits):
                self._advance(row, own)

    def _advance(self, row: int, logits: torch.Tensor) -> None:
        (job := self._running[row]).advance(logits)
        if job.over and logits.isnan().any():  # it must not spoil later requests
            self._rows[row].limit = 0

    def _free_rows(self) -> None:
        """The rows of the jobs that are over become idle."""
        running, ended = [], []
        for job, prefix in self._by_row():
            if job.over:
                prefix.used_at = time.monotonic()
                ended.append(prefix)
            else:
                running.append((job, prefix))
        if ended:
            self._places = min(self._places + len(ended), self._limits.max_batch)
            self._arrange(running, self._worth_keeping([*ended, *self._idle()]))
            if not running:
                self._tend_at = 0.0  # servers should hear at once that they may evict

    def _worth_keeping(self, idle: Sequence[CachedPrefix]) -> list[CachedPrefix]:
        if not idle or not self._reuses():
            return []
        lengths, kept = dict(zip(self._rows, self._decoder.lengths(), strict=True)), list[CachedPrefix]()
        row_bytes, token_bytes = self._decoder.unit_bytes()
        room_bytes = self._limits.prefix_budget_bytes // max(1, len(self._batches))
        for prefix in idle:
            nbytes, is_fresh = (
                row_bytes + lengths[prefix] * token_bytes,
                time.monotonic() < prefix.used_at + _KEEP_S,
            )
            if is_fresh and min(lengths[prefix], prefix.limit) >= MIN_TOKENS and nbytes <= room_bytes:
                kept.append(prefix)
                room_bytes -= nbytes
        return kept[:_MAX_IDLE_ROWS]

    def _preempt(self) -> None:
        """The longest job waits, and is read anew when another leaves."""
        rows = range(len(self._running))
        longest = max(reversed(rows), key=lambda row: len(self._running[row].tokens))
        self._running[longest].preempted, self._places = True, len(rows) - 1
        self._requeue(longest, [])

    def _requeue(self, row: int, idle: Sequence[CachedPrefix]) -> None:
        running = self._by_row()
        job, _ = running.pop(row)
        job.prefilled = 0
        with self._changed:
            self._waiting.appendleft(job)
            self._running = [other for other, _ in running]
        self._arrange(running, idle)

    def _arrange(
        self,
        running: Sequence[tuple[GenerationJob, CachedPrefix]],
        idle: Sequence[CachedPrefix],
        copies: Mapping[CachedPrefix, tuple[int, int]] = {},
    ) -> None:
        """`copies` has, for each new row, the row that it begins as and how much of that."""
        rows, lengths = [*(prefix for _, prefix in running), *idle], self._decoder.lengths()
        sources = dict(zip(self._rows, enumerate(lengths), strict=False))
        chosen = [copies.get(prefix) or sources[prefix] for prefix in rows]
        with self._changed:
            self._running, self._rows = [job for job, _ in running], rows
        self._decoder.arrange([row for row, _ in chosen], [length for _, length in chosen], len(idle))

    def _by_row(self) -> list[tuple[GenerationJob, CachedPrefix]]:
        return list(zip(self._running, self._rows, strict=False))

    def _idle(self) -> list[CachedPrefix]:
        return self._rows[len(self._running) :]

    def _reuses(self) -> bool:
        return self._limits.prefix_budget_bytes > 0 and self._decoder.reuses_prefixes()

    def _prefix_of(self, job: GenerationJob) -> CachedPrefix:
        return self._decoder.prefix_of(job.adapter, job.tokens)

    def _left(self, job: GenerationJob) -> int:
        """The tokens of its prompt that are yet to be read."""
        return len(self._lead(job)) + len(job.tokens) - (job.prefilled or 0)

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


def _batchable(lengths: Sequence[int]) -> bool:
    """The longest is last."""
    padded = len(lengths) * lengths[-1]
    return padded <= _PREFILL_TOKENS and padded - sum(lengths) <= _PADDING

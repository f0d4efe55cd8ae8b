"""A session's caches on the servers of one route, and the inputs from which any of them can be rebuilt.

Shapes: a step brings T tokens for each of B neighbouring rows. Each row has a length of its own.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from balancer.calls.measure import Work
from balancer.route import mean_step
from experts.client.call.adapters import CallAdapters
from experts.client.call.call import autocast_of, with_randomness
from experts.client.call.compression import Compression
from experts.client.call.retry import Retries, Timeouts
from experts.client.call.runner import Steps, run, send, together
from experts.client.call.share import CallPart, Request, Result, Share
from experts.client.call.split import even_sizes, may_cut, slices
from experts.client.pool.pool import Pool
from experts.errors import ExpertsError, GraphLost, NeedsRandomness, UsageError
from experts.kv_cache import MAX_ROWS, KVCache, Step
from experts.pipeline.history import MARKS, AdapterHistory
from experts.pipeline.routes import RouteFinder, ServerSpan, in_flight_window, plan_micro_batches, size_of
from experts.wire.link import new_id
from experts.wire.messages import Mode, TrainingMode

_REPLAY_TOKENS = 2048  # in one request of a rebuild: it bounds the server's attention matrices
_REPLAY_STEPS = 1024  # that a rebuild makes one by one, which takes as long as they first did


class _Cache:
    """One server's part of the session, which is freed when this handle is."""

    def __init__(self, span: ServerSpan, pools: Sequence[Pool]) -> None:
        self.span = span
        self.parts = [CallPart(pool, training=False, rows=0) for pool in pools[span.start : span.stop]]
        self.id = new_id()
        self.order: list[int] | None = None  # by which the server has yet to arrange its rows
        self.serial, self.lost = 0, False
        self.release = weakref.finalize(self, span.replicas[0].link.release, self.id)


@dataclass
class _Stage:
    start: int  # also the name of its inputs in the store
    stop: int
    cache: _Cache | None = None

    def drop(self) -> None:
        if self.cache:
            self.cache.release()
        self.cache = None


class Stages:
    """For one thread. A step that raises leaves the session as it was."""

    def __init__(
        self,
        pools: Sequence[Pool],
        timeouts: Timeouts,
        compression: Compression | None,
        micro_batches: int | None,
    ) -> None:
        self._pools, self._micro_batches = pools, micro_batches
        self._request = Request(None, Mode(False, False, None), [], timeouts, compression)
        self._random_modes: set[TrainingMode] = set()
        self._store, self._history = KVCache(), AdapterHistory()
        self._stages = [_Stage(0, len(pools))] if pools else []

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row, without padding."""
        return self._store.lengths

    @property
    def route(self) -> list[ServerSpan]:
        return [stage.cache.span for stage in self._stages if stage.cache]

    def arrange(self, order: Sequence[int]) -> None:
        """Row i becomes what row `order[i]` was; -1 makes an empty row. Servers follow at the next step."""
        if len(order) > MAX_ROWS:
            raise UsageError(f"a session has at most {MAX_ROWS} rows, not {len(order)}")
        self._store.arrange(order)
        for cache in (stage.cache for stage in self._stages if stage.cache):
            earlier = cache.order
            cache.order = [earlier[row] if earlier and row >= 0 else row for row in order]
            cache.serial += 1

    def truncate(self, lengths: Sequence[int]) -> None:
        self._store.lengths = list(map(min, lengths, self.lengths))

    def clear(self) -> None:
        """Forgets every row, and frees the servers' caches."""
        for stage in self._stages:
            stage.drop()
        self._store, self._history = KVCache(), AdapterHistory()

    def step(
        self,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        first: int = 0,
        tail: int | None = None,
        wait: bool = True,
    ) -> torch.Tensor:
        """Adds `hidden` [B, T, ...] to the rows from `first` on, and returns its last `tail` outputs.

        `positions` is as `Step` takes it. Without `wait`, each server is tried only once.
        Raises RemoteExpertError or NoReplicaError.
        """
        if (autocast := autocast_of([hidden])) != self._request.mode.autocast:
            if any(self.lengths):  # a rebuild could not give each token the precision that it had
                raise UsageError(
                    f"this session's steps have autocast {self._request.mode.autocast or 'off'}, "
                    f"not {autocast or 'off'}: reset it first"
                )
            rows = len(self.lengths)
            self.clear()  # its caches have the other dtype
            self.arrange([-1] * rows)
            self._request = self._request._replace(mode=Mode(False, False, autocast))
        request = self._request
        if any(pool.adapter for pool in self._pools):
            request = request._replace(adapters=CallAdapters.of(self._pools, False, request.timeouts))
        if not wait:
            request = request._replace(timeouts=replace(request.timeouts, wait_s=0.0))
        step = partial(self._step, hidden.detach().cpu(), positions.cpu(), first, tail)
        try:
            return with_randomness(request, self._random_modes, step).tensors[0]
        except NeedsRandomness as error:  # only a rebuild goes without the generator
            raise ExpertsError(f"a lost KV cache cannot be rebuilt, as {error}: reset the session") from None

    def _step(
        self, hidden: torch.Tensor, positions: torch.Tensor, first: int, tail: int | None, request: Request
    ) -> Result:
        keys = self._history.keys_of(request.adapters, self._store)
        step = self._store.begin(
            len(self.lengths), first, self.lengths[first : first + len(hidden)], positions
        )
        finder = RouteFinder(self._pools, request.timeouts)
        try:
            while not (passed := run(self._try(finder, request, step, hidden, tail))):
                pass
            step.extend("positions", _with_reach(positions))
            self._history.mark(step, keys)
            for stage, inputs in zip(self._stages, passed, strict=False):
                assert stage.cache
                stage.cache.order = None
                step.extend(stage.start, inputs.tensors[0])
        except BaseException:  # a cancelled request may still run, so no cache can be trusted
            for stage in self._stages:
                stage.drop()
            raise
        step.finish()
        return passed[-1]

    def _try(
        self, finder: RouteFinder, request: Request, step: Step, hidden: torch.Tensor, tail: int | None
    ) -> Steps[list[Result] | None]:
        """Each stage's input, and then the output. None if a server failed: a step may be made twice."""
        work = self._work(hidden)
        while broken := next((stage for stage in self._stages if not stage.cache), None):
            yield from self._rebuild(finder, request, broken, mean_step(work, hidden.shape[1]))

        def micro_batch(rows: slice) -> Steps[list[Result]]:
            passed = [Result(None, [hidden[rows]], [], request.random_state)]
            place = (step.first + rows.start, step.starts[rows], step.given[rows])
            cut = request._replace(adapters=request.adapters.of_rows(rows)) if request.adapters else request
            for stage in self._stages:
                if not all(one.cache for one in self._stages):
                    break
                assert stage.cache
                _, (x,), _, state = passed[-1]
                own = cut._replace(random_state=state) if state else cut
                own_tail = tail if stage is self._stages[-1] else None
                if not (result := (yield from self._ask(finder, own, stage.cache, x, *place, own_tail))):
                    stage.drop()
                    break
                passed.append(result._replace(random_state=result.random_state or state) if state else result)
            return passed

        count, caches = 1, [stage.cache for stage in self._stages]
        if may_cut(request, self._pools):
            count = self._micro_batches or plan_micro_batches(self._pools, self.route, work, len(hidden))
        plans = list(map(micro_batch, slices(even_sizes(len(hidden), count))))
        pieces = yield from together(plans, in_flight_window(len(self._stages)))
        if lost := [
            cache for cache, stage in zip(caches, self._stages, strict=True) if cache and not stage.cache
        ]:
            for cache in lost:  # again, since a request that was on its way may have opened it anew
                cache.span.replicas[0].link.release(cache.id)
            return None
        if len(pieces) == 1:
            return pieces[0]
        columns = zip(*pieces, strict=True)
        return [Result(None, [torch.cat([one.tensors[0] for one in column])], []) for column in columns]

    def _rebuild(self, finder: RouteFinder, request: Request, stage: _Stage, work: Work) -> Steps[None]:
        """Gives the stage's first blocks a cache on one server. Any that it lacks become a new stage."""
        after = self._stages.index(stage) + 1
        while after < len(self._stages) and not self._stages[after].cache:
            merged = self._stages.pop(after)
            stage.stop = merged.stop
            self._store.buffers.pop(merged.start, None)
        cache = _Cache(finder.next_span(stage.start, stage.stop, work), self._pools)
        stop, lengths = cache.span.stop, torch.tensor(self.lengths)[:, None]
        width = max(1, _REPLAY_TOKENS // len(self.lengths))
        if self._keeps_cache():  # which other masks would fill
            request = request._replace(random_state=None)
        ends = self._step_ends(cache.span)
        for rows, slots, adapters in self._history.pieces(self._store, width, ends):
            kept, at, own = (rows, slots), slots.start, request._replace(adapters=adapters)
            inputs, positions = (self._store.buffers[name][kept] for name in (stage.start, "positions"))
            positions = positions.masked_fill((torch.arange(at, slots.stop) >= lengths[rows])[..., None], -1)
            starts, tail = [min(n, at) for n in self.lengths[rows]], None if stop < stage.stop else 0
            result = yield from self._ask(finder, own, cache, inputs, rows.start, starts, positions, tail)
            if not result:
                if stop < stage.stop:
                    self._store.buffers.pop(stop, None)
                return
            if stop < stage.stop:
                self._store.buffer(stop, result.tensors[0])[kept] = result.tensors[0]
        if stop < stage.stop:
            self._stages.insert(after, _Stage(stop, stage.stop))
        stage.stop, stage.cache = stop, cache

    def _step_ends(self, span: ServerSpan) -> list[int]:
        """Where to cut a rebuild so that it gives the very bits that were lost, if that matters and can be.

        In 16 bits, tokens that come together round otherwise than one by one, by enough to change a token.
        """
        length, *others = self.lengths
        is_narrow = span.replicas[0].record.dtype in ("bfloat16", "float16")
        if others or not is_narrow or not 0 < length <= _REPLAY_TOKENS:
            return []
        positions, reach = self._store.buffers["positions"][0, :length].unbind(1)
        ends = ((positions == reach).nonzero().flatten() + 1).tolist()
        return ends if len(ends) <= _REPLAY_STEPS else []

    def _ask(
        self,
        finder: RouteFinder,
        request: Request,
        cache: _Cache,
        hidden: torch.Tensor,
        first: int,
        starts: list[int],
        positions: torch.Tensor,
        tail: int | None,
    ) -> Steps[Result | None]:
        """One request on a cache. None if its server failed."""
        fields = {
            "session": cache.id,
            "rows": len(self.lengths),
            "first": first,
            "starts": starts,
            "tail": tail,
            "order": cache.order,
            "serial": cache.serial,
        }
        shape = (len(hidden), hidden.shape[1] if tail is None else min(tail, hidden.shape[1]))
        rehearse = partial(self._rehearse, request, cache.span, hidden, first, starts, positions, tail)
        share = Share(request, cache.parts, "chain")
        rebuildable = not (request.random_state and any(starts) and self._keeps_cache())
        for _ in range(2):  # a server that has evicted the client's weights still has the cache
            with cache.span.book(self._pools, self._work(hidden), 1) as booking:
                yield from share.await_adapters(booking)
                attempt = share.step(booking, fields, [hidden, positions], shape)
                yield from send(attempt, request.timeouts, rehearse if rebuildable else None, finder.spare)
            if not (attempt.on_failure and isinstance(attempt.failure, GraphLost)):
                break
        if attempt.failure:
            if not cache.lost:  # each micro-batch that was on its way tells of the same loss
                finder.note_failure(attempt)
            cache.lost = True
            return None
        return attempt.value

    def _rehearse(
        self,
        request: Request,
        span: ServerSpan,
        hidden: torch.Tensor,
        first: int,
        starts: list[int],
        positions: torch.Tensor,
        tail: int | None,
        spare: Retries,
    ) -> Steps[list[Result]]:
        """Makes a request again in a session of its own on other servers, which leaves this one as it is.

        If that overtakes the request, its span is rebuilt like any that has failed.
        """
        other = Stages(self._pools[span.start : span.stop], request.timeouts, request.compression, 1)
        rows, length = len(starts), max(starts)
        other.arrange([-1] * rows)
        if length:
            kept = (slice(first, first + rows), slice(length))
            inputs, earlier = (self._store.buffers[name][kept] for name in (span.start, "positions"))
            earlier = earlier.masked_fill(
                (torch.arange(length) >= torch.tensor(starts)[:, None])[..., None], -1
            )
            past = other._store.begin(rows, 0, [0] * rows, earlier)
            past.extend(0, inputs)
            past.extend("positions", earlier)
            if MARKS in self._store.buffers:
                other._history = self._history
                past.extend(MARKS, self._store.buffers[MARKS][kept])
            past.finish()
        finder = RouteFinder(other._pools, request.timeouts, spare)
        step = other._store.begin(rows, 0, starts, positions)
        try:
            while not (passed := (yield from other._try(finder, request, step, hidden, tail))):
                pass
            return passed
        finally:
            other.clear()

    def _keeps_cache(self) -> bool:
        return any(pool.membership.unit == "tokens" for pool in self._pools)

    def _work(self, hidden: torch.Tensor) -> Work:
        return Work(size_of(self._pools, [hidden]), hidden.nbytes)


def _with_reach(positions: torch.Tensor) -> torch.Tensor:
    """[B, T, 2]: with the last of each row beside each, since a rotary embedding may depend on it."""
    if positions.ndim == 3:
        return positions
    if positions.shape[1] == 1:
        return positions.unsqueeze(2).expand(-1, 1, 2)
    return torch.stack([positions, positions.amax(1, keepdim=True).expand_as(positions)], 2)

"""A session's caches on the servers of one route, and the inputs from which any of them can be rebuilt.

Shapes: a step brings T tokens for each of B neighbouring rows. Each row has a length of its own.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from balancer.calls.measure import Work
from balancer.route import mean_step
from experts.client import transfer
from experts.client.call.adapters import CallAdapters
from experts.client.call.call import autocast_on, with_randomness
from experts.client.call.compression import Compression
from experts.client.call.retry import Retries, Timeouts
from experts.client.call.runner import Steps, run, send, together
from experts.client.call.share import CallPart, Request, Result, Share
from experts.client.call.split import even_sizes, may_cut, slices
from experts.client.pool.pool import Pool
from experts.errors import (
    ExpertsError,
    GraphLost,
    NeedsRandomness,
    NoReplicaError,
    Refusal,
    ReplicaFault,
    UsageError,
)
from experts.kv_cache import MAX_ROWS, KVCache, Step
from experts.pipeline.history import MARKS, AdapterHistory
from experts.pipeline.routes import (
    Crowding,
    RouteFinder,
    ServerSpan,
    in_flight_window,
    plan_micro_batches,
    size_of,
    time_of,
)
from experts.wire.frames import Header, Op
from experts.wire.link import new_id
from experts.wire.messages import Mode, TrainingMode
from experts.wire.tcp import SILENCE_S

_REPLAY_TOKENS = 2048  # in one request of a rebuild: it bounds the server's attention matrices
_REPLAY_STEPS = 1024  # that a rebuild makes one by one, which takes as long as they first did
_RESTORE_TOKENS = 256  # of an idle row in one request, for which new work may have to wait
_WORTH_MOVING = 1.5  # times as fast: the estimate of a server that has had no call is no more exact

_choosing = threading.Lock()  # so that rivals do not all take the server that is free


class _Cache:
    """One server's part of the session, which is freed when this handle is."""

    def __init__(self, span: ServerSpan, pools: Sequence[Pool], rows: int) -> None:
        self.span = span
        self.held = [0] * rows  # the tokens of each row that the server has. It gets the rest when needed
        self.parts = [CallPart(pool, training=False, rows=0) for pool in pools[span.start : span.stop]]
        self.passed_over = set().union(
            *(part.pool.membership.live() for part in self.parts)
        )  # when it was chosen
        self.id = new_id()
        self.order: list[int] | None = None  # by which the server has yet to arrange its rows
        self.serial, self.lost = 0, False
        self.release = weakref.finalize(self, span.replicas[0].link.release, self.id)


@dataclass
class _Stage:
    start: int  # also the name of its inputs in the store
    stop: int
    cache: _Cache | None = None
    feeds: bool = False  # the next stage began later than some tokens, whose inputs only a rebuild gives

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
        random_modes: set[TrainingMode],
    ) -> None:
        self._pools, self._micro_batches, self._random_modes = pools, micro_batches, random_modes
        self._request = Request(None, Mode(False, False, None), [], timeouts, compression)
        self._store, self._history = KVCache(), AdapterHistory()
        self._stages = [_Stage(0, len(pools))] if pools else []
        self._idle = 0
        self.rivals: Sequence[Stages] = ()  # sessions whose servers it leaves to them, if there are others

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row, without padding."""
        return self._store.lengths

    @property
    def route(self) -> list[ServerSpan]:
        return [cache.span for cache in self._caches()]

    @property
    def unit_bytes(self) -> tuple[int, int]:
        """What it keeps here for each row, and for each token."""
        return self._store.unit_bytes()

    def ready(self, row: int) -> int:
        """The tokens of a row that every server of the route is thought to hold."""
        return min(stage.cache.held[row] if stage.cache else 0 for stage in self._stages)

    def step_s(self) -> float | None:
        """As predicted for one token. None while it has no route."""
        return time_of(self._pools, self.route, Work(1, 0))

    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None, idle: int = 0) -> None:
        """Row i becomes what row `order[i]` was, up to `lengths[i]`; -1 makes an empty row.

        Servers follow at the next step. They may evict the last `idle` rows, which then become empty.
        """
        if len(order) > MAX_ROWS:
            raise UsageError(f"a session has at most {MAX_ROWS} rows, not {len(order)}")
        self._store.arrange(order, lengths)
        self._idle = idle
        for cache in self._caches():
            earlier, held = cache.order, cache.held
            cache.order = [earlier[row] if earlier and row >= 0 else row for row in order]
            cache.held = [n and min(n, held[row]) for row, n in zip(order, self.lengths, strict=True)]
            cache.serial += 1

    def truncate(self, lengths: Sequence[int]) -> None:
        self._store.lengths = list(map(min, lengths, self.lengths))
        for cache in self._caches():
            cache.held = list(map(min, cache.held, self.lengths))

    def park(self) -> None:
        """Lets the servers evict every row, until the next step. If one has done so, all rows become empty.

        The rows of a server that has died or left are kept, for `restore`.
        """
        for stage in self._stages:
            if not (cache := stage.cache) or not any(cache.held):
                continue
            replica, deadline = cache.span.replicas[0], time.monotonic() + SILENCE_S
            try:
                is_held = replica.link.request(Op.PING, {"park": cache.id}, (), deadline).header.get("parked")
            except (ReplicaFault, Refusal):
                stage.drop()
                continue
            if not is_held:
                self.truncate([0] * len(self.lengths))
            elif replica.id not in self._pools[stage.start].membership.members:
                stage.drop()

    def spread(self) -> None:
        """Leaves a server that it shares with a rival, if one has come since that no rival uses."""
        crowding, live = self._crowding(), [pool.membership.live() for pool in self._pools]
        for stage in self._stages:
            if (cache := stage.cache) and all(
                crowding[block, cache.span.replicas[0].id]
                and any(not crowding[block, server] for server in live[block] - cache.passed_over)
                for block in range(stage.start, stage.stop)
            ):
                stage.drop()

    def shares_route(self) -> bool:
        """Whether an earlier rival uses the same servers, for most blocks. Any thread may ask."""
        own = _places(self.route)
        earlier = itertools.takewhile(lambda rival: rival is not self, list(self.rivals))
        return any(2 * len(own & _places(rival.route)) > len(self._pools) for rival in earlier)

    def take_faster_route(self) -> None:
        """Leaves its servers for a far faster way, if that leads over one that has come since and is free."""
        come = {
            (block, server)
            for cache in self._caches()
            for block in range(cache.span.start, cache.span.stop)
            for server in self._pools[block].membership.live() - cache.passed_over
        }
        taken = self._crowding().keys()
        if not come - taken or not (step_s := self.step_s()):
            return
        finder = RouteFinder(self._pools, replace(self._request.timeouts, wait_s=0.0))
        try:
            route = finder.route(0, len(self._pools), Work(1, 0))
        except NoReplicaError:
            return
        places, faster_s = _places(route), time_of(self._pools, route, Work(1, 0))
        if faster_s and _WORTH_MOVING * faster_s < step_s and places & (come - taken):
            for stage in self._stages:
                if stage.cache and not _places([stage.cache.span]) <= places:
                    stage.drop()

    def restore(self) -> bool:
        """Gives a server one piece of what it lacks, from the first rows on. False if none lacks any.

        Raises RemoteExpertError or NoReplicaError, without waiting for a server.
        """
        row = next((row for row, length in enumerate(self.lengths) if self.ready(row) < length), None)
        if row is None:
            return False
        request = self._request._replace(timeouts=replace(self._request.timeouts, wait_s=0.0))
        finder, rows = RouteFinder(self._pools, request.timeouts), range(row, row + 1)
        with self._dropping_on_error():
            while not run(self._rebuild(finder, request, rows, Work(1, 0), in_part=True)):
                pass
        return True

    def clear(self) -> None:
        """Forgets every row, and frees the servers' caches."""
        for stage in self._stages:
            stage.drop()
        self._store, self._history, self._idle = KVCache(), AdapterHistory(), 0

    def step(
        self,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        first: int = 0,
        tail: int | None = None,
        wait: bool = True,
        device: torch.device | None = None,
    ) -> torch.Tensor:
        """Adds `hidden` [B, T, ...] to the rows from `first` on, and returns its last `tail` outputs.

        `positions` is as `Step` takes it. Without `wait`, each server is tried only once.
        The outputs are on `device`, whose autocast counts: by default that of `hidden`.
        Raises RemoteExpertError or NoReplicaError.
        """
        device = device or hidden.device
        if (autocast := autocast_on(device.type)) != self._request.mode.autocast:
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
        hidden, positions = transfer.to_host([hidden, positions])
        step = partial(self._step, hidden, positions, first, tail)
        try:
            if device == transfer.CPU:
                return with_randomness(request, self._random_modes, step).tensors[0]
            with transfer.replies_for(device):
                output = with_randomness(request, self._random_modes, step).tensors[0]
            return transfer.move([output], [device])[0]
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
        with self._dropping_on_error():
            while not (passed := run(self._try(finder, request, step, hidden, tail))):
                pass
            step.write("positions", _with_reach(positions))
            self._history.mark(step, keys)
            for stage, inputs in zip(self._stages, passed, strict=False):
                assert stage.cache
                step.write(stage.start, inputs.tensors[0])
                stage.cache.held[first : first + len(hidden)] = step.ends
            step.finish()
        return passed[-1]

    @contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # a cancelled request may still run, so no cache can be trusted
            for stage in self._stages:
                stage.drop()
            raise

    def _try(
        self, finder: RouteFinder, request: Request, step: Step, hidden: torch.Tensor, tail: int | None
    ) -> Steps[list[Result] | None]:
        """Each stage's input, and then the output. None if a server failed: a step may be made twice."""
        work = self._work(hidden)
        own_rows = range(step.first, step.first + len(hidden))
        if not (yield from self._rebuild(finder, request, own_rows, mean_step(work, hidden.shape[1]))):
            return None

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

    def _rebuild(
        self, finder: RouteFinder, request: Request, rows: range, work: Work, in_part: bool = False
    ) -> Steps[bool]:
        """Gives every stage a server, and that what it lacks of these rows. False if a server failed."""
        while broken := next((stage for stage in self._stages if not stage.cache), None):
            self._place(finder, broken, work)
        for stage in self._stages:
            cache = stage.cache
            assert cache
            if cache.held[rows.start : rows.stop] == self.lengths[rows.start : rows.stop]:
                continue
            tokens, ends = _RESTORE_TOKENS if in_part else _REPLAY_TOKENS, self._step_ends(cache.span, rows)
            for some, slots, adapters in self._history.pieces(self._store, rows, cache.held, tokens, ends):
                own = request._replace(adapters=adapters)
                if not (yield from self._replay(finder, own, stage, some, slots)):
                    stage.drop()
                    return False
                if in_part:
                    return True
        return True

    def _place(self, finder: RouteFinder, stage: _Stage, work: Work) -> None:
        """Gives the stage's first blocks an empty cache on one server. The rest become a new stage."""
        after = self._stages.index(stage) + 1
        while after < len(self._stages) and not self._stages[after].cache:
            merged = self._stages.pop(after)
            stage.stop, stage.feeds = merged.stop, merged.feeds
            self._store.discard(merged.start)
        if crowding := self._crowding():
            span = finder.least_crowded_span(stage.start, stage.stop, work, crowding)
        else:
            span = finder.next_span(stage.start, stage.stop, work)
        with _choosing:
            if crowding == self._crowding():
                if span.stop < stage.stop:
                    self._stages.insert(after, _Stage(span.stop, stage.stop, feeds=stage.feeds))
                    stage.stop, stage.feeds = span.stop, any(self.lengths)
                stage.cache = _Cache(span, self._pools, len(self.lengths))

    def _replay(
        self, finder: RouteFinder, request: Request, stage: _Stage, rows: slice, slots: slice
    ) -> Steps[bool]:
        cache = stage.cache
        assert cache
        if self._keeps_cache():  # which other masks would fill
            request = request._replace(random_state=None)
        inputs, positions = self._past(stage.start, rows, slots, self.lengths[rows])
        starts, tail = [slots.start] * len(inputs), None if stage.feeds else 0
        if not (
            result := (
                yield from self._ask(finder, request, cache, inputs, rows.start, starts, positions, tail)
            )
        ):
            return False
        step = Step(self._store, rows.start, starts, positions)
        if stage.feeds:
            step.write(stage.stop, result.tensors[0])
        cache.held[rows] = step.ends
        return True

    def _past(
        self, block: int, rows: slice, slots: slice, lengths: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A block's inputs and their positions, with padding from `lengths` on."""
        inputs, positions = (self._store.read(name, rows, slots) for name in (block, "positions"))
        columns = torch.arange(slots.start, slots.stop, device="cpu")
        positions[columns >= columns.new_tensor(lengths)[:, None]] = -1
        return inputs, positions

    def _step_ends(self, span: ServerSpan, rows: range) -> list[int]:
        """Where to cut a rebuild so that it gives the very bits that were lost, if that matters and can be.

        In 16 bits, tokens that come together round otherwise than one by one, by enough to change a token.
        """
        length, is_narrow = self.lengths[rows[0]], span.replicas[0].record.dtype in ("bfloat16", "float16")
        if len(rows) > 1 or not is_narrow or not 0 < length <= _REPLAY_TOKENS:
            return []
        stored = self._store.read("positions", slice(rows.start, rows.stop), slice(0, length))
        positions, reach = stored[0].unbind(1)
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
        fields: Header = {
            "session": cache.id,
            "rows": len(self.lengths),
            "first": first,
            "starts": starts,
            "tail": tail,
            "idle": self._idle,
        }
        if cache.order:
            fields |= {"order": cache.order, "lengths": list(cache.held), "serial": cache.serial}
        evicted: list[int] = []
        shape = (len(hidden), hidden.shape[1] if tail is None else min(tail, hidden.shape[1]))
        rehearse = partial(self._rehearse, request, cache.span, hidden, first, starts, positions, tail)
        share = Share(request, cache.parts, "chain")
        rebuildable = not (request.random_state and any(starts) and self._keeps_cache())
        for _ in range(2):  # a server that has evicted the client's weights still has the cache
            with cache.span.book(self._pools, self._work(hidden), 1) as booking:
                yield from share.await_adapters(booking)
                attempt = share.step(booking, fields, [hidden, positions], shape, evicted)
                yield from send(attempt, request.timeouts, rehearse if rebuildable else None, finder.spare)
            if not (attempt.on_failure and isinstance(attempt.failure, GraphLost)):
                break
        if attempt.failure:
            if not cache.lost:  # each micro-batch that was on its way tells of the same loss
                finder.note_failure(attempt)
            cache.lost = True
            return None
        cache.order = None
        # To rebuild an idle row would evict another, in turn for ever.
        if gone := {
            row
            for row in evicted
            if cache.held[row] and row >= max(len(self.lengths) - self._idle, first + len(starts))
        }:
            self.truncate([0 if row in gone else length for row, length in enumerate(self.lengths)])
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
        other = Stages(self._pools[span.start : span.stop], request.timeouts, request.compression, 1, set())
        rows, length = len(starts), max(starts)
        other.arrange([-1] * rows)
        if length:
            kept = (slice(first, first + rows), slice(0, length))
            inputs, earlier = self._past(span.start, *kept, starts)
            past = other._store.begin(rows, 0, [0] * rows, earlier)
            past.write(0, inputs)
            past.write("positions", earlier)
            if MARKS in self._store.buffers:
                other._history = self._history
                past.write(MARKS, self._store.read(MARKS, *kept))
            past.finish()
        finder = RouteFinder(other._pools, request.timeouts, spare)
        step = other._store.begin(rows, 0, starts, positions)
        try:
            while not (passed := (yield from other._try(finder, request, step, hidden, tail))):
                pass
            return passed
        finally:
            other.clear()

    def _caches(self) -> list[_Cache]:
        return [cache for stage in list(self._stages) if (cache := stage.cache)]

    def _crowding(self) -> Crowding:
        return Crowding(
            one for rival in list(self.rivals) if rival is not self for one in _places(rival.route)
        )

    def _keeps_cache(self) -> bool:
        return any(pool.membership.unit == "tokens" for pool in self._pools)

    def _work(self, hidden: torch.Tensor) -> Work:
        return Work(size_of(self._pools, [hidden]), hidden.nbytes)


def _places(route: Sequence[ServerSpan]) -> set[tuple[int, str]]:
    """Each block with its server."""
    return {(block, span.replicas[0].id) for span in route for block in range(span.start, span.stop)}


def _with_reach(positions: torch.Tensor) -> torch.Tensor:
    """[B, T, 2]: with the last of each row beside each, since a rotary embedding may depend on it."""
    if positions.ndim == 3:
        return positions
    if positions.shape[1] == 1:
        return positions.unsqueeze(2).expand(-1, 1, 2)
    return torch.stack([positions, positions.amax(1, keepdim=True).expand_as(positions)], 2)

"""A session's caches on the servers of one route, and the inputs from which any of them can be rebuilt.

Shapes: a step brings T tokens for each of B neighbouring rows. Each row has a length of its own.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from balancer.calls.measure import Work
from experts.client.failover import Patience
from experts.client.flight import Errand, Flight
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.errors import FrameError, UsageError
from experts.kv_cache import MAX_ROWS, KVCache, Step
from experts.pipeline.relay import Journey, travel
from experts.pipeline.routes import RouteSearch, Stretch, cut, plan_micro_batches
from experts.wire.frames import Frame, Op
from experts.wire.link import new_id

_REPLAY_TOKENS = 2048  # in one request of a rebuild: it bounds the server's attention matrices


class _Cache:
    """One server's part of the session, which is freed when this handle is."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch
        self.id = new_id()
        self.order: list[int] | None = None  # by which the server has yet to arrange its rows
        self.serial = 0
        self.release = weakref.finalize(self, stretch.replicas[0].link.release, self.id)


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

    def __init__(self, pools: Sequence[Pool], patience: Patience, micro_batches: int | None = None) -> None:
        self._pools, self._patience, self._micro_batches = pools, patience, micro_batches
        self._store = KVCache()
        self._stages = [_Stage(0, len(pools))] if pools else []

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row, without padding."""
        return self._store.lengths

    @property
    def route(self) -> list[Stretch]:
        return [stage.cache.stretch for stage in self._stages if stage.cache]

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
        self._store = KVCache()

    def step(
        self,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        first: int = 0,
        tail: int | None = None,
        wait: bool = True,
    ) -> torch.Tensor:
        """Adds `hidden` [B, T, ...] to the rows from `first` on, and returns its last `tail` outputs.

        `positions` [B, T] is negative for padding. Without `wait`, each server is tried only once.
        Raises RemoteExpertError or NoReplicaError.
        """
        hidden, positions = hidden.detach().cpu(), positions.cpu()
        step = self._store.begin(
            len(self.lengths), first, self.lengths[first : first + len(hidden)], positions
        )
        search = RouteSearch(self._pools, self._patience if wait else replace(self._patience, wait_s=0.0))
        try:
            while not (passed := self._try(search, step, hidden, tail)):
                pass
            step.extend("positions", positions)
            for stage, inputs in zip(self._stages, passed, strict=False):
                assert stage.cache
                stage.cache.order = None
                step.extend(stage.start, inputs)
        except BaseException:  # a cancelled request may still run, so no cache can be trusted
            for stage in self._stages:
                stage.drop()
            raise
        step.finish()
        return passed[-1]

    def _try(
        self, search: RouteSearch, step: Step, hidden: torch.Tensor, tail: int | None
    ) -> list[torch.Tensor] | None:
        """Each stage's input, and then the output. None if a server failed: a step may be made twice."""
        work = self._work(hidden)
        while broken := next((stage for stage in self._stages if not stage.cache), None):
            self._rebuild(search, broken, work)
        count = self._micro_batches or plan_micro_batches(self._pools, self.route, work, len(hidden))

        def journey(rows: slice) -> Journey[list[torch.Tensor]]:
            passed = [hidden[rows]]
            for stage in self._stages:
                if not all(one.cache for one in self._stages):
                    break
                assert stage.cache
                own_tail = tail if stage is self._stages[-1] else None
                flight = self._flight(
                    stage.cache,
                    step.first + rows.start,
                    step.starts[rows],
                    passed[-1],
                    step.positions[rows],
                    own_tail,
                )
                yield flight
                if flight.setback:
                    search.note(flight)
                    stage.drop()
                    break
                passed.append(flight.value)
            return passed

        caches = [stage.cache for stage in self._stages]
        parts = travel(list(map(journey, cut(len(hidden), count))), len(self._stages))
        if lost := [
            cache for cache, stage in zip(caches, self._stages, strict=True) if cache and not stage.cache
        ]:
            for cache in lost:  # again, since a request that was on its way may have opened it anew
                cache.stretch.replicas[0].link.release(cache.id)
            return None
        return parts[0] if len(parts) == 1 else [torch.cat(column) for column in zip(*parts, strict=True)]

    def _rebuild(self, search: RouteSearch, stage: _Stage, work: Work) -> None:
        """Gives the stage's first blocks a cache on one server. Any that it lacks become a new stage."""
        after = self._stages.index(stage) + 1
        while after < len(self._stages) and not self._stages[after].cache:
            merged = self._stages.pop(after)
            stage.stop = merged.stop
            self._store.buffers.pop(merged.start, None)
        cache = _Cache(search.hop(stage.start, stage.stop, work))
        stop, lengths = cache.stretch.stop, torch.tensor(self.lengths)[:, None]
        length, width = max(self.lengths), max(1, _REPLAY_TOKENS // len(self.lengths))
        for at in range(0, length, width):
            kept = (slice(len(lengths)), slice(at, min(at + width, length)))
            inputs, positions = (self._store.buffers[name][kept] for name in (stage.start, "positions"))
            positions = positions.masked_fill(torch.arange(at, kept[1].stop) >= lengths, -1)
            starts = [min(own, at) for own in self.lengths]
            flight = self._flight(cache, 0, starts, inputs, positions, None if stop < stage.stop else 0)
            travel([_alone(flight)], 1)
            if flight.setback:
                if stop < stage.stop:
                    self._store.buffers.pop(stop, None)
                search.note(flight)
                return
            if stop < stage.stop:
                self._store.buffer(stop, flight.value)[kept] = flight.value
        if stop < stage.stop:
            self._stages.insert(after, _Stage(stop, stage.stop))
        stage.stop, stage.cache = stop, cache

    def _flight(
        self,
        cache: _Cache,
        first: int,
        starts: list[int],
        hidden: torch.Tensor,
        positions: torch.Tensor,
        tail: int | None,
    ) -> Flight[torch.Tensor]:
        parts = [replica.part for replica in cache.stretch.replicas]
        for part, pool in zip(parts, self._pools[cache.stretch.start :], strict=False):
            if pool.floor:
                part["floor"] = pool.floor
        header = {"join": "chain", "parts": parts, "session": cache.id, "rows": len(self.lengths)}
        header |= {
            "first": first,
            "starts": starts,
            "tail": tail,
            "order": cache.order,
            "serial": cache.serial,
        }
        tokens = hidden.shape[1] if tail is None else min(tail, hidden.shape[1])

        def read(lease: Lease, reply: Frame) -> torch.Tensor:
            if [tensor.shape[:2] for tensor in reply.tensors] != [(len(hidden), tokens)]:
                raise FrameError(f"the reply should be one tensor of {len(hidden)} rows of {tokens} tokens")
            return reply.tensors[0]

        errand = Errand(Op.STEP, header, [hidden, positions], self._patience.forward_s)
        return Flight(cache.stretch.book(self._pools, self._work(hidden), 1), errand, read)

    def _work(self, hidden: torch.Tensor) -> Work:
        by_token = self._pools and self._pools[0].unit == "tokens"
        return Work(hidden.shape[:2].numel() if by_token else len(hidden), hidden.nbytes)


def _alone(flight: Flight[torch.Tensor]) -> Journey[None]:
    yield flight

"""The low-rank terms of one call: what its requests say of them, and how their gradients are joined."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch

from experts.client.call.retry import Timeouts, train_modes
from experts.client.call.runner import Attempt
from experts.client.pool.adapter import AdapterState, AdapterVersion, CarriedAdapter
from experts.client.pool.pool import Pool
from experts.errors import FrameError, UsageError
from experts.wire.frames import Header

States = Mapping[Pool, AdapterState]

# If it is set, calls that need no gradient take each row's adapters from here, and do not ask their pools.
adapters_by_row: ContextVar[Sequence[States] | None] = ContextVar("adapters_by_row", default=None)


def states_now(pools: Sequence[Pool]) -> States:
    found = {one: one.now() for one in dict.fromkeys(pool.adapter for pool in pools) if one}
    return {pool: now[0] for pool in pools if pool.adapter and (now := found[pool.adapter])}


class CallAdapters:
    """As they are when the call begins. `by_row` has those of each row, or just one for all.

    `trained` has the tensors whose gradients come back.
    """

    def __init__(self, by_row: Sequence[States]) -> None:
        self.by_row = by_row[:1] if all(one is by_row[0] for one in by_row) else by_row
        self.trained: list[torch.Tensor] = []
        self.on_the_way: WeakValueDictionary[str, Attempt[Any]] = WeakValueDictionary()  # by server
        self.evicted_by: set[str] = set()  # servers short of room, which get them with every request
        # Of each trained tensor: its place among its adapter's, and in `trained`.
        self._places: dict[Pool, dict[int, int]] = {}

    @classmethod
    def of(cls, pools: Sequence[Pool], grad: bool, timeouts: Timeouts) -> "CallAdapters":
        """Raises UsageError for a pool that is trained, and NoReplicaError."""
        if not grad and (by_row := adapters_by_row.get()):
            return cls(by_row)
        states: dict[Pool, AdapterState] = {}
        found, asked = cls([states]), dict[CarriedAdapter, tuple[AdapterState, dict[int, int]] | None]()
        for pool in pools:
            if pool.adapter and pool.adapter not in asked:
                now = pool.adapter.now()
                asked[pool.adapter] = (now[0], found._train(now[1]) if grad else {}) if now else None
            if pool.adapter and (own := asked[pool.adapter]):
                states[pool], found._places[pool] = own
        for pool, mode in zip(states, train_modes(list(states), timeouts), strict=True):
            if mode != "frozen":
                raise UsageError(
                    f"{pool.uid} is served with --train {mode}, and an adapter needs frozen weights: "
                    "serve it without --train"
                )
        return found

    def of_rows(self, rows: slice) -> "CallAdapters":
        if len(self.by_row) == 1:
            return self
        own = CallAdapters(self.by_row[rows])
        own.on_the_way, own.evicted_by = self.on_the_way, self.evicted_by
        return own

    def describe(
        self, pool: Pool, rows: Callable[[int], Iterable[int]]
    ) -> tuple[list[AdapterVersion], Header]:
        """What one expert needs, and how a request names it. `rows` tells which of so many it is given."""
        count, returns = len(self.by_row), list(self._places.get(pool, ()))
        own = [self.by_row[row].get(pool) for row in (rows(count) if count > 1 else [0])]
        states = {id(state): state for state in own if state}
        places = {key: at for at, key in enumerate(states)}
        choices = [places.get(id(state), -1) for state in own]
        named = [{"version": one.name, "line": one.line, "terms": terms} for one, terms in states.values()]
        header = {"adapters": named, "choices": choices if any(choices) else None, "returns": returns}
        return [state.version for state in states.values()], header

    def count(self, pool: Pool) -> int:
        """Of the gradients that its backward returns."""
        return len(self._places.get(pool, ()))

    def returned_bytes(self, pool: Pool) -> int:
        """Of those gradients."""
        return sum(of_expert(self.trained[at], pool).nbytes for at in self._places.get(pool, {}).values())

    def check(self, pool: Pool, grads: Sequence[torch.Tensor | None]) -> None:
        for at, grad in zip(self._places.get(pool, {}).values(), grads, strict=True):
            shape = self.trained[at].shape[pool.adapter_index is not None :]
            if grad is not None and grad.shape != shape:
                raise FrameError(f"an adapter's gradient should be {list(shape)}, not {list(grad.shape)}")

    def join(
        self, returned: Iterable[tuple[Pool, Sequence[torch.Tensor | None]]]
    ) -> list[torch.Tensor | None]:
        """The gradient of each of `trained`. An expert whose rows were divided comes several times."""
        totals: list[torch.Tensor | None] = [None] * len(self.trained)
        for pool, grads in returned:
            for at, grad in zip(self._places.get(pool, {}).values(), grads, strict=True):
                if grad is not None:
                    if (total := totals[at]) is None:
                        total = totals[at] = grad.new_zeros(self.trained[at].shape)
                    of_expert(total, pool).add_(grad)
        return totals

    def _train(self, tensors: Sequence[torch.Tensor]) -> dict[int, int]:
        wanted, first = [at for at, one in enumerate(tensors) if one.requires_grad], len(self.trained)
        self.trained += [tensors[at] for at in wanted]
        return {at: place for place, at in enumerate(wanted, first)}


def of_expert(tensor: torch.Tensor, pool: Pool) -> torch.Tensor:
    """Only its own slice, of a stack."""
    return tensor if pool.adapter_index is None else tensor[pool.adapter_index]

"""The low-rank terms of one call: what its requests say of them, and how their gradients are joined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from experts.client.call.retry import Timeouts, train_modes
from experts.client.call.runner import Attempt
from experts.client.pool.adapter import AdapterState, CarriedAdapter
from experts.client.pool.pool import Pool
from experts.errors import FrameError, UsageError
from experts.wire.frames import Header


class CallAdapters:
    """As they are when the call begins. `trained` has the tensors whose gradients come back."""

    def __init__(self, states: Mapping[Pool, AdapterState]) -> None:
        self.states = states
        self.trained: list[torch.Tensor] = []
        self.on_the_way: WeakValueDictionary[str, Attempt[Any]] = WeakValueDictionary()  # by server
        # Of each trained tensor: its place among its adapter's, and in `trained`.
        self._places: dict[Pool, dict[int, int]] = {}

    @classmethod
    def of(cls, pools: Sequence[Pool], grad: bool, timeouts: Timeouts) -> "CallAdapters":
        """Raises UsageError for a pool that is trained, and NoReplicaError."""
        states: dict[Pool, AdapterState] = {}
        found, asked = cls(states), dict[CarriedAdapter, tuple[AdapterState, dict[int, int]] | None]()
        for pool in pools:
            if pool.adapter and pool.adapter not in asked:
                now = pool.adapter.now()
                asked[pool.adapter] = now and (now[0], found._train(now[1]) if grad else {})
            if pool.adapter and (own := asked[pool.adapter]):
                states[pool], found._places[pool] = own
        for pool, mode in zip(states, train_modes(list(states), timeouts), strict=True):
            if mode != "frozen":
                raise UsageError(
                    f"{pool.uid} is served with --train {mode}, and an adapter needs frozen weights: "
                    "serve it without --train"
                )
        return found

    def describe(self, pool: Pool) -> Header:
        version, terms = self.states[pool]
        returns = list(self._places.get(pool, ()))
        return {"version": version.name, "line": version.line, "terms": terms, "returns": returns}

    def values(self, pool: Pool) -> list[torch.Tensor]:
        """Only this expert's, of a stack."""
        return [_of_expert(one, pool).contiguous() for one in self.states[pool].version.tensors]

    def count(self, pool: Pool) -> int:
        """Of the gradients that its backward returns."""
        return len(self._places.get(pool, ()))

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
                    _of_expert(total, pool).add_(grad)
        return totals

    def _train(self, tensors: Sequence[torch.Tensor]) -> dict[int, int]:
        wanted, first = [at for at, one in enumerate(tensors) if one.requires_grad], len(self.trained)
        self.trained += [tensors[at] for at in wanted]
        return {at: place for place, at in enumerate(wanted, first)}


def _of_expert(tensor: torch.Tensor, pool: Pool) -> torch.Tensor:
    return tensor if pool.adapter_index is None else tensor[pool.adapter_index]

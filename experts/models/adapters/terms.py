"""The low-rank terms of one block, or of one layer's experts: those of its LoRA layers, and merged ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from experts.client.expert import BalancedRemoteExpert
from experts.client.pool.adapter import CarriedAdapter, LowRank
from experts.errors import UsageError
from experts.models.adapters.mixed import rows_adapter


class Terms:
    """Servers' weights never change. So a merged term is kept, as it was, and goes with every call."""

    def __init__(self, root: str, is_stack: bool) -> None:
        self.root, self.is_stack = root, is_stack  # `root` begins the name that servers have for a weight
        self.layers: list[Any] = []  # each a RemoteLora
        self.merged: list[LowRank] = []

    def __call__(self) -> list[LowRank]:
        if (only := rows_adapter.get()) is None and self.adapter_names() is not None:
            raise UsageError("adapter_names works only in a call of the whole model")
        live = [term for layer in self.layers for term in layer.terms(only)]  # first, since it may unmerge
        return [*self.merged, *live]

    def adapter_names(self) -> Sequence[str] | None:
        """Those of the rows, during a call of peft's model that was given them."""
        return self.layers[0]() if self.layers else None

    def carry_to(self, experts: Sequence[BalancedRemoteExpert]) -> None:
        if experts[0]._pool.adapter is None:
            adapter = CarriedAdapter(self)
            for index, expert in enumerate(experts):
                expert._pool.adapter, expert._pool.adapter_index = adapter, index if self.is_stack else None

    def merge_into(self, name: str, stored: Tensor) -> Tensor:
        """In place. `stored` is the weight that servers have under `name`, or the stack of them."""
        for term in self.merged:
            exact = torch.promote_types(term.a.dtype, torch.float32)
            if term.weight == name:
                stored += (term.b.to(exact) @ term.a.to(exact)).mul_(term.scale)
            elif term.bias is not None and name == f"{term.weight.removesuffix('weight')}bias":
                stored += term.bias.to(exact) * term.scale
        return stored

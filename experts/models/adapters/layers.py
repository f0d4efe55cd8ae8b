"""peft's LoRA layers on remote weights. They keep their parameters and state, and servers do their sums."""

from functools import cache
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from experts.client.pool.adapter import LowRank
from experts.errors import UsageError
from experts.models.adapters.mixed import by_adapter
from experts.models.adapters.terms import Terms


class RemoteLora:
    """Is mixed into peft's `Linear` or `ParamWrapper`."""

    _terms: Terms
    _weight: str  # as servers name it
    _merged: list[LowRank]
    merged_adapters: list[str]

    def forward(self: Any, *args: Any, adapter_names: Any = None, **kwargs: Any) -> Any:
        """With no input it gives `adapter_names`, which peft's hooks pass only to a call."""
        if not (args or kwargs):
            return adapter_names
        base = self.get_base_layer()
        if adapter_names is None or not self._terms.is_stack:
            return base(*args, **kwargs)
        x, chosen, gates = args  # with a row for each token
        if len(x) % len(adapter_names):
            raise UsageError(f"adapter_names has {len(adapter_names)} names, for {len(x)} tokens")
        names = [name for name in adapter_names for _ in range(len(x) // len(adapter_names))]
        return by_adapter(names, len(x), lambda _, rows: base(x[rows], chosen[rows], gates[rows]))

    def terms(self: Any, only: str | None) -> list[LowRank]:
        """Those of the active adapters, or `only` of one."""
        if self.merged and only is not None:
            raise UsageError(
                "adapter_names cannot be given while adapters are merged: call unmerge_adapter()"
            )
        if self.merged and self.disable_adapters:
            self.unmerge()
        if self.merged or self.disable_adapters:
            return []
        names = self.active_adapters if only is None else [only]
        return [self._term(name) for name in names if name in self.lora_A]

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name not in self.lora_A:
                continue
            term = self._term(name)
            a, b, bias = map(_kept, (term.a, term.b, term.bias))
            if bias is not None and getattr(self.get_base_layer(), "bias", None) is None:
                raise UsageError(f"{name} has lora_bias, and {self._weight} has no bias to merge that into")
            if safe_merge and not all(one is None or one.isfinite().all() for one in (a, b, bias)):
                raise UsageError(f"{name} cannot be merged, since it is not finite at {self._weight}")
            self._merged.append(LowRank(self._weight, a, b, term.scale, 0.0, bias, f"merged {name}"))
            self._terms.merged.append(self._merged[-1])
            self.merged_adapters.append(name)

    def unmerge(self: Any) -> None:
        own = {id(term) for term in self._merged}
        self._terms.merged = [term for term in self._terms.merged if id(term) not in own]
        self._merged, self.merged_adapters = [], []

    def unload_and_optionally_merge_module(
        self: Any, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> Any:
        layer = self
        while isinstance(layer, RemoteLora):  # a stack has one around another, for each of its weights
            if merge:
                layer.merge(safe_merge, adapter_names)
            self._terms.layers.remove(layer)
            layer = layer.base_layer  # type: ignore[attr-defined]
        return layer

    def _term(self: Any, name: str) -> LowRank:
        if issubclass(type(self), ParamWrapper) and self.get_param().ndim == 3:
            b, a, scale = self.get_delta_factors(name)
            return LowRank(self._weight, a, b, scale, name=name)
        down, up, dropout = self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
        a, b = (up.weight.T, down.weight.T) if self.fan_in_fan_out else (down.weight, up.weight)
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        return LowRank(self._weight, a, b, self.scaling[name], rate, up.bias, name)


def adopt(layer: Any, terms: Terms, path: str) -> None:
    """`path` leads to the `layer` from its block or stack."""
    name = f"{path}.{getattr(layer, 'parameter_name', 'weight')}".removeprefix(".")
    kind: Any = type(layer)
    layer.__class__ = _remote(kind)
    vars(layer).update(_terms=terms, _weight=terms.root + name, _merged=[])
    terms.layers.append(layer)


@cache
def _remote(kind: Any) -> Any:
    """peft knows some of its classes by name."""
    return type(kind.__name__, (RemoteLora, kind), {})


def _kept(tensor: Tensor | None) -> Any:
    with torch.inference_mode(False):
        return None if tensor is None else tensor.detach().to("cpu", copy=True)

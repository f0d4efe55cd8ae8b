"""What peft sees of a remote block, or of a layer's remote experts: real names and shapes, and no storage."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError
from experts.models.adapters.terms import Terms
from experts.models.stand_ins import LAYER, StandIn


class AbsentWeight(Tensor):
    """Has a frozen weight's shape, dtype and device. Any use of its values raises."""

    label: str

    __torch_function__ = nn.Parameter.__torch_function__  # which does nothing

    @classmethod
    def make(cls, label: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        made: Any = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        made.label = label
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = [*args, *(kwargs or {}).values()]
        flat = [one for value in given for one in (value if isinstance(value, list | tuple) else [value])]
        label = next(one.label for one in flat if isinstance(one, AbsentWeight))
        raise UsageError(f"{label} is on frozen servers, so it cannot be read or changed here")

    def __deepcopy__(self, memo: dict[int, Any]) -> "AbsentWeight":
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"AbsentWeight({self.label}, shape={list(self.shape)}, dtype={self.dtype})"


class _WeightSlot(NamedTuple):
    path: str
    name: str
    shape: Sequence[int]
    dtype: torch.dtype | None  # if it is not the one that the model is served in


class Skeleton:
    """It joins the model's tree when peft first meets that. Its weights are parameters only while peft
    looks for its targets, so no optimizer, `state_dict` or DistributedDataParallel ever has them.
    """

    def __init__(
        self,
        owner: nn.Module,
        experts: Sequence[BalancedRemoteExpert],
        children: Mapping[str, nn.Module],
        modules: Mapping[str, nn.Module],
        slots: Sequence[_WeightSlot],
    ) -> None:
        self.experts, self.modules = experts, {"": owner, **modules}  # by their paths in the owner
        self.weights: dict[tuple[nn.Module, str], AbsentWeight] = {}
        self._owner, self._children, self._slots = owner, dict(children), slots
        is_stack = isinstance(owner, StandIn)
        self.terms = Terms("" if is_stack else f"{LAYER}.", is_stack)
        vars(owner)["_skeleton"] = self
        _watch_peft()

    def show(self, path: str, model: Any) -> None:
        """`path` is its owner's. A `sync` one has handles instead."""
        if all(expert._weights for expert in self.experts):
            return
        choice = self.experts[0]._pool.membership.choice
        local = next(model.parameters(), torch.empty(0))
        served = getattr(torch, choice.chosen[1]) if choice and choice.chosen else local.dtype
        for at, name, shape, dtype in self._slots:
            label = ".".join(word for word in (*path.split("."), at, name) if word not in ("", "base_layer"))
            weight = AbsentWeight.make(label, shape, dtype or served, getattr(model, "device", local.device))
            self.weights[self.modules[at], name] = vars(self.modules[at])[name] = weight
        while self._children:
            name = next(iter(self._children))
            self._owner._modules[name] = self._children.pop(name).train(self._owner.training)

    @contextmanager
    def as_parameters(self) -> Iterator[None]:
        for (module, name), weight in self.weights.items():
            module._parameters[name] = weight  # type: ignore[assignment]
        try:
            yield
        finally:
            for module, name in self.weights:
                del module._parameters[name]


def give_stack_skeleton(bank: StandIn, stack: Any) -> None:
    """`stack` is transformers' module that the `bank` takes the place of."""
    slots = [
        _WeightSlot("", name, (stack.num_experts, *weight.shape[1:]), None)
        for name, weight in stack.named_parameters(recurse=False)
    ]
    vars(bank)["is_transposed"] = stack.is_transposed  # tells peft which side is the input
    Skeleton(bank, bank._experts, {}, {}, slots)


def give_block_skeleton(block: BalancedRemoteExpert, layer: nn.Module, dtype: torch.dtype) -> None:
    """It takes over the modules of `layer`, an empty one of a model in `dtype`."""
    modules, slots = dict(layer.named_modules()), []
    for path, module in modules.items():
        for name, weight in list(module.named_parameters(recurse=False)):
            slots.append(
                _WeightSlot(path, name, weight.shape, None if weight.dtype == dtype else weight.dtype)
            )
            del module._parameters[name]
        module._buffers.clear()
    del modules[""]
    Skeleton(block, [block], dict(layer.named_children()), modules, slots)


def skeleton_of(module: nn.Module) -> Skeleton | None:
    return vars(module).get("_skeleton")


def adapter_names_of(blocks: Sequence[BalancedRemoteExpert]) -> Sequence[str] | None:
    """Of the rows of the present call, if peft was given them and has layers in these blocks."""
    for block in blocks:
        if (skeleton := skeleton_of(block)) and skeleton.terms.layers:
            return skeleton.terms.adapter_names()
    return None


@cache
def _watch_peft() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__):
        from experts.models.adapters.injection import meet  # peft takes seconds to import

        meet(parent, child)

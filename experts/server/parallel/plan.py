"""How a module is cut into shards, and the cutting.

Shards are plain tensors and not DTensors, which cannot cut a fused projection, be hashed or be weighed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from experts.errors import UsageError
from experts.packed import PackedWeight

Index = tuple[slice, ...]
Read = Callable[[str, Index], torch.Tensor]  # a copy of part of a parameter, by its name


class Cut(NamedTuple):
    dim: int
    fused: int = 1  # how many projections lie side by side along it; each is cut by itself


@dataclass
class ShardPlan:
    """Between entering and leaving, each rank computes on its own features."""

    cuts: dict[str, Cut] = field(default_factory=dict)  # by parameter
    enter: list[str] = field(default_factory=list)  # submodules that take a whole input
    leave: list[str] = field(default_factory=list)  # submodules whose outputs add up to the whole
    once: list[str] = field(default_factory=list)  # terms of those outputs, besides a submodule's `bias`

    def add(self, name: str, layer: nn.Module, style: str, fused: int = 1) -> None:
        """`style` is "colwise" or "rowwise", as in torch and transformers."""
        if style not in ("colwise", "rowwise"):
            raise UsageError(f"the plan for {name} is {style!r}, but must be colwise or rowwise")
        outputs = 0 if isinstance(layer, nn.Linear) else 1  # transformers' Conv1D is transposed
        self.cuts[f"{name}.weight"] = Cut(outputs if style == "colwise" else 1 - outputs, fused)
        if style == "colwise" and layer.bias is not None:
            self.cuts[f"{name}.bias"] = Cut(0, fused)
        (self.enter if style == "colwise" else self.leave).append(name)


def plan_for(uid: str, module: nn.Module, rank: int, size: int) -> ShardPlan:
    """From the module's `prepare_shard` or `tp_plan`, or else for a plain feed-forward block."""
    if prepare := getattr(module, "prepare_shard", None):
        own: ShardPlan = prepare(rank, size)
        return own
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    styles: Mapping[str, str] = getattr(module, "tp_plan", None) or _guess(uid, layers)
    plan = ShardPlan()
    for name, style in styles.items():
        if name not in layers:
            raise UsageError(f"the tp_plan of {uid} names {name!r}, which is not one of its nn.Linear layers")
        plan.add(name, layers[name], style)
    return plan


def _guess(uid: str, layers: Mapping[str, nn.Linear]) -> dict[str, str]:
    """Two layers, or three if it is gated."""
    listed = list(layers.items())
    for down, last in reversed(listed if len(listed) in (2, 3) else []):
        others = {name: layer for name, layer in listed if name != down}
        if {(one.in_features, one.out_features) for one in others.values()} == {
            (next(iter(others.values())).in_features, last.in_features)
        }:
            return {**dict.fromkeys(others, "colwise"), down: "rowwise"}
    raise UsageError(
        f"--tensor-parallel cannot tell how to shard {uid}, with its {len(layers)} nn.Linear layers: "
        "give its module a tp_plan, such as {'up': 'colwise', 'down': 'rowwise'}"
    )


def make_shard(
    uid: str, module: nn.Module, read: Read, rank: int, size: int, device: torch.device
) -> ShardPlan:
    """Replaces every parameter with this rank's share of it. Raises UsageError if one does not divide.

    With an empty plan the module stays whole, and only rank 0 needs it.
    """
    if not (plan := plan_for(uid, module, rank, size)).cuts:
        return plan
    once = {*plan.once, *(f"{name}.bias" for name in plan.leave)}  # or the sum has it `size` times
    for name, whole in list(module.named_parameters()):
        if name in plan.cuts:
            dim, fused = plan.cuts[name]
            if (width := whole.shape[dim] // fused) % size:
                raise UsageError(f"the {width} features of {name} in {uid} do not divide among {size} ranks")
            starts = [part * width + rank * width // size for part in range(fused)]
            own = torch.cat(
                [read(name, (*[slice(None)] * dim, slice(at, at + width // size))) for at in starts], dim
            )
        else:
            own = read(name, ())
        owner, _, attribute = name.rpartition(".")
        setattr(
            module.get_submodule(owner),
            attribute,
            nn.Parameter(own.for_kernel(), False)
            if isinstance(own, PackedWeight)
            else nn.Parameter(own.zero_() if rank and name in once else own),
        )
    module.to(device)
    return plan


def open_whole(modules: Mapping[str, nn.Module], uid: str) -> tuple[nn.Module, Read]:
    """A source with `skeleton` gives the module without its weights, so that a rank reads only its own."""
    skeleton = getattr(modules, "skeleton", None)
    found: tuple[nn.Module, Read] | None = skeleton(uid) if skeleton else None
    if found:
        return found
    whole = dict((module := modules[uid]).named_parameters())
    return module, lambda name, index: whole[name].detach()[index].clone()

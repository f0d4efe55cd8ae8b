"""The supported MoE architectures: where their checkpoints keep things, and their experts' names."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from experts.errors import UsageError


class Family(NamedTuple):
    """Keys within a layer, as the published checkpoints have them."""

    block: str
    router: str
    gate_up: tuple[str, ...]  # joined in this order; without "{expert}", all experts are stacked in one
    down: str


_QWEN = Family(
    "mlp", "gate", ("experts.{expert}.gate_proj", "experts.{expert}.up_proj"), "experts.{expert}.down_proj"
)
FAMILIES = {
    "granitemoe": Family("block_sparse_moe", "router.layer", ("input_linear",), "output_linear"),
    "mixtral": Family(
        "block_sparse_moe", "gate", ("experts.{expert}.w1", "experts.{expert}.w3"), "experts.{expert}.w2"
    ),
    "olmoe": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN,
}


def family_of(config: Any) -> Family:
    kind = getattr(config, "model_type", type(config).__name__)
    if kind not in FAMILIES:
        raise UsageError(f"the architecture {kind} is not a supported MoE; those are: {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def default_prefix(config: Any, routers: Iterable[torch.Tensor]) -> str:
    """Names a model by the signs of its routers' weights.

    Client and server both have those, whatever the dtype or the folder, and two trainings never share them.
    """
    digest = hashlib.sha256()
    for router in routers:
        digest.update(router.detach().cpu().signbit().numpy().tobytes())
    return f"{config.model_type}-{digest.hexdigest()[:8]}"


def layer_prefix(prefix: str, layer: int) -> str:
    return f"{prefix.removesuffix('.')}.{layer}."

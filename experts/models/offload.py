"""A transformers MoE model whose experts are on the swarm."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import transformers
from torch import nn

from experts.errors import UsageError
from experts.models.families import default_moe_prefix, layer_prefix, moe_family
from experts.moe.experts import RemoteExperts
from experts.swarm.upstream import DHT

Model = TypeVar("Model", bound=nn.Module)

_EXPERT_KEYS = [r"\.experts\.", r"\.(input|output)_linear\."]


def offload_experts(model: Model, *, dht: DHT, prefix: str | None = None, **options: Any) -> Model:
    """Swaps the model's experts, in place, for those that `experts serve --model` hosts. Returns it.

    `prefix` is needed only if the servers were given one, or the routers have changed since the checkpoint.
    `options` are `on_missing` and BalancedRemoteExpert's. Raises UsageError for an unsupported architecture.
    """
    config = getattr(model, "config", model)
    moe_family(config)
    blocks = dict(_moe_blocks(model))
    routers = {
        layer: (block.router if hasattr(block, "router") else block.gate).weight
        for layer, block in blocks.items()
    }
    prefix = prefix or default_moe_prefix(config, routers.values())
    banks = {
        layer: RemoteExperts(
            dht=dht, uid_prefix=layer_prefix(prefix, layer), num_experts=len(router), **options
        )
        for layer, router in routers.items()
    }
    for layer, block in blocks.items():
        block.experts = banks[layer].train(block.training)
    return model


def load_without_experts(name_or_path: str, config: Any, options: dict[str, Any]) -> Any:
    """transformers' own model, ready for `offload_experts`. The experts' weights are never read."""
    whole: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def build_without_experts(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)  # on the meta device
        for _, block in _moe_blocks(self):
            block.experts = nn.Identity()

    # The name and module tell transformers which checkpoint layouts to expect.
    members = {
        "__init__": build_without_experts,
        "__module__": whole.__module__,
        "_keys_to_ignore_on_load_unexpected": _EXPERT_KEYS,
    }
    hollow: Any = type(whole.__name__, (whole,), members)
    model = hollow.from_pretrained(name_or_path, **options)
    model.__class__ = whole
    return model


def _moe_blocks(model: nn.Module) -> Iterator[tuple[int, Any]]:
    found = False
    for name, module in model.named_modules():
        if hasattr(module, "experts") and (match := re.search(r"\blayers\.(\d+)\.\w+$", name)):
            found = True
            yield int(match[1]), module
    if not found:
        raise UsageError(f"this {type(model).__name__} has no MoE layer")

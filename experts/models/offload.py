"""A transformers MoE model whose experts are on the swarm."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from experts.client.expert import Resettable
from experts.client.pool.choice import ModelChoice
from experts.errors import UsageError
from experts.models.checkpoint import Checkpoint
from experts.models.expert_loading import CheckpointExperts
from experts.models.export import Frozen, make_exportable
from experts.models.families import default_moe_prefix, layer_prefix, moe_family
from experts.models.fingerprint import loaded_digest
from experts.models.served import find_served, require
from experts.models.stand_ins import StackedExperts
from experts.swarm.upstream import DHT

Model = TypeVar("Model", bound=nn.Module)

_EXPERT_KEYS = [r"\.experts\.", r"\.(input|output)_linear\."]


def offload_experts(
    model: Model, *, dht: DHT, prefix: str | None = None, trained: bool = False, **options: Any
) -> Model:
    """Swaps the model's experts, in place, for equal ones that `experts serve --model` hosts. Returns it.

    `prefix` is needed only if the servers were given one, or the routers have changed since the checkpoint.
    `trained` asks for what servers with `--train` have made of the experts. `options` are `on_missing` and
    BalancedRemoteExpert's. Raises UsageError for an unsupported architecture, and NoReplicaError, with the
    model as it was, if the swarm serves other experts and not these.
    """
    config: Any = getattr(model, "config", model)
    moe_family(config)
    blocks = dict(_moe_blocks(model))
    prefix = prefix or default_moe_prefix(config, map(_router, blocks.values()))
    uids = {
        f"{layer_prefix(prefix, layer)}{index}": (block.experts, index)
        for layer, block in blocks.items()
        for index in range(len(_router(block)))
    }
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    digests, named = (
        None,
        partial(Checkpoint, config.name_or_path, revision=getattr(config, "_commit_hash", None)),
    )
    if any(weight.is_meta for block in blocks.values() for weight in block.experts.parameters()):
        # They were left on the disk, and so are still the checkpoint's.
        choice = ModelChoice(uids, named().fingerprint, None, dtype, trained)
    else:
        with ThreadPoolExecutor(torch.get_num_threads(), "experts-hash") as threads:
            digests = dict(zip(uids, threads.map(lambda place: _digest(*place), uids.values()), strict=True))
        choice = ModelChoice(uids, "", digests, dtype, trained)
    find_served(dht, choice, config.model_type, f"the experts of this {type(model).__name__}")
    swap_experts(model, dht, prefix, choice, options)
    inner = next(one for one in model.modules() if isinstance(one, transformers.PreTrainedModel))
    make_exportable(inner, type(inner), Frozen(named, partial(stored_experts, prefix), digests))
    return model


def stored_experts(prefix: str, checkpoint: Checkpoint, dtype: str) -> CheckpointExperts:
    return CheckpointExperts(checkpoint, None, dtype, prefix)


def swap_experts(
    model: nn.Module, dht: DHT, prefix: str, choice: ModelChoice, options: dict[str, Any]
) -> list[StackedExperts]:
    blocks, banks = dict(_moe_blocks(model)), []
    for layer, block in blocks.items():
        uid_prefix, count = layer_prefix(prefix, layer), len(_router(block))
        banks.append(StackedExperts(dht=dht, uid_prefix=uid_prefix, num_experts=count, **options))
        require(banks[-1], choice)
    for block, bank in zip(blocks.values(), banks, strict=True):
        block.experts = bank.train(block.training)
    vars(model)["reset_parameters"] = partial(Resettable.reset_parameters, model)  # type: ignore[arg-type]
    return banks


def _router(block: Any) -> torch.Tensor:
    weight: torch.Tensor = (block.router if hasattr(block, "router") else block.gate).weight
    return weight


def _digest(experts: Any, index: int) -> str:
    weights = dict(experts.named_parameters())
    if weights.keys() != {"gate_up_proj", "down_proj"}:
        raise UsageError(
            f"this model's experts are a {type(experts).__name__}, and only transformers' plain ones can be "
            "offloaded: load it again, or merge their adapters"
        )
    own = [weights[name].detach()[index] for name in ("gate_up_proj", "down_proj")]
    return loaded_digest(own, type(experts.act_fn).__name__)


def load_without_experts(name_or_path: str, config: Any, options: dict[str, Any]) -> Any:
    """transformers' own model, ready for `swap_experts`. The experts' weights are never read."""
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

"""A transformers MoE model whose experts are on the swarm."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from experts.client.expert import Resettable
from experts.client.pool.choice import ModelChoice
from experts.errors import UsageError
from experts.limits import CORES
from experts.models.adapters.skeleton import give_stack_skeleton
from experts.models.export import Frozen, make_exportable
from experts.models.kernels.linear import use_kernels
from experts.models.mixtures.loading import CheckpointExperts, default_moe_prefix, layer_prefix
from experts.models.mixtures.stacks import describe, find_stacks, norms_of, routers_of, weight_names
from experts.models.served import find_served, require
from experts.models.stand_ins import NormedExperts, StackedExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.fingerprint import loaded_digest
from experts.models.storage.loading import empty_model, load
from experts.swarm.upstream import DHT

Model = TypeVar("Model", bound=nn.Module)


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
    stacks = find_stacks(model)
    routers = [model.get_parameter(key) for stack in stacks.values() for key in routers_of(stack)]
    prefix = prefix or default_moe_prefix(config, routers)
    uids = {
        f"{layer_prefix(prefix, layer)}{index}": (stack.module, index)
        for layer, stack in stacks.items()
        for index in range(stack.module.num_experts)
    }
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    digests, named = (
        None,
        partial(Checkpoint, config.name_or_path, revision=getattr(config, "_commit_hash", None)),
    )
    if any(weight.is_meta for stack in stacks.values() for weight in stack.module.parameters()):
        # They were left on the disk, and so are still the checkpoint's.
        choice = ModelChoice(uids, named().fingerprint, None, dtype, trained)
    else:
        with ThreadPoolExecutor(min(torch.get_num_threads(), CORES), "experts-hash") as threads:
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
    stacks, banks = find_stacks(model), list[StackedExperts]()
    if getattr(model, "dtype", None) is torch.bfloat16:
        use_kernels(model)  # first, since listing remote experts waits for their servers
    for layer, (_, stack, _) in stacks.items():
        own = {"dht": dht, "uid_prefix": layer_prefix(prefix, layer), "num_experts": stack.num_experts}
        banks.append(
            NormedExperts(norms_of(stack), type(stack)._apply_post_expert_norm, **own, **options)
            if stack.has_post_expert_norm
            else StackedExperts(**own, **options)
        )
        require(banks[-1], choice)
        give_stack_skeleton(banks[-1], stack)
    for (path, _, block), bank in zip(stacks.values(), banks, strict=True):
        setattr(block, path.rpartition(".")[2], bank.train(block.training))
    vars(model)["reset_parameters"] = partial(Resettable.reset_parameters, model)  # type: ignore[arg-type]
    return banks


def _digest(stack: Any, index: int) -> str:
    return loaded_digest(
        [getattr(stack, key).detach()[index] for key in weight_names(stack)], describe(stack)
    )


def load_without_experts(checkpoint: Checkpoint, dtype: str, options: dict[str, Any]) -> Any:
    """transformers' own model, ready for `swap_experts`. The experts' weights are never read.

    `options` are those of its `from_pretrained`. Raises UsageError if they would change the experts.
    """
    served = empty_model(checkpoint, dtype, or_whole=True)
    whole: Any = type(served)
    config = copy.deepcopy(options.get("config") or served.config)
    overrides = {key: value for key, value in options.items() if hasattr(config, key)}
    config.update(overrides)
    layouts = _hollow_out(served)

    def build_without_experts(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)  # on the meta device
        if any(layout not in layouts for layout in _hollow_out(self)):
            keys = [key for key, value in vars(served.config).items() if vars(config).get(key) != value]
            raise UsageError(
                ", and ".join(f"{key} is {getattr(config, key)}" for key in keys if key[0] != "_")
                + f", but the servers of {checkpoint.name} run its experts with "
                + " and ".join(str(getattr(served.config, key)) for key in keys if key[0] != "_")
                + ": change its config.json, and serve that"
            )

    shapes = served.state_dict()
    weights = load(served, checkpoint, [key for key, one in shapes.items() if one.numel()])
    # transformers gets only the shape of a packed weight, which it would unpack.
    plain = {key: one for key, one in weights.items() if type(one) is torch.Tensor}
    given = {key: torch.zeros((), dtype=one.dtype).expand(one.shape) for key, one in shapes.items()} | plain
    # The name and module tell transformers which checkpoint layouts to expect.
    members = {"__init__": build_without_experts, "__module__": whole.__module__}
    hollow: Any = type(whole.__name__, (whole,), members)
    others = {key: value for key, value in options.items() if key not in overrides}
    model = hollow.from_pretrained(
        None, **others | {"config": config, "state_dict": given, "dtype": checkpoint.dtype(dtype)}
    )
    model.__class__ = whole
    _put(model, weights)
    model.name_or_path = model.config.name_or_path = checkpoint.source
    if "generation_config" not in options:
        model.generation_config = checkpoint.generation_config() or model.generation_config
    return model


def _hollow_out(model: nn.Module) -> list[object]:
    """Leaves each stack with no expert. Returns what servers must agree on."""
    layouts: list[object] = []
    for path, stack, _ in find_stacks(model).values():
        for name in weight_names(stack):
            weight = getattr(stack, name)
            layouts.append((path, describe(stack), weight.shape))
            setattr(stack, name, nn.Parameter(weight[:0]))
    return layouts


def _put(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """Exactly these, where transformers has placed them: it takes them for a file's, and may convert them."""
    for key, own in model.state_dict(keep_vars=True).items():
        if key not in weights or own.is_meta or type(own) not in (torch.Tensor, nn.Parameter):
            continue
        if type(weight := weights[key]) is torch.Tensor:
            own.data = weight.to(own.device)
        else:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, nn.Parameter(weight.to(own.device), False))

"""`save_pretrained` for a model with remote parts, and `load_state_dict` of the files that it writes."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError, few
from experts.models.adapters.skeleton import Skeleton, skeleton_of
from experts.models.stand_ins import LAYER, StandIn
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.conversion import find_recipes
from experts.packed import PackedWeight
from experts.pipeline.sequential import RemoteSequential

_SHARD_SIZE = "2GB"  # the client holds one at a time, and transformers' own default is 50GB


class Frozen(NamedTuple):
    """Where the weights of frozen servers can be read."""

    checkpoint: Callable[[], Checkpoint]
    modules: Callable[[Checkpoint, str], Mapping[str, nn.Module]]  # by uid, in a dtype, as servers load them
    digests: Mapping[str, str] | None = None  # of the experts, if no checkpoint was named for them


class _RemotePart(NamedTuple):
    experts: list[BalancedRemoteExpert]
    root: str  # of its keys in theirs
    stacked: bool
    skeleton: Skeleton | None
    local: tuple[str, ...] = ()  # its children whose weights are here


def make_exportable(model: nn.Module, whole: type, frozen: Frozen) -> None:
    """`whole` is transformers' class for the model."""
    vars(model)["save_pretrained"] = partial(_save_pretrained, model, whole, frozen)
    model.register_load_state_dict_pre_hook(_convert_stored_keys)


def _save_pretrained(
    model: Any,
    whole: Any,
    frozen: Frozen,
    /,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = _SHARD_SIZE,
    **options: Any,
) -> None:
    """transformers writes it, as it does a model whose weights are on a disk: each shard's when it is due."""
    arguments = {"is_main_process": is_main_process, "push_to_hub": push_to_hub, **options}
    if getattr(model, "_hf_peft_config_loaded", False):  # it saves only the adapter
        whole.save_pretrained(model, save_directory, state_dict=state_dict, **arguments)
        return
    remote = _RemoteTensors(model, frozen, Path(save_directory))
    if state_dict is None:
        own = model.state_dict(keep_vars=True)
        state_dict = {key: one.detach() for key, one in own.items() if not remote.owner(key)}
    state_dict = _unpacked(state_dict)
    config = copy.deepcopy(model.config)
    empty = _empty(whole, config, model.dtype)

    def value(key: str) -> Tensor:
        return state_dict[key] if key in state_dict else remote[key]

    pairs = [pair for pair in empty.all_tied_weights_keys.items() if any(map(remote.owner, pair))]
    if not all(torch.equal(*map(value, pair)) for pair in pairs):  # servers have a copy for each end
        config.tie_word_embeddings = False
        empty = _empty(whole, config, model.dtype)
        pairs = []
    absent = {key: one for key, one in empty.state_dict().items() if remote.owner(key)}
    tensors = {**absent, **state_dict}
    for duplicate, _ in pairs:
        del tensors[duplicate]
    empty.hf_device_map, empty._hf_hook = {"": "disk"}, SimpleNamespace(weights_map=remote)
    if model.can_generate():
        empty.generation_config = model.generation_config
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        empty.save_pretrained(save_directory, state_dict=tensors, max_shard_size=max_shard_size, **arguments)


def _unpacked(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    made: dict[int, Tensor] = {}
    for weight in weights.values():
        if isinstance(weight, PackedWeight) and id(weight.parts) not in made:
            made[id(weight.parts)] = weight.unpack()
    return {
        key: made[id(one.parts)] if isinstance(one, PackedWeight) else one for key, one in weights.items()
    }


def _empty(whole: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return whole(config).to(dtype)


class _RemoteTensors:
    """By transformers' keys. It holds the weights of one block, or of one layer's experts.

    Making one raises UsageError if some cannot be had, before anything has been written.
    """

    def __init__(self, model: Any, frozen: Frozen, folder: Path) -> None:
        self._parts, self._digests = dict(_remote_parts(model, "")), frozen.digests
        self._held: tuple[str, list[dict[str, Tensor]]] = ("", [])
        others = [one for part in self._parts.values() for one in part.experts if not one._weights]
        if drifting := [one.uid for one in others if one._pool.membership.train == "async"]:
            raise UsageError(
                f"the model cannot be saved, since the servers of {few(drifting)} have --train async, and "
                "give their weights to no client: keep them with --checkpoint-dir, or train with --train sync"
            )
        if others:
            self._checkpoint = frozen.checkpoint()
            if folder.exists() and self._checkpoint.lies_in(folder):
                raise UsageError(f"the model's frozen weights are read from {folder}: save it somewhere else")
            self._stored = frozen.modules(self._checkpoint, str(model.dtype).removeprefix("torch."))
            self._weights_of(others[0])

    def owner(self, key: str) -> str | None:
        path = key
        while path and path not in self._parts:
            path = path.rpartition(".")[0]
        is_local = path and key[len(path) + 1 :].partition(".")[0] in self._parts[path].local
        return None if is_local else path or None

    def __getitem__(self, key: str) -> Tensor:
        path = self.owner(key) or ""
        part = self._parts[path]
        if self._held[0] != path:
            self._held = ("", [])
            self._held = (path, [self._weights_of(expert) for expert in part.experts])
        name = part.root + key.removeprefix(f"{path}.")
        values = [weights[name] for weights in self._held[1]]
        # A copy, since an expert's weights may share one buffer.
        value = torch.stack(values) if part.stacked else values[0].clone()
        return part.skeleton.terms.merge_into(name, value) if part.skeleton else value

    def _weights_of(self, expert: BalancedRemoteExpert) -> dict[str, Tensor]:
        if weights := expert._weights:
            return weights.read()
        module: Any = self._stored.get(expert.uid)
        if module is None or (self._digests and self._digests[expert.uid] not in module.origin.digests):
            raise UsageError(
                f"the model cannot be saved, since its frozen expert {expert.uid} is not the one in "
                f"{self._checkpoint.name}: load the model from the checkpoint that is served"
            )
        return _unpacked(module.state_dict())


def _remote_parts(module: nn.Module, path: str) -> Iterator[tuple[str, _RemotePart]]:
    if isinstance(module, StandIn):
        yield (
            path,
            _RemotePart(module._experts, module._root, module._stacked, skeleton_of(module), module._local),
        )
    elif isinstance(module, RemoteSequential):
        for at, block in enumerate(module._blocks):
            yield f"{path}.{at}", _RemotePart([block], f"{LAYER}.", False, skeleton_of(block))
    else:
        for name, child in module.named_children():
            yield from _remote_parts(child, f"{path}.{name}".removeprefix("."))


def _convert_stored_keys(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Files may name and cut tensors otherwise than the model does, and Trainer resumes from them."""
    stored = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
    made: dict[str, Tensor] = {}
    for recipe in dict.fromkeys(find_recipes(model, stored, None).values()):
        if recipe.converter or recipe.keys != [recipe.first]:
            made |= recipe.make(lambda key: state_dict.pop(prefix + key), model.get_parameter, model.config)
    state_dict.update({prefix + name: one for name, one in made.items()})

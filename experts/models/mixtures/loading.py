"""The experts of a checkpoint, as modules for a server to host."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import meta_device_safe_creation_ops

from experts.errors import UsageError, one_line
from experts.models.mixtures.stacks import GatedExpert, describe, find_stacks, routers_of, weight_names
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.fingerprint import stored_digests
from experts.models.storage.loading import empty_model, load, load_unrounded, packed
from experts.packed import unpacked
from experts.server.hosting.loading import OnDemand


class CheckpointExperts(OnDemand):
    """The experts with these `indices` in every MoE layer, by name. Each is read when it is asked for.

    Raises UsageError, with the reason, if the architecture cannot be served so.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        indices: Sequence[int] | None,
        dtype: str = "auto",
        prefix: str | None = None,
    ) -> None:
        self._checkpoint, self._dtype = checkpoint, checkpoint.dtype(dtype)
        # Digests are of the weights before a narrower dtype rounds them.
        self._model = empty_model(
            checkpoint, torch.promote_types(self._dtype, checkpoint.dtype("auto")), or_whole=True
        )
        self._stacks = find_stacks(self._model)
        count = min(stack.module.num_experts for stack in self._stacks.values())
        if indices and max(indices) >= count:
            raise UsageError(
                f"--experts asks for expert {max(indices)}, but each layer has {count}, from 0 to {count - 1}"
            )
        if not prefix:
            routers = [key for stack in self._stacks.values() for key in routers_of(stack)]
            stored = load(self._model, checkpoint, routers)
            prefix = default_moe_prefix(self._model.config, (stored[key] for key in routers))
        self.prefix = prefix
        self._places = {
            f"{layer_prefix(self.prefix, layer)}{expert}": (layer, expert)
            for layer, stack in self._stacks.items()
            for expert in indices or range(stack.module.num_experts)
        }
        self.origin = checkpoint.origin(self._dtype)._replace(model_layers=tuple(self._stacks))
        super().__init__(self._places, self._read)

    def _read(self, uid: str) -> nn.Module:
        layer, expert = self._places[uid]
        path, stack, _ = self._stacks[layer]
        keys = {name: f"{path}.{name}" for name in weight_names(stack)}
        stored = load_unrounded(self._model, self._checkpoint, keys.values(), expert)
        weights = {name: stored[key][0] for name, key in keys.items()}
        digests = stored_digests(list(map(unpacked, weights.values())), describe(stack))
        pack = partial(packed, self._model, self._checkpoint)
        module = GatedExpert(
            stack, {name: pack(keys[name], one.to(self._dtype)) for name, one in weights.items()}
        )
        vars(module)["origin"] = self.origin._replace(digests=digests, model_size=stack.num_experts)
        return module


def why_not_by_experts(config: Any) -> str | None:
    """None if a model with this config can be served by its experts. It needs no weights."""
    text, causal = config.get_text_config(decoder=True), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    config = copy.deepcopy(text if type(text) in causal else config)
    whole = type(config) not in causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = auto.from_config(config, trust_remote_code=False)
    except Exception as error:  # a constructor may raise anything
        return f"transformers makes no causal language model of it: {one_line(error):.200}"
    try:
        find_stacks(model)
    except UsageError as error:
        return str(error).partition(": ")[2]
    return None


def default_moe_prefix(config: Any, routers: Iterable[torch.Tensor]) -> str:
    """Names a model by the signs of its routers' weights.

    Client and server both have those, whatever the dtype or the folder, and two trainings never share them.
    """
    digest = hashlib.sha256()
    for router in routers:
        digest.update(router.detach().cpu().signbit().numpy().tobytes())
    return f"{config.get_text_config().model_type}-{digest.hexdigest()[:8]}"


def layer_prefix(prefix: str, layer: int) -> str:
    return f"{prefix.removesuffix('.')}.{layer}."

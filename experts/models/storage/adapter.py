"""The PEFT adapter that transformers would apply to a checkpoint, merged into each weight as it is loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from experts.errors import UsageError, few, one_line
from experts.models.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder
from experts.models.storage.hub import HubRepo

_NAME = "default"
_REMEDY = "save what PEFT's merge_and_unload() gives, and serve that"


class Adapter:
    """transformers loads it into `empty`, a model of its own. Raises UsageError for all but plain LoRA."""

    def __init__(self, repo: Folder | HubRepo, empty: Any) -> None:
        self._label = f"the adapter of {repo.name}"
        own = set(empty.state_dict())
        try:
            from peft.tuners.lora import LoraLayer  # it takes seconds to import
            from peft.utils import ModulesToSaveWrapper

            repo.path(ADAPTER_WEIGHTS)
            empty.hf_device_map = {"": "cpu"}
            with torch.random.fork_rng(devices=[]):
                report = empty.load_adapter(str(repo.path(ADAPTER_CONFIG).parent), _NAME)
        except KeyError as error:
            raise UsageError(f"{self._label} names the unknown {error} in {ADAPTER_CONFIG}") from None
        except Exception as error:  # PEFT, transformers and safetensors each have their own
            raise UsageError(f"{self._label} cannot be read: {one_line(error):.300}") from None
        config = empty.peft_config[_NAME]
        if (kind := config.peft_type.value) != "LORA":
            raise UsageError(f"{self._label} is {kind}, and only LoRA is merged as it loads: {_REMEDY}")
        if unusual := [
            name for name in ("layer_replication", "trainable_token_indices") if vars(config)[name]
        ]:
            raise UsageError(f"{self._label} has {unusual[0]}, which is not merged as it loads: {_REMEDY}")
        self._layers: dict[str, Any] = {}
        self._replaced = {  # biases that it trained, and embeddings that it saved
            name.replace(".base_layer", ""): one
            for name, one in empty.state_dict().items()
            if name.replace(".base_layer", "") in own and not one.is_meta
        }
        for path, module in empty.named_modules():
            path = path.replace(".base_layer", "")
            if isinstance(module, ModulesToSaveWrapper):
                self._replaced |= module.modules_to_save[_NAME].state_dict(prefix=f"{path}.")
            elif isinstance(module, LoraLayer):
                if module.lora_variant or config.lora_bias:
                    kind = "lora_bias" if config.lora_bias else type(module.lora_variant[_NAME]).__name__
                    raise UsageError(f"{self._label} has {kind}, which is not merged as it loads: {_REMEDY}")
                self._layers[f"{path}.{getattr(module, 'parameter_name', 'weight')}"] = module
                if name := getattr(module, "parameter_name", None):  # PEFT puts its update on that device
                    like = getattr(module.get_base_layer(), name)
                    stand_in = torch.zeros((), dtype=like.dtype).expand(like.shape)
                    setattr(module.get_base_layer(), name, torch.nn.Parameter(stand_in, False))
        if wrong := sorted({*report.missing_keys, *report.unexpected_keys}):
            raise UsageError(f"{self._label} does not fit its {ADAPTER_CONFIG}, at {few(wrong)}")
        if wrong := sorted(self._layers.keys() - own):
            raise UsageError(f"{self._label} cannot be merged into {few(wrong)} as it loads: {_REMEDY}")

    def changes(self, name: str) -> bool:
        return name in self._replaced or name in self._layers

    def merge(self, name: str, weight: Tensor, experts: Sequence[int] | None) -> Tensor:
        """In place. If there are `experts`, the `weight` holds only those."""
        if type(weight) is not Tensor:
            raise UsageError(f"{self._label} cannot be merged into the quantized {name}: {_REMEDY}")
        rows = ... if experts is None else list(experts)
        with torch.no_grad():
            if name in self._replaced:
                weight.copy_(self._replaced[name][rows])
            if getattr(layer := self._layers.get(name), "num_experts", 1) > 1:
                left, right, scale = self._layers[name].get_delta_factors(_NAME)
                weight.baddbmm_(left[rows], right[rows], alpha=scale)
            elif layer is not None:
                weight.add_(layer.get_delta_weight(_NAME))
        return weight

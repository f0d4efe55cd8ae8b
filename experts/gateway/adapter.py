"""`--adapter`: a peft adapter whose weights all belong to the client's part of the model."""

from pathlib import Path
from typing import Any

import peft
import torch

from experts.client.expert import BalancedRemoteExpert
from experts.client.weights.skeleton import Submodule
from experts.errors import UsageError, few
from experts.models.stand_ins import StandIn

_PROMPTS = (peft.PeftType.PROMPT_TUNING, peft.PeftType.P_TUNING)  # saved as plain embeddings


def apply_adapter(model: Any, path: str) -> torch.Tensor | None:
    """Changes the model in place, or returns a tuned prompt's embeddings. Raises UsageError."""
    folder = Path(path).expanduser()
    if not (folder / "adapter_model.safetensors").is_file():
        raise UsageError(f"--adapter: there is no {folder / 'adapter_model.safetensors'}")
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        weights = peft.load_peft_weights(str(folder), device="cpu")
    except Exception as error:  # json, safetensors and peft each have their own
        raise UsageError(f"--adapter: {folder} cannot be read: {error}") from None
    if config.peft_type in _PROMPTS:
        virtual: torch.Tensor = weights["prompt_embeddings"]
        if virtual.shape[1] != (width := model.get_input_embeddings().embedding_dim):
            raise UsageError(f"--adapter: its prompt is {virtual.shape[1]} wide, and this model {width}")
        return virtual
    if config.is_prompt_learning:
        raise UsageError(f"--adapter: {config.peft_type} cannot be served; prompt tuning and LoRA can")
    remote = (StandIn, BalancedRemoteExpert, Submodule)
    local = {
        name for name, module in model.named_modules() if not isinstance(module, remote) and _is_leaf(module)
    }
    targets = {key: _owner(key.removeprefix("base_model.model."), local) for key in weights}
    if foreign := sorted(
        key.removeprefix("base_model.model.") for key, owner in targets.items() if not owner
    ):
        raise UsageError(
            f"--adapter targets weights that are on the servers, or in no layer here: {few(foreign)}"
        )
    peft.PeftModel.from_pretrained(model, str(folder)).eval()
    return None


def _is_leaf(module: torch.nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None and next(module.children(), None) is None


def _owner(key: str, names: set[str]) -> str | None:
    words = key.split(".")
    return next((name for count in range(1, len(words)) if (name := ".".join(words[:count])) in names), None)

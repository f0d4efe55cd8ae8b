"""Which of a model's weights `--quantize` packs."""

import re
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from experts.packed import PackedWeight, quantize

# A router's rounding would send tokens to other experts, and it is small anyway.
_ROUTER = re.compile(r"(^|\.)(gate|\w*router\w*|\w+_expert_gate|wg)(\.|$)")
_NARROWEST = 32  # below it, a weight saves next to nothing, and is often a gate or a decay
ENDS_KIND = "int8"  # also beside int4 layers, since the head's rounding goes straight into the logits


def packable(model: Any, stacked: set[str]) -> dict[str, bool]:
    """The matrices of the model's layers, by name, and whether each has its inputs first.

    `stacked` names the experts' weights. The embedding and the head stay, since clients run them too.
    """
    found: dict[str, bool] = {}
    for path, module in model.named_modules():
        if not any(step.isdigit() for step in path.split(".")) or _ROUTER.search(path):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.ndim == 3 and name in stacked and min(weight.shape[1:]) > 1:
                found[name] = getattr(module, "is_transposed", False)
            elif (
                weight.ndim == 2
                and isinstance(module, nn.Linear | Conv1D)
                and min(weight.shape) >= _NARROWEST
            ):
                found[name] = isinstance(module, Conv1D)
    return found


def packable_ends(model: Any) -> list[str]:
    """The names of the embedding's and the head's matrices."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [
        f"{path}.weight"
        for path, module in model.named_modules()
        if module in ends and isinstance(module, nn.Embedding | nn.Linear)
    ]


def pack(weight: Tensor, kind: str, inputs_first: bool | None) -> Tensor:
    """Ready to be run. `inputs_first` is None for a weight that `--quantize` leaves."""
    if inputs_first is None:
        return weight
    if kind:
        weight = quantize(weight.mT, kind).mT if inputs_first else quantize(weight, kind)
    return weight.for_kernel() if isinstance(weight, PackedWeight) else weight

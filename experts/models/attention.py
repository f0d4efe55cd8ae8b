"""What transformers' attention layers need from a session's step: a mask, and something to call a cache.

Shapes: B rows, T new tokens, L tokens in all, H heads of size E.
"""

from typing import Any

import torch

from experts.kv_cache import Step


class StepCache:
    """Has the one method of transformers' `Cache` that a layer calls."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[B, H, T, E] in, [B, H, L, E] out."""
        all_keys = self._step.extend(("keys", layer), keys.transpose(1, 2))
        all_values = self._step.extend(("values", layer), values.transpose(1, 2))
        return all_keys.transpose(1, 2), all_values.transpose(1, 2)


def visible(slots: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    """[B, 1, T, L]: which tokens are seen from each of `slots` [B, T]."""
    distance = slots[:, None, :, None] - torch.arange(length, device=slots.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def window_of(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return None if kinds and kinds[layer] != "sliding_attention" else getattr(config, "sliding_window", None)

"""A token for each of several rows through a Llama-like layer.

Given a mask, transformers would copy the keys and values once for each head that shares them.
Shapes: B rows of L tokens; D features; H heads of size E share G heads of keys and values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Rotation = tuple[Tensor, Tensor]


def rotation_of(cos: Tensor, sin: Tensor) -> Rotation:
    """[B, 1, 1, E], from transformers' tables. The sine has the sign that each feature's partner takes."""
    first, second = sin.chunk(2, -1)
    return cos.unsqueeze(1), torch.cat([-first, second], -1).unsqueeze(1)


class RowsForward:
    """For one of `LAYERS`, without hooks. Its projections and its MLP run as they are."""

    def __init__(self, layer: Any) -> None:
        self._attention = attention = layer.self_attn
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        *self._projections, self._output = (attention._modules[f"{name}_proj"].forward for name in "qkvo")
        self._head_norms = [
            attention._modules[name] for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._multiplier: float = getattr(layer, "residual_multiplier", 1)
        self._mlp = (layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe).forward

    def __call__(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: Any) -> Tensor:
        """[B, 1, D] to [B, 1, D]. `mask` is transformers', [B, 1, 1, L]."""
        x = x.add(self._attend(_normed(self._norms[0], x), rotation, mask, cache), alpha=self._multiplier)
        return x.add_(self._mlp(_normed(self._norms[1], x)), alpha=self._multiplier)

    def _attend(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: Any) -> Tensor:
        attention, rows, (cos, sin) = self._attention, len(x), rotation
        size = attention.head_dim
        query, key, value = [project(x).view(rows, -1, 1, size) for project in self._projections]
        if self._head_norms:
            query, key = map(_normed, self._head_norms, (query, key))
        both, heads, groups = torch.cat([query, key], 1), query.shape[1], key.shape[1]
        query, key = (
            both.roll(size // 2, 3).mul_(sin).addcmul_(both, cos).split_with_sizes((heads, groups), 1)
        )
        keys, values = cache.update(key, value, attention.layer_idx)
        # The heads that share their keys stand as the tokens of one head.
        mixed = functional.scaled_dot_product_attention(
            query.view(rows, groups, -1, size), keys, values, mask, scale=attention.scaling
        )
        y: Tensor = self._output(mixed.reshape(rows, 1, -1))
        return y


def _normed(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

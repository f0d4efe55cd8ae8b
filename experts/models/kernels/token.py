"""One token through a Llama-like layer, in under half of the torch calls that transformers makes.

The weights push all else out of the processor's caches, so a call costs several times what it usually does.
Shapes: D features; H heads of size E share G heads of keys and values; a token chooses K experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from experts.models.kernels.linear import Matrices, by_own_kernel
from experts.models.kernels.stacks import StackForward

# By name, since a trial would miss what only some inputs show, such as a cap.
_FAMILIES = ("Granite", "GraniteMoe", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
LAYERS = frozenset(f"{family}DecoderLayer" for family in _FAMILIES)

Rotation = tuple[Tensor, Tensor]


def rotation_of(cos: Tensor, sin: Tensor) -> Rotation:
    """[rows, 1, 1, E], from transformers' tables. The sine has the sign that each feature's partner takes."""
    first, second = sin.chunk(2, -1)
    return cos.unsqueeze(1), torch.cat([-first, second], -1).unsqueeze(1)


class TokenForward:
    """For one of `LAYERS`, on a token that attends to all before it."""

    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self._norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._projections = [_projection(attention._modules[f"{name}_proj"]) for name in "qkv"]
        self._output = _projection(attention.o_proj)
        self._size, self._scale, self._index = attention.head_dim, attention.scaling, attention.layer_idx
        self._heads, self._groups = (
            len(one.weight) // self._size for one in (attention.q_proj, attention.k_proj)
        )
        self._head_norms = [
            attention._modules[name] for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._multiplier: float | None = getattr(layer, "residual_multiplier", None)
        mlp = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        self._mlp = _mixture(mlp) if hasattr(mlp, "experts") else _dense(mlp)

    def __call__(self, hidden: Tensor, rotation: Rotation, cache: Any) -> Tensor:
        """[1, 1, D] to [1, 1, D]."""
        return by_own_kernel(self._run, hidden.view(-1), rotation, cache).view(1, 1, -1)

    def _run(self, x: Tensor, rotation: Rotation, cache: Any) -> Tensor:
        x = self._plus(x, self._attend(self._norms[0](x), rotation, cache))
        return self._plus(x, self._mlp(self._norms[1](x)))

    def _plus(self, x: Tensor, y: Tensor) -> Tensor:
        return (y if self._multiplier is None else y.mul_(self._multiplier)).add_(x)

    def _attend(self, x: Tensor, rotation: Rotation, cache: Any) -> Tensor:
        size, heads, groups, (cos, sin) = self._size, self._heads, self._groups, rotation
        query, key, value = [project(x) for project in self._projections]
        if self._head_norms:
            query, key = (
                norm(one.view(-1, size)) for norm, one in zip(self._head_norms, (query, key), strict=True)
            )
        both = torch.cat([query, key]).view(1, -1, 1, size)
        query, key = (
            both.roll(size // 2, 3).mul_(sin).add_(both.mul_(cos)).split_with_sizes((heads, groups), 1)
        )
        keys, values = cache.update(key, value.view(1, groups, 1, size), self._index)
        # The heads that share their keys stand as the tokens of one head.
        mixed = functional.scaled_dot_product_attention(
            query.view(1, groups, -1, size), keys, values, scale=self._scale
        )
        return self._output(mixed.reshape(-1))


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon, width = module.weight.detach(), module.variance_epsilon, len(module.weight)

    def norm(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        return x.mul((length * length / width + epsilon) ** -0.5).mul_(weight)

    return norm


def _projection(module: Any) -> Callable[[Tensor], Tensor]:
    """Of a vector."""
    matrices, bias = Matrices(module.weight), getattr(module, "bias", None)
    (kernel,) = matrices.row
    product = kernel if len(matrices.shape) == 1 else lambda x: kernel(x.view(1, -1)).view(-1)
    return product if bias is None else lambda x: product(x).add_(bias)


def _dense(mlp: Any) -> Callable[[Tensor], Tensor]:
    gate, up, down = map(_projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    activation = mlp.act_fn.forward
    return lambda x: down(activation(gate(x)).mul_(up(x)))


def _mixture(mlp: Any) -> Callable[[Tensor], Tensor]:
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    score, count, experts = _projection(router), router.top_k, StackForward(mlp.experts)
    among_chosen = getattr(router, "norm_topk_prob", True)

    def mix(x: Tensor) -> Tensor:
        best, chosen = (scores := score(x)).topk(count)
        gates = best.softmax(0) if among_chosen else scores.softmax(0)[chosen]
        return experts.of_token(x, chosen.tolist()).mul_(gates.unsqueeze(1)).sum(0)

    return mix

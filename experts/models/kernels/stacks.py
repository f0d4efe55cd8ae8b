"""Runs a stack of experts under transformers' experts interface, and touches only those that were chosen.

Shapes: T tokens of D features choose K experts each.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from experts.models.kernels.linear import Matrices, by_own_kernel

_TOLERANCE = 0.04  # of a result's norm. Rounding to 16 bits makes under a quarter of it


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= _TOLERANCE * theirs.float().norm())


class StackForward:
    """Stands for the `forward` of a stack. While an adapter has swapped a weight, that runs instead."""

    def __init__(self, stack: Any) -> None:
        stack = copy.copy(stack)  # it will hold this, and a cycle would keep its weights
        self._stack, self._gate = stack, stack._apply_gate if stack.has_gate else stack.act_fn
        self._names = ("gate_up_proj" if stack.has_gate else "up_proj", "down_proj")
        self._weights = [stack._parameters[name] for name in self._names]
        self._up, self._down = (Matrices(one.mT if stack.is_transposed else one) for one in self._weights)
        self._up_bias, self._down_bias = (stack._parameters.get(f"{name}_bias") for name in self._names)

    @classmethod
    def of(cls, module: Any) -> "StackForward | None":
        """None unless it is a stack that transformers would run by grouped products, with our numbers."""
        if (
            "is_concatenated" not in vars(module)
            or module.has_post_expert_norm
            or module.config._experts_implementation not in ("auto", "grouped_mm")
            or any(weight.dtype is not torch.bfloat16 for weight in module.parameters())
        ):
            return None
        own, drawn = cls(module), torch.Generator().manual_seed(0)
        x = torch.randn(2, module.down_proj.shape[1 + module.is_transposed], generator=drawn).bfloat16()
        chosen, gates = torch.tensor([[module.num_experts - 1, 0]] * 2), x[:, :2].sigmoid()
        theirs = module.forward(x, chosen, gates)
        ours = [own(x[:tokens], chosen[:tokens], gates[:tokens]) for tokens in (1, 2)]
        return own if all(agree(one, theirs[: len(one)]) for one in ours) else None

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, stack, (up, down) = hidden_states, self._stack, self._names
        if (
            stack._parameters[up] is not self._weights[0]
            or stack._parameters[down] is not self._weights[1]
            or x.dtype is not torch.bfloat16
            or not len(x)
        ):
            return type(stack).forward(stack, x, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        if len(x) == 1:
            rows = by_own_kernel(self.of_token, x.clone(), top_k_index.flatten().tolist())[None]
        else:
            rows = self._of_tokens(x, top_k_index)
        return (rows * top_k_weights.reshape(len(x), -1, 1)).sum(1).to(x.dtype)

    def of_token(self, x: Tensor, chosen: list[int]) -> Tensor:
        """[K, D]: what each chosen expert makes of `x`, which is dense and aligned. For `by_own_kernel`."""
        count, up, down = len(chosen), self._up.row, self._down.row
        x = x.view(self._up.shape)
        inner = torch.cat([up[expert](x) for expert in chosen]).view(count, -1)
        inner = self._gate(inner if self._up_bias is None else inner + self._up_bias[chosen])
        each = inner.contiguous().view(count, *self._down.shape).unbind()
        rows = torch.cat([down[expert](own) for expert, own in zip(chosen, each, strict=True)]).view(
            count, -1
        )
        return rows if self._down_bias is None else rows + self._down_bias[chosen]

    def _of_tokens(self, x: Tensor, chosen: Tensor) -> Tensor:
        """[T, K, D]."""
        experts, order = chosen.flatten().sort(stable=True)
        pieces = x.index_select(0, order // chosen.shape[-1]).split(experts.bincount().tolist())
        rows = torch.cat([self._run(own, expert) for expert, own in enumerate(pieces) if own.shape[0]])
        return rows.index_select(0, order.argsort()).view(len(x), chosen.shape[-1], -1)

    def _run(self, x: Tensor, expert: int) -> Tensor:
        inner = self._up.times(self._up.padded(x), expert)
        inner = self._gate(inner if self._up_bias is None else inner + self._up_bias[expert])
        y = self._down.times(inner, expert)[: x.shape[0]]
        return y if self._down_bias is None else y + self._down_bias[expert]

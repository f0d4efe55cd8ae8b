"""Runs a stack of experts under transformers' experts interface, and touches only those that were chosen.

Shapes: T tokens of D features choose K experts each.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from experts.models.kernels.linear import linear
from experts.models.kernels.matrices import Addresses, Matrices
from experts.packed.products import cpu_has

_TOLERANCE = 0.04  # of a result's norm. Rounding to 16 bits makes under a quarter of it
_TILE_ROWS = 16  # oneDNN is fastest on multiples of this, and compiles a kernel for each size
_TURNS = cpu_has("avx512_f") and not cpu_has("amx_bf16")  # where `_turned` is known to be faster


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= _TOLERANCE * theirs.float().norm())


class StackForward:
    """Stands for the `forward` of a stack. While an adapter has swapped a weight, that runs instead."""

    def __init__(self, stack: Any) -> None:
        stack = copy.copy(stack)  # it will hold this, and a cycle would keep its weights
        self._stack, self._gate = stack, stack._apply_gate if stack.has_gate else stack.act_fn
        names = ("gate_up_proj" if stack.has_gate else "up_proj", "down_proj")
        self._biases = [stack._parameters.get(f"{name}_bias") for name in names]
        self._addresses, weights = Addresses(stack), [stack._parameters[name].detach() for name in names]
        weights = [one.mT for one in weights] if stack.is_transposed else weights
        self._each = [one.unbind() for one in weights]
        self._up, self._down = (
            Matrices.of([one], [bias]) for one, bias in zip(weights, self._biases, strict=True)
        )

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
        x, stack = hidden_states, self._stack
        if x.dtype is not torch.bfloat16 or not len(x) or not self._addresses.hold():
            return type(stack).forward(stack, x, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.bincount(minlength=stack.num_experts).tolist()
        sources = order // top_k_index.shape[-1]
        if self._up and self._down and len(order) <= self._up.max_rows * (len(counts) - counts.count(0)):
            threads = torch.get_num_threads()
            inner = self._gate(self._up.times(x.float().index_select(0, sources), counts, threads))
            rows = self._down.times(inner, counts, threads)
        else:
            pieces = x.index_select(0, sources).split(counts)
            rows = torch.cat([self._run(own, expert) for expert, own in enumerate(pieces) if own.shape[0]])
        rows = rows.index_select(0, order.argsort()).view(len(x), top_k_index.shape[-1], -1)
        return (rows * top_k_weights.reshape(len(x), -1, 1)).sum(1).to(x.dtype)

    def _run(self, x: Tensor, expert: int) -> Tensor:
        (up, down), (up_bias, down_bias), rows = self._each, self._biases, len(x)
        turns = _TURNS and type(up[expert]) is Tensor and up[expert].is_contiguous() and 2 * rows > _TILE_ROWS
        times = _turned if turns else linear
        inner = times(functional.pad(x, (0, 0, 0, -rows % _TILE_ROWS)) if turns else x, up[expert])
        y = times(self._gate(inner if up_bias is None else inner + up_bias[expert]), down[expert])[:rows]
        return y if down_bias is None else y + down_bias[expert]


def _turned(x: Tensor, weight: Tensor) -> Tensor:
    """So oneDNN rearranges the rows, and not the weight."""
    return weight.mm(x.T).T

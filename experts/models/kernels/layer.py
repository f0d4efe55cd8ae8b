"""A block's layer as sessions run it. The hosted module stays as it is, and so does its identity."""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from experts.models.kernels.linear import Linear
from experts.models.kernels.stacks import StackForward, agree
from experts.models.kernels.token import LAYERS, TokenForward, rotation_of

_TRIAL_TOKENS = 5


class SessionLayer:
    """Shares the layer's weights and hooks. Make and call it without gradients, in eval mode."""

    def __init__(self, layer: nn.Module, width: int) -> None:
        self._layer, self._twin, modules = layer, _twin(layer), list(layer.modules())
        self._unpatched = [vars(one) for one in modules if not _is_rotary(one)]
        self._hooks = [hooks for one in modules for hooks in (one._forward_pre_hooks, one._forward_hooks)]
        self._token: TokenForward | None = None
        if type(layer).__name__ in LAYERS and not any(self._hooks):
            with suppress(Exception):  # another release of transformers may have changed anything
                self._token = token if self._agrees(token := TokenForward(layer), width) else None

    def __call__(self, shared: dict[Any, Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`shared` is the step's. An adapter comes as hooks, or as a module's own `forward`."""
        if torch.is_autocast_enabled("cpu") or any("forward" in own for own in self._unpatched):
            return self._layer(x, *args, **kwargs)
        if (
            not self._token
            or x.numel() != x.shape[2]
            or kwargs["attention_mask"] is not None
            or any(self._hooks)
        ):
            return self._twin(x, *args, **kwargs)
        tables = kwargs["position_embeddings"]  # the step keeps them, so their id stays theirs
        if (rotation := shared.get(key := ("rotation", id(tables)))) is None:
            rotation = shared[key] = rotation_of(*tables)
        return self._token(x.contiguous(), rotation, kwargs["cache"])

    def _agrees(self, token: TokenForward, width: int) -> bool:
        """In what it adds to most tokens: rounding alone may change one's experts."""
        attention: Any = self._layer.self_attn
        drawn, own, other = (
            torch.Generator().manual_seed(0),
            transformers.DynamicCache(),
            transformers.DynamicCache(),
        )
        agreed = 0
        # So small that the residual's rounding hides nothing.
        for x in torch.randn(_TRIAL_TOKENS, 1, 1, width, generator=drawn).mul(0.01).bfloat16():
            angles = torch.randn(1, 1, attention.head_dim // 2, generator=drawn).repeat(1, 1, 2)
            tables = angles.cos().bfloat16(), angles.sin().bfloat16()
            theirs = self._twin(x, attention_mask=None, position_embeddings=tables, cache=other)
            agreed += agree(token(x, rotation_of(*tables), own) - x, theirs - x)
        return 2 * agreed > _TRIAL_TOKENS


def _is_rotary(module: nn.Module) -> bool:
    """Only such a one has a `forward` of its own for good."""
    return hasattr(module, "rope_type")


def _twin(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    twin._modules = {name: None if one is None else _twin(one) for name, one in module._modules.items()}
    twin.training = False
    if not _is_rotary(module):
        vars(twin).pop("forward", None)
    if type(twin) is nn.Linear:
        twin.__class__ = Linear
    with suppress(Exception):  # a stack may have weights or arguments of its own
        if forward := StackForward.of(twin):
            vars(twin)["forward"] = forward
    return twin

"""A block's layer as sessions run it. The hosted module stays as it is, and so does its identity."""

import copy
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn

from experts.models.kernels.linear import StepLinear, prepare_for
from experts.models.kernels.rows import Rotation, RowsForward, rotation_of
from experts.models.kernels.stacks import StackForward, agree
from experts.models.kernels.token import LAYERS, TokenForward

T = TypeVar("T")

_TRIAL_TOKENS = 5


class SessionLayer:
    """Shares the layer's weights and hooks. Make and call it without gradients, in eval mode."""

    def __init__(self, layer: nn.Module, width: int, dtype: torch.dtype) -> None:
        self._layer, self._twin, modules = layer, _twin(layer), list(layer.modules())
        self._unpatched = [vars(one) for one in modules if not _is_rotary(one)]
        self._hooks = [hooks for one in modules for hooks in (one._forward_pre_hooks, one._forward_hooks)]
        self._token: TokenForward | None = None
        self._rows: RowsForward | None = None
        if type(layer).__name__ not in LAYERS or any(self._hooks):
            return
        # Another release of transformers may have changed anything.
        with suppress(Exception):
            rows = RowsForward(self._twin)
            if self._agrees(
                lambda x, tables, cache: rows(x, rotation_of(*tables), None, cache), 2, width, dtype
            ):
                self._rows = rows
        if dtype is torch.bfloat16:
            with suppress(Exception):
                token, lengths = TokenForward(layer), itertools.count(1)
                keys, values = torch.zeros(2, _TRIAL_TOKENS, *token.entry, dtype=dtype)
                if self._agrees(
                    lambda x, tables, _: token(x, _stacked(*tables), keys, values, range(next(lengths))),
                    1,
                    width,
                    dtype,
                ):
                    self._token = token

    @property
    def is_compiled(self) -> bool:
        return self._token is not None

    def __call__(self, shared: dict[Any, Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`shared` is the step's. An adapter comes as hooks, or as a module's own `forward`."""
        rows, tokens, _ = x.shape
        if (
            (rows == 1 and x.dtype is torch.float32)  # little would be gained for losing transformers' bits
            or torch.is_autocast_enabled("cpu")
            or any(map(dict.__contains__, self._unpatched, itertools.repeat("forward")))
        ):
            return self._layer(x, *args, **kwargs)
        if tokens == 1 and (self._token or self._rows) and not any(self._hooks):
            mask, tables, cache = kwargs["attention_mask"], kwargs["position_embeddings"], kwargs["cache"]
            if (token := self._token) and rows == 1 and mask is None and token.addresses.hold():
                keys, values, slots = cache.in_place(token.index, token.entry, x)
                if keys.dtype is values.dtype is x.dtype:  # or an earlier step was autocast
                    return token(x.contiguous(), _once(shared, _stacked, tables), keys, values, slots)
            if self._rows:
                return self._rows(x, _once(shared, rotation_of, tables), mask, cache)
        return self._twin(x, *args, **kwargs)

    def _agrees(
        self, short: Callable[[Tensor, Rotation, Any], Tensor], rows: int, width: int, dtype: torch.dtype
    ) -> bool:
        """In what it adds to most tokens: rounding alone may change one's experts."""
        attention: Any = self._layer.self_attn
        drawn, own, other = (
            torch.Generator().manual_seed(0),
            transformers.DynamicCache(),
            transformers.DynamicCache(),
        )
        agreed = 0
        # So small that the residual's rounding hides nothing.
        for x in torch.randn(_TRIAL_TOKENS, rows, 1, width, generator=drawn).mul(0.01).to(dtype):
            angles = torch.randn(rows, 1, attention.head_dim // 2, generator=drawn).repeat(1, 1, 2)
            tables = angles.cos().to(dtype), angles.sin().to(dtype)
            theirs = self._twin(x, attention_mask=None, position_embeddings=tables, cache=other)
            agreed += agree(short(x, tables, own) - x, theirs - x)
        return 2 * agreed > _TRIAL_TOKENS


def _once(shared: dict[Any, Any], convert: Callable[[Tensor, Tensor], T], tables: Rotation) -> T:
    """For each step. That keeps its tables, so their id stays theirs."""
    if (key := (convert, id(tables))) not in shared:
        shared[key] = convert(*tables)
    converted: T = shared[key]
    return converted


def _stacked(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos, sin]).float()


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
        twin.__class__ = StepLinear
        prepare_for(twin.weight)
    with suppress(Exception):  # a stack may have weights or arguments of its own
        if forward := StackForward.of(twin):
            vars(twin)["forward"] = forward
    return twin

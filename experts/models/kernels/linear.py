"""Picks the kernel for a product by its rows.

The choice goes by shapes and never by a timing, so like processors give the same bits.
Shapes: a matrix takes C features to R, and a stack has E of them.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from experts import cores
from experts.packed import PackedWeight
from experts.packed.layouts import Plain
from experts.packed.products import project

T = TypeVar("T")

_NARROW_ROWS = 2  # up to here, reading a weight once for each row is faster than widening it
_TILE_ROWS = 16  # oneDNN is fastest on multiples of this, and compiles a kernel for each size
_FEW_ROWS = 64  # in float32: up to here, MKL is faster with the weight on the left
_MKL_ROWS = 8  # and then it takes longer for 11 or 15 rows than for the next multiple of this
_HAS_MKL = torch.backends.mkl.is_available()

_features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases do not say
# Here torch has only its own kernel for bfloat16, which takes one row at a time.
_LACKS_ONEDNN = bool(_features.get("avx2")) and not (
    _features.get("avx512_f") or _features.get("avx_ne_convert")
)
# With AMX, attention in another thread would fail without it.
_CAN_AVOID_ONEDNN = bool(_features.get("avx512_f")) and not _features.get("amx_bf16")
_HAS_OWN_KERNEL = _LACKS_ONEDNN or _CAN_AVOID_ONEDNN
_switch = threading.RLock()  # torch has one for the whole process
_is_switched = False  # by us, right now


def by_own_kernel(run: Callable[..., T], *args: Any) -> T:
    """Meanwhile, products in bfloat16 take torch's own kernel. Other threads' calls of `linear` wait.

    oneDNN spends longer on rearranging a weight than that kernel does on one row's product.
    """
    global _is_switched
    if not _CAN_AVOID_ONEDNN:
        return run(*args)
    with _switch:
        if not torch.backends.mkldnn.enabled or torch.backends.flags_frozen():
            return run(*args)
        try:
            _is_switched = True
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            result = run(*args)
            _switch_back()
        except BaseException:  # not `finally` or a context manager, which Ctrl-C could itself cut short
            _switch_back()
            raise
        return result


def _switch_back() -> None:
    global _is_switched
    if _is_switched:
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
        _is_switched = False


def _after_fork() -> None:
    """The thread that was in a product is not in the child."""
    global _switch
    _switch = threading.RLock()
    _switch_back()


os.register_at_fork(after_in_child=_after_fork)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, and in bfloat16 without gradients up to seven times as fast."""
    if (
        not (_HAS_OWN_KERNEL and x.dtype is torch.bfloat16 and x.is_cpu)
        or torch.is_grad_enabled()
        or torch.compiler.is_compiling()  # which cannot trace a lock
    ):
        return functional.linear(x, weight, bias)
    if _LACKS_ONEDNN:
        if not _pays_to_widen(x, weight):
            return functional.linear(x, weight, bias)
        y = project(x.reshape(-1, x.shape[-1]), Plain(), (weight,)).view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    if x.numel() == x.shape[-1] and (type(weight) is PackedWeight or weight.stride(-1) == 1):
        return by_own_kernel(functional.linear, x, weight, bias)
    with _switch:
        return functional.linear(x, weight, bias)


def _pays_to_widen(x: Tensor, weight: Tensor) -> bool:
    """Not for what `functional.linear` refuses, or casts."""
    return (
        x.numel() > _NARROW_ROWS * x.shape[-1]
        and type(weight) in (Tensor, nn.Parameter)
        and (weight.dtype, weight.shape[1:]) == (x.dtype, x.shape[-1:])
        and not torch.is_autocast_enabled("cpu")
    )


def linears(
    xs: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None], servers: int = 1
) -> list[Tensor]:
    """`linear` of each, for like weights, while so many `servers` on this host do the same.

    torch's own kernel gives each output to one thread, so their number changes no bit.
    """
    x, weight = xs[0], weights[0]
    if (
        not (_HAS_OWN_KERNEL and x.dtype is torch.bfloat16 and x.is_cpu)
        or torch.is_grad_enabled()
        or any(one.numel() > one.shape[-1] for one in xs)
        or not (type(weight) is PackedWeight or weight.stride(-1) == 1)
    ):
        return list(map(linear, xs, weights, biases))
    with cores.divided(servers):
        return by_own_kernel(list, map(functional.linear, xs, weights, biases))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class StepLinear(Linear):
    """For a session's steps alone, since with several rows it also rounds otherwise in float32."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _pays_to_turn(input, weight):
            return linear(input, weight, bias)
        x = input.reshape(-1, input.shape[-1])
        rows = len(x)
        if spare := -rows % _MKL_ROWS if 2 * rows > _MKL_ROWS else 0:
            x = functional.pad(x, (0, 0, 0, spare))
        y = weight.mm(x.T).T
        y = (y[:rows] if spare else y).contiguous().view(*input.shape[:-1], -1)
        return y if bias is None else y.add_(bias)


def _pays_to_turn(x: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_MKL
        and x.dtype is weight.dtype is torch.float32
        and x.is_cpu
        and x.ndim > 1
        and x.shape[0] > 1
        and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]
        and type(weight) in (Tensor, nn.Parameter)
        and not torch.is_autocast_enabled("cpu")
    )


def use_kernels(model: nn.Module) -> None:
    """For a client's own layers. It would change the identity of a hosted module."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Matrices:
    """A bfloat16 weight on the CPU, [R, C] or [E, R, C], cut up once. It follows changes made in place.

    Under `by_own_kernel`, `row[e]` multiplies one dense, aligned row, viewed as `shape`. It checks nothing.
    """

    def __init__(self, weight: Tensor) -> None:
        weight = weight.detach()
        self._each = weight.unbind() if weight.ndim == 3 else (weight,)
        self._is_plain = type(weight) is Tensor and weight.is_contiguous()
        self.shape: tuple[int, ...] = (1, -1)
        self.row: list[Callable[[Tensor], Tensor]]
        if isinstance(weight, PackedWeight) and weight.kernels:
            self.row = weight.kernels
        elif self._is_plain and _HAS_OWN_KERNEL:
            self.row, self.shape = [one.mv for one in self._each], (-1,)
        else:
            self.row = [partial(functional.linear, weight=one) for one in self._each]

    def times(self, x: Tensor, index: int) -> Tensor:
        """[N, C] to [N, R]."""
        if self._is_plain and _CAN_AVOID_ONEDNN and not x.shape[0] % _TILE_ROWS:
            return self._each[index].mm(x.T).T  # so oneDNN rearranges the rows, and not the weight
        return linear(x, self._each[index])

    def padded(self, x: Tensor) -> Tensor:
        """With more rows, if that makes `times` faster."""
        rows = x.shape[0]
        pays = self._is_plain and _CAN_AVOID_ONEDNN and 2 * rows > _TILE_ROWS
        return functional.pad(x, (0, 0, 0, -rows % _TILE_ROWS)) if pays else x

"""Picks the kernel for a product by its rows.

The choice goes by shapes and never by a timing, so like processors give the same bits.
Shapes: a matrix takes C features to R, and a stack has E of them.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from experts import cores
from experts.packed import PackedWeight

_TILE_ROWS = 16  # oneDNN is fastest on multiples of this, and compiles a kernel for each size

_features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases do not say
# Without AVX-512, oneDNN is not used anyway. With AMX, attention in another thread would fail without it.
_CAN_AVOID_ONEDNN = bool(_features.get("avx512_f")) and not _features.get("amx_bf16")
_switch = threading.RLock()  # torch has one for the whole process


class FewRows:
    """Within it, products in bfloat16 take torch's own kernel. Other threads' calls of `linear` wait.

    oneDNN spends longer on rearranging a weight than that kernel does on one row's product.
    """

    def __enter__(self) -> None:
        _switch.acquire()
        self._was_on = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = self._was_on and not _CAN_AVOID_ONEDNN  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        torch.backends.mkldnn.enabled = self._was_on
        _switch.release()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, which for one bfloat16 row without gradients takes up to half as long."""
    if not (_CAN_AVOID_ONEDNN and x.dtype is torch.bfloat16 and x.is_cpu) or torch.is_grad_enabled():
        return functional.linear(x, weight, bias)
    is_one = x.numel() == x.shape[-1] and (type(weight) is PackedWeight or weight.stride(-1) == 1)
    with FewRows() if is_one else _switch:
        return functional.linear(x, weight, bias)


def linears(
    xs: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None], servers: int = 1
) -> list[Tensor]:
    """`linear` of each, for like weights, while so many `servers` on this host do the same.

    torch's own kernel gives each output to one thread, so their number changes no bit.
    """
    x, weight = xs[0], weights[0]
    if (
        not (_CAN_AVOID_ONEDNN and x.dtype is torch.bfloat16 and x.is_cpu)
        or torch.is_grad_enabled()
        or any(one.numel() > one.shape[-1] for one in xs)
        or not (type(weight) is PackedWeight or weight.stride(-1) == 1)
    ):
        return list(map(linear, xs, weights, biases))
    with FewRows(), cores.divided(servers):
        return list(map(functional.linear, xs, weights, biases))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_kernels(model: nn.Module) -> None:
    """For a client's own layers. It would change the identity of a hosted module."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Matrices:
    """A bfloat16 weight on the CPU, [R, C] or [E, R, C], cut up once. It follows changes made in place.

    Within `FewRows`, `row[e]` multiplies one dense, aligned row that is viewed as `shape`. It checks nothing.
    """

    def __init__(self, weight: Tensor) -> None:
        weight = weight.detach()
        self._each = weight.unbind() if weight.ndim == 3 else (weight,)
        self._is_plain = type(weight) is Tensor and weight.is_contiguous()
        self.shape: tuple[int, ...] = (1, -1)
        self.row: list[Callable[[Tensor], Tensor]]
        if isinstance(weight, PackedWeight) and weight.kernels:
            self.row = weight.kernels
        elif self._is_plain and _CAN_AVOID_ONEDNN:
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

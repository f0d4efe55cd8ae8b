"""Picks the kernel for a product by its rows.

The choice goes by shapes and never by a timing, so like hosts give the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from experts import limits
from experts.models.kernels import compiled
from experts.models.kernels.matrices import Matrices
from experts.packed.layouts import Plain
from experts.packed.products import cpu_has, project

_NARROW_ROWS = 2  # up to here, reading a weight once for each row is faster than widening it
_FEW_ROWS = 64  # in float32: up to here, MKL is faster with the weight on the left
_MKL_ROWS = 8  # and then it takes longer for 11 or 15 rows than for the next multiple of this
_HAS_MKL = torch.backends.mkl.is_available()

# Here torch has only its own kernel for bfloat16, which takes one row at a time.
_LACKS_ONEDNN = cpu_has("avx2") and not cpu_has("avx512_f", "avx_ne_convert")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, and in bfloat16 without gradients several times as fast."""
    if not _may_take_kernels(x):
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if (y := _compiled(rows, [len(rows)], [weight], [bias], torch.get_num_threads())) is not None:
        return y.view(*x.shape[:-1], -1)
    if not (_LACKS_ONEDNN and _pays_to_widen(x, weight)):
        return functional.linear(x, weight, bias)
    y = project(rows, Plain(), (weight,)).view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def linears(
    x: Tensor,
    counts: Sequence[int],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    servers: int = 1,
) -> Tensor:
    """`linear` by each of like weights, of its count of the rows.

    So many `servers` on this host are at work at once, and the kernels take one's part of the cores.
    """
    if x.ndim == 2 and _may_take_kernels(x):
        threads = torch.get_num_threads()
        threads = threads if servers < 2 else max(1, min(threads, limits.CORES // servers))
        if (y := _compiled(x, counts, weights, biases, threads)) is not None:
            return y
    if len(weights) == 1:
        return linear(x, weights[0], biases[0])
    return torch.cat(list(map(linear, x.split_with_sizes(list(counts)), weights, biases)))


def _may_take_kernels(x: Tensor) -> bool:
    """A trace would not see them, and autocast may ask for another dtype."""
    return (
        x.dtype is torch.bfloat16
        and x.is_cpu
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and type(x) is Tensor
        and x.ndim > 0
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def _compiled(
    x: Tensor, counts: Sequence[int], weights: Sequence[Tensor], biases: Sequence[Tensor | None], threads: int
) -> Tensor | None:
    """None also for what `functional.linear` would refuse."""
    matrices = Matrices.of(weights, biases)
    if (
        matrices
        and (matrices.count, matrices.columns) == (len(counts), x.shape[1])
        and max(counts) <= matrices.max_rows
    ):
        return matrices.times(x, counts, threads).bfloat16()
    return None


def _pays_to_widen(x: Tensor, weight: Tensor) -> bool:
    """Not for what `functional.linear` refuses."""
    return (
        x.numel() > _NARROW_ROWS * x.shape[-1]
        and type(weight) in (Tensor, nn.Parameter)
        and (weight.dtype, weight.shape[1:]) == (x.dtype, x.shape[-1:])
    )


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
            prepare_for(module.weight)


def prepare_for(weight: Tensor) -> None:
    """Compiles now, so that no call waits for it. Beside a GPU, a weight is probably on its way there."""
    if weight.dtype is torch.bfloat16 and weight.is_cpu and not torch.cuda.device_count():
        compiled.library()

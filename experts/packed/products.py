"""Multiplies by one packed matrix: with a kernel, or else by unpacking a few of its rows at a time."""

import functools
from collections.abc import Iterator

import torch

from experts.packed.layouts import TILE_ROWS, Kernel, Layout, Parts

# Values that are unpacked at a time. On a CPU they stay in its cache; a GPU needs more to hide its launches.
_CPU_VALUES, _GPU_VALUES = 1 << 19, 1 << 25


def pieces(parts: Parts, columns: int) -> Iterator[tuple[slice, Parts]]:
    values = _CPU_VALUES if parts[0].is_cpu else _GPU_VALUES
    step = max(1, values // (max(1, columns) * TILE_ROWS)) * TILE_ROWS
    for start in range(0, len(parts[0]), step):
        rows = slice(start, start + step)
        yield rows, tuple(part[rows] for part in parts)


def project(x: torch.Tensor, layout: Layout, parts: Parts) -> torch.Tensor:
    """`x @ matrix.T`, for a two-dimensional `x`."""
    if (
        x.is_cpu
        and x.dtype is torch.bfloat16
        and suits_kernel(x, layout)
        and (kernel := layout.kernel(parts))
    ):
        return by_kernel(x, kernel)
    wide, result = x.to(_working_dtype(x)), x.new_empty(len(x), len(parts[0]))
    for rows, piece in pieces(parts, x.shape[1]):
        matrix = layout.unpack(piece, wide.dtype).to(wide.dtype)
        # On the left, each thread reads the rows that it has just unpacked: twice as fast on two cores.
        leads = x.is_cpu and wide.dtype is torch.float32 and matrix.is_contiguous()
        result[:, rows] = (matrix @ wide.T).T if leads else wide @ matrix.T
    return result


def suits_kernel(x: torch.Tensor, layout: Layout) -> bool:
    """Without instructions for bfloat16 the kernels are slower, and unpacking pays from half the rows."""
    return 0 < x.shape[0] * (1 if has_bfloat16() else 2) <= layout.kernel_rows


def by_kernel(x: torch.Tensor, kernel: Kernel) -> torch.Tensor:
    if x.data_ptr() % 64 or not x.is_contiguous():  # the kernels crash on unaligned inputs
        x = x.clone(memory_format=torch.contiguous_format)
    return kernel(x)


def project_back(x: torch.Tensor, layout: Layout, parts: Parts, columns: int) -> torch.Tensor:
    """`x @ matrix`, which an input's gradient needs."""
    wide = x.to(_working_dtype(x))
    total = x.new_zeros(len(x), columns, dtype=torch.promote_types(x.dtype, torch.float32))
    for rows, piece in pieces(parts, columns):
        total += wide[:, rows] @ layout.unpack(piece, wide.dtype).to(wide.dtype)
    return total.to(x.dtype)


def _working_dtype(x: torch.Tensor) -> torch.dtype:
    """A processor without instructions for 16 bits multiplies float32 several times faster."""
    native = not x.is_cpu or (x.dtype is torch.bfloat16 and has_bfloat16())
    return x.dtype if native else torch.promote_types(x.dtype, torch.float32)


@functools.cache
def cpu_has(*features: str) -> bool:
    """Any of them."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases do not say
    return any(map(found.get, features))


def has_bfloat16() -> bool:
    return cpu_has("avx512_bf16", "amx_bf16")

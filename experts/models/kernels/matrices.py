"""Shows weights to the compiled kernels, which read them in place and check nothing.

Shapes: a matrix takes C features to R, and a stack has E of them.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from experts.models.kernels import compiled
from experts.packed import PackedWeight
from experts.packed.layouts import AffineInt4, Int8, Parts
from experts.packed.products import has_bfloat16

_BFLOAT16, _INT8, _INT4 = range(3)  # as in products.h
# The most rows for one matrix, by layout. Beyond them, torch's product repays unpacking or rearranging it.
_MAX_ROWS = (8, 32, 48) if has_bfloat16() else (256, 256, 256)


class _Form(NamedTuple):
    """How a `Matrix` of products.h begins."""

    layout: int
    rows: int
    columns: int
    group: int = 0
    tile: int = 0


class Matrices:
    """Those of some weights, [R, C] or [E, R, C], in turn. It follows changes that are made in place.

    Whoever keeps it must watch the weights' `Addresses`.
    """

    def __init__(self, form: _Form, table: "array[int]", count: int, sources: Sequence[Tensor]) -> None:
        self.rows, self.columns, self.count, self.max_rows = (
            form.rows,
            form.columns,
            count,
            _MAX_ROWS[form.layout],
        )
        self._table, self._sources = table, sources
        self.address = table.buffer_info()[0]

    @classmethod
    def of(cls, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> "Matrices | None":
        """None unless they are alike, and there is a kernel for them."""
        table, forms, total = array("q"), set[_Form](), 0
        for weight, bias in zip(weights, biases, strict=True):
            if not (found := _form_of(weight)):
                return None
            form, (values, *scales) = found
            if bias is not None and not (is_plain(bias) and bias.shape == values.shape[:-1]):
                return None
            count, parts = math.prod(values.shape[:-2]), (values, scales[0] if scales else None, bias)
            places = [(0, 0) if one is None else (one.data_ptr(), one.nbytes // count) for one in parts]
            for index in range(count):
                table.extend([*form, *[first + index * step for first, step in places]])
            forms.add(form)
            total += count
        if len(forms) != 1 or not compiled.library():
            return None
        return cls(forms.pop(), table, total, [*weights, *(bias for bias in biases if bias is not None)])

    def times(self, x: Tensor, counts: Sequence[int], threads: int) -> Tensor:
        """[N, C] to [N, R] in float32. Each matrix takes its count of the rows, in turn."""
        if x.shape != (sum(counts), self.columns) or len(counts) != self.count or min(counts) < 0:
            raise ValueError(
                f"{self.count} matrices of {self.columns} columns cannot take {counts} rows of {x.shape}"
            )
        x = x.to("cpu", torch.float32).contiguous()
        y, each, kernels = x.new_empty(len(x), self.rows), array("q", counts), compiled.library()
        assert kernels
        if not kernels.multiply(
            self.address, each.buffer_info()[0], self.count, x.data_ptr(), y.data_ptr(), threads
        ):
            raise MemoryError
        return y


class Addresses:
    """Where a module's weights lay. `to` and `share_memory_` move them, and an assignment replaces them."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [
            (one._parameters, *item) for one in module.modules() for item in one._parameters.items()
        ]
        tensors = list(module.parameters())
        self._plain = [one for one in tensors if not isinstance(one, PackedWeight)]
        self._packed = [one for one in tensors if isinstance(one, PackedWeight)]
        self._kept = [one.detach() for one in tensors]  # or another could come to lie in their place
        self._addresses = self._read()

    def hold(self) -> bool:
        return all(own.get(name) is one for own, name, one in self._slots) and self._addresses == self._read()

    def _read(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._plain + [part for one in self._packed for part in one.parts]))


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.bfloat16
        and tensor.is_cpu
        and tensor.is_contiguous()
    )


def _form_of(weight: Tensor) -> tuple[_Form, Parts] | None:
    form: _Form | None = None
    parts = weight.parts if isinstance(weight, PackedWeight) else (weight,)
    if not (parts[0].ndim in (2, 3) and parts[0].numel() and parts[0].is_cpu and parts[0].is_contiguous()):
        return None
    rows, width = parts[0].shape[-2:]
    if not isinstance(weight, PackedWeight):
        form = _Form(_BFLOAT16, rows, width) if is_plain(weight) else None
    elif weight.transposed or weight.dtype is not torch.bfloat16:
        return None
    elif isinstance(layout := weight.packing, Int8) and is_plain(parts[1]):
        form = _Form(_INT8, rows, width)
    elif isinstance(layout, AffineInt4) and layout.tile and parts[1].mT.is_contiguous():
        form = _Form(_INT4, rows, 2 * width, layout.group, layout.tile)
    return (form, parts) if form and not form.columns % 8 else None

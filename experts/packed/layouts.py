"""How each format lays out a matrix, and how to get its values back.

A weight of shape [..., rows, columns] is stored as *parts* of shape [..., rows, any]. No row depends on
another, so rows and experts are picked, joined and reordered in the same way for every format.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

Parts = tuple[torch.Tensor, ...]
Kernel = Callable[[torch.Tensor], torch.Tensor]

TILE_ROWS = 64  # every layout may be cut at multiples of this
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1; a fourth bit is the sign


@dataclass(frozen=True)
class Layout:
    group: int  # columns that are stored together: a matrix may be cut at multiples of it

    kernel_rows: ClassVar[int] = 0  # the most rows for which `kernel` beats unpacking

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        """Of one matrix, in `dtype` or wider."""
        raise NotImplementedError

    def kernel(self, parts: Parts) -> Kernel | None:
        """`x @ matrix.T` for dense, aligned bfloat16 on the CPU. torch's kernels are slow in other dtypes."""
        return None

    def by_rows(self, parts: Parts) -> tuple["Layout", Parts]:
        """In the form in which rows stand alone, which is the same on every machine."""
        return self, parts

    def for_kernel(self, parts: Parts) -> tuple["Layout", Parts]:
        return self, parts


@dataclass(frozen=True)
class Plain(Layout):
    """The values themselves, for a processor that multiplies them faster once they are widened."""

    group: int = 1

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts[0].to(dtype)


@dataclass(frozen=True)
class Int8(Layout):
    """Codes, and a bfloat16 scale for each row."""

    group: int = 1
    kernel_rows = 48

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts[0].float().mul_(parts[1].float())

    def kernel(self, parts: Parts) -> Kernel | None:
        codes, scales = parts
        if codes.shape[1] % 32 or codes.data_ptr() % 32 or not codes.is_contiguous():
            return None  # the kernel loads whole, aligned vectors
        flat = scales.flatten()
        return lambda x: torch._weight_int8pack_mm(x, codes, flat)


@dataclass(frozen=True)
class Fp8(Layout):
    """E4M3 bytes, and for each group a float32 scale or a biased exponent. The last group may be short."""

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return _scale(parts[0].view(torch.float8_e4m3fn).float(), parts[1], self.group)


@dataclass(frozen=True)
class Mxfp4(Layout):
    """Two E2M1 values in a byte, the first in the low bits, and a biased exponent for each group."""

    group: int = 32

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        codes, exponents = parts
        pairs = _fp4_pairs(codes.device).index_select(0, codes.flatten().int())
        values = pairs.view(torch.float32).view(len(codes), -1)
        return _scale(values, exponents, self.group)


@dataclass(frozen=True)
class Int4(Layout):
    """compressed-tensors': two codes in a byte, a scale for each group, and perhaps the code of its zero."""

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        codes, scales, *zeros = parts
        values = _grouped(nibbles(codes).float(), 1, self.group)
        values.sub_(zeros[0].float()[..., None] if zeros else 8).mul_(scales.float()[..., None])
        return values.flatten(1).to(scales.dtype)  # its library rounds so

    def for_kernel(self, parts: Parts) -> tuple[Layout, Parts]:
        codes, scales, *zeros = parts
        if zeros or scales.dtype != torch.bfloat16:
            return self, parts
        return AffineInt4(self.group).for_kernel((codes, paired(scales, torch.zeros_like(scales))))


@dataclass(frozen=True)
class AffineInt4(Layout):
    """torch's: (code - 8) * scale + offset. A group's two bfloat16 numbers are held as one int32.

    With a `tile`, that many rows are interleaved as this processor's kernel wants them.
    """

    tile: int = 0
    kernel_rows = 96

    @property
    def name(self) -> str:
        return "int4"

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        codes, pairs = parts
        if self.tile:  # which is nearer to the transpose
            values = _grouped(_untile(codes, self.tile).float(), 0, self.group)
            scales, offsets = (half[:, None] for half in _halves(pairs.T))
            return values.mul_(scales).add_(offsets - 8 * scales).flatten(0, 1).T
        values = _grouped(nibbles(codes).float(), 1, self.group)
        scales, offsets = (half[..., None] for half in _halves(pairs))
        return values.mul_(scales).add_(offsets - 8 * scales).flatten(1)

    def kernel(self, parts: Parts) -> Kernel | None:
        if not self.tile or self.tile != _kernel_tile():
            return None
        codes, pairs, group = parts[0].contiguous(), parts[1], self.group
        numbers = pairs.T.contiguous().view(torch.bfloat16).view(-1, len(codes), 2)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, group, numbers)

    def by_rows(self, parts: Parts) -> tuple[Layout, Parts]:
        if not self.tile:
            return self, parts
        codes = torch.empty_like(parts[0], memory_format=torch.contiguous_format)
        for source, target in zip(_tiles(parts[0]), _tiles(codes), strict=True):
            target.copy_(joined(_untile(source, self.tile).T))
        return dataclasses.replace(self, tile=0), (codes, parts[1].contiguous())

    def for_kernel(self, parts: Parts) -> tuple[Layout, Parts]:
        tile = _kernel_tile()
        if self.tile or not tile or parts[0].shape[-2] % TILE_ROWS or self.group not in (32, 64, 128, 256):
            return self, parts
        codes = torch.empty_like(parts[0], memory_format=torch.contiguous_format)
        for source, target in zip(_tiles(parts[0]), _tiles(codes), strict=True):
            target.copy_(_tile(nibbles(source), tile))
        return dataclasses.replace(self, tile=tile), (codes, parts[1].mT.contiguous().mT)


@dataclass(frozen=True)
class Reordered(Layout):
    """Some columns of another layout, in an order that cuts through its groups."""

    inner: Layout
    columns: tuple[int, ...] = dataclasses.field(repr=False)

    @property
    def name(self) -> str:
        return self.inner.name

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        values = self.inner.unpack(parts, dtype)
        return values.index_select(1, self._index.to(values.device))

    @functools.cached_property
    def _index(self) -> torch.Tensor:
        return torch.tensor(self.columns, device="cpu")


def nibbles(codes: torch.Tensor) -> torch.Tensor:
    wide = codes.to(torch.int16)
    return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).contiguous().view(torch.uint8)


def joined(codes: torch.Tensor) -> torch.Tensor:
    """The inverse of `nibbles`."""
    wide = codes.contiguous().view(torch.int16)
    return (wide | wide >> 4).to(torch.uint8)


def paired(scales: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.stack([scales, offsets], -1).view(torch.int32).squeeze(-1)


def _grouped(values: torch.Tensor, dim: int, group: int) -> torch.Tensor:
    return torch.unflatten(values, dim, (-1, group))


def _halves(pairs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = pairs.contiguous()  # a bfloat16 is the upper half of its float32
    return (pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)


def _scale(values: torch.Tensor, scales: torch.Tensor, group: int) -> torch.Tensor:
    scales = (scales.float() - 127).exp2() if scales.dtype is torch.uint8 else scales
    if values.shape[1] % group:
        return values.mul_(scales.repeat_interleave(group, 1)[:, : values.shape[1]])
    return _grouped(values, 1, group).mul_(scales[..., None]).flatten(1)


@functools.cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The two float32 values of each byte as one number, so that one lookup gives both."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)], dtype=torch.float32, device=device)
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten()


def _tiles(codes: torch.Tensor) -> Parts:
    """Small runs of whole tiles, so that rearranging a weight takes little more than its copy."""
    return tuple(codes.flatten(0, -2).split(4 * TILE_ROWS))


def _tile(codes: torch.Tensor, tile: int) -> torch.Tensor:
    low, high = torch.unflatten(codes, 0, (-1, 2, tile // 2)).unbind(1)
    return (low | high << 4).mT.reshape(len(codes), -1)


def _untile(codes: torch.Tensor, tile: int) -> torch.Tensor:
    """[columns, rows]. Eight bytes move at a time."""
    words = codes.reshape(len(codes) // tile, -1, tile // 2).view(torch.int64).transpose(0, 1)
    both = torch.stack([words, words >> 4], 2).bitwise_and_(0x0F0F0F0F0F0F0F0F)
    return both.view(torch.uint8).flatten(1)


@functools.cache
def _kernel_tile() -> int:
    """torch's layout depends on the processor and is not documented. 0 if it is none that we can undo."""
    codes = torch.randint(16, (2 * TILE_ROWS, 32), generator=torch.Generator().manual_seed(0), device="cpu")
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return next((tile for tile in (32, 64) if torch.equal(_tile(codes.byte(), tile), theirs)), 0)

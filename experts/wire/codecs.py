"""Lossy codecs for floating-point tensors.

A coded tensor is an int64 exponent and then its values, scaled by two to that power so that the largest fits.
`int8` has a float32 for each block, its largest magnitude, and then one byte for each value.
"""

import math
from collections.abc import Iterator

import torch

from experts.errors import FrameError

RAW, FP16, BF16, INT8 = range(4)
CODECS = {"none": RAW, "fp16": FP16, "bf16": BF16, "int8": INT8}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BLOCK = 256  # values that share a scale: it adds 1.6%, and an outlier spoils no more than these

_HALVES = {FP16: torch.float16, BF16: torch.bfloat16}
_LEVELS, _INFINITY, _NAN = 126, 127, -128
_TOP = 15  # the largest value is scaled to just under two to this power, which float16 can hold
_PIECE = 1024 * BLOCK  # values coded at once, so that they stay in the cache
_HEAD_BYTES = 8


def coded_bytes(codec: int, count: int) -> int:
    blocks = -(-count // BLOCK)
    return _HEAD_BYTES + (blocks * (4 + BLOCK) if codec == INT8 else 2 * count)


def encode(tensor: torch.Tensor, codec: int) -> torch.Tensor | None:
    """Its bytes, or None if it should travel as it is: it is no float, is a mask, or would not shrink."""
    count, dtype = tensor.numel(), tensor.dtype
    if codec == RAW or dtype not in FLOATS or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    if count < BLOCK or coded_bytes(codec, count) >= min(tensor.nbytes, tensor.untyped_storage().nbytes()):
        return None
    flat = tensor.detach().reshape(-1).cpu()
    low, high = map(float, flat.aminmax())
    finite = math.isfinite(low) and math.isfinite(high)
    largest = (
        max(-low, high) if finite else max(float(_finite(flat[part]).abs().max()) for part in _pieces(count))
    )
    # Rounding up must not make an infinity of a number.
    if largest > torch.finfo(dtype).max / 2 or all(
        _is_either(flat[part], low, high) for part in _pieces(count)
    ):
        return None
    exponent = max(-_limit(dtype), min(_limit(dtype), _TOP - math.frexp(largest)[1]))
    coded = torch.empty(coded_bytes(codec, count), dtype=torch.uint8, device="cpu")
    coded[:_HEAD_BYTES].view(torch.int64).fill_(exponent)
    scratch = _scratch(count, dtype)
    for part in _pieces(count):
        scaled = scratch[: part.stop - part.start].copy_(flat[part]).mul_(2.0**exponent).float()
        if codec == INT8:
            _quantise(scaled, *_blocks(coded, count, part), finite)
        else:
            coded[_HEAD_BYTES:].view(_HALVES[codec])[part] = scaled
    return coded


def decode(coded: torch.Tensor, codec: int, into: torch.Tensor) -> torch.Tensor:
    """Fills `into`, which is contiguous. Raises FrameError."""
    flat, count = into.view(-1), into.numel()
    if abs(exponent := int(coded[:_HEAD_BYTES].view(torch.int64))) > _limit(into.dtype):
        raise FrameError(f"a coded tensor has the exponent {exponent}")
    scratch = _scratch(count, into.dtype)
    for part in _pieces(count):
        scaled = scratch[: part.stop - part.start]
        if codec == INT8:
            _restore(*_blocks(coded, count, part), scratch)
        else:
            scaled.copy_(coded[_HEAD_BYTES:].view(_HALVES[codec])[part])
        flat[part] = scaled.mul_(2.0**-exponent)
    return into


def _quantise(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor, finite: bool) -> None:
    """Overwrites `values` if they are `finite`."""
    if missing := codes.numel() - len(values):
        values = torch.cat([values, values.new_zeros(missing)])
    values = values.view_as(codes)
    usable = values if finite else _finite(values)
    torch.maximum(usable.amax(1, keepdim=True), usable.amin(1, keepdim=True).neg_(), out=scales).abs_()
    codes.copy_(usable.div_(scales.clamp(min=torch.finfo(torch.float32).tiny)).mul_(_LEVELS).round_())
    if not finite:
        codes[values == math.inf], codes[values == -math.inf], codes[values.isnan()] = (
            _INFINITY,
            -_INFINITY,
            _NAN,
        )


def _restore(scales: torch.Tensor, codes: torch.Tensor, into: torch.Tensor) -> None:
    values = into[: codes.numel()].view_as(codes).copy_(codes).div_(_LEVELS).mul_(scales)
    low, high = codes.aminmax()
    if low < -_LEVELS or high > _LEVELS:
        values[codes == _INFINITY], values[codes == -_INFINITY], values[codes == _NAN] = (
            math.inf,
            -math.inf,
            math.nan,
        )


def _blocks(coded: torch.Tensor, count: int, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and the codes of these values, with a row for each block."""
    codes_at, rows = _HEAD_BYTES + 4 * -(-count // BLOCK), slice(part.start // BLOCK, -(-part.stop // BLOCK))
    scales = coded[_HEAD_BYTES:codes_at].view(torch.float32).view(-1, 1)
    return scales[rows], coded[codes_at:].view(torch.int8).view(-1, BLOCK)[rows]


def _pieces(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _PIECE, count)) for start in range(0, count, _PIECE))


def _is_either(values: torch.Tensor, low: float, high: float) -> bool:
    """A mask in floats has two values. Its first few usually show that a tensor is none."""
    return all(bool(((some == low) | (some == high)).all()) for some in (values[:16], values))


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def _scratch(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Whole blocks to work in. Fresh memory for each operation would take longer than the arithmetic."""
    working = torch.float64 if dtype is torch.float64 else torch.float32
    return torch.empty(min(_PIECE, count + -count % BLOCK), dtype=working, device="cpu")


def _limit(dtype: torch.dtype) -> int:
    """Of the exponent, so that its power of two is a normal number."""
    return 1020 if dtype is torch.float64 else 126

"""Lossy codecs for floating-point tensors.

A coded tensor is an int64 exponent and then its values, scaled by two to that power so that the largest fits.
In `int8` each block is a float32, its largest magnitude, and then one byte for each value.
Both ends work piece by piece, so that coding goes on while the link is busy.
"""

import math
import struct
from collections.abc import Callable, Iterator

import torch

from experts.errors import FrameError

RAW, FP16, BF16, INT8 = range(4)
CODECS = {"none": RAW, "fp16": FP16, "bf16": BF16, "int8": INT8}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BLOCK = 256  # values that share a scale: it adds 1.6%, and an outlier spoils no more than these
EDGE = 128 * BLOCK  # values in the first piece to be sent and the last to be read, for which the link waits

_HALVES = {FP16: torch.float16, BF16: torch.bfloat16}
_LEVELS, _INFINITY, _NAN = 126, 127, -128
_TOP = 15  # the largest value is scaled to just under two to this power, which float16 can hold
_PIECE = 1024 * BLOCK  # the most values coded at once, so that they stay in the cache
_EXPONENT = struct.Struct("<q")
_SCALE_BYTES = 4


def coded_bytes(codec: int, count: int) -> int:
    return _EXPONENT.size + _piece_bytes(codec, count)


def encode(tensor: torch.Tensor, codec: int) -> Iterator[memoryview] | None:
    """Its bytes, each piece coded when it is asked for.

    None if it should travel as it is: it is no float, is a mask, or would not shrink.
    """
    count, dtype = tensor.numel(), tensor.dtype
    if codec == RAW or dtype not in FLOATS or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    if count < BLOCK or coded_bytes(codec, count) >= min(tensor.nbytes, tensor.untyped_storage().nbytes()):
        return None
    flat = tensor.detach().reshape(-1).cpu()
    low, high = map(float, flat.aminmax())
    finite, pieces = math.isfinite(low) and math.isfinite(high), flat.split(_piece_sizes(count))
    largest = max(-low, high) if finite else max(float(_finite(piece).abs().max()) for piece in pieces)
    # Rounding up must not make an infinity of a number.
    if largest > torch.finfo(dtype).max / 2 or all(_is_either(piece, low, high) for piece in pieces):
        return None
    exponent = max(-_limit(dtype), min(_limit(dtype), _TOP - math.frexp(largest)[1]))

    def code() -> Iterator[memoryview]:
        scratch, head = _scratch(count, dtype), _EXPONENT.pack(exponent)
        for piece in pieces:
            data = bytearray(len(head) + _piece_bytes(codec, len(piece)))
            data[: len(head)] = head
            coded = torch.frombuffer(data, dtype=torch.uint8, offset=len(head))
            scaled = scratch[: len(piece)].copy_(piece).mul_(2.0**exponent).float()
            if codec == INT8:
                _quantise(scaled, *_blocks(coded), finite)
            else:
                coded.view(_HALVES[codec]).copy_(scaled)
            yield memoryview(data)
            head = b""

    return code()


def decode(read: Callable[[memoryview], None], codec: int, into: torch.Tensor) -> None:
    """Fills `into`, which is contiguous. `read` fills a buffer with the next bytes. Raises FrameError."""
    read(head := memoryview(bytearray(_EXPONENT.size)))
    if abs(exponent := _EXPONENT.unpack(head)[0]) > _limit(into.dtype):
        raise FrameError(f"a coded tensor has the exponent {exponent}")
    count = into.numel()
    scratch = _scratch(count, into.dtype)
    buffer = memoryview(bytearray(_piece_bytes(codec, len(scratch))))
    for piece in into.view(-1).split(_piece_sizes(count, growing=False)):
        read(data := buffer[: _piece_bytes(codec, len(piece))])
        coded, scaled = torch.frombuffer(data, dtype=torch.uint8), scratch[: len(piece)]
        if codec == INT8:
            _restore(*_blocks(coded), scratch)
        else:
            scaled.copy_(coded.view(_HALVES[codec]))
        piece.copy_(scaled.mul_(2.0**-exponent))


def _quantise(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor, finite: bool) -> None:
    """Overwrites `values` if they are `finite`."""
    if missing := codes.numel() - len(values):
        values = torch.cat([values, values.new_zeros(missing)])
    values = values.view(codes.shape)
    usable = values if finite else _finite(values)
    largest = torch.maximum(usable.amax(1, keepdim=True), usable.amin(1, keepdim=True).neg_()).abs_()
    scales.copy_(largest)
    codes.copy_(usable.div_(largest.clamp_(min=torch.finfo(torch.float32).tiny)).mul_(_LEVELS).round_())
    if not finite:
        codes[values == math.inf], codes[values == -math.inf], codes[values.isnan()] = (
            _INFINITY,
            -_INFINITY,
            _NAN,
        )


def _restore(scales: torch.Tensor, codes: torch.Tensor, into: torch.Tensor) -> None:
    values = into[: codes.numel()].view(codes.shape).copy_(codes)
    low, high = map(float, values.aminmax())
    values.div_(_LEVELS).mul_(scales)
    if low < -_LEVELS or high > _LEVELS:
        values[codes == _INFINITY], values[codes == -_INFINITY], values[codes == _NAN] = (
            math.inf,
            -math.inf,
            math.nan,
        )


def _blocks(coded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A piece's scales and its codes, with a row for each block."""
    rows = coded.view(-1, _SCALE_BYTES + BLOCK)
    return rows.view(torch.float32)[:, :1], rows.view(torch.int8)[:, _SCALE_BYTES:]


def _piece_bytes(codec: int, count: int) -> int:
    return -(-count // BLOCK) * (_SCALE_BYTES + BLOCK) if codec == INT8 else 2 * count


def _piece_sizes(count: int, growing: bool = True) -> list[int]:
    """They double from `EDGE`, or halve towards it. Only the last may end within a block."""
    sizes, size, left = [], EDGE, count + -count % BLOCK
    while left:
        sizes.append(min(size, left))
        size, left = min(2 * size, _PIECE), left - sizes[-1]
    if not growing:
        sizes.reverse()
    sizes[-1] -= -count % BLOCK
    return sizes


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

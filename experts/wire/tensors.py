"""A tensor <-> a small description plus its own memory."""

import ctypes
import math
import mmap
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError
from experts.wire import codecs
from experts.wire.codecs import RAW

MAX_DIMS = 64  # torch's own limit for most operations
MAX_BYTES = 64 << 30  # per tensor and per frame: about all that the largest single GPU could take

_HUGE_PAGE = 2 << 20  # x86-64 and most arm64 kernels
_WARMING_BYTES = 16 << 20  # glibc learns from blocks of up to 32 MiB
# All addresses from 1 up. A slice of this costs a tenth of a new view.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")
_CPU = torch.device("cpu")
_libc = ctypes.CDLL(None)

# Quantized dtypes are left out: their bytes mean nothing without a quantizer.
DTYPE_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Spec(NamedTuple):
    """A checked description of a tensor that a peer is about to send."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int] | None  # None when contiguous
    nbytes: int  # on the wire
    codec: int = RAW


def describe_coded(tensor: torch.Tensor, codec: int) -> tuple[list[Any], Iterator[memoryview], int] | None:
    """The description, the bytes and their count. None if it should travel as it is."""
    _check_sendable(tensor)
    if (pieces := codecs.encode(tensor, codec)) is None:
        return None
    description = [DTYPE_NAMES[tensor.dtype], list(tensor.shape), None, codec]
    return description, pieces, codecs.coded_bytes(codec, tensor.numel())


def describe(tensor: torch.Tensor) -> tuple[list[Any], torch.Tensor, int]:
    """Returns the description, a CPU tensor whose memory is to be sent, and that memory's length.

    Permuted and expanded tensors keep their strides, so that they need no copy and meet the same
    kernels as they would locally. Raises TypeError or ValueError for a tensor that cannot travel.
    """
    _check_sendable(tensor)
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    shape, strides, count = list(tensor.shape), None, tensor.numel()
    # A batch of one-channel images is contiguous in both formats: only its strides say channels_last.
    if not tensor.is_contiguous() or (count and len(shape) > 3 and 1 in shape):
        stored = _stored_elements(shape, list(tensor.stride()))
        if stored is None:
            tensor = _without_gaps(tensor.detach())
        else:
            count = stored
        strides = list(tensor.stride())
    if count and not tensor.data_ptr():
        if tensor._is_zerotensor():  # such as the gradient of `sgn`
            return describe(torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU))
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own to send")
    return [DTYPE_NAMES[tensor.dtype], shape, strides, RAW], tensor, count * tensor.element_size()


def check(description: Any) -> Spec:
    """Checks a peer's description without allocating. Raises FrameError."""
    if type(description) is not list or len(description) != 4:
        raise FrameError(f"malformed tensor description {description!r:.80}")
    name, shape, strides, codec = description
    if type(name) is not str or name not in DTYPES:
        raise FrameError(f"unknown dtype {name!r:.40}")
    if codec != RAW:
        if type(codec) is not int or codec not in codecs.CODECS.values():
            raise FrameError(f"unknown codec {codec!r:.40}")
        if strides is not None or DTYPES[name] not in codecs.FLOATS:
            raise FrameError(f"codec {codec} is only for contiguous floats, and not for this {name}")
        spec = _check_layout(name, shape, None)
        if not spec.nbytes:
            raise FrameError(f"codec {codec} is not for an empty tensor")
        return spec._replace(nbytes=codecs.coded_bytes(codec, math.prod(shape)), codec=codec)
    if strides is None and type(shape) is list and len(shape) <= MAX_DIMS and set(map(type, shape)) <= {int}:
        return _check_contiguous(name, tuple(shape))
    return _check_layout(name, shape, strides)


@lru_cache(maxsize=1024)  # calls repeat a few shapes
def _check_contiguous(name: str, shape: tuple[int, ...]) -> Spec:
    return _check_layout(name, list(shape), None)


def _check_layout(name: str, shape: Any, strides: Any) -> Spec:
    dtype = DTYPES[name]
    if not _are_sizes(shape) or math.prod(size or 1 for size in shape) >= 2**62:
        raise FrameError(f"impossible shape {shape!r:.80}")
    count: int | None = math.prod(shape)
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise FrameError(f"a {name} tensor of shape {shape} is over the limit of {MAX_BYTES} bytes")
    if strides is not None:
        fits = count and _are_sizes(strides) and len(strides) == len(shape)
        count = _stored_elements(shape, strides) if fits else None
    if count is None:
        raise FrameError(f"strides {strides!r:.80} do not fit shape {shape}")
    return Spec(dtype, shape, strides, count * dtype.itemsize)


def decoded(spec: Spec) -> Spec:
    """Of the tensor that it becomes."""
    return (
        Spec(spec.dtype, spec.shape, None, math.prod(spec.shape) * spec.dtype.itemsize)
        if spec.codec
        else spec
    )


def allocate(spec: Spec) -> torch.Tensor:
    """An uninitialised CPU tensor to receive into. Raises MemoryError."""
    try:
        if spec.strides is None:
            tensor = torch.empty(spec.shape, dtype=spec.dtype, device=_CPU)
        else:
            tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=_CPU)
    except RuntimeError:
        raise MemoryError(f"cannot allocate {spec.nbytes} bytes") from None
    if spec.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in fresh 4 KiB pages costs more than the transfer that fills them.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(spec.nbytes - skip)
        _libc.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def warm_allocator() -> None:
    """Frees one untouched block, as any large temporary would.

    glibc keeps twice the largest block that it has seen freed. A call frees four of one size, and the next
    would have to fault them in again.
    """
    torch.empty(_WARMING_BYTES, dtype=torch.uint8, device=_CPU)


def memory(tensor: torch.Tensor, nbytes: int) -> memoryview:
    """The tensor's own bytes, valid while the tensor lives.

    Not through numpy, which lacks many dtypes and would leave the caller's storage unresizable.
    """
    start = tensor.data_ptr() - 1
    return _ADDRESS_SPACE[start : start + nbytes]


def _check_sendable(tensor: torch.Tensor) -> None:
    """Raises TypeError or ValueError for a tensor that cannot travel."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
        kind = "nested" if tensor.is_nested else f"{tensor.layout}, {tensor.dtype}"
        raise TypeError(f"only dense, unquantized tensors can be sent, and this one is {kind}")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no data to send")
    if tensor.nbytes > MAX_BYTES or tensor.ndim > MAX_DIMS:
        raise ValueError(
            f"a tensor of shape {list(tensor.shape)} and {tensor.nbytes} bytes is over the limit "
            f"of {MAX_DIMS} dimensions and {MAX_BYTES} bytes"
        )


def _without_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that keeps the order of dimensions. As bytes if narrow: torch cannot copy int4 and its kin."""
    return tensor.view(torch.uint8).clone().view(tensor.dtype) if tensor.itemsize == 1 else tensor.clone()


def to_bytes(tensor: torch.Tensor) -> bytes:
    """A copy of a small, contiguous CPU tensor."""
    return bytes(memory(tensor, tensor.nbytes))


def _are_sizes(values: Any) -> bool:
    return (
        type(values) is list
        and len(values) <= MAX_DIMS
        and all(type(value) is int and 0 <= value < 2**62 for value in values)
    )


def _stored_elements(shape: list[int], strides: list[int]) -> int | None:
    """How many elements the strides cover, or None if they leave gaps or overlap other than by expansion."""
    count = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride:
            if stride != count:
                return None
            count *= size
    return count

"""A frame as bytes: a fixed prefix, a msgpack header that describes the tensors, then their own memory."""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgpack
import torch

from experts import allocator
from experts.errors import FrameError
from experts.wire import codecs
from experts.wire.codecs import EDGE, RAW

MAGIC = b"BEXP"
VERSION = 3
MAX_HEADER_BYTES = 4 << 20  # a call's header is a few hundred bytes; bulk data belongs in tensors
MAX_TENSORS = 1 << 16  # above the weights and optimizer state of any one expert
MAX_NESTING = 500  # msgpack allows 1024, which is past what `repr` survives in an error message

MAX_DIMS = 64  # torch's own limit for most operations
MAX_BYTES = 64 << 30  # per tensor and per frame: about all that the largest single GPU could take

_CPU = torch.device("cpu")

# Quantized dtypes are left out: their bytes mean nothing without a quantizer.
DTYPE_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# magic, version, operation, request id, header bytes, payload bytes
PREFIX = struct.Struct("<4sBBxxQIQ")

Header = dict[str, Any]


class Op(IntEnum):
    OK = 0
    ERROR = 1
    ALIVE = 2  # the heartbeat of a server that is still working on the request
    PING = 3
    INFO = 4
    FORWARD = 5
    BACKWARD = 6
    STATUS = 7
    SEAL = 8
    REDUCE = 9
    APPLY = 10
    PULL = 11
    STATE = 12
    LOAD = 13
    STEP = 14
    SAVE = 15


# Array types by the bits of a length, since making one for each length would cost more than a small call.
_ARRAYS = [ctypes.c_char * (1 << bits) for bits in range(MAX_BYTES.bit_length() + 1)]
_NBYTES = attrgetter("nbytes")
_OPS = {int(op): op for op in Op}


class Frame(NamedTuple):
    op: Op
    request_id: int
    header: Header
    tensors: Sequence[torch.Tensor] = ()


class Prefix(NamedTuple):
    op: Op
    request_id: int
    header_bytes: int
    payload_bytes: int


class Spec(NamedTuple):
    """A checked description of a tensor that a peer is about to send."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int] | None  # None when contiguous
    nbytes: int  # on the wire
    codec: int = RAW


Allocator = Callable[[Spec], torch.Tensor]


class Head(NamedTuple):
    """All of a frame but its tensors' bytes: enough to admit or refuse it before allocating."""

    op: Op
    request_id: int
    header: Header
    specs: list[Spec]
    payload_bytes: int


class Encoded(NamedTuple):
    buffers: list[memoryview]
    owners: list[torch.Tensor]  # the buffers point into these
    payload_bytes: int = 0
    later: Iterable[memoryview] = ()  # follows the buffers, is coded while they travel, and can be sent once


# A new one each time: it would keep the room of its largest header. Its default starts with 256 KiB.
_packer = partial(msgpack.Packer, unicode_errors="surrogatepass", buf_size=1000)


def encode(frame: Frame) -> Encoded:
    """Raises TypeError or ValueError for what cannot travel or is over a limit.

    The header may have `codecs`, with the one wished for each tensor.
    """
    descriptions, owners, payload_bytes = [], [], 0
    buffers: list[memoryview] = []
    wished = frame.header.get("codecs")
    later: list[Iterable[memoryview]] = []
    for at, tensor in enumerate(frame.tensors):
        pieces: Iterable[memoryview]
        if coded := wished and wished[at] and describe_coded(tensor, wished[at]):
            description, pieces, nbytes = coded
        else:
            description, owner, nbytes = describe(tensor)
            pieces = [memory(owner, nbytes)] if nbytes else []
            owners.append(owner)
        if later or (coded and tensor.numel() > EDGE):
            later.append(pieces)
        else:
            buffers += pieces
        descriptions.append(description)
        payload_bytes += nbytes
    header = _packer().pack([frame.header, descriptions])
    if problem := _over_limit(len(header), payload_bytes, len(descriptions)):
        raise ValueError(problem)
    prefix = PREFIX.pack(MAGIC, VERSION, frame.op, frame.request_id, len(header), payload_bytes)
    return Encoded(
        [memoryview(prefix + header), *buffers],
        owners,
        payload_bytes,
        itertools.chain(*later) if later else (),
    )


def check_magic(start: bytes) -> None:
    """Refuses a stranger from its first bytes, however few."""
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise FrameError(f"not a balanced-experts frame: it starts with {start[:16]!r}")


def decode_prefix(data: bytes | memoryview) -> Prefix:
    magic, version, op, request_id, header_bytes, payload_bytes = PREFIX.unpack(data)
    if magic != MAGIC:
        check_magic(bytes(data))
    if version != VERSION:
        raise FrameError(f"the peer speaks protocol version {version}, and this side speaks {VERSION}")
    if op not in _OPS:
        raise FrameError(f"unknown operation {op}")
    if problem := _over_limit(header_bytes, payload_bytes, 0):
        raise FrameError(problem)
    return Prefix(_OPS[op], request_id, header_bytes, payload_bytes)


def decode_head(prefix: Prefix, data: bytes | bytearray | memoryview) -> Head:
    try:
        header, descriptions = msgpack.unpackb(data, unicode_errors="surrogatepass")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FrameError(f"unreadable header: {error!r:.100}") from None
    if type(header) is not dict or type(descriptions) is not list:
        raise FrameError("the header is not a map followed by a list of tensors")
    if len(data) > MAX_NESTING and _too_deep([header, descriptions]):  # each level takes a byte
        raise FrameError(f"the header is nested more than {MAX_NESTING} deep")
    if problem := _over_limit(0, 0, len(descriptions)):
        raise FrameError(problem)
    specs = list(map(check_description, descriptions))
    needed = sum(map(_NBYTES, specs))
    if needed != prefix.payload_bytes:
        raise FrameError(f"the tensors need {needed} bytes, but the frame carries {prefix.payload_bytes}")
    return Head(prefix.op, prefix.request_id, header, specs, needed)


def unfilled(head: Head, make: Allocator | None = None) -> Frame:
    """With tensors to receive into. Raises MemoryError."""
    return Frame(head.op, head.request_id, head.header, list(map(make or allocate, map(decoded, head.specs))))


def _too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_NESTING):
        groups = [item.values() if type(item) is dict else item for item in level]
        level = [item for group in groups for item in group if type(item) in (list, dict)]
        if not level:
            return False
    return True


def _over_limit(header_bytes: int, payload_bytes: int, count: int) -> str | None:
    if header_bytes > MAX_HEADER_BYTES:
        return f"{header_bytes} bytes of non-tensor values are over the limit of {MAX_HEADER_BYTES}"
    if payload_bytes > MAX_BYTES:
        return f"{payload_bytes} bytes of tensors are over the limit of {MAX_BYTES}"
    if count > MAX_TENSORS:
        return f"{count} tensors are over the limit of {MAX_TENSORS}"
    return None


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


def check_description(description: Any) -> Spec:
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
    if spec.nbytes >= allocator.HUGE_BYTES:
        allocator.use_huge_pages(tensor.data_ptr(), spec.nbytes)
    return tensor


def memory(tensor: torch.Tensor, nbytes: int) -> memoryview:
    """The tensor's own bytes, valid while the tensor lives.

    Not through numpy, which lacks many dtypes and would leave the caller's storage unresizable.
    """
    return memoryview(_ARRAYS[nbytes.bit_length()].from_address(tensor.data_ptr())).cast("B")[:nbytes]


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

"""Frames as bytes: a fixed prefix, a msgpack header, then raw tensor memory. No I/O here."""

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgpack
import torch

from experts.errors import FrameError
from experts.wire import tensors
from experts.wire.codecs import EDGE
from experts.wire.tensors import MAX_BYTES, Spec

MAGIC = b"BEXP"
VERSION = 2
MAX_HEADER_BYTES = 4 << 20  # a call's header is a few hundred bytes; bulk data belongs in tensors
MAX_TENSORS = 1 << 16  # above the weights and optimizer state of any one expert
MAX_NESTING = 500  # msgpack allows 1024, which is past what `repr` survives in an error message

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
    codecs = frame.header.get("codecs")
    later: list[Iterable[memoryview]] = []
    for at, tensor in enumerate(frame.tensors):
        pieces: Iterable[memoryview]
        if coded := codecs and codecs[at] and tensors.describe_coded(tensor, codecs[at]):
            description, pieces, nbytes = coded
        else:
            description, owner, nbytes = tensors.describe(tensor)
            pieces = [tensors.memory(owner, nbytes)] if nbytes else []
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
    specs = list(map(tensors.check, descriptions))
    needed = sum(map(_NBYTES, specs))
    if needed != prefix.payload_bytes:
        raise FrameError(f"the tensors need {needed} bytes, but the frame carries {prefix.payload_bytes}")
    return Head(prefix.op, prefix.request_id, header, specs, needed)


def unfilled(head: Head, allocate: Callable[[Spec], torch.Tensor] = tensors.allocate) -> Frame:
    """With tensors to receive into. Raises MemoryError."""
    return Frame(head.op, head.request_id, head.header, list(map(allocate, map(tensors.decoded, head.specs))))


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

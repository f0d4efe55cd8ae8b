"""A checkpoint's tensors as a lazy mapping. A quantized format wraps or replaces that of the files."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

from experts.errors import ExpertsError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_STEP_BYTES = 4 << 20  # of a tensor that changes its dtype as it is read

Span = tuple[int, int]  # of bytes; the end is excluded


class StoredTensor(ABC):
    """A tensor that has not been read yet."""

    shape: torch.Size
    dtype: torch.dtype
    packed_bytes = 0  # that it takes once read, if it is quantized

    @abstractmethod
    def read(self, rows: slice | None = None) -> torch.Tensor:
        """All of it, or these `rows` of its first dimension, in memory of its own. Raises ExpertsError."""

    def parts(self, rows: slice | None = None) -> "list[FileTensor]":
        """What `read` will need, if that is known, so that the hub can be asked for many at once."""
        return []


class File(Protocol):
    """On a disk or on the hub. What fails raises ExpertsError."""

    label: str  # for errors

    size: int

    def fetch(self, spans: Iterable[Span]) -> None: ...

    def read_into(self, offset: int, target: memoryview) -> None: ...


class FileTensor(StoredTensor):
    """It is copied and never mapped, since mapped pages would count as our memory."""

    def __init__(self, file: File, offset: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, dtype

    def read(self, rows: slice | None = None) -> torch.Tensor:
        part = self if rows is None else self.part(rows)
        return part.read_into(torch.empty(part.shape, dtype=self.dtype, device="cpu"))

    def parts(self, rows: slice | None = None) -> "list[FileTensor]":
        return [self if rows is None else self.part(rows)]

    def part(self, rows: slice) -> "FileTensor":
        (start, stop, _), row = rows.indices(self.shape[0]), self.shape[1:]
        offset = self.offset + start * row.numel() * self.dtype.itemsize
        return FileTensor(self.file, offset, torch.Size([stop - start, *row]), self.dtype)

    def read_into(self, target: torch.Tensor) -> torch.Tensor:
        """`target` is contiguous, and has this shape and any dtype."""
        fetch([self])
        flat, size = target.view(-1), self.dtype.itemsize
        step = max(len(flat), 1) if target.dtype == self.dtype else _STEP_BYTES // size
        for start in range(0, len(flat), step):
            piece = flat[start : start + step]
            raw = piece if piece.dtype == self.dtype else torch.empty_like(piece, dtype=self.dtype)
            self.file.read_into(self.offset + start * size, raw.view(torch.uint8).numpy().data)
            if raw is not piece:
                piece.copy_(raw)
        return target


def fetch(tensors: Iterable[FileTensor]) -> None:
    """Brings them to this machine, in few requests. Raises ExpertsError."""
    spans: dict[File, list[Span]] = {}
    for one in tensors:
        spans.setdefault(one.file, []).append(
            (one.offset, one.offset + one.shape.numel() * one.dtype.itemsize)
        )
    for file, own in spans.items():
        file.fetch(own)


def read_header(file: File) -> dict[str, FileTensor]:
    """Of a safetensors file. Its own library reads no ranges, and parses the header at each opening."""

    def read(offset: int, nbytes: int) -> bytearray:
        if offset + nbytes > min(file.size, _MAX_HEADER_BYTES):
            raise ValueError("it is cut short, or is not a safetensors file")
        file.read_into(offset, memoryview(data := bytearray(nbytes)))
        return data

    def tensor(key: str, entry: Any) -> FileTensor:
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{key} has the unknown dtype {entry['dtype']}")
        (start, stop), dtype, shape = entry["data_offsets"], _DTYPES[entry["dtype"]], entry["shape"]
        if min([start, *shape]) < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{key} has {stop - start:,} bytes for the shape {shape}")
        if 8 + length + stop > file.size:
            raise ValueError(f"it is cut short at {file.size:,} bytes")
        return FileTensor(file, 8 + length + start, torch.Size(shape), dtype)

    try:
        length = int.from_bytes(read(0, 8), "little")
        entries = json.loads(read(8, length)).items()
        return {key: tensor(key, entry) for key, entry in entries if key != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExpertsError(f"{file.label} cannot be read: {error}") from None


class ShardedTensors(Mapping[str, StoredTensor]):
    """`files` names the file of each tensor. Listing them opens none."""

    def __init__(self, files: Mapping[str, str], header: Callable[[str], Mapping[str, FileTensor]]) -> None:
        self._files, self._header = files, header

    def __getitem__(self, key: str) -> StoredTensor:
        if (found := self._header(self._files[key]).get(key)) is None:
            raise ExpertsError(f"{self._files[key]} has no tensor {key}, although the model's index says so")
        return found

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

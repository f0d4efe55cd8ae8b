"""What a stock expert takes and returns, and how a call maps onto its flat lists of tensors. No I/O."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgpack
import torch

from experts.errors import FrameError, UsageError
from experts.wire.frames import DTYPE_NAMES, DTYPES, MAX_DIMS, Header
from experts.wire.messages import Tree, count_rows, flatten, unflatten
from experts.wire.schema import TensorSchema

MAX_INFO_BYTES = 64 << 10  # a tensor's description takes about 120
_MAX_DEPTH = 16  # each tuple is a msgpack document of its own, and takes a large frame of the C stack
_TUPLE, _DESCRIPTOR = 0x40, 0x51  # hivemind's msgpack extensions


class Signature:
    """Read from a server's answer to `rpc_info`. Raises FrameError."""

    def __init__(self, info: bytes) -> None:
        if len(info) > MAX_INFO_BYTES:
            raise FrameError(f"its description has {len(info)} bytes, over the limit of {MAX_INFO_BYTES}")
        try:
            fields = _unpack(info, 0)
            args, kwargs = fields["forward_schema"]
            self._takes, returns = (tuple(args), dict(kwargs)), fields["outputs_schema"]
            self.outputs = [leaf for leaf, _ in _pairs(returns, returns)]
            self.description: Header = {
                "keyword_names": list(kwargs),
                "inputs": _write(self._takes),
                "outputs": _write(returns),
                "random_modes": [],
            }
        except (LookupError, TypeError, ValueError, RecursionError, msgpack.UnpackException) as error:
            raise FrameError(f"its description is unreadable: {error!r:.100}") from None
        if not self.outputs:
            raise FrameError("its description names no output")

    @property
    def output_tree(self) -> Tree:
        return self.description["outputs"][0]

    def order(self, tree: Tree, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Which of a call's tensors goes in each of the server's places. Raises UsageError.

        The server joins waiting calls with `torch.cat`, and one that does not fit ends its queue for good.
        """
        rows, positions = count_rows(tensors), {id(tensor): at for at, tensor in enumerate(tensors)}
        try:
            pairs = list(_pairs(self._takes, unflatten(tree, tensors)))
        except ValueError:
            args, kwargs = self._takes
            raise UsageError(f"it takes {len(args)} positional tensors and keywords {list(kwargs)}") from None
        for leaf, value in pairs:
            shape = [rows, *leaf.shape[1:]]
            found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            if found != shape:
                raise UsageError(f"it takes a tensor of shape {shape}, not {found}")
        if not rows:
            raise UsageError("it takes no empty batch")
        return [positions[id(value)] for _, value in pairs]


def _unpack(data: bytes, depth: int) -> Any:
    """Unlike hivemind's reader, builds only plain values, and to a bounded depth."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"nested more than {_MAX_DEPTH} deep")
    return msgpack.unpackb(data, ext_hook=partial(_extension, depth + 1))


def _extension(depth: int, code: int, data: bytes) -> Any:
    value = _unpack(data, depth)
    if code == _TUPLE:
        return tuple(value)
    if code != _DESCRIPTOR:
        raise ValueError(f"unknown extension {code}")
    sizes = value["size"][1:]
    if len(sizes) >= MAX_DIMS or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("impossible shape")
    return TensorSchema(DTYPES[str(value["dtype"] or "float32").removeprefix("torch.")], (None, *sizes))


def _pairs(schema: Any, value: Any) -> Iterator[tuple[TensorSchema, Any]]:
    """Each leaf of `schema` with what `value` has there, in hivemind's order. Raises ValueError."""
    if isinstance(schema, TensorSchema):
        yield schema, value
    elif isinstance(schema, dict) and isinstance(value, dict) and schema.keys() == value.keys():
        for key in sorted(schema):
            yield from _pairs(schema[key], value[key])
    elif isinstance(schema, tuple | list) and isinstance(value, tuple | list):
        for part, item in zip(schema, value, strict=True):
            yield from _pairs(part, item)
    else:
        raise ValueError("not a nest of tensors")


def _write(schema: Any) -> list[Any]:
    """As our own servers describe themselves, with the tensors numbered in hivemind's order."""
    leaves = [[DTYPE_NAMES[leaf.dtype], list(leaf.shape)] for leaf, _ in _pairs(schema, schema)]
    return [flatten(_with_tensors(schema))[0], leaves]


def _with_tensors(schema: Any) -> Any:
    if isinstance(schema, TensorSchema):
        return torch.empty(0, device="cpu")
    if isinstance(schema, dict):
        return {key: _with_tensors(schema[key]) for key in sorted(schema)}
    return type(schema)(map(_with_tensors, schema))

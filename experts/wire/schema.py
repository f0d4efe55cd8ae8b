"""What an expert takes and returns: dtypes, shapes, and which tensors have one entry per row."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError
from experts.wire.frames import DTYPE_NAMES, DTYPES
from experts.wire.messages import Tree, count_rows, unflatten


class TensorSchema(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None stands for the call's rows

    @property
    def per_row(self) -> bool:
        return self.shape[:1] == (None,)


def write_schema(tree: Tree, tensors: Sequence[torch.Tensor], per_row: Sequence[bool]) -> list[Any]:
    leaves = [
        [DTYPE_NAMES[tensor.dtype], [None, *tensor.shape[1:]] if rowed else list(tensor.shape)]
        for tensor, rowed in zip(tensors, per_row, strict=True)
    ]
    return [tree, leaves]


def read_schema(schema: Any) -> Any:
    """The nested value with a TensorSchema in each tensor's place, or None if it is not known yet."""
    if schema is None:
        return None
    match schema:
        case [tree, list(leaves)]:
            return unflatten(tree, [_read_leaf(leaf) for leaf in leaves])
    raise FrameError(f"malformed schema {schema!r:.80}")


def _read_leaf(leaf: Any) -> TensorSchema:
    match leaf:
        case [str(name), list(shape)] if name in DTYPES:
            if all(size is None or (type(size) is int and size >= 0) for size in shape):
                return TensorSchema(DTYPES[name], tuple(shape))
    raise FrameError(f"malformed tensor in a schema: {leaf!r:.80}")


def per_row_inputs(
    schema: Any, tree: Tree, tensors: Sequence[torch.Tensor], vouched: Container[int] = ()
) -> list[bool] | None:
    """Which of a call's tensors have one entry per row. None unless certain, and true of the first.

    Of those that the schema lacks, only the `vouched` ones have.
    """
    if schema is None or not tensors:
        return None
    known_tree, leaves = schema
    shapes: dict[int, list[int | None]] = {index: shape for index, (_, shape) in enumerate(leaves)}
    if tree != known_tree or len(leaves) != len(tensors):
        known = {path: shapes[index] for path, index in _paths(known_tree, len(leaves))}
        shapes = {index: known[path] for path, index in _paths(tree, len(tensors)) if path in known}
    rows, found = count_rows(tensors), []
    for index, tensor in enumerate(tensors):
        fits = tensor.ndim > 0 and tensor.shape[0] == rows
        shape = shapes.get(index, [None] if index in vouched else None)
        rowed = shape is not None and shape[:1] == [None]
        if shape is None and fits:  # a mask for each row, or a shared table that happens to be as long
            return None
        # With fewer dimensions than the example it is one unbatched row, and those are its features.
        if shape and rowed and not (fits and tensor.ndim >= len(shape)):
            return None
        found.append(rowed)
    return found if found[0] else None


class _Slot(int):
    """A tensor's position, as told from an int among the arguments."""


def _paths(tree: Tree, count: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    pending: list[tuple[tuple[Any, ...], Any]] = [((), unflatten(tree, [_Slot(i) for i in range(count)]))]
    while pending:
        path, value = pending.pop()
        if isinstance(value, _Slot):
            yield path, int(value)
        elif isinstance(value, dict | tuple | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending.extend(((*path, key), item) for key, item in items)

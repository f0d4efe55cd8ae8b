"""What an expert takes and returns: dtypes, shapes, and which tensors have one entry per row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError
from experts.wire.nested import Tree, unflatten
from experts.wire.tensors import DTYPE_NAMES, DTYPES


class TensorSchema(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None stands for the call's rows

    @property
    def per_row(self) -> bool:
        return self.shape[:1] == (None,)


def count_rows(tensors: Sequence[torch.Tensor]) -> int:
    """A call's size: the first dimension of its first tensor, or 1 if there is none."""
    return tensors[0].shape[0] if tensors and tensors[0].ndim else 1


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
    try:
        tree, leaves = schema
        return unflatten(tree, [TensorSchema(DTYPES[name], tuple(shape)) for name, shape in leaves])
    except (KeyError, TypeError, ValueError):
        raise FrameError(f"malformed schema {schema!r:.80}") from None

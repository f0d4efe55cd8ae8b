"""Nested Python values <-> a msgpack-ready tree plus a flat list of tensors.

In a tree, plain values stand for themselves and everything else is a list that starts with a tag.
"""

import sys
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from experts.errors import FrameError
from experts.wire.tensors import DTYPE_NAMES, DTYPES

Tree = Any

MAX_DEPTH = 64  # real arguments nest three or four deep; this also stops a list that holds itself
MAX_INT_BITS = 14_000  # Python refuses to print an int of over 4,300 digits, even in an error message
MAX_FIELDS = 1024  # of a namedtuple: its stand-in is compiled, and then cached

_TENSOR, _TUPLE, _LIST, _DICT, _NAMED, _SIZE, _DTYPE, _BIG_INT = range(8)
_PLAIN = frozenset({type(None), bool, float, str, bytes})


def flatten(value: object) -> tuple[Tree, list[torch.Tensor]]:
    """Takes the tensors out of `value`. A tensor that appears twice is listed once.

    Raises TypeError for a type that cannot travel, and ValueError for a value over one of the limits.
    """
    found: dict[int, tuple[int, torch.Tensor]] = {}
    tree = _flatten(value, found, 0)
    return tree, [tensor for _, tensor in found.values()]


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    """Rebuilds a value with `leaves` in its tensors' places. Raises FrameError for a malformed tree."""
    try:
        return _unflatten(tree, leaves, 0)
    except (LookupError, OverflowError, SyntaxError, TypeError, ValueError, RuntimeError) as error:
        raise FrameError(f"malformed value tree: {error!r:.200}") from None


def _flatten(value: Any, found: dict[int, tuple[int, torch.Tensor]], depth: int) -> Tree:
    if isinstance(value, torch.Tensor):
        return [_TENSOR, found.setdefault(id(value), (len(found), value))[0]]
    kind = type(value)
    if kind in _PLAIN:
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(value, (tuple, list)):
        items = [_flatten(item, found, depth + 1) for item in value]
        if kind is torch.Size:
            return [_SIZE, *items]
        if kind is not tuple and (fields := _fields(kind)):
            return [_NAMED, kind.__module__, kind.__name__, list(_few(fields)), *items]
        return [_TUPLE if isinstance(value, tuple) else _LIST, *items]
    if kind is dict and not value:  # as most calls' keywords are
        return [_DICT]
    if isinstance(value, Mapping):
        return [_DICT, *(_flatten(item, found, depth + 1) for pair in value.items() for item in pair)]
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else [_BIG_INT, hex(_printable(value))]
    if isinstance(value, float):
        return float(value)
    if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
        return [_DTYPE, DTYPE_NAMES[value]]
    raise TypeError(
        f"a {kind.__module__}.{kind.__qualname__} cannot be sent to or from an expert; use tensors, "
        "tuples, lists, dicts, namedtuples, None, bool, int, float, str, bytes or dtypes"
    )


def _unflatten(tree: Tree, leaves: Sequence[Any], depth: int) -> Any:
    if type(tree) is not list:
        if type(tree) not in _PLAIN and type(tree) is not int:
            raise TypeError(f"unexpected {type(tree).__name__}")
        return tree
    tag = tree[0]
    if tag == _TENSOR:
        if tree[1] < 0:
            raise IndexError(f"no tensor {tree[1]}")
        return leaves[tree[1]]
    if depth >= MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if tree == [_DICT]:
        return {}
    if tag == _DTYPE:
        return DTYPES[tree[1]]
    if tag == _BIG_INT:
        return _printable(int(tree[1], 16))
    items = [_unflatten(item, leaves, depth + 1) for item in tree[4 if tag == _NAMED else 1 :]]
    if tag == _TUPLE:
        return tuple(items)
    if tag == _LIST:
        return items
    if tag == _DICT:
        return dict(zip(items[::2], items[1::2], strict=True))
    if tag == _SIZE:
        if not all(-(2**63) <= size < 2**63 for size in items):  # torch would take it, and fail to print it
            raise ValueError("a size does not fit in 64 bits")
        return torch.Size(items)
    if tag == _NAMED:
        return _named(tree[1], tree[2], _few(tuple(tree[3])), items)
    raise ValueError(f"unknown tag {tag!r}")


def _printable(value: int) -> int:
    if value.bit_length() > MAX_INT_BITS:
        raise ValueError(f"an int of {value.bit_length()} bits is over the limit of {MAX_INT_BITS}")
    return value


def _few(fields: tuple[str, ...]) -> tuple[str, ...]:
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"a namedtuple of {len(fields)} fields is over the limit of {MAX_FIELDS}")
    return fields


def _fields(kind: type) -> tuple[str, ...]:
    # torch.return_types.* have only the second.
    return tuple(getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ()))


def _named(module: str, name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    """Uses the sender's class if this process already has it. Never imports, and runs none of its code."""
    if len(fields) != len(items):
        raise ValueError(f"{len(items)} values for {len(fields)} fields")
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(kind, type) and issubclass(kind, tuple) and _fields(kind) == fields:
        if module == "torch.return_types":
            return kind(items)
        return tuple.__new__(kind, items)
    return tuple.__new__(_stand_in(name, fields), items)


@lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)

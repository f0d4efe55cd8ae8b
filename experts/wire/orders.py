"""The body of a training request: something common to all its experts, and an order for each.

Thousands of experts get nearly the same order, so orders and answers travel as *columns*: for each field, its
distinct values, and which of them each expert has.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from experts.errors import FrameError
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import Version, flatten, unflatten

_BY_VALUE = (Version, str, bytes, float)  # other values are the same only if they are one object
_ABSENT = object()


def write_request(
    parts: Sequence[Header], common: Header, orders: Sequence[Header]
) -> tuple[Header, list[torch.Tensor]]:
    tree, tensors = flatten([common, _to_columns(orders)])
    return {"parts": list(parts), "body": tree}, tensors


def read_request(request: Frame, count: int) -> tuple[Header, list[Header]]:
    match unflatten(request.header.get("body"), request.tensors):
        case [dict(common), columns]:
            return common, _from_columns(columns, count)
    raise FrameError(f"the body should hold one order for each of {count} experts")


def write_reply(request: Frame, answers: Sequence[Any]) -> Frame:
    tree, tensors = flatten(_to_columns(answers))
    return Frame(Op.OK, request.request_id, {"body": tree}, tensors)


def read_reply(reply: Frame, count: int) -> list[dict[Any, Any]]:
    return _from_columns(unflatten(reply.header.get("body"), reply.tensors), count)


def digest(backward_ids: Iterable[str]) -> bytes:
    """Stands for a set of backwards, however many. Empty if there are none."""
    joined = " ".join(sorted(backward_ids))
    return hashlib.blake2b(joined.encode(), digest_size=16).digest() if joined else b""


def _to_columns(rows: Sequence[dict[Any, Any]]) -> list[Any]:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name, _ABSENT) for row in rows]
        keys = [cell if type(cell) in _BY_VALUE else (id(cell),) for cell in cells]
        values = {key: cell for key, cell in zip(keys, cells, strict=True) if cell is not _ABSENT}
        places = {key: at for at, key in enumerate(values, 1)}  # 0 is for a row that lacks the field
        index = struct.pack(f"<{len(rows)}I", *[places.get(key, 0) for key in keys])
        columns.append([name, list(values.values()), index])
    return [len(rows), columns]


def _from_columns(table: Any, count: int) -> list[dict[Any, Any]]:
    rows: list[dict[Any, Any]] = [{} for _ in range(count)]
    try:
        size, columns = table
        if type(size) is not int or size != count:
            raise ValueError
        for name, values, index in columns:
            for row, at in zip(rows, struct.unpack(f"<{count}I", index), strict=True):
                if at:
                    row[name] = values[at - 1]
    except (LookupError, TypeError, ValueError, RuntimeError, struct.error):
        raise FrameError(f"the body should hold one entry for each of {count} experts") from None
    return rows

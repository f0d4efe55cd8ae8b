"""The body of a training request: something common to all its experts, and an order for each."""

from collections.abc import Sequence
from typing import Any

import torch

from experts.errors import FrameError
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import flatten, unflatten


def write_request(
    parts: Sequence[Header], common: Header, orders: Sequence[Header]
) -> tuple[Header, list[torch.Tensor]]:
    tree, tensors = flatten([common, list(orders)])
    return {"parts": list(parts), "body": tree}, tensors


def read_request(request: Frame, count: int) -> tuple[Header, list[Header]]:
    match unflatten(request.header.get("body"), request.tensors):
        case [dict(common), list(orders)] if _are_dicts(orders, count):
            return common, orders
    raise FrameError(f"the body should hold one order for each of {count} experts")


def write_reply(request: Frame, answers: Sequence[Any]) -> Frame:
    tree, tensors = flatten(list(answers))
    return Frame(Op.OK, request.request_id, {"body": tree}, tensors)


def read_reply(reply: Frame, count: int) -> list[dict[Any, Any]]:
    answers = unflatten(reply.header.get("body"), reply.tensors)
    if type(answers) is not list or not _are_dicts(answers, count):
        raise FrameError(f"the body should hold one answer for each of {count} experts")
    return answers


def _are_dicts(values: list[Any], count: int) -> bool:
    return len(values) == count and all(type(value) is dict for value in values)

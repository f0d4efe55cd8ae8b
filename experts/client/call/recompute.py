"""Holds a call that activation checkpointing repeats to the kinds of device on which it first drew.

It is a new call with the same generator state, and that state gives other masks on another kind.
"""

from collections import OrderedDict
from collections.abc import Sequence

from experts.client.call.share import CallPart, Request
from experts.client.pool.pool import Pool
from experts.errors import ExpertsError

_KEPT = 4096  # calls: 128 layers in each of 32 micro-batches

_drawn: OrderedDict[tuple[int, str], dict[str, list[str]]] = OrderedDict()  # by kind of device, the experts


def note(request: Request, pools: Sequence[Pool], parts: Sequence[CallPart]) -> None:
    """After a forward that drew."""
    experts: dict[str, list[str]] = {}
    for part in parts:
        if part.drew_on:
            experts.setdefault(part.drew_on, []).append(part.pool.uid)
    _drawn.pop(key := _key(request, pools), None)
    _drawn[key] = experts
    if len(_drawn) > _KEPT:
        _drawn.popitem(last=False)


def held_to_its_devices(request: Request, pools: Sequence[Pool]) -> Request:
    """For a forward that runs within a backward."""
    experts = _drawn.get(_key(request, pools), {})
    drawn = {(uid, kind) for kind, uids in experts.items() for uid in uids}
    if len(kinds := dict(drawn)) < len(drawn):
        raise ExpertsError(
            f"a checkpointed call to {pools[0].uid} cannot be repeated: one expert drew its random numbers "
            f"on several kinds of device, among {sorted(experts)}"
        )
    return request._replace(drew_on=kinds)


def _key(request: Request, pools: Sequence[Pool]) -> tuple[int, str]:
    return hash(request.random_state), pools[0].uid

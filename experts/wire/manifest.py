"""A commit's manifest: the version that it leaves each of a trainer's pools at, touched or not.

It grows with the job, so a request, a reply or a round of checkpoints carries it once, in the commit's order.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgpack

from experts.wire.frames import Header
from experts.wire.messages import Version


class WeightStep(NamedTuple):
    """How a commit steps one weight."""

    group: int  # among the order's
    factor: float  # by which its summed gradient is multiplied
    bounds: tuple[float, float] | None = None  # to which that is then clamped
    zeros: bool = False  # without a gradient it steps on zeros, and is not skipped
    fresh: bool = False  # its moments are dropped first


Plan = tuple[WeightStep | None, ...]  # for each of an expert's trained weights; None leaves it alone


def write_plans(plans: Mapping[str, Plan]) -> Header:
    """The entry to add to an order. Most experts have the same plan, which is written once."""
    distinct = {plan: at for at, plan in enumerate(dict.fromkeys(plans.values()))}
    return {"plans": msgpack.packb([list(distinct), {uid: distinct[plan] for uid, plan in plans.items()}])}


def read_plans(order: Header) -> dict[str, Plan]:
    distinct, places = msgpack.unpackb(order["plans"])
    plans = [tuple(step and WeightStep(*step) for step in plan) for plan in distinct]
    return {uid: plans[at] for uid, at in places.items()}


def write_manifest(as_of: Version, versions: Mapping[str, Version]) -> Header:
    """The entries to add to an order. Of two orders, the one with the later `as_of` is right."""
    return {"as_of": as_of, "versions": msgpack.packb(versions)}


def read_manifest(order: Header) -> dict[str, Version]:
    return {uid: Version.read(version) for uid, version in msgpack.unpackb(order["versions"]).items()}


def as_of(order: Header | None) -> Version:
    return Version.read(order["as_of"]) if order else Version()

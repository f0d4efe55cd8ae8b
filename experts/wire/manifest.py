"""A commit's manifest: the version that it leaves each of a trainer's pools at, touched or not.

It grows with the job, so a request, a reply or a round of checkpoints carries it once, in the commit's order.
"""

from collections.abc import Mapping

import msgpack

from experts.wire.frames import Header
from experts.wire.messages import Version


def write_manifest(as_of: Version, versions: Mapping[str, Version]) -> Header:
    """The entries to add to an order. Of two orders, the one with the later `as_of` is right."""
    return {"as_of": as_of, "versions": msgpack.packb(versions)}


def read_manifest(order: Header) -> dict[str, Version]:
    return {uid: Version.read(version) for uid, version in msgpack.unpackb(order["versions"]).items()}


def as_of(order: Header | None) -> Version:
    return Version.read(order["as_of"]) if order else Version()

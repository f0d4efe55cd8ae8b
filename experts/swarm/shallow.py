"""hivemind's serializer recurses in C for each nested tuple, and 10 KB of them from a peer crash it."""

from contextlib import suppress
from typing import Any

import msgpack

from experts.swarm.upstream import MSGPackSerializer

_MAX_DEPTH = 16  # a record has two levels


class TooDeep(Exception):
    pass


class ShallowSerializer(MSGPackSerializer):  # type: ignore[misc]
    @classmethod
    def loads(cls, buf: bytes) -> Any:
        _look_into(buf, 0)
        return MSGPackSerializer.loads(buf)


def _look_into(data: bytes, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise TooDeep(f"a value is nested more than {_MAX_DEPTH} deep")
    with suppress(ValueError, TypeError, msgpack.UnpackException):  # hivemind will say what is wrong with it
        msgpack.unpackb(data, strict_map_key=False, ext_hook=lambda _, inner: _look_into(inner, depth + 1))

"""Where records live in the DHT, and their form as bytes. No I/O.

A value is the msgpack array `[VERSION, shared, columns]`. `shared` maps the fields that are equal on all of
one server's replicas to their value; `columns` maps the others, always with `uid`, to one value a replica.
"""

import dataclasses
import math
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgpack

from experts.hosts import is_host
from experts.swarm.node.lookup import FOREIGN
from experts.swarm.records import ReplicaRecord, prefix_of

VERSION = 1  # raised only when old readers would misread a value; a new field does not raise it


def prefix_key(namespace: str, prefix: str) -> bytes:
    """The key whose subkeys are server ids."""
    return bytes(msgpack.packb(["experts", namespace, "prefix", prefix]))


def index_key(namespace: str) -> bytes:
    """The key whose subkeys are prefixes."""
    return bytes(msgpack.packb(["experts", namespace, "index"]))


def encode(records: Sequence[ReplicaRecord]) -> bytes:
    """One server's replicas under one prefix. With none, it is a tombstone."""
    shared, columns = {}, dict[str, Sequence[Any]](uid=())
    for name, values in zip(_CHECKS, zip(*map(_FIELDS, records), strict=True), strict=False):
        if name == "uid" or values.count(values[0]) < len(values):
            columns[name] = values
        elif name != "id":  # the id is the subkey
            shared[name] = values[0]
    return bytes(msgpack.packb([VERSION, shared, columns]))


def decode(value: bytes, prefix: str, server_id: str) -> tuple[list[ReplicaRecord], str | None]:
    """The sound records in a value, and what was wrong with the others, if any. Never raises."""
    if value == FOREIGN:
        return [], "its swarm secret is not ours: give every member the same one"
    try:
        version, *body = msgpack.unpackb(value, use_list=False)
        if type(version) is int and version != VERSION:
            return [], f"it has version {version} and we read {VERSION}: upgrade the older side"
        shared, columns = ({name: item for name, item in part.items() if name in _CHECKS} for part in body)
        if version != VERSION or "uid" not in columns or any(type(c) is not tuple for c in columns.values()):
            raise ValueError
        (count,) = {len(column) for column in columns.values()}
    except (ValueError, TypeError, AttributeError, msgpack.UnpackException):
        return [], "it is malformed"
    if not count:
        return [], None
    for name, item in shared.items():
        if fault := _fault(name, item, prefix):
            return [], fault
    if missing := _CHECKS.keys() - {"id", *_DEFAULTS, *shared, *columns}:
        return [], f"it has no {min(missing)}"
    faults = {
        at: fault
        for name, column in columns.items()
        for at, item in enumerate(column)
        if (fault := _fault(name, item, prefix))
    }
    table = {name: repeat(item) for name, item in (_DEFAULTS | shared).items()} | columns
    table["id"] = repeat(server_id)
    made = enumerate(map(ReplicaRecord, *(table[name] for name in _CHECKS)))
    records = {record.uid: record for at, record in made if at not in faults}
    return list(records.values()), faults[min(faults)] if faults else None


def _fault(name: str, value: Any, prefix: str) -> str | None:
    if not _CHECKS[name](value):
        return f"its {name} is {reprlib.repr(value)}"
    if name == "uid" and prefix_of(value) != prefix:
        return f"its uid {reprlib.repr(value)} belongs under another prefix"
    if name == "address" and value != ("", 0) and not (is_host(value[0]) and 0 < value[1] < 65536):
        return f"its address {reprlib.repr(value)} is not a host and a port"
    return None


def _check_for(hint: Any) -> Callable[[Any], bool]:
    """A test for values of an annotated type. Numbers must be finite and not negative."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    parts = [_check_for(argument) for argument in arguments if argument is not ...]
    if origin in (types.UnionType, typing.Union):
        return lambda value: any(part(value) for part in parts)
    if origin is tuple and ... in arguments:
        return lambda value: type(value) is tuple and all(map(parts[0], value))
    if origin is tuple:
        return lambda value: (
            type(value) is tuple
            and len(value) == len(parts)
            and all(part(item) for part, item in zip(parts, value, strict=True))
        )
    if hint in (int, float):
        return lambda value: type(value) in (int, hint) and 0 <= value < math.inf
    if hint in (str, bytes, bool, type(None)):
        return lambda value: type(value) is hint
    raise TypeError(f"a record's field cannot have the type {hint}")


_CHECKS = {name: _check_for(hint) for name, hint in typing.get_type_hints(ReplicaRecord).items()}
_FIELDS = attrgetter(*_CHECKS)
_DEFAULTS: dict[str, Any] = {
    field.name: field.default
    for field in dataclasses.fields(ReplicaRecord)
    if field.default is not dataclasses.MISSING
}

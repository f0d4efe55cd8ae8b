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
    shared, columns = {}, {"uid": [record.uid for record in records]}
    for name in _CHECKS:
        if records and name not in ("uid", "id"):  # the id is the subkey
            values = [getattr(record, name) for record in records]
            if all(value == values[0] for value in values):
                shared[name] = values[0]
            else:
                columns[name] = values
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
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except (ValueError, TypeError, AttributeError, msgpack.UnpackException):
        return [], "it is malformed"
    if rows and (fault := _bad_field(shared)):
        return [], fault
    records, first_fault = {}, None
    for row in rows:
        fields = {**shared, **row, "id": server_id}
        if fault := _bad_field(row) or _bad_record(fields, prefix):
            first_fault = first_fault or fault
        else:
            records[fields["uid"]] = ReplicaRecord(**fields)
    return list(records.values()), first_fault


def _bad_field(fields: dict[str, Any]) -> str | None:
    for name, value in fields.items():
        if not _CHECKS[name](value):
            return f"its {name} is {reprlib.repr(value)}"
        if name == "address" and value != ("", 0) and not (is_host(value[0]) and 0 < value[1] < 65536):
            return f"its address {reprlib.repr(value)} is not a host and a port"
    return None


def _bad_record(fields: dict[str, Any], prefix: str) -> str | None:
    if missing := _REQUIRED - fields.keys():
        return f"it has no {min(missing)}"
    if prefix_of(fields["uid"]) != prefix:
        return f"its uid {reprlib.repr(fields['uid'])} belongs under another prefix"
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
_REQUIRED = {
    field.name for field in dataclasses.fields(ReplicaRecord) if field.default is dataclasses.MISSING
}

"""What the headers of requests and replies hold. docs/protocol.md has the table."""

import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from experts.errors import (
    Behind,
    Busy,
    ExpertsError,
    FrameError,
    GraphLost,
    NeedsRandomness,
    RemoteExpertError,
    ReplicaFault,
    TrainerConflict,
    WeightsChanged,
)
from experts.wire.codecs import CODECS, RAW
from experts.wire.frames import Header
from experts.wire.version import Version

T = TypeVar("T")

MAX_ERROR_CHARS = 20_000  # a deep traceback is about 5,000

_KINDS: dict[str, type[ExpertsError]] = {
    "behind": Behind,
    "busy": Busy,
    "changed": WeightsChanged,
    "conflict": TrainerConflict,
    "lost": GraphLost,
    "random": NeedsRandomness,
    "fault": ReplicaFault,
}


class Mode(NamedTuple):
    """The caller's switches, which change what a module computes."""

    training: bool
    grad: bool
    autocast: str | None  # a dtype's name


def field(header: Any, name: str, kind: type[T]) -> T:
    """Reads one field of a peer's header. Raises FrameError if it is missing or of another type."""
    value = header.get(name) if type(header) is dict else None
    if type(value) is not kind:
        raise FrameError(f"header field {name!r} should be a {kind.__name__}, not {value!r:.80}")
    return value


def optional(header: Any, name: str, kind: type[T]) -> T | None:
    return None if type(header) is dict and header.get(name) is None else field(header, name, kind)


def indices(header: Header, name: str, count: int) -> list[int]:
    """Reads a list of positions among `count` tensors."""
    values = field(header, name, list)
    for value in values:
        if type(value) is not int or not 0 <= value < count:
            raise FrameError(f"header field {name!r} should index {count} tensors, not be {values!r:.80}")
    return values


def amounts(header: Header, names: Sequence[str]) -> list[float]:
    values: list[Any] = list(map(header.get, names))
    for value in values:
        if type(value) is not float or not 0 <= value < math.inf:
            raise FrameError(f"header fields {names} should be finite and not negative, not {values!r:.80}")
    return values


def version(header: Header, name: str) -> Version | None:
    return None if header.get(name) is None else Version.read(header[name])


def versions(header: Header, count: int) -> list[Version | None]:
    """Of the weights that each of a request's parts ran on."""
    values = field(header, "versions", list)
    if len(values) != count:
        raise FrameError(f"{len(values)} versions came for {count} experts")
    return [None if value is None else Version.read(value) for value in values]


def read_mode(header: Header) -> Mode:
    match header.get("mode"):
        case [bool(training), bool(grad), None | "float16" | "bfloat16" as autocast]:
            return Mode(training, grad, autocast)
    raise FrameError(f"malformed mode {header.get('mode')!r:.80}")


def reply_codecs(request: Header, reply: Header, count: int) -> list[int]:
    """For each of a reply's `count` tensors. A request asks with one for all, or with a list."""
    asked = request["reply_codecs"]
    listed = asked if type(asked) is list else [asked]
    if not all(type(codec) is int and codec in CODECS.values() for codec in listed):
        raise FrameError(f"unknown codec in {asked!r:.80}")
    if type(asked) is not list:
        return listed * count
    return [listed[at] if at < len(listed) else RAW for at in reply.get("present", range(count))]


def blame_module(where: str, error: BaseException) -> RemoteExpertError:
    """Wraps what a hosted module raised."""
    name = type(error).__name__
    trace = "".join(traceback.format_exception(error))[-MAX_ERROR_CHARS:]
    return RemoteExpertError(f"{where} raised {name}: {error}", name, trace)


def write_error(error: ExpertsError) -> Header:
    message = str(error.args[0])[:MAX_ERROR_CHARS]
    if isinstance(error, RemoteExpertError):
        return {
            "kind": "module",
            "message": message,
            "type": error.remote_type,
            "trace": error.remote_traceback,
        }
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "fault")
    return {"kind": kind, "message": message}


def read_error(header: Header) -> ExpertsError:
    kind, message = field(header, "kind", str), field(header, "message", str)
    if kind == "module":
        return RemoteExpertError(message, field(header, "type", str), field(header, "trace", str))
    return _KINDS.get(kind, ReplicaFault)(message)

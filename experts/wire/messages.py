"""What the headers of requests and replies hold, and how to read a peer's. docs/internals.md lists them.

A call's arguments and outputs travel as a *tree* and a flat list of tensors. In a tree, plain values stand
for themselves, and everything else is a list that starts with a tag.
"""

import cmath
import math
import sys
import traceback
from collections import namedtuple
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, TypeVar

import torch

from experts.errors import (
    AlreadyTrained,
    BatchKilled,
    Behind,
    Busy,
    DeviceKilled,
    ExpertsError,
    FrameError,
    GraphLost,
    NeedsRandomness,
    RemoteExpertError,
    ReplicaFault,
    TrainerConflict,
    WeightsChanged,
)
from experts.scalars import read_all
from experts.wire.codecs import CODECS, FLOATS, RAW
from experts.wire.frames import DTYPE_NAMES, DTYPES, Header

T = TypeVar("T")

Tree = Any

MAX_DEPTH = 64  # real arguments nest three or four deep; this also stops a list that holds itself
MAX_INT_BITS = 14_000  # Python refuses to print an int of over 4,300 digits, even in an error message
MAX_FIELDS = 1024  # of a namedtuple: its stand-in is compiled, and then cached

_TENSOR, _TUPLE, _LIST, _DICT, _NAMED, _SIZE, _DTYPE, _BIG_INT = range(8)
ONE_TENSOR: Tree = [_TENSOR, 0]
# Of (args, kwargs), by the number of arguments, where all are tensors.
ARGUMENTS: dict[int, Tree] = {
    count: [_TUPLE, [_TUPLE, *([_TENSOR, at] for at in range(count))], [_DICT]] for count in (1, 2, 3)
}
ONE_ARGUMENT = ARGUMENTS[1]
_PLAIN = frozenset({type(None), bool, float, str, bytes})
_SUMMABLE = frozenset([*FLOATS, torch.complex64, torch.complex128])

MAX_ERROR_CHARS = 20_000  # a deep traceback is about 5,000

_KINDS: dict[str, type[ExpertsError]] = {
    "trained": AlreadyTrained,
    "behind": Behind,
    "busy": Busy,
    "changed": WeightsChanged,
    "conflict": TrainerConflict,
    "lost": GraphLost,
    "random": NeedsRandomness,
    "batch_killed": BatchKilled,
    "killed": DeviceKilled,
    "fault": ReplicaFault,
}


# After `train()`, after `eval()`, or before either, when each submodule is as its factory left it.
TrainingMode = bool | Literal["initial"]
INITIAL: Final = "initial"


class Mode(NamedTuple):
    """The caller's switches, which change what a module computes."""

    training: TrainingMode
    grad: bool
    autocast: str | None  # a dtype's name


class Version(NamedTuple):
    """Later states compare greater, also when a loaded checkpoint sets the step back."""

    epoch: int = 0  # the trainer that made it
    commit: int = 0  # that trainer's count of commits, shared by all its experts
    attempt: int = 0  # two attempts at one commit may round differently
    step: int = 0  # optimizer steps that the weights have had

    @property
    def is_first(self) -> bool:
        """Whether the weights are those that the expert began with. Only a reset has an attempt at step 0."""
        return self.step == 0 and (self.attempt > 0 or self == (0, 0, 0, 0))

    @classmethod
    def read(cls, value: Any) -> "Version":
        if not isinstance(value, list | tuple) or len(value) != 4 or not all(type(n) is int for n in value):
            raise FrameError(f"malformed version {value!r:.80}")
        return cls(*value)


def count_rows(tensors: Sequence[torch.Tensor]) -> int:
    """A call's size: the first dimension of its first tensor, or 1 if there is none."""
    return tensors[0].shape[0] if tensors and tensors[0].ndim else 1


def count_tokens(tensors: Sequence[torch.Tensor]) -> int:
    """The size of a call on a block of a language model, whose first tensor is [rows, tokens, ...]."""
    return tensors[0].shape[:2].numel() if tensors else 1


def not_finite(tensors: Iterable[torch.Tensor]) -> str | None:
    """The word NaN if any of them holds one, or else inf if any holds that."""
    given = [(tensor, own.sum()) for tensor in tensors if (own := _summable(tensor)) is not None]
    found = None
    # A sum is the quickest way to rule them out, but it can also overflow by itself.
    for (tensor, _), total in zip(given, read_all([total for _, total in given]), strict=True):
        if not cmath.isfinite(total) and (own := _summable(tensor)) is not None:
            if own.isnan().any():
                return "NaN"
            found = "inf" if found or own.isinf().any() else None
    return found


def _summable(tensor: torch.Tensor) -> torch.Tensor | None:
    """None if its values cannot be other than finite."""
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.dtype in _SUMMABLE:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex64)
    # bfloat16 has the range of them all.
    return tensor.bfloat16() if str(tensor.dtype).startswith("torch.float8") else None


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


def training_mode(header: Header) -> TrainingMode | None:
    return INITIAL if header.get("training") == INITIAL else optional(header, "training", bool)


def read_mode(header: Header) -> Mode:
    match header.get("mode"):
        case [True | False | "initial" as training, bool(grad), None | "float16" | "bfloat16" as autocast]:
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


def flatten(value: object) -> tuple[Tree, list[torch.Tensor]]:
    """Takes the tensors out of `value`. A tensor that appears twice is listed once.

    Raises TypeError for a type that cannot travel, and ValueError for a value over one of the limits.
    """
    if isinstance(value, torch.Tensor):
        return ONE_TENSOR, [value]
    found: dict[int, tuple[int, torch.Tensor]] = {}
    tree = _flatten(value, found, 0)
    return tree, [tensor for _, tensor in found.values()]


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    """Rebuilds a value with `leaves` in its tensors' places. Raises FrameError for a malformed tree."""
    if leaves and tree == ONE_TENSOR:  # as most results are
        return leaves[0]
    if tree and tree == ARGUMENTS.get(len(leaves)):  # and most calls
        return tuple(leaves), {}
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

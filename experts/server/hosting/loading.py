"""From an operator's words to modules: expert names, factories and their arguments.

Importing this does not import torch, so that a mistyped command fails at once.
"""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experts.errors import UsageError, few, one_line
from experts.swarm.records import prefix_of

if TYPE_CHECKING:
    from torch import nn

MAX_EXPERTS = 65_536  # per server; the largest open MoE models have about 23,000 in all

_CONSTANTS = {"True": True, "False": False, "None": None}  # as text, bias=False would be true
_NAMES = re.compile(r"([A-Za-z_][\w./-]{0,199}?)(?<![0-9])(0|[1-9][0-9]{0,8})(?::([0-9]{1,9}))?", re.ASCII)


class OnDemand(Mapping[str, "nn.Module"]):
    """Modules by name, each made anew when it is asked for."""

    on_demand = True

    def __init__(self, uids: Iterable[str], make: Callable[[str], "nn.Module"]) -> None:
        self._uids, self._make = dict.fromkeys(uids), make

    def __len__(self) -> int:
        return len(self._uids)

    def __iter__(self) -> Iterator[str]:
        return iter(self._uids)

    def __getitem__(self, uid: str) -> "nn.Module":
        if uid not in self._uids:
            raise KeyError(uid)
        return self._make(uid)


def expand_names(words: Sequence[str]) -> list[str]:
    """["ffn.0", "moe.0:2"] -> ["ffn.0", "moe.0", "moe.1"]."""
    names: dict[str, None] = {}
    for word in words:
        match = _NAMES.fullmatch(word)
        if not match:
            raise UsageError(
                f"{word!r} is not an expert's name: use a prefix and an index, as in ffn.0 or moe.0:8"
            )
        start = int(match[2])
        stop = int(match[3]) if match[3] else start + 1
        if stop <= start:
            raise UsageError(
                f"{word!r} names no expert: the range's end is excluded, so it must be above {start}"
            )
        if len(names) + stop - start > MAX_EXPERTS:
            raise UsageError(f"{word!r} takes this server past the limit of {MAX_EXPERTS} experts")
        names.update(dict.fromkeys(f"{match[1]}{index}" for index in range(start, stop)))
    return list(names)


def index_of(name: str) -> int:
    return int(name.removeprefix(prefix_of(name)))


def parse_arguments(pairs: Sequence[str], flag: str) -> dict[str, Any]:
    """["dim=8", "act=relu"] -> {"dim": 8, "act": "relu"}: values are JSON, else text."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise UsageError(f"{flag} {pair!r} should be NAME=VALUE, as in dim=1024")
        try:
            arguments[key] = json.loads(text)
        except (ValueError, RecursionError):
            arguments[key] = _CONSTANTS.get(text, text)
    return arguments


def split_spec(spec: str, flag: str) -> tuple[str, str]:
    """Checks as much of `file.py:callable` or `package.module:callable` as it can without importing."""
    source, _, path = spec.rpartition(":")
    if not source or not path:
        raise UsageError(f"{flag} {spec!r} should be file.py:callable or package.module:callable")
    if source.endswith(".py"):
        if not (file := Path(source).expanduser()).is_file():
            raise UsageError(f"{flag} {spec}: there is no file {file.absolute()}")
    elif "/" in source:
        raise UsageError(f"{flag} {spec}: a file's name must end in .py")
    return source, path


def find_callable(spec: str, flag: str) -> Callable[..., Any]:
    """Imports `file.py:callable` or `package.module:callable`. Raises UsageError."""
    from torch import nn

    source, path = split_spec(spec, flag)
    try:
        found: Any = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
    except SystemExit as error:  # as a training script that reads its own flags does
        raise UsageError(
            f"{flag} {spec}: {source} exits when imported: put its script under if __name__ == '__main__'"
        ) from error
    except Exception as error:
        raise UsageError(f"{flag} {spec}: importing {source} raised {_located(error)}") from error
    members = vars(found).items()
    own = [name for name, value in members if getattr(value, "__module__", None) == found.__name__]
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            listed = f"; it defines: {few(own)}" if own else ""
            raise UsageError(f"{flag} {spec}: {source} has no {path!r}{listed}")
        found = getattr(found, attribute)
    if not callable(found) or isinstance(found, nn.Module):
        raise UsageError(f"{flag} {spec}: {path} is a {type(found).__name__}, not a function or a class")
    return found  # type: ignore[no-any-return]


def build(factory: Callable[..., Any], arguments: Mapping[str, Any], name: str, seed: int) -> "nn.Module":
    """Calls the factory under a seed that depends on `seed` and `name` alone, so replicas start equal."""
    import numpy
    import torch

    label = getattr(factory, "__name__", "the factory")
    try:
        parameters = set(inspect.signature(factory).parameters)
    except ValueError:  # a builtin with no signature
        parameters = set()
    own = {key: value for key, value in {"name": name, "index": index_of(name)}.items() if key in parameters}
    mixed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:4], "little")
    random.seed(mixed)
    numpy.random.seed(mixed)
    torch.manual_seed(mixed)
    try:
        module = factory(**{**own, **arguments})
    except Exception as error:
        shown = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        raise UsageError(f"--module: {label}({shown}) raised {_located(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"--module: {label} returned a {type(module).__name__}, not a torch.nn.Module")
    # Training, --weights and sharding change a module in place, and each name has a seed of its own.
    for part in [module, *module.parameters()]:
        if (other := _built_for().setdefault(part, name)) != name:
            raise UsageError(
                f"--module: {label} gave {name} the module or a weight of {other}: "
                "make a new one in each call, or return a copy.deepcopy"
            )
    return module


@functools.cache
def _built_for() -> MutableMapping[object, str]:
    """The expert that each live module and weight belongs to."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def _import(name: str) -> Any:
    # As `python -m` does, which an installed command does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.resolve()
    name = path.stem
    if (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name = f"hosted_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader  # any path that ends in .py has both
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, so that it finds its neighbours
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _located(error: Exception) -> str:
    """With the line of the user's code that we called, since no traceback is shown."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
    where = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {one_line(error):.400}{where}"

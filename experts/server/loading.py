"""From an operator's words to modules: expert names, factories, their arguments and weight files."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import safetensors
import torch
from torch import nn

from experts.errors import ExpertsError, UsageError

MAX_EXPERTS = 65_536  # per server; the largest open MoE models have about 23,000 in all

_NAMES = re.compile(r"([A-Za-z_][\w./-]{0,199}?)(0|[1-9][0-9]{0,8})(?::([0-9]{1,9}))?", re.ASCII)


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
    return int(name[len(name.rstrip("0123456789")) :])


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
            arguments[key] = text
    return arguments


def find_callable(spec: str, flag: str) -> Callable[..., Any]:
    """Imports `file.py:callable` or `package.module:callable`."""
    source, _, path = spec.rpartition(":")
    if not source or not path:
        raise UsageError(f"{flag} {spec!r} should be file.py:callable or package.module:callable")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UsageError(f"{flag} {spec}: there is no file {Path(source).absolute()}")
    try:
        found: Any = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
    except Exception as error:
        raise UsageError(f"{flag} {spec}: importing {source} raised {_one_line(error)}") from error
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            own = [k for k, v in vars(found).items() if getattr(v, "__module__", None) == found.__name__]
            raise UsageError(f"{flag} {spec}: {source} has no {path!r}; it defines: {', '.join(own[:20])}")
        found = getattr(found, attribute)
    if not callable(found) or isinstance(found, nn.Module):
        raise UsageError(f"{flag} {spec}: {path} is a {type(found).__name__}, not a function or a class")
    return found  # type: ignore[no-any-return]


def build(factory: Callable[..., Any], arguments: Mapping[str, Any], name: str, seed: int) -> nn.Module:
    """Calls the factory under a seed that depends on `seed` and `name` alone, so replicas start equal."""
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
        raise UsageError(f"--module: {label}({shown}) raised {_one_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"--module: {label} returned a {type(module).__name__}, not a torch.nn.Module")
    return module


def load_weights(modules: Mapping[str, nn.Module], path: Path, prefix: str) -> None:
    """Loads each module from the keys under `prefix`, in which {name} and {index} stand for its own.

    Reads safetensors, or a torch.save file with `weights_only`. Every key must match.
    """
    with _open_weights(path) as (keys, read):
        for name, module in modules.items():
            start = prefix.replace("{index}", str(index_of(name))).replace("{name}", name)
            start += "." if start and not start.endswith(".") else ""
            state = {key.removeprefix(start): read(key) for key in keys if key.startswith(start)}
            try:
                result = module.load_state_dict(state, strict=False)
            except RuntimeError as error:
                raise ExpertsError(f"--weights {path} does not fit {name}: {_one_line(error)}") from None
            own = module.state_dict(keep_vars=True)
            loaded = {id(own[key]) for key in state if key in own}
            # safetensors stores one name of tied weights.
            missing = [start + key for key in result.missing_keys if id(own[key]) not in loaded]
            if missing or result.unexpected_keys:
                problem = f"lacks {_few(missing)}" if missing else f"also has {_few(result.unexpected_keys)}"
                raise ExpertsError(
                    f"--weights {path} does not fit {name}: it {problem}; "
                    f"its keys are {_few(keys)}, so check --weights-prefix (now {prefix!r})"
                )


@contextmanager
def _open_weights(path: Path) -> Iterator[tuple[list[str], Callable[[str], torch.Tensor]]]:
    if not path.is_file():
        raise UsageError(f"--weights: there is no file {path.absolute()}")
    try:
        with path.open("rb") as file:
            start = file.read(9)
        # Told by content, since people name both kinds .bin, .pt and .ckpt.
        lazy = safetensors.safe_open(path, "pt") if start[8:] == b"{" else None
        state = None if lazy else torch.load(path, "cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except Exception as error:
        raise ExpertsError(
            f"--weights {path} cannot be read as safetensors or as a torch.save of a state_dict "
            f"({type(error).__name__}); it starts with {start!r}"
            if not isinstance(error, PermissionError)
            else f"--weights {path} cannot be read: {error.strerror}"
        ) from error
    if lazy:
        with lazy:
            yield list(lazy.keys()), lazy.get_tensor
    else:
        flat = dict(_leaves(state, ""))
        yield list(flat), flat.__getitem__


def _leaves(state: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Training scripts save {"model": state_dict, ...}: that reads as keys under "model."."""
    if isinstance(state, torch.Tensor):
        yield key.removesuffix("."), state
    elif isinstance(state, Mapping):
        for name, value in state.items():
            yield from _leaves(value, f"{key}{name}.")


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
    spec.loader.exec_module(module)
    return module


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def _few(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "") or "none"

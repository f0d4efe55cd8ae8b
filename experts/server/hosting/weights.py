"""Loads modules from a checkpoint file, as people save them."""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from experts.errors import ExpertsError, few, one_line
from experts.server.hosting.loading import index_of

# What training scripts, Lightning and DDP put before a model's own keys.
_WRAPPER = re.compile(r"(model|module|state_dict|model_state_dict)\.")
_COMPILED = "_orig_mod."  # torch.compile adds this at any depth


def load_weights(modules: Mapping[str, nn.Module], path: Path, prefix: str = "") -> None:
    """Loads each module from the keys under `prefix`, in which {name} and {index} stand for its own.

    Reads safetensors, or a torch.save file with `weights_only`, and looks inside the usual wrappers.
    Raises ExpertsError unless every key matches.
    """
    with _open(path) as (stored_keys, read):
        stored = {_plain(key): key for key in stored_keys}
        wrappers = sorted({wrapper for key in stored for wrapper in _wrappers(key)})
        for name, module in modules.items():
            own = module.state_dict(keep_vars=True)
            names = {_plain(key): key for key in own}
            asked = _plain(prefix).replace("{index}", str(index_of(name))).replace("{name}", name)
            asked += "." if asked and not asked.endswith(".") else ""
            fitting = (w + asked for w in wrappers if any(w + asked + key in stored for key in names))
            start = next(fitting, asked)
            found = {key.removeprefix(start): stored[key] for key in stored if key.startswith(start)}
            state = {names.get(key, key): read(source) for key, source in found.items()}
            try:
                result = module.load_state_dict(state, strict=False)
            except RuntimeError as error:
                raise ExpertsError(f"--weights {path} does not fit {name}: {one_line(error):.400}") from None
            loaded = {id(own[key]) for key in state if key in own}
            # safetensors stores one name of tied weights.
            missing = [start + key for key in result.missing_keys if id(own.get(key)) not in loaded]
            if missing or result.unexpected_keys:
                problem = f"lacks {few(missing)}" if missing else f"also has {few(result.unexpected_keys)}"
                advice = _advise(list(stored), list(names), start, index_of(name))
                raise ExpertsError(f"--weights {path} does not fit {name}: it {problem}; {advice}")


def _advise(stored: Sequence[str], wanted: Sequence[str], tried: str, index: int) -> str:
    """Names the prefixes under which the file has every wanted key."""
    present = set(stored)
    starts = [key.removesuffix(wanted[0]) for key in stored if wanted and key.endswith("." + wanted[0])]
    fits = [start for start in ["", *starts] if start != tried and all(start + k in present for k in wanted)]
    if not fits or not wanted:
        return f"its keys are {few(stored) or 'none'}, so check --module, --arg and --weights-prefix"
    general = [re.sub(rf"\b{index}\.$", "{index}.", start) for start in fits]
    best_first = sorted(general, key=lambda start: "{index}" not in start)
    return f"try --weights-prefix {few([repr(start) for start in best_first])}"


def _plain(key: str) -> str:
    return key.replace(_COMPILED, "")


def _wrappers(key: str) -> Iterator[str]:
    """The empty prefix, then each longer run of wrappers that `key` starts with."""
    end = 0
    yield ""
    while match := _WRAPPER.match(key, end):
        end = match.end()
        yield key[:end]


@contextmanager
def _open(path: Path) -> Iterator[tuple[list[str], Callable[[str], torch.Tensor]]]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise ExpertsError(f"--weights {path} cannot be read: {error.strerror}") from error
    try:
        # Told by content, since people name both kinds .bin, .pt and .ckpt.
        lazy = safetensors.safe_open(path, "pt") if start[8:] == b"{" else None
        state = None if lazy else _load(path, zipped=start.startswith(b"PK"))
    except Exception as error:
        raise ExpertsError(f"--weights {path} {_why_unreadable(error, start)}") from error
    if lazy:
        with lazy:
            yield list(lazy.keys()), lazy.get_tensor
    else:
        flat = dict(_leaves(state, ""))
        yield list(flat), flat.__getitem__


def _load(path: Path, zipped: bool) -> Any:
    if path.suffix != ".safetensors":
        return torch.load(path, "cpu", weights_only=True, mmap=zipped)
    with path.open("rb") as file:  # given this path, torch would trust its suffix
        return torch.load(file, "cpu", weights_only=True)


def _why_unreadable(error: Exception, start: bytes) -> str:
    if start.startswith(b"version h"):
        return "is a Git LFS pointer: run `git lfs pull`"
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"holds a pickled {found[1]}, and loading that could run code: "
            "save only the weights, with torch.save(model.state_dict(), FILE)"
        )
    return (
        f"is cut short, or is neither safetensors nor a torch.save of a state_dict "
        f"({type(error).__name__}); it starts with {start!r}"
    )


def _leaves(state: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Training scripts save {"model": state_dict, ...}: that reads as keys under "model."."""
    if isinstance(state, torch.Tensor):
        yield key.removesuffix("."), state
    elif isinstance(state, Mapping):
        for name, value in state.items():
            yield from _leaves(value, f"{key}{name}.")

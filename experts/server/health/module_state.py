"""Tells whether a module changes as it is called. Running such a one would alter its callers' results."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch import nn

from experts.server.hosting import attributes, identity

_TORCH_OWN = frozenset(vars(nn.Module()))
_MAX_BYTES = 256 << 10  # that are looked at of each value, which may be a whole data set


def writes_to(tensor: torch.Tensor) -> int:
    """Counts the changes that torch has made in place. Failing memory makes none."""
    return 0 if tensor.is_inference() else tensor._version


class _Digest:
    """A file that only hashes."""

    def __init__(self) -> None:
        self.hash, self.room = hashlib.sha256(), 0

    def write(self, written: Any) -> None:
        self.room -= memoryview(written).nbytes
        if self.room < 0:
            raise OverflowError
        self.hash.update(written)


class _Describer(pickle.Pickler):
    """Walks any value, but stops at tensors, modules and functions."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self.named: list[object] = []  # by their ids, which stay their own only while they live

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, torch.Tensor | nn.Module | FunctionType):
            return None
        self.named.append(value)
        return f"{id(value)} {writes_to(value) if isinstance(value, torch.Tensor) else ''}"


class ModuleState:
    """A module's attributes, the variables that its `forward` names, and its weights if they are frozen."""

    def __init__(self, module: nn.Module, frozen: bool) -> None:
        self._module, self._frozen = module, frozen
        self._first, self._named = self._describe()

    def changed(self) -> bool:
        return self._may_write or self._describe()[0] != self._first

    @cached_property
    def _may_write(self) -> bool:
        return attributes.may_write(self._module)

    def _describe(self) -> tuple[bytes, list[object]]:
        describer = _Describer(digest := _Digest())
        for value in self._values():
            digest.room = _MAX_BYTES
            with suppress(Exception):  # such as for a lock, or a Python module
                describer.dump(value)
        return digest.hash.digest(), describer.named

    def _values(self) -> Iterator[object]:
        if self._frozen:
            yield list(identity.weights(self._module).values())
        for part in self._module.modules():
            own = [value for name, value in vars(part).items() if name not in _TORCH_OWN]
            yield from own
            for function in (type(part).forward, *own):
                if isinstance(function, FunctionType) and not str(function.__module__).startswith("torch."):
                    yield from map(function.__globals__.get, function.__code__.co_names)
                    for cell in function.__closure__ or ():
                        with suppress(ValueError):  # not assigned yet
                            yield cell.cell_contents

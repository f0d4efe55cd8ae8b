"""The files that a module's calls read. Their content counts in its identity, and in each of its replies.

Python's audit hook reports them. It stays for the life of the process, so only a module that may read one
has it installed.
"""

import hashlib
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy
import torch
from torch import nn

from experts.server.hosting import attributes

Site = tuple[tuple[CodeType, int], ...]  # the lines of a module's code that led to a read
Sites = dict[Site, dict[str, str]]  # the digest of each file read there, by each of its names

_MAX_NAMES = 256  # kept for a site; the oldest go, once replies have carried them
_SETTLED_S = 2.0  # until then, a file may change again within one tick of its timestamp
# What these open is code, or a compiler's cache.
_MACHINERY = (
    "importlib",
    "linecache",
    "zoneinfo",
    "torch._dynamo.convert_frame",
    "torch._inductor",
    "triton",
    "numba",
    "experts.models.kernels.compiled",
)
_SYSTEM = ("/proc/", "/sys/", "/dev/", *(f"{one.__path__[0]}/" for one in (torch, numpy)))
_ENTRIES = ("_call_impl", "forward_cached")  # torch's way into a module, and a session's

any_read = False  # until then, replies need no report
_watched: "weakref.WeakKeyDictionary[nn.Module, FilesRead]" = weakref.WeakKeyDictionary()


class FilesRead:
    """Of one replica. A line that only its twins have run counts too, since they may share a cache."""

    def __init__(self, module: nn.Module, outside: attributes.Outside, twin: "FilesRead | None") -> None:
        self._outside, self._written = outside, set[int]()
        self._own: Sites = {}
        self._of_twins: Sites = twin._of_twins if twin else {}
        _watched[module] = self
        _install_hook()

    def digests(self) -> dict[str, str]:
        sites = self._of_twins | self._own
        return {name: digest for found in sites.values() for name, digest in found.items()}

    def aspects(self) -> dict[str, str]:
        """What counts in the identity, after its trials."""
        named = [_digest_of(path) for path in self._outside.paths if self._counts(os.path.abspath(path))]
        contents = " ".join(sorted({*self.digests().values(), *named} - {""}))
        found = {f"environment variable {name}": os.environ[name] for name in self._outside.variables}
        if contents:
            found["the files that it reads"] = contents
        return {label: _hash(text) for label, text in found.items()}

    def note(self, path: str, flags: int, site: Site) -> None:
        global any_read
        if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):  # what it writes is its state or its cache
            if len(self._written) < 1 << 16:
                self._written.add(hash(path))
        elif self._counts(path):
            # Hosts agree on where it lies from one of these, which one being unknown.
            bases = ["/", os.getcwd(), os.path.expanduser("~"), os.path.dirname(site[-1][0].co_filename)]
            places = [f"{at} {os.path.relpath(path, base or '.')}" for at, base in enumerate(bases)]
            names = [f"{os.path.basename(path)!a} {_hash(place)}" for place in places]
            kept = [pair for pair in self._own.get(site, {}).items() if pair[0] not in names]
            found = dict(kept[-_MAX_NAMES:]) | dict.fromkeys(names, _digest_of(path))
            self._own[site] = self._of_twins[site] = found
            any_read = True

    def _counts(self, path: str) -> bool:
        if hash(path) in self._written or (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")):
            return False
        ignored = self._outside.ignored
        inside = any(f"{path}/".startswith(f"{os.path.abspath(one)}/") for one in ignored if one)
        return not inside and os.path.basename(path) not in ignored


def report(readers: Iterable[FilesRead | None]) -> dict[str, Any]:
    """For the reply to a call with these parts."""
    found = [reader.digests() if reader else {} for reader in readers]
    return {"files": found} if any(found) else {}


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        with suppress(Exception):  # it would be raised by whatever opens the file
            _on_open(os.fsdecode(arguments[0]), arguments[2], sys._getframe().f_back)


def _on_open(path: str, flags: int, frame: FrameType | None) -> None:
    lines: list[tuple[CodeType, int]] = []
    while frame:
        home, code = frame.f_globals.get("__name__", ""), frame.f_code
        if home == __name__ or home.startswith(_MACHINERY) or code.co_name == "<module>":
            return
        if not attributes.is_library(home):
            lines.append((code, frame.f_lineno))
        called = frame.f_locals.get("self") if code.co_name in _ENTRIES else None
        if lines and isinstance(called, nn.Module) and (reader := _watched.get(called)):
            reader.note(os.path.abspath(path), flags, tuple(lines))
            return
        frame = frame.f_back


def _digest_of(path: str) -> str:
    """Empty if there is no such file to read."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            changed = found.st_ctime_ns if time.time() > found.st_ctime + _SETTLED_S else time.time_ns()
            return _read(path, (found.st_ino, found.st_size, changed))
    return ""


@lru_cache(maxsize=4096)
def _read(path: str, version: object) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

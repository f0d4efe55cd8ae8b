"""Bounds that clients and servers both work from, and what this process may use of its host.

A container, a systemd unit or a Slurm job is a cgroup, whose limits the host's own figures do not show.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CEILING_S = 3600.0  # the longest that anyone waits for a live peer: a hung kernel still has a heartbeat

_SELF = Path("/proc/self")


def usable_memory_bytes(process: Path = _SELF) -> int:
    """`process` is its folder in /proc."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups(process, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):  # the last is version 1's
            limits += _numbers(group / name)
    return min(limits)


def usable_cores(process: Path = _SELF) -> int:
    """Those that it may run on, or its CPU quota, rounded up, if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity") and not _openmp_binds()
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups(process, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(times_us := _numbers(group / "cpu.max") or version_1) == 2:
            limits.append(math.ceil(times_us[0] / times_us[1]))
    return min(limits)


def _openmp_binds() -> bool:
    """Importing torch then ties this thread to one core, which says nothing of the process."""
    if setting := os.environ.get("OMP_PROC_BIND"):
        return setting.lower() != "false"
    return any(map(os.environ.get, ("OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")))


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of its cgroup and of every visible ancestor, since each one's limit applies."""
    # Version 2 has one tree, which lists no controllers.
    groups = [line.split(":", 2) for line in _lines(process / "cgroup")]
    paths = {name: PurePosixPath(path) for _, names, path in groups for name in names.split(",")}
    for line in _lines(process / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            root, folder = (_unescape(field) for field in mount.split(" ")[3:5])
            own = paths.get("" if kind == "cgroup2" else controller)
            if own and own.is_relative_to(root) and ".." not in (below := own.relative_to(root)).parts:
                yield from (Path(folder, part) for part in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _numbers(file: Path) -> list[int]:
    """No limit is written as "max" or -1, and gives no number."""
    return [int(word) for word in _text(file).split() if word.isdecimal() and int(word)]


def _lines(file: Path) -> list[str]:
    """Not `splitlines`, which also cuts at characters that a folder's name may hold."""
    return [line for line in _text(file).split("\n") if line]


def _text(file: Path) -> str:
    with suppress(OSError):  # not Linux, or not this version
        return os.fsdecode(file.read_bytes())
    return ""


HOST_MEMORY_BYTES = usable_memory_bytes()
CORES = usable_cores()

"""Shares a host's cores among the processes of a swarm: every way in which we steer torch's OpenMP threads.

Between two operations they spin, by default for milliseconds. That suits a process that has the cores to
itself, and makes those that share them many times slower. We change how they wait, and their number only
to fit a CPU quota. A user's own settings are left alone.

Importing this does not import torch, whose runtime reads the environment as it loads.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from experts import limits

# 10,000 spins, about 0.3 ms, outlast the Python between a block's operations. With ACTIVE, libgomp cuts
# them to 1,000 and not to 100 while the process has more threads than cores: see `tend`.
_OURS = {"GOMP_SPINCOUNT": "10000", "OMP_WAIT_POLICY": "ACTIVE"}
_SETTINGS = (*_OURS, "KMP_BLOCKTIME")
_LOOK_S = 0.1
_CROWDED = 0.6  # a thread's wait for a core, over its time on one. Turns cost up to 0.3, and a rival 0.85
_HOLD_S = 2.0  # short spins hide most of that sign, so they last this long before we look again
_SOFT_PAUSE = 1  # from omp.h
_FORKED = 0x40  # Linux's PF_FORKNOEXEC

_libraries = ctypes.CDLL(None)

computing = 0  # the native id of the last thread to work on a call: the one that `tend` watches
# Ends the calling thread's idle OpenMP threads. torch starts them again when it next needs them.
rest: Callable[[], object] = int


def environment() -> dict[str, str]:
    """What to add to this process's for a server."""
    if any(name in os.environ for name in _SETTINGS):
        return {}
    return {**_OURS, "KMP_BLOCKTIME": "1"}  # for LLVM's and Intel's runtimes, which would then never sleep


def fit_threads() -> int | None:
    """For a process of our own: torch starts a thread for each core, whatever its quota.

    Returns their number, if it has changed that.
    """
    import torch

    if torch.get_num_threads() <= limits.CORES or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return None
    torch.set_num_threads(limits.CORES)
    return limits.CORES


@cache
def take_charge() -> None:
    """Call it once torch is imported. Until then, `rest` and `tend` do nothing."""
    global rest
    given = {name: os.environ[name] for name in _OURS if name in os.environ}
    with suppress(OSError, AttributeError):  # not Linux, or no OpenMP 5
        if (environment() or given == _OURS) and not int(
            _read("stat").rpartition(")")[2].split()[6]
        ) & _FORKED:
            rest = partial(_libraries.omp_pause_resource_all, _SOFT_PAUSE)


def _stand_down() -> None:
    """A forked process would wait for ever for its parent's threads to end."""
    global rest
    rest = int


os.register_at_fork(after_in_child=_stand_down)


class _Watch(threading.local):
    thread, due_at, crowded_until = 0, 0.0, 0.0
    totals_ns = (0, 0)
    ran_ns = waited_ns = 0.0  # lately


_watch = _Watch()


def tend() -> None:
    """Keeps spins short for as long as others compute at once. Call it often, from a thread with no work.

    The count is fixed at start-up, but libgomp documents a lower one for a process that has more threads
    than cores. So this thread then keeps that many, all asleep.
    """
    if rest is not int and (now := time.monotonic()) >= _watch.due_at:
        _watch.due_at = now + _LOOK_S
        if _is_crowded():
            _watch.crowded_until = now + _HOLD_S
        if now < _watch.crowded_until:
            _libraries.GOMP_parallel(_libraries.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
        else:
            rest()


def _is_crowded() -> bool:
    watch, thread = _watch, computing
    try:
        ran_ns, waited_ns = map(int, _read(f"task/{thread}/schedstat").split()[:2])
    except OSError:  # it has ended
        return False
    has_run = thread == watch.thread and ran_ns > watch.totals_ns[0] + _LOOK_S * 1e8  # a tenth of the time
    if has_run:
        watch.ran_ns = watch.ran_ns / 2 + ran_ns - watch.totals_ns[0]
        watch.waited_ns = watch.waited_ns / 2 + waited_ns - watch.totals_ns[1]
    watch.thread, watch.totals_ns = thread, (ran_ns, waited_ns)
    return has_run and watch.waited_ns > _CROWDED * watch.ran_ns


def _read(name: str) -> str:
    return Path("/proc/self", name).read_text(errors="replace")

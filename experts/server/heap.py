"""While large calls come, a server keeps the memory that they free.

glibc returns each block over 32 MiB at once, and faulting a new one in takes several times longer than an
elementwise kernel that fills it. Another allocator, or one that the operator has tuned, is left alone.
No torch here: it starts threads.
"""

import ctypes
import os
import platform
import time

LARGE_BYTES = 16 << 20  # of a request: its module's tensors are then likely to pass glibc's own limit
KEEP_S = 30.0  # one call in this time pays for fresh memory

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_USUAL_BYTES = 32 << 20  # where glibc's own tuning ends, which the first mallopt turns off
_KEPT_BYTES = 256 << 20  # the largest block. Beyond it, holes in the heap would waste too much

_libc: ctypes.CDLL | None = None  # once this process's allocator is ours to tune
_kept_at: float | None = None


def unite() -> None:
    """Call it before any thread starts. A thread's own heap cannot hold a block of 64 MiB."""
    global _libc
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_ARENA_MAX, 1)


def expect(request_bytes: int) -> None:
    global _kept_at
    if request_bytes >= LARGE_BYTES and _kept_at is None and _libc:
        _kept_at = time.monotonic()
        for nbytes in (_USUAL_BYTES, _KEPT_BYTES):  # before 2.35, glibc refuses the second
            _keep_up_to(_libc, nbytes)


def give_back() -> None:
    """Returns what is free to the system, if it has been kept for `KEEP_S`."""
    global _kept_at
    if _libc and _kept_at is not None and time.monotonic() >= _kept_at + KEEP_S:
        _keep_up_to(_libc, _USUAL_BYTES)
        _libc.malloc_trim(ctypes.c_size_t(0))
        _kept_at = None


def _keep_up_to(libc: ctypes.CDLL, block_bytes: int) -> None:
    if libc.mallopt(_MMAP_THRESHOLD, block_bytes):
        libc.mallopt(_TRIM_THRESHOLD, 2 * block_bytes)

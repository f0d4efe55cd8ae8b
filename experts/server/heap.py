"""While large calls come, a server keeps the memory that they free.

glibc returns each block over 32 MiB at once, and faulting a new one in takes several times longer than an
elementwise kernel that fills it. Another allocator, or one that the operator has tuned, is left alone.
"""

import ctypes
import os
import platform
import threading
import time

LARGE_BYTES = 16 << 20  # of a request: its module's tensors are then likely to pass glibc's own limit
KEEP_S = 30.0  # one call in this time pays for fresh memory

# A thread's own heap cannot hold a block of 64 MiB. And the slivers that aligning a tensor cuts off must not
# be cached apart: its block would be too short for the next one, and the heap would grow fourfold.
_TUNABLES = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_USUAL_BYTES = 32 << 20  # where glibc's own tuning ends, which the first mallopt turns off
_KEPT_BYTES = 256 << 20  # the largest block. Beyond it, holes in the heap would waste too much

_libc = ctypes.CDLL(None)
_ours = os.environ.get("GLIBC_TUNABLES") == _TUNABLES
_lock = threading.Lock()
_kept_at: float | None = None


def environment() -> dict[str, str]:
    """What to add to this process's for a server. glibc reads it only as a program starts."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return {"GLIBC_TUNABLES": _TUNABLES} if platform.libc_ver()[0] == "glibc" and not tuned else {}


def expect(request_bytes: int) -> None:
    global _kept_at
    if request_bytes >= LARGE_BYTES and _kept_at is None and _ours:
        with _lock:
            _kept_at = time.monotonic()
            for nbytes in (_USUAL_BYTES, _KEPT_BYTES):  # before 2.35, glibc refuses the second
                _keep_up_to(nbytes)


def give_back() -> None:
    """Returns what is free to the system, if it has been kept for `KEEP_S`."""
    global _kept_at
    if _kept_at is not None and time.monotonic() >= _kept_at + KEEP_S:
        with _lock:
            _kept_at = None
            _keep_up_to(_USUAL_BYTES)
            _libc.malloc_trim(ctypes.c_size_t(0))


def _keep_up_to(block_bytes: int) -> None:
    if _libc.mallopt(_MMAP_THRESHOLD, block_bytes):
        _libc.mallopt(_TRIM_THRESHOLD, 2 * block_bytes)

"""Keeps large tensors from paying for fresh pages: every way in which we tune memory allocation.

glibc returns each block over 32 MiB at once, and faulting a new one in takes several times longer than an
elementwise kernel that fills it. So while large calls come, a server keeps the memory that they free. Another
allocator, or one that the operator has tuned, is left alone.

Importing this does not import torch: `experts serve` starts again before it pays for that.
"""

import ctypes
import mmap
import os
import platform
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_HUGE_PAGE = 2 << 20  # x86-64 and most arm64 kernels
HUGE_BYTES = 2 * _HUGE_PAGE  # a block this long holds a whole huge page, however it is aligned
_WARMING_BYTES = 16 << 20  # glibc learns from blocks of up to 32 MiB
_ALIGNMENT = 64  # that of torch's own allocator
_OFF_HEAP_BYTES = 64 << 10  # from here, rounding up to whole pages wastes little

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


def restart_if_untuned() -> None:
    """As the same process, and by its script if it can, so that `ps` and `pkill` know its name."""
    if not (variables := environment()):
        return
    with suppress(OSError):  # it only serves large calls more slowly
        command = [sys.executable, *sys.orig_argv[1:]]
        shebang = os.fsencode(f"#!{sys.executable}\n")
        if command[1:] == sys.argv and Path(sys.argv[0]).read_bytes().startswith(shebang):
            command = sys.argv
        os.execve(command[0], command, {**os.environ, **variables})


def keep_freed_memory() -> None:
    """For a request of `LARGE_BYTES` or more."""
    global _kept_at
    if _kept_at is None and _ours:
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


def use_huge_pages(address: int, nbytes: int) -> None:
    """Faulting in fresh 4 KiB pages costs more than the transfer that fills them."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(nbytes - skip), mmap.MADV_HUGEPAGE)


@cache
def warm_up() -> None:
    """Frees one untouched block, as any large temporary would.

    glibc keeps twice the largest block that it has seen freed. A call frees four of one size, and the next
    would have to fault them in again.
    """
    bytes(_WARMING_BYTES)


def empty_weights(shapes: Mapping[str, "torch.Size"], dtype: "torch.dtype") -> dict[str, "torch.Tensor"]:
    """On huge pages, since decoding streams all of them for each token and misses the TLB.

    They lie side by side: each by itself is often smaller than a huge page.
    """
    import torch

    sizes = [-(-shape.numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape in shapes.values()]
    if sum(sizes) < _HUGE_PAGE or not all(sizes) or not hasattr(mmap, "MADV_HUGEPAGE"):
        return {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
    memory = mmap.mmap(-1, sum(sizes) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE, offset, sum(sizes) // _HUGE_PAGE * _HUGE_PAGE)
    weights = {}
    for (name, shape), size in zip(shapes.items(), sizes, strict=True):
        weights[name] = torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        offset += size
    return weights


def off_heap(tensor: "torch.Tensor", copy: bool = True) -> "torch.Tensor":
    """A copy in pages of its own, for a weight that is made among temporaries: it would pin their holes.

    A small one pins little, and glibc gives a large one its own pages anyway.
    """
    import torch

    if not tensor.is_cpu or not _OFF_HEAP_BYTES <= tensor.nbytes < _USUAL_BYTES:
        return tensor
    memory = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    strides = torch.empty_like(tensor, device="meta").stride()
    own = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, strides)
    return own.copy_(tensor) if copy else own

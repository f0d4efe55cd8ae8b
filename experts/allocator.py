"""Keeps large tensors from paying for fresh pages: every way in which we tune memory allocation."""

import ctypes
import mmap
from functools import cache

_HUGE_PAGE = 2 << 20  # x86-64 and most arm64 kernels
HUGE_BYTES = 2 * _HUGE_PAGE  # a block this long holds a whole huge page, however it is aligned
_WARMING_BYTES = 16 << 20  # glibc learns from blocks of up to 32 MiB

_libc = ctypes.CDLL(None)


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

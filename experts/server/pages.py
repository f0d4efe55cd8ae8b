"""How a server's process asks for memory. No torch here: it reads the setting at its first tensor."""

import os


def prefer_huge_pages() -> None:
    """For every large CPU tensor: faulting in 4 KiB pages takes longer than most kernels that fill them.

    Having glibc keep freed blocks is faster still, but its heap then grows to four times what is in use.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

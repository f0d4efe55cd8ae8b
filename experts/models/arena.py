"""Host memory for weights, on huge pages: decoding streams all of them for each token, and misses the TLB."""

import mmap
from collections.abc import Mapping
from contextlib import suppress

import torch

_HUGE_PAGE, _ALIGNMENT = 2 << 20, 64  # x86-64's, and that of torch's own allocator


def empty_weights(shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Side by side, since each by itself is often smaller than a huge page."""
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

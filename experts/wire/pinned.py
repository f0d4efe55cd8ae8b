"""Host memory that a GPU copies from and to directly, for the tensors of frames."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from experts.limits import HOST_MEMORY_BYTES
from experts.wire.frames import Spec, allocate

MIN_BYTES = 64 << 10  # a smaller copy's time is its launch, from any memory
BUDGET_BYTES = min(2 << 30, HOST_MEMORY_BYTES // 16)  # 2 GiB hold sixteen calls of 64 MiB each way


class PinnedPool:
    """Page-locked host memory, kept for good and reused under a budget. `pin` makes a block. Thread-safe.

    torch's own cache of it has no bound, and pinning takes longer than the copy that it speeds up.
    """

    def __init__(self, budget_bytes: int, pin: Callable[[int], torch.Tensor]) -> None:
        self.budget_bytes = budget_bytes
        self.nbytes = 0
        self._pin = pin
        # By size, in the powers of two that torch would round to anyway. Blocks come back without the lock,
        # since a collection may free a tensor on a thread that holds it.
        sizes = (1 << power for power in range(budget_bytes.bit_length()))
        self._free: dict[int, deque[torch.Tensor]] = {size: deque() for size in sizes if size >= MIN_BYTES}
        self._lock = threading.Lock()

    def lend(self, spec: Spec) -> torch.Tensor | None:
        """An uninitialised tensor, whose block returns when its last view is freed. None if there is none."""
        if spec.nbytes < MIN_BYTES or (block := self._take(1 << (spec.nbytes - 1).bit_length())) is None:
            return None
        loan = (ctypes.c_char * len(block)).from_address(block.data_ptr())  # the storage keeps this alive
        weakref.finalize(loan, self._free[len(block)].append, block)
        flat = torch.frombuffer(loan, dtype=spec.dtype, count=spec.nbytes // spec.dtype.itemsize)
        return flat.view(spec.shape) if spec.strides is None else flat.as_strided(spec.shape, spec.strides)

    def allocate(self, spec: Spec) -> torch.Tensor:
        """A tensor to receive into, in plain memory if there is no block. Raises MemoryError."""
        return allocate(spec) if (lent := self.lend(spec)) is None else lent

    def _take(self, size: int) -> torch.Tensor | None:
        with self._lock:
            if free := self._free.get(size):
                return free.pop()
            if self.nbytes + size > self.budget_bytes:
                return next((free.pop() for own, free in self._free.items() if own > size and free), None)
            self.nbytes += size
        try:
            return self._pin(size)
        except RuntimeError:  # the host will lock no more. It stays counted, so that the asking ends
            return None

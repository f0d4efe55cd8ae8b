"""Takes a request's tensors to the GPU before its turn, and its reply's back after it.

Both happen on the connection's thread, while another request computes.
"""

import threading
import weakref
from collections.abc import Sequence

import torch

from experts.limits import HOST_MEMORY_BYTES
from experts.server.cuda import SideStreams
from experts.server.device import is_out_of_memory, memory_bytes
from experts.server.pinned import PinnedPool
from experts.wire.frames import Spec, allocate

_MAX_PINNED_BYTES = 2 << 30  # sixteen calls of 64 MiB each way
_SHARE = 16  # of the host's memory for pinning, and of the device's for requests that wait


class Cargo:
    """A request's tensors, for each attempt at computing on them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors  # on the host
        self.ahead: Sequence[torch.Tensor] | None = None  # on the device, until the first attempt
        self.ahead_bytes = 0
        self._versions = [tensor._version for tensor in tensors]

    def take(self) -> Sequence[torch.Tensor]:
        ahead, self.ahead, self.ahead_bytes = self.ahead, None, 0
        return ahead or self.tensors

    def intact(self) -> bool:
        """On a CPU server, a module that works in place leaves nothing to try again with."""
        return self._versions == [tensor._version for tensor in self.tensors]


class Ferry:
    def __init__(self, streams: SideStreams, pinned_bytes: int, ahead_bytes: int) -> None:
        self.pinned = PinnedPool(pinned_bytes, streams.pin)
        self._streams = streams
        self._ahead_bytes = ahead_bytes
        self._waiting: weakref.WeakSet[Cargo] = weakref.WeakSet()  # a cancelled request just goes
        self._lock = threading.Lock()

    def allocate(self, spec: Spec) -> torch.Tensor:
        """A host tensor to receive into. Raises MemoryError."""
        return allocate(spec) if (lent := self.pinned.lend(spec)) is None else lent

    def send_ahead(self, cargo: Cargo) -> None:
        """If the budget or the device has no room, the copy is left to the request's turn."""
        nbytes = sum(tensor.nbytes for tensor in cargo.tensors)
        with self._lock:
            if nbytes + sum(other.ahead_bytes for other in self._waiting) > self._ahead_bytes:
                return
            cargo.ahead_bytes = nbytes
            self._waiting.add(cargo)
        try:
            cargo.ahead = self._streams.upload(cargo.tensors)
        except Exception as error:
            cargo.ahead_bytes = 0
            if not is_out_of_memory(error):
                raise

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Brings a finished turn's results to the host."""
        return self._streams.download(tensors, list(map(self._place_for, tensors)))

    def _place_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return None
        return self.pinned.lend(Spec(tensor.dtype, list(tensor.shape), list(tensor.stride()), tensor.nbytes))


def ferry_for(device: torch.device) -> Ferry | None:
    """Other accelerators copy within the request's turn."""
    if device.type != "cuda":
        return None
    pinned_bytes = min(_MAX_PINNED_BYTES, HOST_MEMORY_BYTES // _SHARE)
    return Ferry(SideStreams(device), pinned_bytes, memory_bytes(device) // _SHARE)

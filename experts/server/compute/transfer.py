"""Takes a request's tensors to the GPU before its turn, and its reply's back after it.

Both happen on the connection's thread, while another request computes.
"""

import threading
import weakref
from collections.abc import Sequence

import torch

from experts.server.compute.device import memory_bytes
from experts.wire.frames import Spec
from experts.wire.pinned import BUDGET_BYTES, PinnedPool

_SHARE = 16  # of the device's memory, for requests that wait


class SideStreams:
    """A CUDA stream for each direction. Any thread may call, and only that thread waits for its copies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inward, self._outward = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def pin(self, nbytes: int) -> torch.Tensor:
        torch.cuda.set_device(self._device)  # or a new thread would open a context on GPU 0
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        torch.cuda.set_device(self._device)
        try:
            with torch.cuda.stream(self._inward):
                copies = [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        finally:  # also after a failure: the host's memory is about to be reused
            self._inward.synchronize()
        for copy in copies:  # or, once freed, the next upload could overwrite it under a running kernel
            copy.record_stream(torch.cuda.default_stream(self._device))
        return copies

    def download(
        self, tensors: Sequence[torch.Tensor], places: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor]:
        """Each into its place, if it has one. The kernels that make them must have finished."""
        torch.cuda.set_device(self._device)
        try:
            with torch.cuda.stream(self._outward):
                return [
                    tensor.cpu() if place is None else place.copy_(tensor, non_blocking=True)
                    for tensor, place in zip(tensors, places, strict=True)
                ]
        finally:
            self._outward.synchronize()


class Upload:
    """A request's tensors on the device, from before its turn until its first attempt."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.tensors: Sequence[torch.Tensor] = ()

    def take(self) -> Sequence[torch.Tensor]:
        tensors, self.tensors, self.nbytes = self.tensors, (), 0
        return tensors


class Transfer:
    def __init__(self, streams: SideStreams, pinned_bytes: int, ahead_bytes: int) -> None:
        self.pinned = PinnedPool(pinned_bytes, streams.pin)
        self._streams = streams
        self._ahead_bytes = ahead_bytes
        self._waiting: weakref.WeakSet[Upload] = weakref.WeakSet()  # a cancelled request just goes
        self._lock = threading.Lock()

    def allocate(self, spec: Spec) -> torch.Tensor:
        """A host tensor to receive into. Raises MemoryError."""
        return self.pinned.allocate(spec)

    def send_ahead(self, tensors: Sequence[torch.Tensor]) -> Upload | None:
        """None if there is no room or the copy fails: it is then left to the request's turn."""
        upload = Upload(sum(tensor.nbytes for tensor in tensors))
        with self._lock:
            if upload.nbytes + sum(other.nbytes for other in self._waiting) > self._ahead_bytes:
                return None
            self._waiting.add(upload)
        try:
            upload.tensors = self._streams.upload(tensors)
        except Exception:
            upload.nbytes = 0
            return None
        return upload

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Brings a finished turn's results to the host."""
        return self._streams.download(tensors, list(map(self._place_for, tensors)))

    def _place_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return None
        if tensor.is_conj() or tensor.is_neg():  # torch would apply the bit before the copy had landed
            return None
        return self.pinned.lend(Spec(tensor.dtype, list(tensor.shape), list(tensor.stride()), tensor.nbytes))


def transfer_for(device: torch.device) -> Transfer | None:
    """Other accelerators copy within the request's turn."""
    if device.type != "cuda":
        return None
    return Transfer(SideStreams(device), BUDGET_BYTES, memory_bytes(device) // _SHARE)

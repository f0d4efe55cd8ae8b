"""The CUDA calls that serving makes: timing with events, pinning, and copying on side streams."""

from collections.abc import Sequence

import torch


class EventClock:
    """Times what is queued on the device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def stop(self, started: torch.cuda.Event) -> float:
        ended = self.start()
        ended.synchronize()
        return float(started.elapsed_time(ended)) / 1000


class SideStreams:
    """One for each direction. Any thread may call, and only that thread waits for its copies."""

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

"""Takes a client's tensors from its GPU to the host and back. All else in a call sees only the host's.

Copies go on the calling thread's stream, and have landed on return, so any thread or stream may use them.
There is one wait for each device, however many tensors there are.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from experts.wire import link
from experts.wire.frames import Spec
from experts.wire.pinned import BUDGET_BYTES, MIN_BYTES, PinnedPool

CPU = torch.device("cpu")


def _pin(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)


pinned = PinnedPool(BUDGET_BYTES, _pin)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Without gradients. Those that are there already are not copied."""
    detached = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
    return detached if all(one.is_cpu for one in detached) else move(detached, [CPU] * len(detached))


def move(tensors: Sequence[torch.Tensor], devices: Sequence[torch.device]) -> list[torch.Tensor]:
    """Each to its device, of which one side is the host. Not for tensors that record a gradient."""
    moved, used = [], set[torch.device]()
    try:
        for tensor, device in zip(tensors, devices, strict=True):
            remote = tensor.device if device == CPU else device
            if tensor.device == device:
                moved.append(tensor)
            elif tensor.layout is not torch.strided or tensor.is_nested or not _backend(remote):
                moved.append(tensor.to(device))
            else:
                used.add(remote)
                moved.append(_begin_copy(tensor, device))
    finally:  # also after a failure: the host's memory is about to be reused
        for device in used:
            _backend(device).current_stream(device).synchronize()
    return moved


@contextmanager
def replies_for(device: torch.device) -> Iterator[None]:
    """This thread reads replies into memory from which that device copies directly."""

    def allocate(spec: Spec) -> torch.Tensor:
        with backend.device(device):  # or pinning would open a context on GPU 0
            return pinned.allocate(spec)

    token = link.reply_allocator.set(allocate if (backend := _backend(device)) else None)
    try:
        yield
    finally:
        link.reply_allocator.reset(token)


def on_these_streams(run: Callable[[], Any], tensors: Iterable[torch.Tensor]) -> Callable[[], Any]:
    """`run` for another thread, which takes over this one's stream on each of the tensors' devices."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    streams = [(backend, backend.current_stream(one)) for one in devices if (backend := _backend(one))]

    def on_streams() -> Any:
        for backend, stream in streams:
            backend.set_stream(stream)
        return run()

    return on_streams if streams else run


def await_copies() -> None:
    """Waits for copies that others have begun without waiting, from whichever device."""
    if torch.accelerator.is_available():
        backend = torch.get_device_module()
        count = backend.device_count()
        for index in range(count):
            if count == 1 or backend.memory_allocated(index):  # asking an unused one would open a context
                torch.accelerator.synchronize(index)


class Numbers:
    """Reads one-element tensors of a device later, and all with one wait."""

    def __init__(self) -> None:
        self._unread: list[tuple[torch.Tensor, Any, list[float]]] = []
        self._lock = threading.Lock()

    def later(self, tensor: torch.Tensor) -> Callable[[], float]:
        """Gives the value that it has now."""
        backend, value = _backend(tensor.device), list[float]()
        with self._lock:
            self._unread.append(
                (tensor.detach().clone(), backend and backend.current_stream(tensor.device), value)
            )

        def read() -> float:
            if not value:
                self._read_all()
            return value[0]

        return read

    def _read_all(self) -> None:
        with self._lock:
            for stream in {stream for _, stream, _ in self._unread if stream}:  # the reader's may be another
                stream.synchronize()
            for copy, (_, _, value) in zip(
                to_host([one[0] for one in self._unread]), self._unread, strict=True
            ):
                value.append(float(copy))
            self._unread.clear()


def _backend(device: torch.device) -> Any:
    """Such as `torch.cuda`. None for a device without streams, whose copies block."""
    module = None if device == CPU else getattr(torch, device.type, None)
    return module if hasattr(module, "current_stream") else None


def _begin_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()  # torch would apply either before the copy had landed
    if device != CPU:
        return tensor.to(device, non_blocking=True)
    with _backend(tensor.device).device(tensor.device):
        if tensor.nbytes < MIN_BYTES:  # into torch's own pinned memory, which has no bound
            return tensor.to(CPU, non_blocking=True)
        dense = tensor if tensor.is_contiguous() else tensor.clone()
        place = pinned.lend(Spec(dense.dtype, list(dense.shape), list(dense.stride()), dense.nbytes))
        return dense.cpu() if place is None else place.copy_(dense, non_blocking=True)

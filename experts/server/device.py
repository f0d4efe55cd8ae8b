"""The one device that a server computes on: choosing it, sizing it, and its random generator."""

import os
from typing import Any

import torch

from experts.errors import UsageError
from experts.wire.tensors import to_bytes


def choose_device(name: str) -> torch.device:
    """Call it after the DHT has started: hivemind forks, and CUDA does not survive a fork."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]:.200}") from None
    return probe.device


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Generators:
    """The process's random generators, as one device uses them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._accelerator: Any = None if device.type == "cpu" else torch.get_device_module(device)

    def adopt(self, lent: bytes) -> None:
        """Takes on the caller's CPU stream, so that a module draws what it would locally."""
        torch.set_rng_state(_as_tensor(lent))
        if self._accelerator:
            seed = int(torch.randint(2**62, (), device="cpu"))
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            self._accelerator.set_rng_state(state, self._device)

    def restore(self, states: tuple[bytes, bytes]) -> None:
        torch.set_rng_state(_as_tensor(states[0]))
        if self._accelerator:
            self._accelerator.set_rng_state(_as_tensor(states[1]), self._device)

    def states(self) -> tuple[bytes, bytes]:
        """Of the CPU's generator, and of the accelerator's."""
        own = to_bytes(self._accelerator.get_rng_state(self._device)) if self._accelerator else b""
        return to_bytes(torch.default_generator.get_state()), own


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

"""The one device that a server computes on: choosing it, sizing it, and its random generator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from experts.errors import UsageError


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


@dataclass
class Draws:
    """What a forward did to the generators. Filled in when the block ends."""

    drew: bool = False
    state: bytes | None = None  # where the caller's stream now stands, if it lent one and we drew


@contextmanager
def random_stream(device: torch.device, lent: bytes | None) -> Iterator[Draws]:
    """Runs a block on the caller's CPU generator, so that it draws what a local module would."""
    accelerator: Any = None if device.type == "cpu" else torch.get_device_module(device)

    def states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *([accelerator.get_rng_state(device)] if accelerator else [])]

    if lent is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(lent), dtype=torch.uint8))
        if accelerator:
            seed = int(torch.randint(2**62, (), device="cpu"))
            accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    draws, before = Draws(), states()
    yield draws
    after = states()
    draws.drew = not all(map(torch.equal, before, after))
    if draws.drew and lent is not None:
        draws.state = after[0].numpy().tobytes()

"""How much of its device's memory a server uses."""

import mmap
from pathlib import Path

import torch


def used_bytes(device: torch.device) -> int | None:
    """A GPU's tensors, or else the process's resident memory. None where the system does not tell.

    It reads counters on the host, so a device that hangs does not hold it up.
    """
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None

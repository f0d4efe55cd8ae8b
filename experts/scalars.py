"""Reads many numbers off a device at once, since each read waits for all of its kernels."""

from collections.abc import Sequence
from typing import Any

import torch


def read_all(scalars: Sequence[torch.Tensor]) -> list[Any]:
    """The `item()` of each, in one read for each device and dtype."""
    if len(scalars) == 1:
        return [scalars[0].item()]
    groups: dict[object, list[int]] = {}
    for at, one in enumerate(scalars):
        groups.setdefault((one.device, one.dtype), []).append(at)
    found: dict[int, Any] = {}
    for places in groups.values():
        found.update(zip(places, torch.stack([scalars[at] for at in places]).tolist(), strict=True))
    return [found[at] for at in range(len(scalars))]


def differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For each pair of one shape, whether any of their values differ."""
    return read_all([(one != other).any() for one, other in pairs])

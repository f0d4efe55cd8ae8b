"""Checks a client's results, then times it."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from contenders import ROW_BYTES, WIDTH, Cell
from contenders.workload import Client, ModuleClient

MIN_CALLS = 3  # the fewest for which a median discards an outlier
WARM_UP_SHARE = 0.2


def measure(name: str, client: Client, payload_bytes: int, budget_s: float) -> Iterator[Cell]:
    """Yields the forward cell, then forward+backward. Raises if a result differs from the local one."""
    # The gradient is dense: that of sum() is one number with stride 0, which some transports send as such.
    x, grad_y = (torch.randn(payload_bytes // ROW_BYTES, WIDTH) for _ in range(2))
    y, grad_x = ModuleClient(client.reference).forward_backward(x, grad_y)

    durations_s = time_calls(lambda: (client.forward(x),), (y,), budget_s)
    yield Cell(name, "forward", payload_bytes, statistics.median(durations_s) * 1e3, len(durations_s))

    durations_s = time_calls(lambda: client.forward_backward(x, grad_y), (y, grad_x), budget_s)
    yield Cell(
        name, "forward+backward", payload_bytes, statistics.median(durations_s) * 1e3, len(durations_s)
    )


def time_calls(
    call: Callable[[], tuple[Tensor, ...]], expected: tuple[Tensor, ...], budget_s: float
) -> list[float]:
    warm_at = time.perf_counter() + budget_s * WARM_UP_SHARE
    torch.testing.assert_close(call(), expected, rtol=0, atol=0)
    while time.perf_counter() < warm_at:
        call()

    durations_s: list[float] = []
    done_at = time.perf_counter() + budget_s * (1 - WARM_UP_SHARE)
    while len(durations_s) < MIN_CALLS or time.perf_counter() < done_at:
        start = time.perf_counter()
        call()
        durations_s.append(time.perf_counter() - start)
    return durations_s

"""Checks clients' results, then times them in turns."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from contenders import ROW_BYTES, WIDTH, Cell
from contenders.workload import Client, ModuleClient

MIN_CALLS = 3  # the fewest for which a median discards an outlier
MIN_TURNS = 9  # of clients that are measured together; each turn has at least one call
TURN_S = 0.04  # a shared machine changes its speed within a second
WARM_UP_SHARE = 0.2


def measure(clients: Mapping[str, Client], payload_bytes: int, budget_s: float) -> Iterator[Cell]:
    """Yields the forward cells, then forward+backward. Raises if a result differs from the local one."""
    # The gradient is dense: that of sum() is one number with stride 0, which some transports send as such.
    x, grad_y = (torch.randn(payload_bytes // ROW_BYTES, WIDTH) for _ in range(2))
    operations: dict[str, Callable[[Client], object]] = {
        "forward": lambda client: client.forward(x),
        "forward+backward": lambda client: client.forward_backward(x, grad_y),
    }
    least_turns, timed_s = MIN_TURNS if len(clients) > 1 else MIN_CALLS, budget_s * (1 - WARM_UP_SHARE)
    for operation, run in operations.items():
        for client in clients.values():
            torch.testing.assert_close(run(client), run(ModuleClient(client.reference)), rtol=0, atol=0)
            time_calls(partial(run, client), budget_s * WARM_UP_SHARE)
        durations_s: dict[str, list[float]] = {name: [] for name in clients}
        turns, done_at = 0, time.perf_counter() + timed_s * len(clients)
        while turns < least_turns or time.perf_counter() < done_at:
            turns += 1
            for name, client in clients.items():
                durations_s[name] += time_calls(partial(run, client), min(TURN_S, timed_s / least_turns))
        for name, own in durations_s.items():
            yield Cell(name, operation, payload_bytes, statistics.median(own) * 1e3, len(own))


def time_calls(call: Callable[[], object], budget_s: float) -> list[float]:
    durations_s: list[float] = []
    done_at = time.perf_counter() + budget_s
    while not durations_s or time.perf_counter() < done_at:
        start = time.perf_counter()
        call()
        durations_s.append(time.perf_counter() - start)
    return durations_s

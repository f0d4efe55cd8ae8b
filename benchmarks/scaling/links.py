"""When a pool behind one link beats a local device: the balancing simulator, with the client's link added."""

from collections.abc import Callable
from typing import Any

from balancing.results import throughput
from balancing.scenarios import Machine, Scenario
from balancing.simulator import OURS, _Run

WIDTH, ROWS, REPLICAS = 4096, 512, 8
CALLERS = (1, 32)
FLOPS = 16 * WIDTH**2 * ROWS  # of a forward from the width to four times that and back
NBYTES = 4 * WIDTH * ROWS  # each way
CALL_S, BYTE_S = 0.33e-3, 0.70e-3 / 2**20  # from one run of calls.py: a 4 KiB forward, and the slope
ROUND_TRIP_S = 0.2e-3  # within a data centre
TFLOPS = (0.1, 1, 10, 100)
LINKS = ((1, 1.0), (1, 3.9), (10, 1.0), (10, 3.9), (100, 1.0))  # Gbit/s, and how many times fewer bytes
CALLS = 1000  # that are measured, about


class _BehindOneLink(_Run):
    """Requests take turns on the client's link, and so do replies, in the other direction."""

    def __init__(self, scenario: Scenario, transfer_s: float) -> None:
        super().__init__(scenario, OURS, True, 0)
        self._transfer_s = transfer_s
        self._free_at: dict[Callable[..., None], float] = {self._arrive: 0.0, self._reply: 0.0}

    def _after(self, delay_s: float, action: Callable[..., None], *arguments: Any) -> None:
        if action in self._free_at:
            self._free_at[action] = max(self.now, self._free_at[action]) + self._transfer_s
            delay_s += self._free_at[action] - self.now
        super()._after(delay_s, action, *arguments)


def speedup(tflops: float, gbit_per_s: float, shrink: float, callers: int) -> float:
    """The pool's rows a second over those of one such device in the client."""
    compute_s, transfer_s = FLOPS / (tflops * 1e12), 8 * NBYTES / shrink / (gbit_per_s * 1e9)
    latency_s = ROUND_TRIP_S + CALL_S + NBYTES * BYTE_S
    gap_s = max(transfer_s, compute_s / REPLICAS, (compute_s + 2 * transfer_s + latency_s) / callers)
    machines = (Machine(ROWS / compute_s, latency_s),) * REPLICAS
    scenario = Scenario(
        "", machines, callers=callers, sizes=(ROWS,), warm_s=1 + CALLS * gap_s / 4, measured_s=CALLS * gap_s
    )
    return REPLICAS * throughput(scenario, _BehindOneLink(scenario, transfer_s).run())


def table() -> str:
    heads = [f"{gbit} Gbit/s" + ", 8-bit" * (shrink > 1) for gbit, shrink in LINKS]
    lines = [["device, TFLOP/s", *heads], ["---:"] * (1 + len(LINKS))]
    for tflops in TFLOPS:
        cells = [" / ".join(f"{speedup(tflops, *link, n):.2g}" for n in CALLERS) for link in LINKS]
        lines.append([f"{tflops:g}", *cells])
    legend = f"Simulated speed of {REPLICAS} replicas over one local device, with 1 / {CALLERS[1]} callers."
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) + "\n\n" + legend

"""CPU time, which other work on the machine disturbs less than it does the clock."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

BUDGET_S = 0.4  # of CPU time for a cell
TICKED_BUDGET_S = 1.0  # when other processes count: their time comes in ticks of 10 ms
WALL_S = 2.0  # for work that mostly waits


class Row(NamedTuple):
    work: str  # what one cell pays for
    grows: str
    sizes: Sequence[int]
    costs_s: Sequence[float]


def sweep(work: str, grows: str, sizes: Sequence[int], cost_s: Callable[[int], float]) -> Row:
    return Row(work, grows, sizes, [cost_s(size) for size in sizes])


def cpu_s(action: Callable[[], object], others: Sequence[psutil.Process] = (), ours: bool = True) -> float:
    """The mean for one `action` after a first that is not counted: in `others`, and if `ours` also here."""

    def spent_s() -> float:
        return ours * time.process_time() + sum(sum(other.cpu_times()[:2]) for other in others)

    action()
    start_s, count, batch = spent_s(), 0, 1
    deadline = time.monotonic() + WALL_S
    while True:
        for _ in range(batch):
            action()
        count += batch
        total_s = spent_s() - start_s
        if total_s >= (TICKED_BUDGET_S if others else BUDGET_S) or time.monotonic() > deadline:
            return total_s / count
        batch = 1 + count // 4  # reading the clocks must cost little beside the work


def table(rows: Sequence[Row]) -> str:
    lines = [
        "| CPU microseconds for | as these grow | from | 1x | 10x | 100x |",
        "| --- | --- |" + " ---: |" * 4,
    ]
    for row in rows:
        cells = [f"{s * 1e6:,.0f}" if s >= 1e-5 else f"{s * 1e6:.2g}" for s in row.costs_s]
        lines.append("| " + " | ".join([row.work, row.grows, f"{row.sizes[0]:,}", *cells]) + " |")
    return "\n".join(lines)

"""What a long-lived process holds, together with its DHT's process and p2pd."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    mib: float  # resident, so pages that the processes share count more than once
    threads: float
    descriptors: float


# Above what allocators and idle connections move by, and below a leak of one in every third fault.
FLAT = Usage(mib=16, threads=8, descriptors=12)


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def measure(processes: Sequence[psutil.Process]) -> Usage:
    return Usage(
        sum(process.memory_info().rss for process in processes) / 2**20,
        sum(process.num_threads() for process in processes),
        sum(process.num_fds() for process in processes),
    )


def start_and_end(samples: Sequence[Usage]) -> tuple[Usage, Usage]:
    """Medians of the second tenth and of the last. The first tenth fills caches and connection pools."""
    tenth = max(1, len(samples) // 10)
    start, end = (
        Usage(*map(statistics.median, zip(*window, strict=True)))
        for window in (samples[tenth : 2 * tenth], samples[-tenth:])
    )
    return start, end


def growing(start: Usage, end: Usage) -> list[str]:
    rows = zip(Usage._fields, start, end, FLAT, strict=True)
    return [f"{name} grew from {a:.0f} to {b:.0f}" for name, a, b, allowed in rows if b - a > allowed]

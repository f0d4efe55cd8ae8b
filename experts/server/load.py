"""How busy a server's device has lately been, and how much of the host's processor its work takes."""

import os
import time
from contextlib import suppress
from pathlib import Path

_PERIOD_S = 1.0  # half the time between announcements, so that each has a new figure
_TELLING = 0.3  # a load below this is mostly the server's own chores


class Load:
    def __init__(self) -> None:
        self.ratio = 0.0
        # The most yet seen, since a server that has to share the cores gets fewer than it would use.
        self.cpu_share = 0.0
        self._mark = (time.monotonic(), time.process_time(), 0.0)
        self._waited_s = _waited_s()

    def end_trials(self) -> None:
        """The device has been busy since construction, with no calls to count."""
        then, cpu_then_s, _ = self._mark
        # Servers that start together compete. Each would seem to need so little that they should overlap,
        # and would then never have the cores to itself to learn better.
        waited_s = max(0.0, _waited_s() - self._waited_s)
        self._note_cpu(time.process_time() - cpu_then_s + waited_s, time.monotonic() - then)
        self._mark = (time.monotonic(), time.process_time(), 0.0)

    def update(self, busy_s: float) -> None:
        """`busy_s` is the device's time on calls since the start."""
        (then, cpu_then_s, busy_then_s), now, cpu_s = self._mark, time.monotonic(), time.process_time()
        if now - then >= _PERIOD_S:
            self._mark = (now, cpu_s, busy_s)
            self.ratio = min(1.0, max(0.0, (busy_s - busy_then_s) / (now - then)))
            if self.ratio >= _TELLING:
                self._note_cpu(cpu_s - cpu_then_s, busy_s - busy_then_s)

    def _note_cpu(self, cpu_s: float, busy_s: float) -> None:
        share = cpu_s / max(busy_s, 1e-3) / (os.cpu_count() or 1)
        self.cpu_share = max(self.cpu_share, round(min(1.0, share), 2))


def _waited_s() -> float:
    """How long this process's threads have waited for a core. Only Linux tells."""
    total_ns = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            total_ns += int(path.read_text().split()[1])
    return total_ns / 1e9

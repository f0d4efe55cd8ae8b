"""The order in which waiting work gets the device, and how much may wait. No threads or clocks here."""

import bisect
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from experts.errors import Busy

_AGEING = 64  # a call lets smaller ones pass for this many times its own cost: a client's whole queue
_MIN_COST_S = 1e-4  # what any call costs, also when nothing has been measured yet
_BATCH_S = 0.05  # a batch grows until it would hold up other calls for this long


class Entry(Protocol):
    client: str
    queued_at: float
    cost_s: float  # predicted
    extra_s: float  # what it adds to a batch
    batch_key: Hashable | None  # entries with equal keys may run as one


E = TypeVar("E", bound=Entry)


@dataclass
class _Line(Generic[E]):
    spent_s: float  # the device time that this client has had, on the queue's clock
    entries: list[E] = field(default_factory=list)


class FairQueue(Generic[E]):
    """Clients share the device's time equally. Within a client, short calls go first."""

    def __init__(self) -> None:
        self.cost_s = 0.0
        self._lines: dict[str, _Line[E]] = {}
        self._clock_s = 0.0  # what each waiting client would have had if they all ran at once

    def __bool__(self) -> bool:
        return bool(self._lines)

    def push(self, entry: E) -> None:
        line = self._lines.setdefault(entry.client, _Line(self._clock_s))
        bisect.insort(line.entries, entry, key=lambda one: one.queued_at + _AGEING * one.cost_s)
        self.cost_s += entry.cost_s

    def pop(self) -> list[E]:
        """The next entry, and those already waiting that can run with it."""
        line = min(self._lines.values(), key=lambda one: one.spent_s + one.entries[0].cost_s)
        batch = [first := line.entries[0]]
        if first.batch_key is not None:
            mates = [e for one in self._lines.values() for e in one.entries if e.batch_key == first.batch_key]
            room_s = max(_BATCH_S, 2 * (first.cost_s - first.extra_s))
            for mate in sorted(mates, key=lambda one: one.queued_at):
                if mate is not first and mate.extra_s <= room_s:
                    room_s -= mate.extra_s
                    batch.append(mate)
        clients = len(self._lines)
        for entry in batch:
            self._remove(entry, max(entry.cost_s if entry is first else entry.extra_s, _MIN_COST_S), clients)
        return batch

    def _remove(self, entry: E, charge_s: float, clients: int) -> None:
        line = self._lines[entry.client]
        line.entries.remove(entry)
        line.spent_s += charge_s
        self._clock_s += charge_s / clients
        if not line.entries:
            del self._lines[entry.client]
        self.cost_s = self.cost_s - entry.cost_s if self._lines else 0.0


class Room:
    """Bounds the requests that are being read, queued, run or answered."""

    def __init__(self, max_calls: int, max_bytes: int, hard_bytes: float = math.inf) -> None:
        self._max_calls, self._max_bytes, self._hard_bytes = max_calls, max_bytes, hard_bytes
        self.calls = self._bytes = 0
        self._held: Counter[str] = Counter()

    def enter(self, client: str, nbytes: int, always: bool) -> None:
        """Raises Busy. A client under its share may overfill the room, to twice its size."""
        if self._bytes + nbytes > self._hard_bytes:
            raise Busy(f"{nbytes} more bytes would take its requests over {self._hard_bytes} in memory")
        if self.calls and not always:
            held = self._held[client]
            modest = not held or held < self._max_calls // len(self._held)
            stretch = 2 if modest and held < self.calls else 1
            if self.calls >= stretch * self._max_calls or self._bytes + nbytes > stretch * self._max_bytes:
                raise Busy(f"its queue is full ({self.calls} calls, {self._bytes} bytes)")
        self.calls += 1
        self._bytes += nbytes
        self._held[client] += 1

    def leave(self, client: str, nbytes: int) -> None:
        self.calls -= 1
        self._bytes -= nbytes
        self._held[client] -= 1
        if not self._held[client]:
            del self._held[client]

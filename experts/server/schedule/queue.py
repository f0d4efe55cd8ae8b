"""Work that waits for the device: the order in which it gets it, and how much may wait."""

import bisect
import itertools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from experts.errors import Busy

_AGEING = 64  # a call lets smaller ones pass for this many times its own cost: a client's whole queue
_MIN_COST_S = 1e-4  # what any call costs, also when nothing has been measured yet
_BATCH_S = 0.05  # a batch grows until it would hold up other calls for this long
_MAX_MISFITS = 64  # calls too large for what is left of a batch that are looked past: a client's whole queue


_Place = tuple[float, int, str]  # a client's device time after its next call, its line's serial, and its id


class Caller(Protocol):
    def abandoned(self) -> bool:
        """Any thread may ask."""

    def beat(self) -> None:
        """Tells the client that its request is still being worked on. Never blocks or raises."""


class Batchable(NamedTuple):
    key: Hashable
    rows: int
    extra_s: float  # what it adds to a batch's time
    item: Any
    run_all: Callable[[list[Any]], list[Any] | None]  # from the items; None if they must run one by one


class Task(NamedTuple):
    """Work for the device."""

    run: Callable[[], Any]  # a request's returns its reply
    cost_s: float  # predicted
    batchable: Batchable | None = None
    on_device: bool = True  # if not, it gets a thread of its own and waits for no turn
    cancellable: bool = True  # it is not run if its caller has gone
    infers: bool = False  # it records no graph and changes no weight, so it may run in a pause of another


class QueuedTask:
    """One request's turn."""

    def __init__(self, task: Task, client: str, caller: Caller | None) -> None:
        self.task = task
        self.client = client
        self.caller = caller
        self.cost_s = task.cost_s  # predicted
        self.batch_key = task.batchable.key if task.batchable else None  # equal keys may run as one
        self.extra_s = task.batchable.extra_s if task.batchable else 0.0
        self.queued_at = self.started_at = self.finished_at = time.monotonic()
        self.share = 1.0  # of its batch's rows
        self.reply: Any = None
        self.error: BaseException | None = None
        self._pending = threading.Lock()  # a bare lock wakes its waiter sooner than an Event does
        self._pending.acquire()

    def wait(self, timeout_s: float) -> bool:
        return self._pending.acquire(timeout=timeout_s)

    def result(self) -> Any:
        """Raises what the task did."""
        if self.error is None:
            return self.reply
        try:
            raise self.error
        finally:
            self.error = None  # its traceback leads back here, and holds tensors

    def run(self) -> None:
        self.started_at = time.monotonic()
        try:
            self.reply = self.task.run()
        except BaseException as error:  # even SystemExit from a module must not end the thread
            self.error = error
        self.finished_at = time.monotonic()

    def finish(self) -> None:
        self._pending.release()


@dataclass
class _Line:
    spent_s: float  # the device time that this client has had, on the queue's clock
    serial: int  # ties go to the older line
    entries: list[QueuedTask] = field(default_factory=list)

    @property
    def place(self) -> _Place:
        first = self.entries[0]
        return self.spent_s + first.cost_s, self.serial, first.client


class FairQueue:
    """Clients share the device's time equally. Within a client, short calls go first."""

    def __init__(self) -> None:
        self.cost_s = 0.0
        self._lines: dict[str, _Line] = {}
        self._places: list[_Place] = []  # of all lines, sorted: a turn must not look at every client
        self._mates: dict[Hashable, OrderedDict[QueuedTask, None]] = {}  # by batch key, as they came
        self._serials = itertools.count()
        self._clock_s = 0.0  # what each waiting client would have had if they all ran at once

    def __bool__(self) -> bool:
        return bool(self._lines)

    def push(self, entry: QueuedTask) -> None:
        if line := self._lines.get(entry.client):
            self._unplace(line)
        else:
            line = self._lines[entry.client] = _Line(self._clock_s, next(self._serials))
        bisect.insort(line.entries, entry, key=lambda one: one.queued_at + _AGEING * one.cost_s)
        bisect.insort(self._places, line.place)
        if entry.batch_key is not None:
            self._mates.setdefault(entry.batch_key, OrderedDict())[entry] = None
        self.cost_s += entry.cost_s

    def next_quick(self, most_s: float) -> QueuedTask | None:
        """The first of the clients' next entries that only infers, and within this time."""
        firsts = (self._lines[client].entries[0] for _, _, client in self._places[:_MAX_MISFITS])
        return next((one for one in firsts if one.task.infers and one.cost_s <= most_s), None)

    def pop(self, first: QueuedTask | None = None) -> list[QueuedTask]:
        """That entry or the next, and those already waiting that can run with it."""
        first = first or self._lines[self._places[0][2]].entries[0]
        batch = [first] if first.batch_key is None else self._batch_with(first)
        clients = len(self._lines)
        for entry in batch:
            self._remove(entry, max(entry.cost_s if entry is first else entry.extra_s, _MIN_COST_S), clients)
        return batch

    def _batch_with(self, first: QueuedTask) -> list[QueuedTask]:
        batch, misfits = [first], 0
        room_s = max(_BATCH_S, 2 * (first.cost_s - first.extra_s))
        for mate in self._mates[first.batch_key]:
            if mate is not first and mate.extra_s <= room_s:
                room_s -= mate.extra_s
                batch.append(mate)
            elif (misfits := misfits + 1) > _MAX_MISFITS:
                break
        return batch

    def _remove(self, entry: QueuedTask, charge_s: float, clients: int) -> None:
        line = self._lines[entry.client]
        self._unplace(line)
        line.entries.remove(entry)
        line.spent_s += charge_s
        self._clock_s += charge_s / clients
        if line.entries:
            bisect.insort(self._places, line.place)
        else:
            del self._lines[entry.client]
        if entry.batch_key is not None:
            del self._mates[entry.batch_key][entry]
            if not self._mates[entry.batch_key]:
                del self._mates[entry.batch_key]
        self.cost_s = self.cost_s - entry.cost_s if self._lines else 0.0

    def _unplace(self, line: _Line) -> None:
        del self._places[bisect.bisect_left(self._places, line.place)]


class Room:
    """Bounds the requests that are being read, queued, run or answered. Thread-safe."""

    def __init__(self, max_calls: int, max_bytes: int, hard_bytes: float = math.inf) -> None:
        self.max_calls, self._max_bytes, self._hard_bytes = max_calls, max_bytes, hard_bytes
        self.calls = self._bytes = 0
        self._held: dict[str, int] = {}
        self._lock = threading.Lock()

    def enter(self, client: str, nbytes: int, always: bool) -> None:
        """Raises Busy. A client under its share may overfill the room, to twice its size."""
        with self._lock:
            if self._bytes + nbytes > self._hard_bytes:
                raise Busy(f"{nbytes} more bytes would take its requests over {self._hard_bytes} in memory")
            held = self._held.get(client, 0)
            if self.calls and not always:
                modest = not held or held < self.max_calls // len(self._held)
                stretch = 2 if modest and held < self.calls else 1
                if self.calls >= stretch * self.max_calls or self._bytes + nbytes > stretch * self._max_bytes:
                    raise Busy(f"its queue is full ({self.calls} calls, {self._bytes} bytes)")
            self.calls += 1
            self._bytes += nbytes
            self._held[client] = held + 1

    def leave(self, client: str, nbytes: int) -> None:
        with self._lock:
            self.calls -= 1
            self._bytes -= nbytes
            self._held[client] -= 1
            if not self._held[client]:
                del self._held[client]

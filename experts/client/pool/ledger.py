"""The backwards that count towards the next commit, each with what it takes to do it again."""

import itertools
import secrets
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from operator import attrgetter

from experts.errors import ExpertsError
from experts.limits import HOST_MEMORY_BYTES
from experts.wire.frames import Header

# A step's inputs and output gradients stay on the host. Near this, `step()` has probably been forgotten.
MAX_BYTES = HOST_MEMORY_BYTES // 2
_ENTRY_BYTES = 1024  # counted for every entry, so that their number is bounded too


class KeptBackward:
    """One backward of a whole call, which the entries of all its experts share.

    `replay` does it again for some of them, by their ids, and returns their new holders.
    """

    total_bytes = 0  # of all that the process keeps
    _serials = itertools.count()

    def __init__(self, nbytes: int, entries: int, replay: Callable[[list[str]], list[str]]) -> None:
        self.serial, self.replay = next(self._serials), replay
        self._nbytes = nbytes + entries * _ENTRY_BYTES
        KeptBackward.total_bytes += self._nbytes

    def __del__(self) -> None:
        type(self).total_bytes -= self._nbytes


@dataclass(slots=True)
class LedgerEntry:
    backward_id: str  # what a replica files it under
    holder: str  # the replica that counted it
    rows: int
    kept: KeptBackward


class Ledger:
    """One rank's, for one expert."""

    def __init__(self, uid: str) -> None:
        self.epoch = 0
        self.changes = 0  # a reduction is good for as long as this stays the same
        self.refusal: str | None = None
        self._uid = uid
        self._entries: list[LedgerEntry] = []
        self._generation = self._marked = 0
        self._prefix, self._serials = secrets.token_hex(4), itertools.count()

    def new_id(self) -> Header:
        """Names a new backward."""
        if self.refusal:
            raise ExpertsError(self.refusal)
        if KeptBackward.total_bytes > MAX_BYTES:
            raise ExpertsError(
                f"this process keeps {KeptBackward.total_bytes:,} bytes of backwards for replay, "
                f"{len(self._entries)} of them through {self._uid}, and the limit is {MAX_BYTES:,}: "
                "call the RemoteOptimizer's step() or zero_grad()"
            )
        return {
            "id": f"{self._prefix}.{next(self._serials)}",
            "epoch": self.epoch,
            "generation": self._generation,
        }

    def keep(self, entry: LedgerEntry) -> None:
        self._entries.append(entry)
        self.changes += 1

    def clear(self) -> None:
        self._entries, self._marked = [], 0
        self._generation += 1
        self.changes += 1

    def mark(self) -> None:
        self._marked = len(self._entries)

    def drop_marked(self) -> None:
        """At the commit, replicas that hold these discard their sums, and the rest is replayed."""
        del self._entries[: self._marked]
        self._marked = 0

    def held(self) -> list[tuple[str, str, int]]:
        """Each backward's holder, id and rows."""
        return [(entry.holder, entry.backward_id, entry.rows) for entry in self._entries]

    def held_by(self, replicas: Container[str]) -> list[LedgerEntry]:
        return [entry for entry in self._entries if entry.holder in replicas]


def replay(entries: Iterable[LedgerEntry]) -> None:
    """Does these backwards again, in their first order: each call once, for all of its experts."""
    for kept, group in itertools.groupby(sorted(entries, key=attrgetter("kept.serial")), attrgetter("kept")):
        own = list(group)
        for entry, holder in zip(own, kept.replay([entry.backward_id for entry in own]), strict=True):
            entry.holder = holder

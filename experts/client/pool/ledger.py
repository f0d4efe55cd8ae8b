"""The backwards that count towards the next commit, each with what it takes to do it again."""

import itertools
import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass

from experts.errors import ExpertsError
from experts.limits import HOST_MEMORY_BYTES
from experts.wire.frames import Header

# A step's inputs and output gradients stay on the host. Near this, `step()` has probably been forgotten.
MAX_BYTES = HOST_MEMORY_BYTES // 2
_ENTRY_BYTES = 4096  # counted for every entry, so that their number is bounded too


@dataclass
class LedgerEntry:
    backward_id: Header  # what a replica files it under
    holder: str  # the replica that counted it
    rows: int
    replay: Callable[[], str]  # returns the new holder


class Ledger:
    """One rank's, for one expert."""

    def __init__(self, uid: str) -> None:
        self.epoch = 0
        self.changes = 0  # a reduction is good for as long as this stays the same
        self.refusal: str | None = None
        self._uid = uid
        self._entries: list[LedgerEntry] = []
        self._nbytes = self._generation = self._marked = 0
        self._prefix, self._serials = secrets.token_hex(4), itertools.count()

    def new_id(self) -> Header:
        """Names a new backward."""
        if self.refusal:
            raise ExpertsError(self.refusal)
        if self._nbytes > MAX_BYTES:
            raise ExpertsError(
                f"{len(self._entries)} backwards through {self._uid} are kept for replay, in "
                f"{self._nbytes} bytes, and the limit is {MAX_BYTES}: "
                "call the RemoteOptimizer's step() or zero_grad()"
            )
        return {
            "id": f"{self._prefix}.{next(self._serials)}",
            "epoch": self.epoch,
            "generation": self._generation,
        }

    def keep(self, entry: LedgerEntry, nbytes: int) -> None:
        self._entries.append(entry)
        self._nbytes += nbytes + _ENTRY_BYTES
        self.changes += 1

    def clear(self) -> None:
        self._entries, self._nbytes, self._marked = [], 0, 0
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
        return [(entry.holder, entry.backward_id["id"], entry.rows) for entry in self._entries]

    def replay(self, lost: Container[str]) -> None:
        """Does again, in their first order, the backwards that these replicas held."""
        for entry in [entry for entry in self._entries if entry.holder in lost]:
            entry.holder = entry.replay()

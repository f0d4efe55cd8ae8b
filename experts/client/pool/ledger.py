"""An expert's gradient as its trainer knows it: which backwards it is the sum of, and what was done to it.

A *slot* is a place among the expert's trained parameters. Its gradient is the weighted sum of its entries
and of the carry, as a mean over the ranks, times its factor, and clamped to its bounds.
"""

import itertools
import math
import secrets
import threading
import weakref
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from experts.errors import ExpertsError
from experts.limits import HOST_MEMORY_BYTES
from experts.wire.frames import Header
from experts.wire.messages import Version

# A step's inputs and output gradients stay on the host. Near this, `step()` has probably been forgotten.
MAX_BYTES = HOST_MEMORY_BYTES // 2
_UNASKED_BYTES = 256 << 20  # while nobody has looked at the expert's parameters, as in saliency maps
_ENTRY_BYTES = 1024  # counted for every entry, so that their number is bounded too
_MAX_UNREAD = 4  # factors for each weight: a step has one or two
_MAX_WEIGHT, _MAX_HALF_WEIGHT = 2.0**40, 2.0**4  # by which a gradient can be multiplied and not overflow

Weights = list[float | None]  # by slot; None leaves it out


class KeptBackward:
    """One backward of a whole call, which the entries of all its experts share.

    `replay` does it again for some of its parts, under their ids, and returns their new holders.
    """

    total_bytes = 0  # of all that the process keeps
    _serials = itertools.count()

    def __init__(self, nbytes: int, entries: int, replay: Callable[[dict[Any, Header]], list[str]]) -> None:
        self.serial, self.replay = next(self._serials), replay
        self._nbytes = nbytes + entries * _ENTRY_BYTES
        KeptBackward.total_bytes += self._nbytes

    def __del__(self) -> None:
        type(self).total_bytes -= self._nbytes


@dataclass(slots=True)
class LedgerEntry:
    name: str  # what a replica files it under
    weights: Weights | None  # None for all ones
    part: Any = None  # of its call
    rows: int = 0
    holder: str = ""  # the replica that counted it, if any has
    kept: KeptBackward | None = None


@dataclass
class Hold:
    """What the ledgers of one trainer share."""

    epoch: int = 0
    ranks: int = 1
    explicit: bool = False  # it is a RemoteOptimizer's
    refusal: str | None = None
    summed: set[str] = field(default_factory=set)  # the experts whose replicas hold their present sum
    readable: set[str] = field(default_factory=set)  # those, and any that have only been zeroed in part since

    def note_sum(self, uids: Collection[str]) -> None:
        self.summed, self.readable = set(uids), set(uids)


class Ledger:
    """One rank's, for one expert."""

    def __init__(self, uid: str, slots: int) -> None:
        self.uid, self.slots = uid, slots
        self.hold: Hold | None = None  # while a trainer has the pool
        self.handles: list[weakref.ref[torch.Tensor]] = []  # by slot, once they are made
        self.owners: dict[int | None, object] = {}  # stands for the optimizer whose moments the pool has
        self.hidden: set[int] = set()  # stepped, while their optimizer steps its local weights
        self.lives = [0] * slots  # a gradient that was set to None is not the next one
        self.asked = self.looked = False  # for its parameters, ever; at its gradient, since the last backward
        self._factors: dict[int, float] = {}
        self._unread: list[tuple[int, Callable[[], float]]] = []  # factors that are still on a device
        self.bounds: dict[int, tuple[float, float]] = {}
        self.zeros: set[int] = set()  # these have a gradient even if no backward reaches them
        self.lost: dict[int, str] = {}  # and why
        self.carry: tuple[Version, Weights] | None = None  # a step's gradient, which replicas keep
        self.norms: list[float] | None = None  # of the sum over all ranks
        self.not_finite: str | None = None  # where the sum was not
        self._entries: list[LedgerEntry] = []
        self._reached: set[int] = set()
        self._stale: set[int] = set()  # zeroed, but still in the sum
        self._generation = 0
        self._name, self._serials = secrets.token_hex(4), itertools.count()
        self._lock = threading.RLock()  # backwards may run on several threads

    @property
    def factors(self) -> dict[int, float]:
        if self._unread:
            self._read_factors()
        return self._factors

    def trainable(self) -> dict[int, torch.Tensor | None]:
        """The slots that a forward made now would train, with their handles."""
        if not self.handles:
            return dict.fromkeys(range(self.slots))
        alive = enumerate(reference() for reference in self.handles)
        return {slot: one for slot, one in alive if one is not None and one.requires_grad}

    def has(self, slot: int) -> bool:
        """Whether its `.grad` is not None."""
        own = slot in self._reached or slot in self.zeros or slot in self.lost
        return own and slot not in self.hidden

    @property
    def pending(self) -> bool:
        return bool(self._reached or self.zeros)

    def check(self, slot: int) -> None:
        if slot in self.lost:
            raise ExpertsError(f"the gradient of {self.uid} cannot be used, since {self.lost[slot]}")

    def new_entry(self, slots: Collection[int]) -> LedgerEntry:
        """For a backward that is about to reach these."""
        if self.hold and self.hold.refusal:
            raise ExpertsError(self.hold.refusal)
        with self._lock:
            self._make_room()
            for slot in list(self.hidden):  # their optimizer's step failed, and has not been repeated
                self.forget(slot)
            for slot in self.bounds:
                self.lost[slot] = "a backward was added to it after it was clamped: clip just before step()"
            self.settle(fold=not all(map(self._may_divide, self.factors)))
            weights: Weights | None = None
            if self.factors or len(slots) < self.slots:
                weights = [1 / self.factors.get(at, 1.0) if at in slots else None for at in range(self.slots)]
            return LedgerEntry(f"{self._name}.{next(self._serials)}", weights)

    def id_of(self, entry: LedgerEntry) -> Header:
        """What a replica counts it under. Empty until there is a trainer, which has it replayed."""
        if not self.hold:
            return {}
        named = {
            "id": entry.name,
            "ledger": self._name,
            "epoch": self.hold.epoch,
            "generation": self._generation,
        }
        return named | {"weights": entry.weights, "carry": self.carry is not None}

    def keep(self, entry: LedgerEntry, unreached: Container[int] = ()) -> None:
        with self._lock:
            self._entries.append(entry)
            self._reached.update(at for at in _slots_of(entry.weights, self.slots) if at not in unreached)
            self.looked = False
            self._changed()

    def reached(self) -> list[int]:
        return list(self._reached)

    def share(self, slots: Iterable[int]) -> None:
        """Another rank's backwards have reached these."""
        with self._lock:
            self._reached.update(slots)

    def scale(self, slot: int, factor: float) -> None:
        if self._unread:
            self._read_factors()
        self._scale(slot, factor)

    def scale_later(self, slot: int, factor: Callable[[], float]) -> None:
        with self._lock:
            self._unread.append((slot, factor))
            if slot in self.bounds or len(self._unread) > _MAX_UNREAD * self.slots:
                self._read_factors()

    def _read_factors(self) -> None:
        with self._lock:
            known, self._unread = [(slot, factor()) for slot, factor in self._unread], []
            for slot, value in known:
                self._scale(slot, value)

    def _scale(self, slot: int, factor: float) -> None:
        self._factors[slot] = self._factors.get(slot, 1.0) * factor
        if bounds := self.bounds.get(slot):
            low, high = sorted(bound * factor if factor else 0.0 for bound in bounds)
            self.bounds[slot] = low, high

    def clamp(self, slot: int, low: float, high: float) -> None:
        self._read_factors()
        old = self.bounds.get(slot, (-math.inf, math.inf))
        self.bounds[slot] = min(max(old[0], low), high), min(max(old[1], low), high)

    def fill(self, slot: int) -> None:
        """Gives it a gradient of zeros if it has none."""
        if slot not in self.zeros:
            if not self.pending and self.hold and self.hold.ranks == 1:
                self.hold.summed.discard(self.uid)
            self.zeros.add(slot)

    def forget(self, slot: int, to_zeros: bool = False) -> None:
        """As setting its `.grad` to None does, or filling it with zeros."""
        with self._lock:
            self.factors.pop(slot, None)
            self.bounds.pop(slot, None)
            self.lost.pop(slot, None)
            self.hidden.discard(slot)
            (self.zeros.add if to_zeros else self.zeros.discard)(slot)
            self.lives[slot] += not to_zeros
            if slot in self._reached or (self.hold and self.hold.ranks > 1):  # or nothing need be replayed
                self._stale.add(slot)
            self._reached.discard(slot)
            norms = None if self.not_finite else self.norms
            if not self._reached:
                self._drop_sum()
            self._changed()
            if norms and self.hold and self.hold.ranks > 1:  # one rank may ask, and summing needs them all
                self.norms = [0.0 if at == slot else norm for at, norm in enumerate(norms)]

    def clear(self) -> None:
        with self._lock:
            self.lives = [life + 1 for life in self.lives]
            self._read_factors()
            self._factors, self.bounds, self.lost, self.zeros, self.hidden = {}, {}, {}, set(), set()
            self._drop_sum()
            self._changed()

    def lose(self, reason: str) -> None:
        """Gives up the sum. Using the gradient is an error until it has been zeroed."""
        with self._lock:
            self.lost |= dict.fromkeys(self._reached, f"{reason}: call zero_grad() first")
            self._drop_sum()
            self._changed()

    def lose_backwards(self, reason: str) -> None:
        if self._entries:
            self.lose(reason)

    def lose_carry(self) -> None:
        reason = (
            "it was not zeroed after the last step, and the replicas that had it are gone: call zero_grad()"
        )
        self.lost |= dict.fromkeys(_slots_of(self.carry[1], self.slots) if self.carry else (), reason)
        self.carry = None

    def stepped(self, version: Version) -> None:
        """As locally, the gradient outlives the step. From now on the replicas keep it."""
        with self._lock:
            self._entries, self.carry = [], (version, [1.0] * self.slots)
            self._generation += 1

    def settle(self, fold: bool = False) -> None:
        """Takes what was zeroed out of the sum, and has the rest replayed. `fold` takes the factors in."""
        with self._lock:
            if not (self._stale or fold):
                return
            factors = [
                None if at in self._stale else self.factors.get(at, 1.0) if fold else 1.0
                for at in range(self.slots)
            ]
            for entry in self._entries:
                entry.weights, entry.holder = _times(entry.weights, factors), ""
            self._entries = [entry for entry in self._entries if _slots_of(entry.weights, self.slots)]
            if self.carry:
                self.carry = self.carry[0], _times(self.carry[1], factors)
            self._stale, self._factors = set(), {} if fold else self.factors
            self._generation += 1
            self._changed()

    def held(self) -> list[tuple[str, str, int]]:
        """Each backward's holder, id and rows."""
        return [(entry.holder, entry.name, entry.rows) for entry in self._entries]

    def held_by(self, replicas: Container[str]) -> list[tuple["Ledger", LedgerEntry]]:
        return [(self, entry) for entry in self._entries if entry.holder in replicas]

    def _may_divide(self, slot: int) -> bool:
        """Whether a new backward can be weighted to undo the factor, which saves replaying the old ones."""
        handle = self.handles[slot]() if self.handles else None
        most = _MAX_HALF_WEIGHT if handle is None or handle.dtype is torch.float16 else _MAX_WEIGHT
        return 1 / most <= abs(self.factors[slot]) <= most

    def _make_room(self) -> None:
        limit = MAX_BYTES if self.asked or self.hold else min(MAX_BYTES, _UNASKED_BYTES)
        if KeptBackward.total_bytes <= limit:
            return
        if not self.hold:  # no optimizer has been seen, and there may never be one
            self.lose_backwards(f"its backwards took over {limit:,} bytes to keep before the first step")
            return
        raise ExpertsError(
            f"this process keeps {KeptBackward.total_bytes:,} bytes of backwards for replay, "
            f"{len(self._entries)} of them through {self.uid}, and the limit is {MAX_BYTES:,}: "
            "call the optimizer's step() or zero_grad()"
        )

    def _drop_sum(self) -> None:
        self._entries, self.carry, self.not_finite = [], None, None
        self._reached, self._stale = set(), set()
        self._generation += 1

    def _changed(self) -> None:
        self.norms = None
        if self.hold:
            self.hold.summed.discard(self.uid)


def _slots_of(weights: Weights | None, slots: int) -> Collection[int]:
    return range(slots) if weights is None else [slot for slot, one in enumerate(weights) if one is not None]


def _times(weights: Weights | None, factors: Weights) -> Weights:
    pairs = zip(weights or [1.0] * len(factors), factors, strict=True)
    return [None if weight is None or factor is None else weight * factor for weight, factor in pairs]


def replay(entries: Iterable[tuple[Ledger, LedgerEntry]]) -> None:
    """Does these backwards again, in their first order: each call once, for all of its experts."""
    calls: dict[KeptBackward, list[tuple[Ledger, LedgerEntry]]] = {}
    for ledger, entry in entries:
        assert entry.kept
        calls.setdefault(entry.kept, []).append((ledger, entry))
    for kept in sorted(calls, key=lambda kept: kept.serial):
        holders = kept.replay({entry.part: ledger.id_of(entry) for ledger, entry in calls[kept]})
        for (_, entry), holder in zip(calls[kept], holders, strict=True):
            entry.holder = holder

"""Which checkpoint, in which dtype and packing, all the pools of one model use."""

import weakref
from collections.abc import Iterable
from typing import Any

from experts.errors import few
from experts.swarm.records import ReplicaRecord

Served = tuple[str, str, str]  # a model, its dtype and its packing


class ModelChoice:
    """Shared by the pools of `uids`. It is made once, when a replica that fits is first listed.

    A replica fits if it is of the checkpoint `model`, and has its uid's digest, as far as these are given.
    `dtype` breaks a tie. `trained` says whether trained weights are wanted; None takes the pools as they are.
    """

    def __init__(
        self,
        uids: Iterable[str],
        model: str = "",
        digests: dict[str, str] | None = None,
        dtype: str = "",
        trained: bool | None = None,
    ) -> None:
        self.uids, self.model, self.trained = frozenset(uids), model, trained
        self._digests, self._dtype = digests or {}, dtype
        self.chosen: Served | None = None
        self.memberships: weakref.WeakSet[Any] = weakref.WeakSet()  # under the lock that they share

    def offers(self, records: Iterable[ReplicaRecord]) -> dict[Served, set[str]]:
        """The uids that each model, dtype and packing could serve, those of the oldest server first."""
        found: dict[Served, set[str]] = {}
        for record in sorted(records, key=lambda record: record.started):
            if record.model and record.uid in self.uids and not self.misfit(record):
                found.setdefault(_served(record), set()).add(record.uid)
        return found

    def choose(self, records: Iterable[ReplicaRecord], anew: bool = False) -> None:
        """Takes the offer that covers the most, and of equal ones an unquantized one."""
        if offers := self.offers(records):
            best = max(offers, key=lambda kind: (len(offers[kind]), not kind[2], kind[1] == self._dtype))
            self.chosen = best if anew else self.chosen or best

    def objection(self, record: ReplicaRecord) -> str | None:
        if (why := self.misfit(record)) or not record.model or _served(record) == self.chosen:
            return why
        used = _name(*self.chosen) if self.chosen else "another"
        return f"it serves {_label(record)}, and this model uses {used}"

    def misfit(self, record: ReplicaRecord) -> str | None:
        if self.model and record.model != self.model:
            return f"it serves {_label(record)}, and not {self.model}"
        if self._digests and self._digests.get(record.uid) not in record.digests:
            return f"it serves {_label(record)}, whose expert is not the one in this model"
        return None

    def preferred(self, records: list[ReplicaRecord]) -> list[ReplicaRecord]:
        """Of a pool that has both frozen replicas and ones that train."""
        return [record for record in records if (record.train != "frozen") == self.trained] or records


def served_models(records: Iterable[ReplicaRecord]) -> str:
    """A sentence for an error, or nothing if no checkpoint is served."""
    labels = sorted(
        {
            f"{_label(one)} by {'blocks' if one.unit == 'tokens' else 'experts'}"
            for one in records
            if one.model
        }
    )
    return f" The swarm serves {few(labels)}." if labels else ""


def _served(record: ReplicaRecord) -> Served:
    return record.model, record.dtype, record.packing


def _name(model: str, dtype: str, packing: str) -> str:
    return f"{model} in {dtype}" + f", packed as {packing}" * bool(packing)


def _label(record: ReplicaRecord) -> str:
    return f"{record.source} ({_name(*_served(record))})" if record.model else "a module of its own"

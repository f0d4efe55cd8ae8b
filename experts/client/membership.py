"""The live replicas of one expert: who is in, and who is left out and why."""

import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from balancer.calls.measure import Offer
from experts.client.lease import Replica
from experts.errors import ExpertsError
from experts.swarm.dial import reach
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import FIRST_LOOKUP_S, Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.link import Link
from experts.wire.messages import Version

logger = logging.getLogger(__name__)


class Roster(NamedTuple):
    """What a pool's records come to. The dicts are by server id, and never change."""

    listed: set[str]
    published: dict[str, Replica]
    members: dict[str, Replica]
    offers: dict[str, Offer]  # of the members
    news: list[str]  # the members that have come or gone, or whose offers have changed
    newest: Version
    splittable: bool


class Membership(ABC):
    """Thread-safe. Nothing here does I/O: the directory's thread brings the news."""

    def __init__(self, dht: DHT, uid: str, update_period_s: float) -> None:
        self.dht = dht
        self.uid = uid
        self.directory = Directory.of(dht)
        self.identity: str | None = None
        self.settled = False  # a call has succeeded, so the identity can no longer change
        self.splittable = False  # there are several replicas, and all say that rows are independent
        self.train: str | None = None  # the servers' mode, once one has been seen
        self.unit = "rows"  # of its capacity
        self._seen = self._newest = Version()  # in replies, and in the records
        self._chosen: set[str] | None = None  # the members that the trainer named
        self._published: dict[str, Replica] = {}
        self._records: list[ReplicaRecord] = []
        self._replicas: dict[str, Replica] = {}
        self._offers: dict[str, Offer] = {}
        self._warned: set[str] = set()
        self._looked_up = self._closed = False
        self._first_lookup_by = time.monotonic() + FIRST_LOOKUP_S
        self._reset()
        self._watch = self.directory.watch(uid, _weakly(self._on_records), update_period_s)

    def close(self) -> None:
        self._watch.close()
        with self._lock:
            self._closed, self._records = True, []
            self._admit()
            self._changed.notify_all()

    @property
    def floor(self) -> Version | None:
        """The oldest weights that a call may run on."""
        if self.train != "sync":
            return None
        return self._seen if self._chosen is not None else max(self._seen, self._newest)

    def saw(self, version: Version | None) -> None:
        if version and version > self._seen and self._chosen is None:
            self._seen = version

    def follow(self, version: Version, members: Collection[str] | None) -> None:
        """Takes a trainer's word for where the pool stands, and who is in it."""
        self._seen, chosen = version, None if members is None else set(members)
        if chosen != self._chosen:
            with self._lock:
                self._chosen, self.settled = chosen, True
                self._admit()

    def published(self) -> dict[str, Replica]:
        """Every replica of our identity, whatever its state."""
        return self._published

    def check_open(self) -> None:
        if self._closed:
            raise ExpertsError(f"this client of {self.uid} has been closed")

    def awaits_first_lookup(self) -> bool:
        return not self._looked_up and time.monotonic() < self._first_lookup_by

    @property
    def alive(self) -> bool:
        return any(not replica.link.down for replica in self._replicas.values())

    def await_alive(self) -> bool:
        """Whether it has a replica. Waits only for the DHT's first answer."""
        while self.awaits_first_lookup():
            self.wait(0.05)
        return self.alive

    def wait(self, timeout_s: float) -> None:
        """Returns when the pool's records change, or after `timeout_s`."""
        with self._lock:
            self._changed.wait(timeout_s)

    def members(self) -> list[Replica]:
        with self._lock:
            return list(self._replicas.values())

    def left_out(self) -> dict[str, str]:
        """Why each replica that is published but not a member is not used."""
        with self._lock:
            return {
                record.id: self._objection(record)
                or f"it is {record.state} ({record.note or 'not up to date'})"
                for record in self._records
                if record.id not in self._replicas
            }

    def _on_records(self, records: list[ReplicaRecord]) -> None:
        """Reads them before it takes the lock, for which all of the process's calls would wait."""
        basis, settled = self._published, self.settled
        _freed_after_the_lock = (self._records, self._replicas, self._offers)
        same_identity = settled or _elect(records, self._dead) == self.identity
        roster = self._draw_up(records) if same_identity else None
        with self._lock:
            if self._closed:
                return
            self._records, self._looked_up = records, True
            # Another thread may have admitted meanwhile, or found a voter to be dead.
            if roster and self._published is basis and (settled or not self._down):
                self._install(roster)
            else:
                self._admit()
            self._changed.notify_all()

    def _admit(self) -> None:
        if not self.settled and not self._in_flight:
            self.identity = self._most_common_identity()
        self._install(self._draw_up(self._records))

    def _draw_up(self, records: list[ReplicaRecord]) -> Roster:
        """Needs no lock. A replica that is already known gets its new record at once."""
        published, chosen = {}, self._chosen or ()
        for record in records:
            if not (why := self._objection(record)):
                known = self._published.get(record.id)
                if known and known.record.address == record.address:
                    known.record = record
                else:
                    known = Replica(record, self._link_to(record))
                published[record.id] = known
            elif record.id not in self._warned:
                self._warned.add(record.id)
                logger.warning("not using replica %s of %s: %s", record.id, self.uid, why)
        members = {key: replica for key, replica in published.items() if key in chosen}
        if all(replica.link.down for replica in members.values()):  # a replica that is behind will say so
            members |= {
                key: replica for key, replica in published.items() if replica.record.state == "serving"
            }
        old, offers = self._offers, {key: _offer(replica.record) for key, replica in members.items()}
        return Roster(
            {record.id for record in records},
            published,
            members,
            offers,
            [key for key, offer in offers.items() if offer != old.get(key)] + [*old.keys() - offers.keys()],
            Version(*max((r.record.version for r in published.values()), default=Version())),
            len(members) > 1 and all(replica.record.rowwise for replica in members.values()),
        )

    def _install(self, roster: Roster) -> None:
        if last := next(reversed(roster.published.values()), None):
            self.train, self.unit = last.record.train, last.record.unit
        self._offers, self._replicas = roster.offers, roster.members
        self._published = roster.published  # after those: a roster drawn up before this is thrown away
        self._newest, self.splittable = roster.newest, roster.splittable
        self._down -= {replica for replica in self._down if roster.members.get(replica.id) is not replica}
        self._warned &= roster.listed
        self._dead &= roster.listed

    def _link_to(self, record: ReplicaRecord) -> Link:
        return reach(self.dht, record.id, record.address, record.p2p)

    def _most_common_identity(self) -> str | None:
        self._dead |= {replica.id for replica in self._down}
        return _elect(self._records, self._dead)

    def _objection(self, record: ReplicaRecord) -> str | None:
        if record.protocol != frames.VERSION:
            return f"it speaks protocol version {record.protocol}, and this client speaks {frames.VERSION}"
        if record.identity != self.identity:
            return (
                f"its identity is {record.identity} and this client uses {self.identity}: "
                "their weights, code or arguments differ"
            )
        return None

    def _reset(self) -> None:
        """Makes anew what a forked child cannot inherit."""
        self._lock = self._find_lock()  # taken by itself: Ctrl-C in a Condition's Python could leave it held
        self._changed = threading.Condition(self._lock)
        self._in_flight = 0
        self._down: set[Replica] = set()
        self._dead: set[str] = set()
        self._admit()

    @abstractmethod
    def _find_lock(self) -> threading.Lock: ...


def _elect(records: list[ReplicaRecord], dead: Container[str]) -> str | None:
    """Ties go to the oldest server, so that all clients agree. The record of a dead one has no vote."""
    usable = [record for record in records if record.protocol == frames.VERSION]
    voters = [record for record in usable if record.id not in dead] or usable
    votes = Counter(record.identity for record in sorted(voters, key=lambda record: record.started))
    return votes.most_common(1)[0][0] if votes else None


def _offer(record: ReplicaRecord) -> Offer:
    return Offer(record.capacity, record.backward_capacity, record.fixed_s, record.load)


def _weakly(method: Callable[[list[ReplicaRecord]], None]) -> Callable[[list[ReplicaRecord]], None]:
    """So that a forgotten pool is freed at once, and not by some later garbage collection."""
    reference = weakref.WeakMethod(method)

    def call(records: list[ReplicaRecord]) -> None:
        if live := reference():
            live(records)

    return call

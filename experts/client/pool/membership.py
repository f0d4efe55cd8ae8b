"""The live replicas of one expert: who is in, and who is left out and why."""

import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from balancer.calls.choose import Balancer
from balancer.calls.measure import Offer
from experts.client.pool.choice import ModelChoice
from experts.client.pool.distance import Distances
from experts.client.pool.replica import Replica
from experts.errors import ExpertsError, ReplicaFault
from experts.swarm.dial import reach
from experts.swarm.records import LEFT_OUT, ReplicaRecord
from experts.swarm.records.discover import FIRST_LOOKUP_S, Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.link import Link
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_MAX_FILES = 8192  # names of files that are remembered for one expert


class _Update(NamedTuple):
    """What a pool's records come to. The dicts are by server id, and never change."""

    listed: set[str]
    published: dict[str, Replica]
    members: dict[str, Replica]
    offers: dict[str, Offer]  # of the members
    news: list[str]  # the members that have come or gone, or whose offers have changed
    newest: Version
    splittable: bool
    accelerated: bool


class Membership:
    """Keeps a balancer told of the members, under `lock`. No I/O: the directory's thread brings the news."""

    def __init__(self, dht: DHT, uid: str, period_s: float, balancer: Balancer, lock: threading.Lock) -> None:
        self.dht, self.uid, self.directory = dht, uid, Directory.of(dht)
        self.published: dict[str, Replica] = {}  # every replica of our identity, whatever its state
        self.members: dict[str, Replica] = {}  # those that take calls
        self.identity: str | None = None
        self.choice: ModelChoice | None = None  # if the pool is part of a model
        self.untrained = False  # calls insist on a checkpoint's own weights
        self.settled = False  # a call has succeeded, so the identity can no longer change
        self.splittable = False  # there are several members, and all say that rows are independent
        self.accelerated = False  # some member's device is not a CPU
        self.batch_norm = False  # its rows are known to depend on each other
        self.train: str | None = None  # the servers' mode, once one has been seen
        self.unit = "rows"  # of its capacity
        self.description: frames.Header = {}  # a replica's reply to INFO
        self.closed = self.looked_up = False
        self._seen = self._newest = Version()  # in replies, and in the records
        self._files: dict[str, object] = {}  # the digests of those that its replicas have read, by name
        self._chosen: set[str] | None = None  # the members that the trainer named
        self._behind_too = False
        self._records: list[ReplicaRecord] = []
        self._offers: dict[str, Offer] = {}
        self._warned: set[str] = set()
        self._distances = Distances(dht, self.directory)
        self._first_lookup_by = time.monotonic() + FIRST_LOOKUP_S
        self.reset(balancer, lock)
        self._watch = self.directory.watch(uid, _weakly(self._on_lookup), period_s)  # news may come at once

    def reset(self, balancer: Balancer, lock: threading.Lock) -> None:
        """Makes anew what a forked child cannot inherit."""
        self._balancer = balancer
        self._lock = lock  # taken by itself: Ctrl-C in a Condition's Python could leave it held
        self._changed = threading.Condition(lock)
        self.in_flight = 0  # requests, while which the identity stays
        self.down: set[Replica] = set()  # the members that the balancer knows to be unreachable
        self._dead: set[str] = set()
        self._admit()

    def inherit(self, other: "Membership") -> None:
        """A copy of a client stays with the same expert, and never goes back to older weights."""
        with self._lock:
            self.identity, self.settled, self._seen = other.identity, other.settled, other._seen
            self.choice, self.untrained, self._files = other.choice, other.untrained, dict(other._files)
            if self.choice:
                self.choice.memberships.add(self)
            self._admit()

    def saw_files(self, digests: frames.Header) -> None:
        """Raises ReplicaFault unless a reply's files are as in the earlier replies."""
        with self._lock:
            for name, digest in digests.items():
                if self._files.get(name, digest) != digest:
                    raise ReplicaFault(
                        f"its file {str(name).rpartition(' ')[0]:.200} differs from the one that earlier "
                        f"calls of {self.uid} read: give all hosts the same, or name it in identity_ignores"
                    )
            self._files |= digests
            if len(self._files) > _MAX_FILES:
                self._files = dict(list(self._files.items())[-_MAX_FILES // 2 :])

    def require(self, choice: ModelChoice) -> None:
        """Before the first call."""
        with self._lock:
            self.choice, self.untrained, self.train = choice, choice.trained is False, None
            choice.memberships.add(self)
            self._admit()

    def admit_behind(self, admitted: bool) -> None:
        """A replica that is behind its pool is as good as any for weights that the client carries."""
        if admitted != self._behind_too:
            with self._lock:
                self._behind_too = admitted
                self._admit()

    def close(self) -> None:
        self._watch.close()
        with self._lock:
            self.closed, self._records = True, []
            self._admit()
            self._changed.notify_all()

    def check_open(self) -> None:
        if self.closed:
            raise ExpertsError(f"this client of {self.uid} has been closed")

    @property
    def floor(self) -> Version | None:
        """The oldest weights that a call may run on."""
        if self.train != "sync":
            return None
        return self._seen if self._chosen is not None else max(self._seen, self._newest)

    def saw(self, version: Version) -> None:
        if version > self._seen and self._chosen is None:
            self._seen = version

    def follow(self, version: Version, members: Collection[str] | None) -> None:
        """Takes a trainer's word for where the pool stands, and who is in it."""
        self._seen, chosen = version, None if members is None else set(members)
        self.untrained = False
        if chosen != self._chosen:
            with self._lock:
                self._chosen, self.settled = chosen, True
                self._admit()

    @property
    def alive(self) -> bool:
        return any(not replica.link.down for replica in self.members.values())

    def live(self) -> set[str]:
        """The ids of the members that are not known to be unreachable."""
        return {key for key, replica in self.members.items() if not replica.link.down}

    def awaits_first_lookup(self) -> bool:
        return not self.looked_up and time.monotonic() < self._first_lookup_by

    def await_alive(self) -> bool:
        """Whether it has a replica. Waits only for the DHT's first answer."""
        while self.awaits_first_lookup():
            self.wait(0.05)
        return self.alive

    def wait(self, timeout_s: float) -> None:
        """Returns when the pool's records change, or after `timeout_s`."""
        with self._lock:
            self._changed.wait(timeout_s)

    def left_out(self) -> dict[str, str]:
        """Why each replica that is listed but not a member is not used."""
        with self._lock:
            return {
                record.id: self._objection(record)
                or f"it is {record.state} ({record.note or 'not up to date'})"
                for record in self._records
                if record.id not in self.members
            }

    def set_down(self, replica: Replica) -> None:
        """Needs the lock."""
        if self.members.get(replica.id, replica) is not replica:
            return  # that was its former address
        self.down.add(replica)
        self._balancer.set_reachable(replica.id, False)
        if self._chosen is not None:
            self._admit()

    def let_back(self) -> None:
        """Those that answer pings again. Needs the lock."""
        for replica in [replica for replica in self.down if not replica.link.down]:
            self.down.remove(replica)
            self._balancer.set_reachable(replica.id, True)
        if not self.settled:
            self._choose_again()
            self._admit()

    def _choose_again(self) -> None:
        """Until its first call, a chain on a bare name is not bound to the model of a server that is dead."""
        if not (choice := self.choice) or choice.trained is not None or not (before := choice.chosen):
            return
        if any(one.settled or one.in_flight for one in choice.memberships):
            return
        dead = {key for one in choice.memberships for key in (*one._dead, *(down.id for down in one.down))}
        choice.choose([record for record in self.directory.listed() if record.id not in dead], anew=True)
        for one in choice.memberships if choice.chosen != before else ():
            one._dead |= dead
            one._admit()

    def _on_lookup(self, records: list[ReplicaRecord]) -> None:
        self._distances.measure(records, self._balancer, self._lock)
        self._on_records(records)

    def _on_records(self, records: list[ReplicaRecord]) -> None:
        """Reads them before it takes the lock, for which all of the process's calls would wait."""
        basis, settled = self.published, self.settled
        _freed_after_the_lock = (self._records, self.members, self._offers)
        same_identity = settled or self._elect(records) == self.identity
        update = self._read(records) if same_identity else None
        with self._lock:
            if self.closed:
                return
            self._records, self.looked_up = records, True
            # Another thread may have admitted meanwhile, or found a voter to be dead.
            if update and self.published is basis and (settled or not self.down):
                self._install(update)
            else:
                self._admit()
            self._changed.notify_all()

    def _admit(self) -> None:
        if not self.settled and not self.in_flight:
            self.identity = self._most_common_identity()
        self._install(self._read(self._records))

    def _read(self, records: list[ReplicaRecord]) -> _Update:
        """Needs no lock. A replica that is already known gets its new record at once."""
        published, chosen = {}, self._chosen or ()
        for record in records:
            if not (why := self._objection(record)):
                known = self.published.get(record.id)
                if known and (known.record.address, known.record.identity) == (
                    record.address,
                    record.identity,
                ):
                    known.record = record
                else:
                    known = Replica(record, self._link_to(record))
                published[record.id] = known
            elif record.id not in self._warned and not self._of_another_model(record):
                self._warned.add(record.id)
                logger.warning("not using replica %s of %s: %s", record.id, self.uid, why)
        members = {
            key: one for key, one in published.items() if key in chosen and one.record.state != LEFT_OUT
        }
        if all(replica.link.down for replica in members.values()):  # a replica that is behind will say so
            states = ("serving", "joining") if self._behind_too else ("serving",)
            members |= {key: replica for key, replica in published.items() if replica.record.state in states}
        old, offers = self._offers, {key: _offer(replica.record) for key, replica in members.items()}
        return _Update(
            {record.id for record in records},
            published,
            members,
            offers,
            [key for key, offer in offers.items() if offer != old.get(key)] + [*old.keys() - offers.keys()],
            Version(*max((r.record.version for r in published.values()), default=Version())),
            len(members) > 1 and all(replica.record.rowwise for replica in members.values()),
            any(replica.record.device != "cpu" for replica in members.values()),
        )

    def _install(self, update: _Update) -> None:
        if last := next(reversed(update.published.values()), None):
            self.unit, self.train = last.record.unit, last.record.train
            self.batch_norm = last.record.batch_norm
        self._offers, self.members = update.offers, update.members
        self.published = update.published  # after those: an update that was read before this is thrown away
        self._newest, self.splittable, self.accelerated = update.newest, update.splittable, update.accelerated
        for replica in [one for one in self.down if update.members.get(one.id) is not one]:
            self.down.remove(replica)
            self._balancer.set_reachable(replica.id, True)  # it may be back at another address
        self._warned &= update.listed
        self._dead &= update.listed
        self._balancer.revise(update.offers, update.news, time.monotonic())

    def _link_to(self, record: ReplicaRecord) -> Link:
        link = reach(self.dht, record.id, record.address, record.p2p)
        link.on_cpu = record.device == "cpu"
        return link

    def _most_common_identity(self) -> str | None:
        self._dead |= {replica.id for replica in self.down}
        return self._elect(self._records)

    def _elect(self, records: list[ReplicaRecord]) -> str | None:
        """Ties go to the oldest server, so that all clients agree. The record of a dead one has no vote."""
        usable = [
            one for one in records if one.protocol == frames.VERSION and not self._of_another_model(one)
        ]
        voters = [record for record in usable if record.id not in self._dead] or usable
        voters = self.choice.preferred(voters) if self.choice else voters
        votes = Counter(record.identity for record in sorted(voters, key=lambda record: record.started))
        return votes.most_common(1)[0][0] if votes else None

    def _of_another_model(self, record: ReplicaRecord) -> str | None:
        if not (choice := self.choice):
            return None
        if record.model and not choice.chosen and not choice.misfit(record):
            choice.choose([record, *self.directory.listed()])
        return choice.objection(record)

    def _objection(self, record: ReplicaRecord) -> str | None:
        if record.protocol != frames.VERSION:
            return f"it speaks protocol version {record.protocol}, and this client speaks {frames.VERSION}"
        if why := self._of_another_model(record):
            return why
        if record.identity != self.identity:
            return (
                f"its identity is {record.identity} and this client uses {self.identity}: "
                "their weights, code, arguments or attributes differ, and 'experts doctor' says which"
            )
        return None


def _offer(record: ReplicaRecord) -> Offer:
    return Offer(record.capacity, record.backward_capacity, record.fixed_s, record.load)


def _weakly(method: Callable[[list[ReplicaRecord]], None]) -> Callable[[list[ReplicaRecord]], None]:
    """So that a forgotten pool is freed at once, and not by some later garbage collection."""
    reference = weakref.WeakMethod(method)

    def call(records: list[ReplicaRecord]) -> None:
        if live := reference():
            live(records)

    return call

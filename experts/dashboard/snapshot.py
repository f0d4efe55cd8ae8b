"""What the swarm is now, given what it was. No I/O, and time is passed in."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from experts.dashboard.laggards import laggards
from experts.dashboard.sizes import model_sizes
from experts.swarm.records import ReplicaRecord

SERVING, HUNG, UNREACHABLE, GONE = "serving", "hung", "unreachable", "gone"
UNLISTED = "unlisted"  # it served when the DHT last listed it, and still answers

LEFTOVER_S = 15.0  # a dead server's records show for 12 s: one that is still listed after this lives
GONE_S = 60.0  # how long a replica that left stays in sight
UNSERVED_S = 24 * 3600.0  # how long a pool that vanished is missed: an alert must outlast a night
MAX_REMEMBERED = 1 << 14  # replicas that left, and pools that vanished: each 20 times the largest model
SAMPLE_S = 2.0  # servers publish this often
STALE_S = 2 * SAMPLE_S  # records that were read longer ago say nothing of the present load
HISTORY = 150  # samples of load: five minutes
DEMAND_SAMPLES = 4  # one sample holds too few calls for a steady share
_UNLISTED_NOTE = "it answers, but the DHT does not list it, so clients may not find it"

Listing = Mapping[str, Sequence[ReplicaRecord]]


class Hang(str):
    """What is wrong with a server that answers pings, but whose device finishes nothing."""


class Leaving(str):
    """What is wrong with a server that answers pings, but is shutting down."""


@dataclass(frozen=True)
class ReplicaStatus:
    """A replica's last record, and what we make of it."""

    record: ReplicaRecord
    state: str
    note: str
    demands: tuple[float, ...]  # the latest samples; none if its record is too old to tell
    listed_at: float
    slows: str = ""  # why clients leave its server out although it serves, if they do

    @property
    def serves(self) -> bool:
        return self.state in (SERVING, UNLISTED)

    @property
    def measured(self) -> bool:
        """Whether its record's load, demand and memory are those of the present."""
        return bool(self.demands)


@dataclass(frozen=True)
class Snapshot:
    pools: dict[str, list[ReplicaStatus]] = field(default_factory=dict)  # empty for one that vanished
    listed: dict[str, ReplicaRecord] = field(default_factory=dict)  # a record of each server in the DHT
    loads: dict[str, tuple[float | None, ...]] = field(default_factory=dict)  # oldest first; None: unknown
    error: str = ""  # why the last lookup failed; the records are then those of the one before
    age_s: float = 0.0  # of the records
    sizes: dict[str, int] = field(default_factory=dict)  # by prefix, where records tell how many it has
    entry_points: dict[str, bool] = field(default_factory=dict)  # by address: whether it answers


def usable(pool: Sequence[ReplicaStatus]) -> int:
    """How many replicas can stand in for each other: those that serve, of the commonest identity."""
    identities = [status.record.identity for status in pool if status.serves]
    return len(identities) if len(set(identities)) < 2 else max(Counter(identities).values())


def servers_of(listing: Listing) -> dict[str, ReplicaRecord]:
    return {record.id: record for pool in listing.values() for record in pool}


def union(older: Listing, newer: Listing) -> Listing:
    """One lookup may miss a record, so a replica has left only when two in a row lack it."""
    return {
        uid: list({record.id: record for record in (*older.get(uid, ()), *newer.get(uid, ()))}.values())
        for uid in {**older, **newer}
    }


class History:
    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], ReplicaStatus] = {}
        self._pool_listed_at: dict[str, float] = {}
        self._server_listed_at: dict[str, float] = {}
        self._answered_at: dict[str, float] = {}
        self._loads: dict[str, deque[float | None]] = {}
        self._sizes: dict[str, int] = {}
        self._slot = -1  # of the last sample

    def servers(self) -> dict[str, ReplicaRecord]:
        """Those in sight. A ping tells one that has died from one that the DHT has only lost."""
        oldest_first = sorted(self._statuses.values(), key=lambda status: status.listed_at)
        return {status.record.id: status.record for status in oldest_first}

    def update(
        self,
        listing: Listing,
        faults: Mapping[str, str],
        now: float,
        error: str = "",
        distances_s: Mapping[str, float] | None = None,
        age_s: float = 0.0,
    ) -> Snapshot:
        """`faults` has, by server id, why its last ping failed, a Hang, a Leaving, or "" if all is well."""
        due, self._slot = int(now // SAMPLE_S) - self._slot, int(now // SAMPLE_S)
        servers, stale = servers_of(listing), bool(error) or age_s > STALE_S
        self._answered_at.update((key, now) for key, fault in faults.items() if not _is_silent(fault))

        present = {
            (record.uid, record.id): self._listed(record, faults.get(record.id, ""), now, due > 0, stale)
            for pool in listing.values()
            for record in pool
        }
        slow = laggards((one.record for one in present.values() if one.state == SERVING), distances_s or {})
        for key, one in present.items():
            if one.state == SERVING and one.record.id in slow:
                present[key] = replace(one, slows=slow[one.record.id])
        self._server_listed_at.update(dict.fromkeys(servers, now))
        absent = [
            (key, self._absent(old, faults)) for key, old in self._statuses.items() if key not in present
        ]
        unlisted = {key: one for key, one in absent if one.state == UNLISTED}
        left = [
            (key, one) for key, one in absent if one.state == GONE and now - self._last_seen(one) < GONE_S
        ]
        self._statuses = present | unlisted | dict(left[:MAX_REMEMBERED])  # the latest to leave come first
        known = {server_id for _, server_id in self._statuses}
        self._answered_at = {key: at for key, at in self._answered_at.items() if key in known}
        self._server_listed_at = {key: at for key, at in self._server_listed_at.items() if key in known}

        hosted = dict.fromkeys((uid for uid, _ in (*present, *unlisted)), now)
        vanished = [
            (uid, at)
            for uid, at in self._pool_listed_at.items()
            if uid not in hosted and now - at < UNSERVED_S
        ]
        self._pool_listed_at = hosted | dict(vanished[:MAX_REMEMBERED])
        pools: dict[str, list[ReplicaStatus]] = {uid: [] for uid in self._pool_listed_at}
        for (uid, _), status in sorted(self._statuses.items()):
            pools.setdefault(uid, []).append(status)
        self._sizes = model_sizes((one.record for one in present.values()), self._sizes, pools)
        self._track_loads(due)
        loads = {key: tuple(loads) for key, loads in self._loads.items()}
        return Snapshot(pools, servers, loads, error, age_s, self._sizes)

    def _listed(
        self, record: ReplicaRecord, fault: str, now: float, sample: bool, stale: bool
    ) -> ReplicaStatus:
        answered_at = self._answered_at.get(record.id)
        # A stale record is no sign of life, however long it stays.
        if _is_silent(fault) and answered_at is not None and (stale or now - answered_at < LEFTOVER_S):
            return ReplicaStatus(record, GONE, f"it stopped answering: {fault}", (), now)
        old = self._statuses.get((record.uid, record.id))
        demands = old.demands if old else ()
        if sample or not demands:
            demands = (*demands, record.demand)[-DEMAND_SAMPLES:]
        state = UNREACHABLE if _is_silent(fault) else HUNG if isinstance(fault, Hang) else record.state
        note = record.note if state == record.state else fault
        return ReplicaStatus(record, state, note, () if stale else demands, now)

    def _absent(self, old: ReplicaStatus, faults: Mapping[str, str]) -> ReplicaStatus:
        record = old.record
        if self._went_with_its_server(old) and record.state == SERVING and faults.get(record.id) == "":
            return ReplicaStatus(record, UNLISTED, _UNLISTED_NOTE, (), old.listed_at)
        return ReplicaStatus(record, GONE, "it is no longer listed", (), old.listed_at)

    def _went_with_its_server(self, status: ReplicaStatus) -> bool:
        """Otherwise its server withdrew it, and carried on."""
        return status.listed_at == self._server_listed_at[status.record.id]

    def _last_seen(self, status: ReplicaStatus) -> float:
        if self._went_with_its_server(status) and status.record.state == SERVING:
            return max(status.listed_at, self._answered_at.get(status.record.id, 0.0))
        return status.listed_at

    def _track_loads(self, due: int) -> None:
        """`due` samples have fallen due. All but the last were missed."""
        loads: dict[str, float | None] = {server_id: None for _, server_id in self._statuses}
        loads.update((s.record.id, s.record.load) for s in self._statuses.values() if s.measured)
        self._loads = {key: self._loads.get(key, deque(maxlen=HISTORY)) for key in loads}
        for key, history in self._loads.items():
            if history:
                history.extend([None] * min(due - 1, HISTORY))
            if due > 0 or not history:
                history.append(loads[key])


def _is_silent(fault: str) -> bool:
    return bool(fault) and not isinstance(fault, Hang | Leaving)

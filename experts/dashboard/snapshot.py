"""What the swarm is now, given what it was. No I/O, and time is passed in."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from experts.dashboard.laggards import laggards
from experts.swarm.records import ReplicaRecord

SERVING, HUNG, UNREACHABLE, GONE = "serving", "hung", "unreachable", "gone"

LEFTOVER_S = 15.0  # a dead server's records show for 12 s: one that is still listed after this lives
GONE_S = 60.0  # how long a replica that left stays in sight
UNSERVED_S = 24 * 3600.0  # how long a pool that vanished is missed: an alert must outlast a night
MAX_REMEMBERED = 1 << 14  # replicas that left, and pools that vanished: each 20 times the largest model
SAMPLE_S = 2.0  # servers publish this often
HISTORY = 150  # samples of load: five minutes
DEMAND_SAMPLES = 4  # one sample holds too few calls for a steady share

Listing = Mapping[str, Sequence[ReplicaRecord]]


class Hang(str):
    """What is wrong with a server that answers pings, but whose device finishes nothing."""


@dataclass(frozen=True)
class ReplicaStatus:
    """A replica's last record, and what we make of it."""

    record: ReplicaRecord
    state: str
    note: str
    demands: tuple[float, ...]  # the latest samples
    listed_at: float
    slows: str = ""  # why clients leave its server out although it serves, if they do


@dataclass(frozen=True)
class Snapshot:
    pools: dict[str, list[ReplicaStatus]] = field(default_factory=dict)  # empty for one that vanished
    listed: dict[str, ReplicaRecord] = field(default_factory=dict)  # a record of each server in the DHT
    loads: dict[str, tuple[float | None, ...]] = field(default_factory=dict)  # oldest first; None while gone
    error: str = ""  # why the last lookup failed; the records are then those of the one before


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
        self._answered_at: dict[str, float] = {}
        self._loads: dict[str, deque[float | None]] = {}
        self._sample_at = 0.0

    def update(
        self,
        listing: Listing,
        faults: Mapping[str, str],
        now: float,
        error: str = "",
        distances_s: Mapping[str, float] | None = None,
    ) -> Snapshot:
        """`faults` has, by server id, why its last ping failed, or a Hang, or "" if all is well."""
        if sample := now >= self._sample_at:
            self._sample_at = (now // SAMPLE_S + 1) * SAMPLE_S
        servers = servers_of(listing)
        self._answered_at = {key: at for key, at in self._answered_at.items() if key in servers}
        self._answered_at.update((key, now) for key, fault in faults.items() if not _is_silent(fault))

        present = {
            (record.uid, record.id): self._status_of(record, faults.get(record.id, ""), now, sample)
            for pool in listing.values()
            for record in pool
        }
        slow = laggards((one.record for one in present.values() if one.state == SERVING), distances_s or {})
        for key, one in present.items():
            if one.state == SERVING and one.record.id in slow:
                present[key] = replace(one, slows=slow[one.record.id])
        left = [
            (key, ReplicaStatus(old.record, GONE, "it is no longer listed", (0.0,), old.listed_at))
            for key, old in self._statuses.items()
            if key not in present and now - old.listed_at < GONE_S
        ]
        self._statuses = present | dict(left[:MAX_REMEMBERED])  # the latest to leave come first
        vanished = [
            (uid, at)
            for uid, at in self._pool_listed_at.items()
            if uid not in listing and now - at < UNSERVED_S
        ]
        self._pool_listed_at = dict.fromkeys(listing, now) | dict(vanished[:MAX_REMEMBERED])

        pools: dict[str, list[ReplicaStatus]] = {uid: [] for uid in self._pool_listed_at}
        for (uid, _), status in sorted(self._statuses.items()):
            pools.setdefault(uid, []).append(status)
        self._track_loads(sample)
        return Snapshot(pools, servers, {key: tuple(loads) for key, loads in self._loads.items()}, error)

    def _status_of(self, record: ReplicaRecord, fault: str, now: float, sample: bool) -> ReplicaStatus:
        answered_at = self._answered_at.get(record.id)
        if _is_silent(fault) and answered_at is not None and now - answered_at < LEFTOVER_S:
            return ReplicaStatus(record, GONE, f"it stopped answering: {fault}", (0.0,), now)
        old = self._statuses.get((record.uid, record.id))
        demands = old.demands if old else ()
        if sample or not demands:
            demands = (*demands, record.demand)[-DEMAND_SAMPLES:]
        state = UNREACHABLE if _is_silent(fault) else HUNG if fault else record.state
        return ReplicaStatus(record, state, fault or record.note, demands, now)

    def _track_loads(self, sample: bool) -> None:
        loads: dict[str, float | None] = {server_id: None for _, server_id in self._statuses}
        loads.update((s.record.id, s.record.load) for s in self._statuses.values() if s.state != GONE)
        self._loads = {key: self._loads.get(key, deque(maxlen=HISTORY)) for key in loads}
        for key, history in self._loads.items():
            if sample or not history:
                history.append(loads[key])


def _is_silent(fault: str) -> bool:
    return bool(fault) and not isinstance(fault, Hang)

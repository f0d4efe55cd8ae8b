"""A replica as a client sees it, and what this process has asked of it.

All clients of an expert share its tallies, so that closing one makes no counter fall. A tally goes with
the last pool or replica that holds it.
"""

from weakref import WeakValueDictionary

from experts.swarm.records import ReplicaRecord
from experts.wire.frames import Header
from experts.wire.link import Link
from experts.wire.tcp import Traffic


class Replica:
    """The counters are this client's own, since it first saw the replica."""

    def __init__(self, record: ReplicaRecord, link: Link) -> None:
        self.record, self.link = record, link
        self.id, self.uid = record.id, record.uid
        self.part: Header = {"uid": record.uid, "identity": record.identity}  # how a request names it
        self.rows: float = 0
        self.calls = self.failures = 0
        key = (record.uid, record.id)
        self.tally = _replicas.get(key) or _replicas.setdefault(key, ReplicaTally(*key))

    @property
    def capacity(self) -> float | None:
        return self.record.capacity

    def __repr__(self) -> str:
        return f"<replica {self.id} of {self.uid}>"


class ExpertTally:
    """Faults are counted here and not by replica, since a replica that fails is soon no longer listed."""

    def __init__(self) -> None:
        self.retries = self.failovers = self.ejections = self.unserved = 0


class ReplicaTally:
    def __init__(self, uid: str, server_id: str) -> None:
        self.expert = expert_tally(uid)
        self.server = _servers.setdefault(server_id, Traffic())
        self.forward_rows = self.backward_rows = 0.0
        self.ejected = False  # it has failed, and has served nothing since


def expert_tally(uid: str) -> ExpertTally:
    return _experts.setdefault(uid, ExpertTally())


_experts: WeakValueDictionary[str, ExpertTally] = WeakValueDictionary()
_replicas: WeakValueDictionary[tuple[str, str], ReplicaTally] = WeakValueDictionary()
_servers: WeakValueDictionary[str, Traffic] = WeakValueDictionary()

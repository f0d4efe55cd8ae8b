"""What this process has asked of each expert, replica and server, and how it went.

All clients of an expert share its tallies, so that closing one makes no counter fall. A tally goes with
the last pool or replica that holds it.
"""

from weakref import WeakValueDictionary

from balancer.calls.measure import Outcome, Work
from experts.errors import ReplicaFault
from experts.wire.tcp import Traffic


class ExpertTally:
    """Faults are counted here and not by replica, since a replica that fails is soon no longer listed."""

    def __init__(self) -> None:
        self.retries = self.failovers = self.ejections = self.unserved = 0

    def retry(self, setback: BaseException | None) -> None:
        self.retries += 1
        self.failovers += isinstance(setback, ReplicaFault)


class ReplicaTally:
    def __init__(self, uid: str, server_id: str) -> None:
        self.expert = expert_tally(uid)
        self.server = _servers.setdefault(server_id, Traffic())
        self.forward_rows = self.backward_rows = 0.0
        self._ejected = False

    def count(self, outcome: Outcome, work: Work, rows: float) -> None:
        if outcome is _DONE:
            self._ejected = False
            if work.forward:
                self.forward_rows += rows
            if work.backward:
                self.backward_rows += rows
        elif outcome not in (Outcome.ABANDONED, Outcome.BUSY) and not self._ejected:
            self._ejected = True
            self.expert.ejections += 1


def expert_tally(uid: str) -> ExpertTally:
    return _experts.setdefault(uid, ExpertTally())


def replica_tally(uid: str, server_id: str) -> ReplicaTally:
    return _replicas.get((uid, server_id)) or _replicas.setdefault(
        (uid, server_id), ReplicaTally(uid, server_id)
    )


_DONE = Outcome.DONE  # looking a member up costs as much as the counting
_experts: WeakValueDictionary[str, ExpertTally] = WeakValueDictionary()
_replicas: WeakValueDictionary[tuple[str, str], ReplicaTally] = WeakValueDictionary()
_servers: WeakValueDictionary[str, Traffic] = WeakValueDictionary()

"""What a stopping server does about trained state that may exist nowhere else."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from experts.errors import SwarmError, few
from experts.server.replica import Replica
from experts.server.training.checkpoints import Checkpoints
from experts.server.training.kin import Kin
from experts.server.training.peers import Peers
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_ASK_S = 2.0  # for the DHT, and again for the peers: healthy ones need milliseconds


class Departure:
    def __init__(
        self,
        replicas: Mapping[str, Replica],
        checkpoints: Checkpoints | None,
        kin: Kin,
        peers: Peers,
        directory: Directory,
    ) -> None:
        self._replicas, self._checkpoints = replicas, checkpoints
        self._kin, self._peers, self._directory = kin, peers, directory

    def save(self) -> None:
        """Saves last copies, and then the rest: their peers may have had the same notice."""
        if self._checkpoints:
            self._checkpoints.save_now(first={uid for uid in self._replicas if not self._heirs(uid, {})})

    def unsaved(self) -> list[str]:
        return self._checkpoints.unsaved() if self._checkpoints else []

    def warn_of_loss(self, timeout_s: float) -> None:
        """With no checkpoints, names the trained experts that no other server goes on serving."""
        steps = {
            uid: replica.training.version.step
            for uid, replica in self._replicas.items()
            if replica.training and replica.training.version != Version()
        }
        if self._checkpoints or not steps:
            return
        ask_s, fresh = min(_ASK_S, timeout_s / 2), {}
        with suppress(SwarmError):  # in a rolling restart, our heir is newer than our last lookup
            fresh = self._directory.pools(ask_s)
        heirs = {uid: self._heirs(uid, fresh) for uid in steps}
        servers = {(record.id, record.address) for records in heirs.values() for record in records}
        kept = self._peers.keeping(servers, ask_s)  # a stopping server is still listed for a moment
        if lost := [
            f"{uid} (step {step})"
            for uid, step in steps.items()
            if not any(uid in kept.get(record.id, ()) for record in heirs[uid])
        ]:
            logger.warning(
                "this server has the last copy of %s and no --checkpoint-dir: that training is lost "
                "unless its trainer has saved it",
                few(lost),
            )

    def _heirs(self, uid: str, fresh: Mapping[str, list[ReplicaRecord]]) -> list[ReplicaRecord]:
        records = self._kin.among(uid, fresh[uid]) if uid in fresh else self._kin.of(uid)
        return [record for record in records if record.state == "serving"]

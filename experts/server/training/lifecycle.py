"""Starts a server's training, and looks after the trained state when the server stops."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from experts.errors import SwarmError, few
from experts.server import identity
from experts.server.options import ServerOptions
from experts.server.replica import Replica
from experts.server.service import Service
from experts.server.training.asynchronous.averaging import Averaging
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.checkpoint import Checkpoints
from experts.server.training.peers import Kin, Peers
from experts.server.training.state import MakeOptimizer, TrainState
from experts.server.training.sync.catch_up import CatchUp
from experts.server.training.sync.commits import Commits
from experts.server.training.sync.replica import SyncReplica
from experts.server.worker import Worker
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_ASK_S = 2.0  # for the DHT, and again for the peers: healthy ones need milliseconds


class Shutdown:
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


@dataclass
class ServerParts:
    """The parts of a server that training works with. What it starts, it puts on `stack` to be ended."""

    dht: DHT
    options: ServerOptions
    replicas: Mapping[str, Replica]
    service: Service
    worker: Worker
    announce: Callable[[], None]
    stack: ExitStack
    last: ExitStack  # unwound once the worker has stopped and no reply can leave
    shutdown: Shutdown | None = None  # set by `start_training`


def start_training(host: ServerParts, make_optimizer: MakeOptimizer) -> Callable[[], None]:
    """Call it before the server takes calls. Call what it returns once the server is published."""
    for uid, replica in host.replicas.items():
        train_state = TrainState(replica.module, make_optimizer)
        replica.identity = identity.with_training(replica.identity, host.options.train, train_state.optimizer)
        on_change = partial(host.service.graphs.drop_of, uid)
        if host.options.train == "sync":
            replica.training = SyncReplica(train_state, on_change, host.service.connected, time.monotonic)
        else:
            replica.training = AsyncReplica(uid, train_state, on_change, host.options.target_rows)
    checkpoints = None
    if host.options.checkpoint_dir is not None:
        checkpoints = Checkpoints(host.replicas, host.worker, host.options)
        host.stack.callback(checkpoints.stop)
        host.last.callback(checkpoints.save_last)
    peers = Peers(host.dht, {uid: replica.identity for uid, replica in host.replicas.items()})
    host.stack.callback(peers.close)
    kin, await_admission = (_start_sync if host.options.train == "sync" else _start_async)(host, peers)
    host.shutdown = Shutdown(host.replicas, checkpoints, kin, peers, Directory.of(host.dht))
    return await_admission


def _start_async(host: ServerParts, peers: Peers) -> tuple[Kin, Callable[[], None]]:
    pairs = {uid: (r, r.training) for uid, r in host.replicas.items() if isinstance(r.training, AsyncReplica)}
    averaging = Averaging(host.dht, host.options, pairs, peers, host.worker, host.announce)
    host.stack.callback(averaging.close)
    host.service.share_state = averaging.share
    averaging.start()
    return averaging.kin, lambda: None


def _start_sync(host: ServerParts, peers: Peers) -> tuple[Kin, Callable[[], None]]:
    pairs = {uid: (r, r.training) for uid, r in host.replicas.items() if isinstance(r.training, SyncReplica)}
    follower = CatchUp(host.options.id, pairs, peers, host.worker, host.announce)
    host.stack.callback(follower.close)
    host.service.commits = Commits(host.options.id, peers, host.worker, follower.wake)
    follower.start(Directory.of(host.dht))
    return follower.kin, follower.await_admission

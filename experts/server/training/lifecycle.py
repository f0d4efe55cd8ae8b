"""A server's training from start-up to shutdown. The rest of the server drives it through this one class."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from experts.errors import ReplicaFault, SwarmError, few
from experts.server.hosting import identity
from experts.server.hosting.first_weights import FirstWeights
from experts.server.hosting.replica import HostedReplica
from experts.server.options import ServerOptions
from experts.server.schedule.queue import Task
from experts.server.schedule.worker import Worker
from experts.server.training.asynchronous.averaging import Averaging
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.optimizers import given_flags
from experts.server.training.peers import PoolPeers
from experts.server.training.saving import Checkpoints
from experts.server.training.state import MakeOptimizer, TrainedReplica, TrainState
from experts.server.training.sync.catch_up import CatchUp
from experts.server.training.sync.commits import Commits
from experts.server.training.sync.order_book import OrderBook
from experts.server.training.sync.replica import SyncReplica
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire.frames import Frame, Op

logger = logging.getLogger(__name__)

_ASK_S = 2.0  # for the DHT, and again for the peers: healthy ones need milliseconds
_JOIN_S = 3.0  # the thread ends as soon as the averaging helper has, unless it is copying


class ServerTraining:
    """Makes the replicas train, and resumes their checkpoints. Raises UsageError or CheckpointError.

    `on_change` is told which expert's weights have changed, and `connected` says if a client still is.
    """

    def __init__(
        self,
        dht: DHT,
        options: ServerOptions,
        replicas: Mapping[str, HostedReplica],
        make_optimizer: MakeOptimizer,
        first: FirstWeights,
        worker: Worker,
        on_change: Callable[[str], None],
        connected: Callable[[str], bool],
        announce: Callable[[], None],
    ) -> None:
        self._sync: dict[str, SyncReplica] = {}
        asynchronous: dict[str, AsyncReplica] = {}
        orders, given = OrderBook(replicas), given_flags(options)
        for uid, replica in replicas.items():
            state, changed = TrainState(replica.module, make_optimizer, given), partial(on_change, uid)
            # Replicas that would part ways at the first step are not the same expert.
            trained_as = f"{options.train} {type(state.optimizer).__name__}"
            model = replica.origin.model  # two checkpoints may share a block, but not its training
            replica.identity = identity.checksum((), f"{replica.identity}{model} {trained_as}")
            replica.former_identity = identity.checksum((), f"{replica.former_identity} {trained_as}")
            replica.aspects["--train or --optimizer"] = trained_as
            if options.train == "sync":
                replica.training = self._sync[uid] = SyncReplica(
                    uid, orders, state, changed, connected, time.monotonic
                )
            else:
                replica.training = asynchronous[uid] = AsyncReplica(uid, state, changed, options.target_rows)
        self._replicas: Mapping[str, TrainedReplica] = {**self._sync, **asynchronous}
        self._peers = PoolPeers(dht, options.id, {uid: one.identity for uid, one in replicas.items()})
        self._upkeep: CatchUp | Averaging  # keeps the replicas up with their pools
        if options.train == "sync":
            self._upkeep = CatchUp(self._sync, self._peers, worker, announce)
        else:
            self._upkeep = Averaging(asynchronous, self._peers, worker, announce, options.average_every_s)
        self._thread = threading.Thread(target=self._upkeep.run, name="experts-training", daemon=True)
        self.checkpoints = Checkpoints(replicas, worker, options)
        if isinstance(self._upkeep, CatchUp):
            self._commits = Commits(self._peers, worker, self.checkpoints, first, self._upkeep.wake.set)

    def start(self) -> None:
        """Call it before the server takes calls. It copies the newest state that peers have."""
        self._upkeep.join_pools()
        self._thread.start()

    def await_admission(self) -> None:
        """Call it once published, so that the ready line means that an older replica may be stopped."""
        if isinstance(self._upkeep, CatchUp):
            self._upkeep.await_admission()

    def plan(self, request: Frame, uids: Sequence[str]) -> Task:
        """What to do about a request whose op is in `commits.OPS`."""
        if isinstance(self._upkeep, CatchUp):
            return self._commits.plan(request, {uid: self._sync[uid] for uid in uids})
        if request.op is Op.STATE:
            return self._upkeep.share(request, uids)
        raise ReplicaFault("it does not serve with --train sync")

    def save(self) -> None:
        """At shutdown. Saves last copies, and then the rest: their peers may have had the same notice."""
        self.checkpoints.save_now(first={uid for uid in self._replicas if not self._serving(uid, {})})

    def warn_of_loss(self, timeout_s: float) -> None:
        """For a server with no checkpoints. Names the trained experts that no other goes on serving."""
        steps = {uid: one.version.step for uid, one in self._replicas.items() if not one.version.is_first}
        if not steps:
            return
        ask_s, fresh = min(_ASK_S, timeout_s / 2), {}
        with suppress(SwarmError):  # in a rolling restart, our successor is newer than our last lookup
            fresh = Directory.of(self._peers.dht).pools(ask_s)
        others = {uid: self._serving(uid, fresh) for uid in steps}
        servers = {(record.id, record.address) for records in others.values() for record in records}
        kept = self._peers.keeping(servers, ask_s)  # a stopping server is still listed for a moment
        if lost := [
            f"{uid} (step {step})"
            for uid, step in steps.items()
            if not any(uid in kept.get(record.id, ()) for record in others[uid])
        ]:
            logger.warning(
                "this server has the last copy of %s and no --checkpoint-dir: that training is lost "
                "unless its trainer has saved it",
                few(lost),
            )

    def close(self) -> None:
        self._upkeep.stop()
        if self._thread.is_alive():
            self._thread.join(_JOIN_S)
        self._peers.close()
        self.checkpoints.stop()

    def _serving(self, uid: str, fresh: Mapping[str, list[ReplicaRecord]]) -> list[ReplicaRecord]:
        records = self._peers.among(uid, fresh[uid]) if uid in fresh else self._peers.of(uid)
        return [record for record in records if record.state == "serving"]

"""Turns a server's replicas into ones that train."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from experts.server import identity
from experts.server.options import ServerOptions
from experts.server.replica import Replica
from experts.server.service import Service
from experts.server.training.averaging import Averaging
from experts.server.training.checkpoints import Checkpoints
from experts.server.training.commits import Commits
from experts.server.training.departure import Departure
from experts.server.training.follower import Follower
from experts.server.training.independent import Independent
from experts.server.training.kin import Kin
from experts.server.training.learner import Learner, MakeOptimizer
from experts.server.training.participant import Participant
from experts.server.training.peers import Peers
from experts.server.worker import Worker
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT


@dataclass
class Host:
    """The parts of a server that training works with. What it starts, it puts on `stack` to be ended."""

    dht: DHT
    options: ServerOptions
    replicas: Mapping[str, Replica]
    service: Service
    worker: Worker
    announce: Callable[[], None]
    stack: ExitStack
    last: ExitStack  # unwound once the worker has stopped and no reply can leave
    departure: Departure | None = None  # set by `start_training`


def start_training(host: Host, make_optimizer: MakeOptimizer) -> Callable[[], None]:
    """Call it before the server takes calls. Call what it returns once the server is published."""
    for uid, replica in host.replicas.items():
        learner = Learner(replica.module, make_optimizer)
        replica.identity = identity.with_training(replica.identity, host.options.train, learner.optimizer)
        on_change = partial(host.service.graphs.drop_of, uid)
        if host.options.train == "sync":
            replica.training = Participant(learner, on_change, host.service.connected, time.monotonic)
        else:
            replica.training = Independent(uid, learner, on_change, host.options.target_rows)
    checkpoints = None
    if host.options.checkpoint_dir is not None:
        checkpoints = Checkpoints(host.replicas, host.worker, host.options)
        host.stack.callback(checkpoints.stop)
        host.last.callback(checkpoints.save_last)
    peers = Peers(host.dht, {uid: replica.identity for uid, replica in host.replicas.items()})
    host.stack.callback(peers.close)
    kin, await_admission = (_start_sync if host.options.train == "sync" else _start_async)(host, peers)
    host.departure = Departure(host.replicas, checkpoints, kin, peers, Directory.of(host.dht))
    return await_admission


def _start_async(host: Host, peers: Peers) -> tuple[Kin, Callable[[], None]]:
    pairs = {uid: (r, r.training) for uid, r in host.replicas.items() if isinstance(r.training, Independent)}
    averaging = Averaging(host.dht, host.options, pairs, peers, host.worker, host.announce)
    host.stack.callback(averaging.close)
    host.service.share_state = averaging.share
    averaging.start()
    return averaging.kin, lambda: None


def _start_sync(host: Host, peers: Peers) -> tuple[Kin, Callable[[], None]]:
    pairs = {uid: (r, r.training) for uid, r in host.replicas.items() if isinstance(r.training, Participant)}
    follower = Follower(host.options.id, pairs, peers, host.worker, host.announce)
    host.stack.callback(follower.close)
    host.service.commits = Commits(host.options.id, peers, host.worker, follower.wake)
    follower.start(Directory.of(host.dht))
    return follower.kin, follower.await_admission

"""Keeps a server's `sync` replicas up with their pools, by copying from a peer whenever one falls behind."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from experts.errors import ExpertsError
from experts.server.schedule.worker import Worker
from experts.server.training.peers import PoolPeers, Source
from experts.server.training.state import State, verify
from experts.server.training.sync.replica import SyncReplica
from experts.wire.frames import Op
from experts.wire.manifest import as_of
from experts.wire.messages import Version, flatten

logger = logging.getLogger(__name__)

_LOOK_S = 0.25  # between looks at whether anything lags; a trainer's command wakes us at once
_LOOK_REPLICA_S = 3e-4  # more for each replica, so that looking takes about 1% of a core at most
_STANDBY_REFRESH_S = 60.0  # bounds how stale a standby's copy, and the measure of its link, can be
_ADMISSION_S = 15.0  # a killed peer's record lasts 12 s; a trainer sees a newcomer within about 3


class CatchUp:
    def __init__(
        self,
        replicas: Mapping[str, SyncReplica],
        peers: PoolPeers,
        worker: Worker,
        announce: Callable[[], None],
    ) -> None:
        self._replicas, self._peers, self._worker, self._announce = replicas, peers, worker, announce
        self._copied_at: dict[str, float] = {}
        self._trained_elsewhere: set[str] = set()  # the source of their last copy had a live trainer
        self.wake, self._stopped = threading.Event(), threading.Event()

    def join_pools(self) -> None:
        """Returns once every replica has the newest state that a peer would give it."""
        self._peers.watch(self._note_published)
        self._catch_up()

    def run(self) -> None:
        states: list[str] = []
        while not self._stopped.is_set():
            self.wake.clear()
            self._catch_up()
            before, states = states, [replica.standing()[0] for replica in self._replicas.values()]
            if states != before:
                self._announce()
            self.wake.wait(_LOOK_S + _LOOK_REPLICA_S * len(states))

    def stop(self) -> None:
        self._stopped.set()
        self.wake.set()

    def await_admission(self) -> None:
        def admitted(uid: str, replica: SyncReplica) -> bool:
            heard = replica.has_trainer or uid not in self._trained_elsewhere
            return heard and replica.standing()[0] != "joining"

        deadline = time.monotonic() + _ADMISSION_S
        while not all(admitted(uid, replica) for uid, replica in self._replicas.items()):
            if time.monotonic() >= deadline or self._stopped.wait(0.02):
                return

    def _note_published(self, uid: str) -> None:
        peers = self._peers.of(uid)
        self._replicas[uid].published = Version(*peers[0].version) if peers else Version()

    def _catch_up(self) -> None:
        for uid, replica in self._replicas.items():
            if not replica.lags:
                continue
            published = [(record.id, record.address) for record in self._peers.of(uid)]
            sources = sources_for(replica, published)
            if sources and replica.has_trainer and replica.standby and self._is_fresh(uid):
                continue
            for source in sources:
                if self._stopped.is_set():
                    return
                if source[0] != self._peers.own_id and self._copy(
                    uid, replica, source, source == sources[-1]
                ):
                    break

    def _is_fresh(self, uid: str) -> bool:
        return time.monotonic() < self._copied_at.setdefault(uid, time.monotonic()) + _STANDBY_REFRESH_S

    def _copy(self, uid: str, replica: SyncReplica, source: Source, is_last: bool) -> bool:
        before, started = replica.version, time.monotonic()
        ask = {"floor": replica.goal, "weights": True, "moments": True, "sign": True}
        ask["order_as_of"] = as_of(replica.order)
        try:
            answers, spent_s = self._peers.ask(source, Op.STATE, {uid: ask}, patient=is_last)
            moved_s = time.monotonic() - started - spent_s
            state = verify(answers[uid])
            nbytes = sum(tensor.nbytes for tensor in flatten(state)[1])
            replica.link_s = max(0.0, moved_s) * replica.train_state.gradient_bytes / max(1, nbytes)
            replica.copy_s = time.monotonic() - started
            if state["has_trainer"]:
                self._trained_elsewhere.add(uid)
            self._worker.call(partial(install, replica, before, state))
        except (ExpertsError, LookupError, RuntimeError, TypeError, ValueError) as error:
            logger.debug("cannot copy %s from %s: %s", uid, source[0], error)
            return False
        self._copied_at[uid] = time.monotonic()
        logger.info("copied %s at step %d from %s", uid, replica.version.step, source[0])
        return True


def sources_for(replica: SyncReplica, published: list[Source]) -> list[Source]:
    """Whom it should copy from, in order: nobody if it is up to date."""
    if not replica.lags:
        return []
    if not replica.has_trainer:
        return published
    return [] if replica.ahead else replica.sources


def install(replica: SyncReplica, before: Version, state: State) -> None:
    """Takes a peer's state, unless a commit or a new command has come since it was asked for."""
    with replica.changed:
        newer = Version.read(state["version"]) > replica.version
        if replica.version == before and not replica.ahead and (newer or replica.must_copy):
            replica.restore(state)

"""Keeps a server's `async` replicas near their pools: copies on joining, and averages from then on."""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from experts.errors import Busy, ExpertsError
from experts.server.schedule.worker import Task, Worker
from experts.server.training.asynchronous.helper import AveragerHelper
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.peers import PoolPeers
from experts.server.training.state import sign, verify
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records import ReplicaRecord
from experts.wire import orders
from experts.wire.frames import Frame, Op
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_GROUP_WAIT_S = (4.0, 8.0)  # drawn at random, so that servers that wait for different groups fall into step
_OUT_OF_TOUCH_S = 60.0  # beyond three periods; several failed rounds, or a restart of the helper
_RESTART_S = 5.0  # after a failure, so that a helper that cannot start does not take a core
_IDLE_WEIGHT = 1e-3  # rows: an idle replica follows the busy ones, and idle ones meet halfway


class Averaging:
    def __init__(
        self,
        replicas: Mapping[str, AsyncReplica],
        peers: PoolPeers,
        worker: Worker,
        announce: Callable[[], None],
        every_s: float,
    ) -> None:
        self._replicas, self._peers, self._worker, self._announce = replicas, peers, worker, announce
        self._every_s = every_s
        self._in_touch_at = dict.fromkeys(replicas, -float("inf"))
        self._helper: AveragerHelper | None = None
        self._stopped = threading.Event()

    def join_pools(self) -> None:
        """Returns once every replica has the newest state that a peer would give it."""
        self._peers.watch()
        self._catch_up()

    def stop(self) -> None:
        self._stopped.set()

    def share(self, request: Frame, uids: Sequence[str]) -> Task:
        """Answers a newcomer's STATE."""

        def run() -> Frame:
            states = self._worker.call(lambda: [self._replicas[uid].snapshot() for uid in uids])
            return orders.write_reply(request, [sign(state) for state in states])

        return Task(run, 0.0, on_device=False)

    def run(self) -> None:
        # By the wall clock, so that servers arrive together.
        while not self._stopped.wait(self._every_s - time.time() % self._every_s):
            try:
                self._catch_up()
                for uids in self._cohorts():
                    self._tend(uids)
            except Exception as error:  # training goes on, and so must our attempts
                self._end_helper()
                if not self._stopped.is_set():
                    logger.warning("cannot average with other replicas, and will try again: %s", error)
                self._stopped.wait(_RESTART_S)
        self._end_helper()

    def _catch_up(self) -> None:
        """A replica that is new, or was long cut off, would drag the average back: it copies instead."""
        for uid, replica in self._replicas.items():
            if time.monotonic() < self._in_touch_at[uid] + _OUT_OF_TOUCH_S + 3 * self._every_s:
                continue
            # An untrained replica asks anyone, since a peer's record may be older than its first steps.
            own = replica.version
            sources = [r for r in self._peers.of(uid) if r.version > own or own == Version()]
            if not sources or any(self._copy(uid, r) for r in sources if not self._stopped.is_set()):
                self._in_touch_at[uid] = time.monotonic()

    def _copy(self, uid: str, source: ReplicaRecord) -> bool:
        replica = self._replicas[uid]
        try:
            state = verify(self._peers.ask((source.id, source.address), Op.STATE, {uid: {}})[0][uid])
            if Version.read(state["version"]) > replica.version:
                self._worker.call(partial(replica.restore, state))
                logger.info("copied %s at step %d from %s", uid, replica.version.step, source.id)
        except (ExpertsError, LookupError, TypeError, ValueError) as error:
            logger.debug("cannot copy %s from %s: %s", uid, source.id, error)
            return False
        return True

    def _cohorts(self) -> list[list[str]]:
        """Experts that the same servers host share a round. Every server takes them in the same order."""
        cohorts: dict[frozenset[str], list[str]] = {}
        for uid in sorted(self._replicas):
            if servers := frozenset(record.id for record in self._peers.of(uid)):
                cohorts.setdefault(servers, []).append(uid)
        return list(cohorts.values())

    def _tend(self, uids: list[str]) -> None:
        if self._helper is None:
            self._helper = AveragerHelper(self._peers.dht, self._stopped)
            self._helper.await_start()
        if not all(map(self._is_settled, uids)):
            self._announce()  # an idle peer comes when it sees that we have moved
            try:
                self._average(self._helper, uids)
            except Busy as error:
                logger.debug("no round for %s: %s", uids[0], error)
                return
            self._announce()
        self._in_touch_at.update(dict.fromkeys(uids, time.monotonic()))

    def _is_settled(self, uid: str) -> bool:
        """Whether nobody has stepped since the last average."""
        own = self._replicas[uid].version
        averaged = own.attempt > 0 or own == Version()
        return averaged and all(record.version == own for record in self._peers.of(uid))

    def _average(self, helper: AveragerHelper, uids: list[str]) -> None:
        replicas = [self._replicas[uid] for uid in uids]
        group = repr(
            [getattr(self._peers.dht, "namespace", ""), [(uid, self._peers.identities[uid]) for uid in uids]]
        )
        if secret := DhtChannel.of(self._peers.dht).secret:  # whoever knows a group's name can join it
            group += secret.derive("averaging").hex()
        versions = [replica.version for replica in replicas]
        helper.find_group(group, versions, random.SystemRandom().uniform(*_GROUP_WAIT_S))
        # Only now: an average that lands a second's steps after it was taken pushes replicas past each other.
        offers = self._worker.call(lambda: list(map(AsyncReplica.offer, replicas, versions)))
        # A round has one weight for all its experts, so each is weighted here, and its weight travels too.
        parts = []
        for offer in offers:
            weight = offer.fresh_rows or _IDLE_WEIGHT
            parts.append(torch.cat([offer.values * weight, offer.values.new_full([1], weight)]))
        mean, news = helper.exchange(torch.cat(parts))
        if not mean.isfinite().all():
            raise Busy("the average is not finite")

        def blend() -> None:
            for index, part in enumerate(mean.split([len(part) for part in parts])):
                newest = max(Version.read(theirs[index]) for theirs in news)
                average = (part[:-1] / part[-1]).to(offers[index].values.dtype)
                replicas[index].blend(offers[index], average, newest)

        self._worker.call(blend)

    def _end_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.close()

"""One training job's hold on its pools: the lease, the ledgers, and the coordinator on rank 0."""

import _thread
import gc
import itertools
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from experts.client.call.retry import Timeouts
from experts.client.pool.ledger import Ledger, replay
from experts.client.pool.pool import Pool
from experts.client.training.coordinator import Coordinator, Reduced
from experts.client.training.membership import Held, Key
from experts.client.training.ranks import TrainerRanks
from experts.client.training.transport import Transport
from experts.errors import ExpertsError, OutOfStepError, TrainerConflict, few
from experts.wire.frames import Header, Op
from experts.wire.messages import Version
from experts.wire.tcp import HEARTBEAT_S, SILENCE_S

logger = logging.getLogger(__name__)

_RESIGN_S = 1.0  # leaving must be quick, and the lease runs out anyway
_serials = itertools.count(1)
_owners: dict[Ledger, "Trainer"] = {}  # until they close


class Trainer:
    """Every rank makes the same calls in the same order. It holds its pools until `close`."""

    def __init__(
        self, pools: Sequence[Pool], job: str | None, timeouts: Timeouts, group: Any, alone: bool = False
    ) -> None:
        self._pools = list(pools)
        self.by_uid = {pool.uid: pool for pool in pools}
        self._clients: dict[str, list[Pool]] = {}  # a model may have several of one expert
        for pool in pools:
            self._clients.setdefault(pool.uid, []).append(pool)
        # Two optimizers over one module are one job: the second replaces the first.
        previous = next(filter(None, map(trainer_of, pools)), None)
        self.job: str = job or (previous.job if previous else _default_job())
        self._ledgers = {uid: Ledger(uid) for uid in self.by_uid}
        self._ranks = TrainerRanks(group, self._answer, alone)
        self._transport = Transport(self.by_uid, min(timeouts.forward_s, timeouts.backward_s))
        self._coordinator = Coordinator(self._transport, self, list(self.by_uid), self.job, timeouts.wait_s)
        self._stopped, self._pid = threading.Event(), os.getpid()
        self._closed: str | None = None
        self._views: dict[str, Any] = {}  # each pool's version and members
        self.owns_moments = False  # it has stepped, or loaded an optimizer state
        self._mismatches: dict[str, str] = {}
        uids = sorted(self.by_uid)
        task = f"training {few(uids)} (checksum {self._ranks.digest(uids)})"
        self.descriptions: dict[str, dict[str, Any]] = self._lead(task, lambda: self._take_over(alone))
        for pool in pools:
            if previous := trainer_of(pool):
                previous.close(f"a newer RemoteOptimizer has taken over {pool.uid}")
            pool.ledger = self._ledgers[pool.uid]
        _owners.update(dict.fromkeys(self._ledgers.values(), self))
        for pool in pools:  # again, since closing its last trainer has let it go
            pool.membership.follow(*self._views[pool.uid])
        if self._ranks.rank == 0:
            threading.Thread(
                target=_beat, args=[weakref.ref(self), self._stopped], name="experts-lease", daemon=True
            ).start()

    @property
    def size(self) -> int:
        return self._ranks.size

    @property
    def changes(self) -> int:
        return sum(ledger.changes for ledger in self._ledgers.values())

    def reduce(self, assignments: Mapping[str, Sequence[int]], norms: bool) -> Reduced:
        self.check_open()
        if self._mismatches:
            raise OutOfStepError(next(iter(self._mismatches.values())))
        return Reduced(
            *self._lead("summing gradients", lambda: tuple(self._coordinator.reduce(assignments, norms)))
        )

    def apply(self, order: Header) -> None:
        """The step is `unfinished` until `finish` is called."""
        self.check_open()
        self._refuse(
            "the last step() was cut short: call it again to finish its commit, or load a saved state"
        )
        self._lead("stepping", lambda: self._coordinator.apply(order))
        self.owns_moments = True
        for pool in self._pools:
            pool.weights_loaded = False
        self.discard()  # first, or an interrupt here would leave committed backwards in the next step

    def finish(self, failure: str | None = None) -> None:
        """The local weights have been stepped too, or never can be."""
        self._refuse(failure)

    @property
    def unfinished(self) -> str | None:
        return next(iter(self._ledgers.values())).refusal

    def discard(self) -> None:
        for ledger in self._ledgers.values():
            ledger.clear()

    def mark(self) -> None:
        """Notes which backwards there are now, for `drop_marked`."""
        for ledger in self._ledgers.values():
            ledger.mark()

    def drop_marked(self) -> None:
        for ledger in self._ledgers.values():
            ledger.drop_marked()

    def load_weights(self, uid: str, weights: Mapping[str, Any]) -> None:
        """As locally, the moments stay if they are this optimizer's, and a new optimizer has none."""
        fresh = {"moments": None, "step": None} if self.owns_moments else {"moments": {}, "step": 0}
        self._load({uid: {"weights": dict(weights), **fresh}})
        self._mismatches.pop(uid, None)

    def load_moments(self, saved: Mapping[str, Header]) -> None:
        steps = {uid: self._views[uid][0].step for uid in saved}
        states = {
            uid: {"weights": None, "moments": one["moments"], "step": one["step"]}
            for uid, one in saved.items()
        }
        for uid, checksum in self._load(states).items():
            if checksum != saved[uid]["checksum"] and not self.by_uid[uid].weights_loaded:
                self._mismatches[uid] = (
                    f"the optimizer state for {uid} is of step {saved[uid]['step']}, but its pool has other "
                    f"weights, of step {steps[uid]}: load the model's state_dict from the same checkpoint too"
                )
        self.owns_moments = True

    def close(self, reason: str = "this RemoteOptimizer has been closed") -> None:
        if self._closed or self._pid != os.getpid():
            return
        self._closed = reason
        self._stopped.set()
        self.discard()
        for ledger in self._ledgers.values():
            _owners.pop(ledger, None)
        if self._ranks.rank == 0:
            everyone = [(uid, key) for uid in self.by_uid for key in self._transport.servers(uid)]
            common = {**self._coordinator.pools.claim, "resign": True}
            with suppress(ExpertsError):
                self._transport.ask(Op.STATUS, common, {key: {} for key in everyone}, _RESIGN_S)
        for pool in self._pools:
            if pool.ledger is self._ledgers[pool.uid]:
                pool.ledger = None
                pool.membership.follow(self._views[pool.uid][0], None)

    def abandon(self) -> None:
        """`close`, for a finalizer: the collector may have stopped this thread inside one of our locks."""
        if self._closed or self._pid != os.getpid():
            return
        done = threading.Lock()
        done.acquire()

        def close() -> None:
            try:
                self.close()
            finally:
                done.release()

        try:
            _thread.start_new_thread(close, ())  # `Thread.start` takes a lock too
        except RuntimeError:  # the interpreter is shutting down, which ends the lease as well
            return
        done.acquire(timeout=_RESIGN_S)

    def check_open(self) -> None:
        if self._pid != os.getpid():
            raise ExpertsError(
                "a RemoteOptimizer cannot be used in a forked child of the process that made it"
            )
        if self._closed:
            raise ExpertsError(self._closed)

    def held(self) -> Held:
        answers = self._ranks.ask(None)
        return {uid: [entry for answer in answers for entry in answer[uid]] for uid in self._ledgers}

    def replay(self, lost: Mapping[str, Collection[str]]) -> None:
        self._ranks.ask((self._current_views(), {uid: list(holders) for uid, holders in lost.items()}))

    def renew(self) -> None:
        """Each server on a thread of its own, so that a frozen one does not cost us the others' leases."""
        common, orders = self._coordinator.heartbeat()
        by_server: dict[str, dict[Key, Header]] = {}
        for key, order in orders.items():
            by_server.setdefault(key[1], {})[key] = order

        def send(theirs: dict[Key, Header]) -> None:
            with suppress(ExpertsError):  # the next commit meets the same trouble, and reports it
                if not self._stopped.is_set():
                    self._transport.ask(Op.STATUS, common, theirs, 2 * SILENCE_S)

        for theirs in by_server.values():
            threading.Thread(target=send, args=[theirs], name="experts-lease", daemon=True).start()

    def _take_over(self, to_load: bool) -> dict[str, dict[str, Any]]:
        epoch = time.time_ns() // 1_000_000  # so that it also outranks a trainer that no replica here has met
        seen = {uid: pool.membership.floor or Version() for uid, pool in self.by_uid.items()}
        try:
            found = self._coordinator.take_over(epoch, seen, to_load)
        except TrainerConflict:
            if not gc.collect():  # the holder may be an optimizer of this process that is already garbage
                raise
            found = self._coordinator.take_over(epoch, seen, to_load)
        return {
            uid: {key: status[key] for key in ("names", "homes", "groups")} for uid, status in found.items()
        }

    def _load(self, states: Mapping[str, Header]) -> dict[str, str]:
        self.check_open()
        task = f"loading {few(sorted(states))} (checksum {self._ranks.digest(sorted(states.items()))})"
        checksums: dict[str, str] = self._lead(task, lambda: self._coordinator.load(states), states)
        if self.unfinished:
            self._refuse(None)
        for uid in states:
            self._ledgers[uid].clear()
        return checksums

    def _lead(self, task: str, decide: Callable[[], Any], uids: Collection[str] = ()) -> Any:
        """`uids` are the pools that it can move, if not all: a model is loaded one expert at a time."""
        result, views = self._ranks.lead(task, lambda: (decide(), self._current_views(uids)))
        self._show_views(views)
        return result

    def _current_views(self, uids: Collection[str] = ()) -> Any:
        pools = self._coordinator.pools
        return pools.epoch, {uid: (pools[uid].version, sorted(pools[uid].members)) for uid in uids or pools}

    def _show_views(self, views: Any) -> None:
        epoch, states = views
        self._views |= states
        for uid, view in states.items():
            self._ledgers[uid].epoch = epoch
            for pool in self._clients[uid]:
                pool.membership.follow(*view)

    def _answer(self, question: Any) -> Any:
        if question is None:
            return {uid: ledger.held() for uid, ledger in self._ledgers.items()}
        views, lost = question
        self._show_views(views)
        replay(entry for uid, holders in lost.items() for entry in self._ledgers[uid].held_by(holders))
        return None

    def _refuse(self, reason: str | None) -> None:
        for ledger in self._ledgers.values():
            ledger.refusal = reason


def trainer_of(pool: Pool) -> Trainer | None:
    return _owners.get(pool.ledger) if pool.ledger else None


def _default_job() -> str:
    return f"process {os.getpid()} on {socket.gethostname()} (optimizer {next(_serials)})"


def _beat(reference: "weakref.ref[Trainer]", stopped: threading.Event) -> None:
    with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
        while not stopped.wait(HEARTBEAT_S) and (trainer := reference()):
            trainer.renew()
            del trainer

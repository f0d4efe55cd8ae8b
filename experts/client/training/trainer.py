"""One training job's hold on its pools: the lease, the ledgers, and the coordinator on rank 0."""

import gc
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from experts.client.call.info import ledger_of
from experts.client.call.retry import Timeouts
from experts.client.observe.stopwatch import timed
from experts.client.pool.ledger import Hold, Ledger, replay
from experts.client.pool.pool import Pool
from experts.client.training import others
from experts.client.training.coordinator import Beyond, Coordinator, Reduced
from experts.client.training.lease import Heartbeat, close_aside
from experts.client.training.membership import Held
from experts.client.training.ranks import TrainerRanks
from experts.client.training.transport import Transport
from experts.errors import ExpertsError, OutOfStepError, TrainerConflict, UsageError, WeightsChanged, few
from experts.wire.frames import Header
from experts.wire.manifest import Plan
from experts.wire.messages import Version

_owners: dict[Pool, "Trainer"] = {}  # until they close


class Trainer:
    """Every rank makes the same calls in the same order. It holds its pools until `close`.

    An `explicit` one is a RemoteOptimizer's. The others are made when a model's handles first need one.
    """

    def __init__(
        self, pools: Sequence[Pool], job: str | None, timeouts: Timeouts, group: Any, explicit: bool
    ) -> None:
        self.pools, self.timeouts, self.explicit = list(pools), timeouts, explicit
        self._clients: dict[str, list[Pool]] = {}  # a model may have several of one expert
        for pool in pools:
            self._clients.setdefault(pool.uid, []).append(pool)
        self.by_uid = {uid: clients[0] for uid, clients in self._clients.items()}
        self.ledgers: dict[str, Ledger] = {
            uid: ledger_of(pool, timeouts) for uid, pool in self.by_uid.items()
        }
        self._ranks = TrainerRanks(group, self._answer, alone=group is None and not explicit)
        # Two optimizers over one module are one job: the second replaces the first.
        self.job: str = job or next((pool.job for pool in pools if pool.job), None) or _default_job()
        self.hold = Hold(ranks=self._ranks.size, explicit=explicit)
        self._transport = Transport(self.by_uid, min(timeouts.forward_s, timeouts.backward_s))
        self._coordinator = Coordinator(self._transport, self, list(self.by_uid), self.job, timeouts.wait_s)
        self._heartbeat: Heartbeat | None = None
        self._pid = os.getpid()
        self.closed: str | None = None
        self._views: dict[str, Any] = {}  # each pool's version and members
        self.changed: set[str] = set()  # the pools that it has stepped or loaded
        self.owns_moments = not explicit  # it has stepped, or loaded an optimizer state
        self.ready: set[str] = set()  # the pools in the last sum that had a gradient
        self.commit = (0, 0)  # the epoch and number of that sum
        self._norms = False  # they cost a pass over the gradients, so they are asked for only once needed
        self._open: tuple[Header, Mapping[str, Plan]] | None = None  # a commit that has begun
        self._loaded: set[str] = set()  # since the last commit
        self._mismatches: dict[str, str] = {}
        uids = sorted(self.by_uid)
        task = f"training {few(uids)} (checksum {self._ranks.digest(uids)})"
        self.descriptions, found, self.job = self._lead(task, self._take_over)
        # The pools that hold another job's work.
        self._foreign = {
            uid: job for uid, job in found.items() if job not in (None, self.job, self.by_uid[uid].job)
        }
        for pool in pools:
            if previous := trainer_of(pool):
                previous.close(f"a newer RemoteOptimizer has taken over {pool.uid}")
        for pool in pools:
            _owners[pool], pool.ledger = self, self.ledgers[pool.uid]
            pool.ledger.hold = self.hold
            pool.membership.follow(*self._views[pool.uid])  # again, since closing its last trainer let it go
            if pool.uid in self._foreign:
                pool.ledger.owners.clear()
            else:
                pool.job = self.job
        if self._ranks.rank == 0:
            self._heartbeat = Heartbeat(self._transport, self._coordinator)

    def reduce(self, uids: Collection[str], norms: bool = False, again: bool = False) -> None:
        """Has the replicas hold these pools' sums, unless they do. The ledgers learn how that went."""
        self.check_open()
        self.check_whole()
        ledgers = {uid: self.ledgers[uid] for uid in uids}
        lacks_norms = norms and any(ledger.norms is None for ledger in ledgers.values())
        if not (again or lacks_norms) and self.hold.summed.issuperset(ledgers):
            return
        self.load_carried()  # also where there is no gradient yet, so that the pools are of one state
        if self._mismatches:
            raise OutOfStepError(next(iter(self._mismatches.values())))
        self._norms |= norms
        for ledger in ledgers.values():
            ledger.settle()
        wanted = {uid: Beyond(one.carry, bool(one.zeros)) for uid, one in ledgers.items()}

        def decide() -> Any:
            reduced, pools = self._coordinator.reduce(wanted, self._norms), self._coordinator.pools
            return tuple(reduced), (pools.epoch, pools.commit)

        self.hold.note_sum(())
        with timed("commit"):
            outcome, self.commit = self._lead("summing gradients", decide)
        reduced = Reduced(*outcome)
        for uid, ledger in ledgers.items():
            ledger.not_finite = reduced.not_finite.get(uid)
            if self._norms:
                ledger.norms = (
                    reduced.norms.get(uid) or [math.inf if ledger.not_finite else 0.0] * ledger.slots
                )
        for uid in reduced.forgotten:
            ledgers[uid].lose_carry()
        self.hold.note_sum(ledgers)
        self.ready = set(reduced.norms)

    def apply(self, order: Header, plans: Mapping[str, Plan]) -> None:
        """Steps on the last sum. The step is `unfinished` until `finish` is called."""
        self.check_open()
        self.hold.refusal = (
            "the last step() was cut short: call it again to finish its commit, or load a saved state"
        )
        self._open = order, plans
        self.resume()

    def resume(self) -> None:
        """Applies what is left of an unfinished step."""
        self.check_open()
        if not self._open:
            return
        order, plans = self._open
        before = dict(self._views)
        self._note_changing(plans)
        with timed("commit"):
            self._lead("stepping", lambda: self._coordinator.apply(order, plans))
        self.owns_moments = True
        self.hold.note_sum(())
        self._loaded = set()
        for uid in plans:
            for pool in self._clients[uid]:
                pool.stepped(before[uid][0], self._views[uid][0], self.hold.ranks == 1)
            if order["keep"]:
                self.ledgers[uid].stepped(self._views[uid][0])
        if not order["keep"]:
            self.discard()
        self._open = None

    def finish(self, failure: str | None = None) -> None:
        """The local weights have been stepped too, or never can be."""
        self.hold.refusal = failure

    @property
    def unfinished(self) -> str | None:
        return self.hold.refusal

    def check_whole(self) -> None:
        if self.hold.refusal:
            raise ExpertsError(self.hold.refusal)

    def discard(self) -> None:
        for ledger in self.ledgers.values():
            ledger.clear()

    def check_own(self, uids: Iterable[str]) -> None:
        """Raises TrainerConflict if changing these pools would carry on another job's run."""
        for uid in sorted(self._foreign.keys() & uids) if self._foreign else ():
            carried = self.by_uid[uid].carried
            if not (carried and carried.loaded):
                self._refuse_foreign(uid)

    def is_all_carried(self) -> bool:
        return all(pool.carried for pool in reversed(self.pools))  # they are loaded from the first on

    def load_carried(self, uids: Collection[str] | None = None) -> None:
        """Puts the weights that were loaded or written into their pools, all in one load."""
        pools = [pool for uid in (self._clients if uids is None else uids) for pool in self._clients[uid]]
        carried = {pool.uid: pool.carried for pool in pools if pool.carried}
        digests = {uid: (self._ranks.digest(one.values), one.loaded) for uid, one in carried.items()}
        holders: dict[str, tuple[int, str]] = {}
        for rank, theirs in enumerate(self._ranks.gather(digests)):
            for uid, (digest, loaded) in theirs.items():
                first, expected = holders.setdefault(uid, (rank, digest))
                if digest != expected:
                    raise UsageError(f"rank {first} and rank {rank} have loaded different weights into {uid}")
                if not loaded and uid in self._foreign:
                    self._refuse_foreign(uid)
        if not holders:
            return
        weights = {uid: one.values for uid, one in carried.items()}
        for uid, (rank, _) in holders.items():
            if rank:  # only rank 0 speaks to the servers
                weights[uid] = self._ranks.gather(weights[uid] if rank == self._ranks.rank else None)[rank]
        # As locally, the moments stay if they are this optimizer's, and a new optimizer has none.
        moments = {"moments": None, "step": None} if self.owns_moments else {"moments": {}, "step": 0}
        self._load({uid: {"weights": weights.get(uid), **moments} for uid in holders})
        for uid in holders:
            self._mismatches.pop(uid, None)
            self._loaded.add(uid)
            for pool in self._clients[uid]:
                pool.renamed = {pool.carried.version().name: self._views[uid][0]} if pool.carried else {}
                pool.carry(None)

    def reset(self, uids: Collection[str]) -> None:
        """Takes these pools back to their first weights, with no moments. They are then no job's."""
        self._ranks.agree(f"resetting {few(sorted(uids))}")
        self._load({uid: {"weights": None, "moments": {}, "step": 0, "first": True} for uid in uids})
        for uid in uids:
            ledger = self.ledgers[uid]
            ledger.owners.clear()
            ledger.clear()
            self._mismatches.pop(uid, None)
            self._loaded.discard(uid)
            self.changed.discard(uid)
            for pool in self._clients[uid]:
                others.forget(pool)
                pool.renamed, pool.buffers = {}, None
                pool.carry(None)

    def load_moments(
        self, moments: Mapping[str, Header], steps: Mapping[str, int] | None = None
    ) -> dict[str, str]:
        """Without `steps`, the weights that are not named keep theirs. Returns the weights' checksums."""
        before = {uid: self._views[uid][0] for uid in moments}
        states = {
            uid: {"weights": None, "moments": one, "step": steps and steps[uid], "merge": not steps}
            for uid, one in moments.items()
        }
        self._ranks.agree(f"loading moments of checksum {self._ranks.digest(sorted(moments.items()))}")
        checksums = self._load(states)
        for uid, old in before.items():
            for pool in self._clients[uid]:
                pool.renamed = dict.fromkeys([*pool.renamed, old], self._views[uid][0])
        return checksums

    def load_saved(self, saved: Mapping[str, Header]) -> None:
        """Sets the pools back or forward to a RemoteOptimizer's state."""
        self.load_carried()
        steps = {uid: self._views[uid][0].step for uid in saved}
        moments = {uid: one["moments"] for uid, one in saved.items()}
        for uid, checksum in self.load_moments(
            moments, {uid: one["step"] for uid, one in saved.items()}
        ).items():
            if checksum != saved[uid]["checksum"] and uid not in self._loaded:
                self._mismatches[uid] = (
                    f"the optimizer state for {uid} is of step {saved[uid]['step']}, but its pool has other "
                    f"weights, of step {steps[uid]}: load the model's state_dict from the same checkpoint too"
                )
        self.owns_moments = True
        self.discard()

    def close(self, reason: str = "this RemoteOptimizer has been closed") -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = reason
        if self.explicit:
            self.discard()
        if self._heartbeat:
            self._heartbeat.resign(self.by_uid)
        for pool in self.pools:
            if _owners.get(pool) is self:
                del _owners[pool]
                self.ledgers[pool.uid].hold = None
                pool.membership.follow(self._views[pool.uid][0], None)

    def abandon(self) -> None:
        """`close`, for a finalizer: the collector may have stopped this thread inside one of our locks."""
        if not self.closed and self._pid == os.getpid():
            close_aside(self.close)

    def check_open(self) -> None:
        if self._pid != os.getpid():
            raise ExpertsError(
                "remote experts cannot be trained in a forked child of the process that trains them"
            )
        if self.closed:
            raise ExpertsError(self.closed)

    def held(self) -> Held:
        answers = self._ranks.ask(None)
        for rank, (_, factors) in enumerate(answers):
            for uid in factors.keys() | answers[0][1].keys() if rank else ():
                if not _are_close(factors.get(uid, {}), answers[0][1].get(uid, {})):
                    raise UsageError(
                        f"rank 0 and rank {rank} have scaled the gradient of {uid} by different factors"
                    )
        return {uid: [entry for held, _ in answers for entry in held[uid]] for uid in self.ledgers}

    def replay(self, lost: Mapping[str, Collection[str]]) -> None:
        self._ranks.ask((self._current_views(), {uid: list(holders) for uid, holders in lost.items()}))

    def _take_over(self) -> Any:
        """Each expert's description, the job that last changed it, and this job's name."""
        epoch = time.time_ns() // 1_000_000  # so that it also outranks a trainer that no replica here has met
        seen = {uid: pool.membership.floor or Version() for uid, pool in self.by_uid.items()}
        try:
            found = self._coordinator.take_over(epoch, seen)
        except TrainerConflict:
            if not gc.collect():  # the holder may be an optimizer of this process that is already garbage
                raise
            found = self._coordinator.take_over(epoch, seen)
        keys = ("names", "homes", "groups", "given")
        jobs = {uid: pool.job for uid, pool in self._coordinator.pools.items()}
        return {uid: {key: status[key] for key in keys} for uid, status in found.items()}, jobs, self.job

    def _refuse_foreign(self, uid: str) -> NoReturn:
        if not (self.explicit or self.changed):  # or its lease would keep the pool's own job out
            self.close()
        raise TrainerConflict.other_run(uid, self._foreign[uid])

    def _note_changing(self, uids: Collection[str]) -> None:
        if pools := [pool for uid in uids if uid not in self.changed for pool in self._clients[uid]]:
            self.changed.update(uids)
            others.displace(pools, remember=not self.explicit)

    def _load(self, states: Mapping[str, Header]) -> dict[str, str]:
        self.check_open()
        self.hold.note_sum(())
        checksums: dict[str, str] = self._lead("loading", lambda: self._coordinator.load(states), states)
        self._note_changing(states)
        if self._open:  # that step is given up, and nobody knows whose moments it left
            for ledger in self.ledgers.values():
                ledger.owners.clear()
            self.discard()
        self.hold.refusal = self._open = None
        for uid in states:
            self._foreign.pop(uid, None)
            self._coordinator.pools[uid].job = None
            for pool in self._clients[uid]:
                pool.job = self.job
        return checksums

    def _lead(self, task: str, decide: Callable[[], Any], uids: Collection[str] = ()) -> Any:
        """`uids` are the pools that it can move, if not all."""
        result, views = self._ranks.lead(task, lambda: (decide(), self._current_views(uids)))
        self._show_views(views)
        return result

    def _current_views(self, uids: Collection[str] = ()) -> Any:
        pools = self._coordinator.pools
        return pools.epoch, {uid: (pools[uid].version, sorted(pools[uid].members)) for uid in uids or pools}

    def _show_views(self, views: Any) -> None:
        self.hold.epoch, states = views
        self._views |= states
        for uid, view in states.items():
            for pool in self._clients[uid]:
                pool.membership.follow(*view)

    def _answer(self, question: Any) -> Any:
        if question is None:
            ledgers = self.ledgers.items()
            return {uid: one.held() for uid, one in ledgers}, {
                uid: one.factors for uid, one in ledgers if one.factors
            }
        views, lost = question
        self._show_views(views)
        try:
            replay(entry for uid, holders in lost.items() for entry in self.ledgers[uid].held_by(holders))
        except WeightsChanged as error:
            raise WeightsChanged(
                f"a backward through {few(sorted(lost))} must be done again, but {error}. Call zero_grad(), "
                "and step all the blocks of a chain with one optimizer"
            ) from None
        return None


def trainer_of(pool: Pool) -> Trainer | None:
    return _owners.get(pool) if pool.ledger else None


def trainers_beside(pools: Sequence[Pool]) -> dict[Pool, Trainer]:
    """This process's other clients of the same replicas that have a trainer."""
    owners = dict(_owners)
    return {other: owners[other] for other in others.beside(pools, owners)}


def _are_close(first: Mapping[int, float], second: Mapping[int, float]) -> bool:
    pairs = [(first.get(slot, 1.0), second.get(slot, 1.0)) for slot in first.keys() | second.keys()]
    return all(math.isclose(one, other, rel_tol=1e-5) or math.isnan(one + other) for one, other in pairs)


def _default_job() -> str:
    return f"process {os.getpid()} on {socket.gethostname()} (run {secrets.token_hex(4)})"

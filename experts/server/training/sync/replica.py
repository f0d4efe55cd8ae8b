"""One `sync` replica's part in commits: who its trainer is, what it has summed, and what it may apply.

No I/O here. The trainer's side is experts/client/training/coordinator.py.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from experts.errors import Behind, TrainerConflict, WeightsChanged
from experts.scalars import read_all
from experts.server.compute.device import traits
from experts.server.training.state import SPOILED, State, Sums, TrainedReplica, TrainState, add
from experts.server.training.sync.order_book import OrderBook
from experts.wire.frames import Header
from experts.wire.manifest import Plan
from experts.wire.messages import Version, field, not_finite
from experts.wire.orders import digest
from experts.wire.tcp import Address

LEASE_S = 10.0  # ten missed heartbeats: a trainer whose host vanished can then be replaced


class Claim(NamedTuple):
    """A trainer's right to commit. A higher epoch fences out every lower one."""

    epoch: int
    job: str
    client: str


@dataclass
class Lease:
    """One for all of a server's replicas that a trainer has claimed, so that any request renews them all."""

    claim: Claim
    heard_at: float | None = None


@dataclass
class ReduceRound:
    """One attempt at summing the pool's gradients."""

    version: Version  # what the weights become if it is applied
    own: Sums
    started: bool = False
    failed: bool = False
    shard: Sums | None = None  # our slice of the pool's sum


class Pending(NamedTuple):
    """A pool's whole sum, and the version that applying it makes."""

    version: Version
    total: Sums


class SyncReplica(TrainedReplica):
    """`changed` guards every field, and wakes those who wait for one."""

    def __init__(
        self,
        uid: str,
        orders: OrderBook,
        train_state: TrainState,
        on_change: Callable[[], None],
        connected: Callable[[str], bool],
        clock: Callable[[], float],
    ) -> None:
        super().__init__(train_state, on_change)
        self._uid, self._orders = uid, orders
        self.round: ReduceRound | None = None
        self.audit: tuple[Version, str] | None = None  # the latest checksum
        self.link_s = 0.0  # to receive one gradient from a peer
        self.copy_s = 0.0  # that the last copy of a peer's state took
        self.heard = Version()  # the newest that a peer or a trainer has ever had: less means a loss
        self._published = Version()
        self.current = Version()  # the pool's, as a trainer last said
        self.sources: list[tuple[str, Address]] = []
        self.standby = ""
        self.restarted = True  # no trainer has changed it since its server started
        self.must_copy = False  # it has drifted, or applied an attempt that was given up
        self.ahead = False  # it holds training that the trainer never saw
        self._connected, self._clock = connected, clock
        self._claim = Claim(0, "", "")
        self._lease = Lease(self._claim)
        self._sums: Sums = {}
        self._ids: set[str] = set()
        self._generations: dict[str, int] = {}  # of each rank's ledger
        self._summed_from: set[str] = set()  # the ledgers that have a backward in the sum
        self.kept: Pending | None = None  # the last step's gradient, which lives until it is zeroed
        self._pending: Pending | None = None  # outlives its round: a successor may have to apply it
        self._latest = Version()  # of the SEALs and LOADs that it has heard. Commands can overtake each other
        self._stray = False  # it took a dead trainer's last commit, and the new one went on without it

    @property
    def published(self) -> Version:
        """The newest among its peers' records."""
        return self._published

    @published.setter
    def published(self, version: Version) -> None:
        with self.changed:
            self._published, self.heard = version, max(self.heard, version)

    @property
    def order(self) -> Header | None:
        return self._orders.of(self._uid)

    @property
    def has_trainer(self) -> bool:
        """Whether a live trainer has claimed it."""
        heard_at = self._lease.heard_at
        return (
            heard_at is not None
            and self._clock() < heard_at + LEASE_S
            and self._connected(self._claim.client)
        )

    @property
    def goal(self) -> Version:
        """The oldest weights that it may serve."""
        return self.current if self.has_trainer else max(self.current, self.published)

    @property
    def lags(self) -> bool:
        return self.must_copy or self.version < self.goal

    def standing(self) -> tuple[str, str]:
        if self.version == SPOILED:
            return "joining", "a step or a load failed midway, so it needs a peer's state or a saved one"
        if self.ahead and self.has_trainer:
            return "standby", f"it is at step {self.version.step}, ahead of what its trainer started from"
        if self.standby and self.has_trainer:
            return "standby", self.standby
        if self.lags:
            return "joining", f"it is at step {self.version.step}, and its pool at step {self.goal.step}"
        return "serving", ""

    def check_call(self, floor: Version | None, exactly: Version | None) -> None:
        needed = max(self.goal, floor or Version(), exactly or Version())
        if self.version < needed:
            raise Behind(f"it is at step {self.version.step}, and its pool at step {needed.step}")
        if (self.ahead or self._stray) and self.has_trainer:
            raise Behind(
                f"it is at step {self.version.step} of an earlier run, and its pool at {needed.step}"
            )
        if exactly and self.version != exactly:
            raise WeightsChanged(
                "the expert's weights have been modified by an inplace operation: this backward's forward "
                f"ran at step {exactly.step}, and they are now at step {self.version.step}"
            )

    def counts(self, backward_id: Header) -> bool:
        with self.changed:
            epoch, generation = field(backward_id, "epoch", int), field(backward_id, "generation", int)
            self._check_epoch(epoch)
            if epoch > self._claim.epoch:  # the trainer has not claimed us yet, and will have this replayed
                return False
            ledger = field(backward_id, "ledger", str)
            if generation < (known := self._generations.get(ledger, 0)):  # it is late, and its step is over
                return False
            self._generations[ledger] = generation
            if generation > known and ledger in self._summed_from:  # zero_grad was called
                self._discard()
            if not backward_id.get("carry"):
                self.kept = None
            return field(backward_id, "id", str) not in self._ids

    def add(self, backward_id: Header, sums: Sums, rows: int) -> None:
        with self.changed:
            if self.counts(backward_id):
                self._sums = add(self._sums, _weighted(sums, backward_id.get("weights") or ()))
                self._ids.add(backward_id["id"])
                self._summed_from.add(backward_id["ledger"])

    def status(self) -> dict[str, Any]:
        with self.changed:
            return {
                "version": self.version,
                "epoch": self._claim.epoch,
                "job": self._claim.job if self.has_trainer else None,
                "heard_at": self._lease.heard_at,
                "pending": self._pending.version if self._pending else None,
                "in_step": not self.must_copy,
                "ahead": self.ahead,
                "link_s": self.link_s,
                "copy_s": self.copy_s,
            }

    def accept_claim(self, lease: Lease) -> None:
        """Renews or transfers the lease. A new trainer drops its predecessor's uncommitted sum.

        The higher epoch always wins, since a trainer claims only after it has seen the pool vacant. Otherwise
        a replaced trainer that thawed could keep its successor out of a restarted replica.
        """
        with self.changed:
            claim = lease.claim
            self._check_epoch(claim.epoch)
            if claim != self._claim:
                if claim.epoch == self._claim.epoch:
                    raise TrainerConflict(f"it is being trained by {self._claim.job}")
                self._claim, self._generations = claim, {}
                self.current, self.standby, self.ahead, self._stray = Version(), "", False, False
                self._discard()
            self._lease, lease.heard_at = lease, self._clock()

    def resign(self, claim: Claim) -> None:
        with self.changed:
            if claim == self._claim:
                self._lease.heard_at = None
                self._discard()

    def hear_pool_state(self, command: Header) -> None:
        """Hears where the pool stands. Older news is ignored."""
        with self.changed:
            current = Version.read(command["current"])
            if current < self.current or Version.read(command["as_of"])[:3] < self._latest[:3]:
                return
            self.current, self.standby = current, str(command["standby"])
            self.heard = max(self.heard, current)
            self.sources = [(str(key), (str(host), int(port))) for key, (host, port) in command["sources"]]
            base = Version.read(command["base"]) if command["base"] else None
            # One step more can be the last commit of a trainer that died in the middle of it.
            foreign = self.version.epoch < self._claim.epoch
            self.ahead = bool(base and foreign and base < self.version and base.step + 1 < self.version.step)
            self._stray = foreign and self.version > current
            self.must_copy = (self.must_copy or self._stray or bool(command["copy"])) and not self.ahead
            self.changed.notify_all()

    def await_joined(self, timeout_s: float) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.standing()[0] != "joining", timeout_s)

    def seal(self, command: Header) -> dict[str, Any]:
        """Fixes our share of a round, if it is exactly the backwards that the trainer expects."""
        with self.changed:
            version = Version.read(command["next"])
            self.heard = max(self.heard, Version.read(command["current"]))
            # With no other member, weights that have drifted are the best there are.
            unfit = self.version != Version.read(command["current"]) or (
                self.must_copy and not command["alone"]
            )
            if unfit or not self.begin(version):
                return {"sealed": False, "in_step": False}
            self.must_copy = False
            if digest(self._ids) != command["ids"]:
                self._discard()  # a sum cannot be undone
                if command["ids"]:
                    return {"sealed": False, "in_step": True}
            own = self._sums
            if carry := command.get("carry"):
                if not self.kept or self.kept.version != Version.read(carry[0]):
                    return {"sealed": False, "in_step": True, "forgot": True}
                own = add(own, _weighted(self.kept.total, carry[1]))
            if not command["alone"]:  # peers pull from other threads
                own = {
                    slot: one if traits(one.device).thread_safe else one.cpu() for slot, one in own.items()
                }
            self.round = ReduceRound(version, own)
            reply: dict[str, Any] = {
                "sealed": True,
                "finite": not not_finite(own.values()),
                "audit": self.audit,
            }
            if command["alone"] and reply["finite"]:
                self.prepare(self.round, own)
                reply["norms"] = self.norms(own) if command["norms"] else None
            return reply

    def begin(self, version: Version) -> bool:
        """Gives up what it was doing for the round or load that makes `version`, unless that is old news."""
        with self.changed:
            if version <= self._latest:
                return False
            self._latest = version
            self._end_round()
            if self._pending and self._pending.version[:2] != version[:2]:
                self._pending = None
            return True

    def prepare(self, round_: ReduceRound, total: Sums) -> bool:
        """Holds the pool's sum for an APPLY, unless the round has been replaced."""
        with self.changed:
            if round_ is self.round:
                self._pending = Pending(round_.version, total)
            return round_ is self.round

    def norms(self, total: Sums) -> list[float]:
        """The 2-norm of each parameter's gradient, or 0 if it has none."""
        slots = range(len(self.train_state.parameters))
        norms = {
            slot: torch.linalg.vector_norm(part.float() if part.element_size() < 4 else part)
            for slot, part in total.items()
            if slot in slots
        }
        found = dict(zip(norms, read_all(list(norms.values())), strict=True))
        return [found.get(slot, 0.0) for slot in slots]

    def gradient(self, commit: Sequence[int], slot: int) -> torch.Tensor | None:
        """One parameter's part of the pool's sum in that commit."""
        with self.changed:
            if not self._pending or self._pending.version[:2] != tuple(commit):
                raise Behind("it does not hold that gradient")
            return self._pending.total[slot].cpu() if slot in self._pending.total else None

    def apply(self, version: Version, command: Header, plan: Plan) -> bool:
        """Whether the weights are now at `version`. Repeating it changes nothing."""
        with self.changed:
            if (pending := self._pending) and pending.version == version:
                self.before_change()
                with self._changing():
                    self.train_state.step(pending.total, command["scale"], command["groups"], plan)
                gradients = {slot: part for slot, part in pending.total.items() if slot < len(plan)}
                self.kept = Pending(version, gradients) if command.get("keep") else None
                self.restarted = False
                self._orders.note(command)
                self._moved_to(version)
            return self.version == version

    def snapshot(self) -> State:
        return {**super().snapshot(), "order": self.order}

    def restore(self, state: State) -> None:
        if self.version == SPOILED and state["weights"] is None:
            raise ValueError("a step or a load has left it half changed: load the model's state_dict first")
        with self.changed, self._changing():
            super().restore(state)
            self._orders.note(state.get("order"))
            self.audit = None
            self.must_copy = self.ahead = self._stray = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Gives up a state that is left half changed, so that nothing is served from it or repeated on it."""
        try:
            yield
        except BaseException:
            if self.train_state.spoiled:
                self.train_state.optimizer.state.clear()
                self.heard = max(self.heard, self.version)
                self._moved_to(SPOILED)
            raise

    def _moved_to(self, version: Version) -> None:
        self._pending = None
        self._discard()
        self._end_round()
        super()._moved_to(version)

    def _check_epoch(self, epoch: int) -> None:
        if epoch < self._claim.epoch:
            raise TrainerConflict(f"it has been taken over by {self._claim.job}")
        if epoch < self.version.epoch:  # a restart forgets the claim, but not who made the weights
            raise TrainerConflict("it has been taken over by a later trainer")

    def _discard(self) -> None:
        self._sums, self._ids, self._summed_from = {}, set(), set()

    def _end_round(self) -> None:
        if self.round:
            self.round.failed = True
        self.round = None
        self.changed.notify_all()


def _weighted(sums: Sums, weights: Sequence[float | None]) -> Sums:
    """Each parameter's part times its weight, or left out if that is None."""
    by_slot = dict(enumerate(weights))
    pairs = [(slot, part, by_slot.get(slot, 1.0)) for slot, part in sums.items()]
    return {
        slot: part if weight == 1 else part * weight for slot, part, weight in pairs if weight is not None
    }

"""One `sync` replica's part in commits: whom it obeys, what it has summed, and what it may apply.

No I/O here. The trainer's side is experts/client/training/coordinator.py.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from experts.errors import Behind, TrainerConflict, WeightsChanged
from experts.server.training.base import State, Training
from experts.server.training.learner import Learner, Sums, add, is_finite
from experts.wire.frames import Header
from experts.wire.messages import field
from experts.wire.tcp import Address
from experts.wire.version import Version

LEASE_S = 10.0  # ten missed heartbeats: a trainer whose host vanished can then be replaced


class Claim(NamedTuple):
    """A trainer's right to commit. A higher epoch fences out every lower one."""

    epoch: int
    job: str
    client: str


@dataclass
class Round:
    """One attempt at summing the pool's gradients."""

    version: Version  # what the weights become if it is applied
    own: Sums
    assignment: Sequence[int]
    started: bool = False
    failed: bool = False
    shard: Sums | None = None  # our slice of the pool's sum
    total: Sums | None = None


class Participant(Training):
    """`changed` guards every field, and wakes those who wait for one."""

    def __init__(
        self,
        learner: Learner,
        on_change: Callable[[], None],
        connected: Callable[[str], bool],
        clock: Callable[[], float],
    ) -> None:
        super().__init__(learner, on_change)
        self.changed = threading.Condition()
        self.round: Round | None = None
        self.audit: tuple[Version, str] | None = None  # the latest checksum
        self.link_s = 0.0  # to receive one gradient from a peer
        self.copy_s = 0.0  # that the last copy of a peer's state took
        self.published = Version()  # the newest among its peers' records
        self.current = Version()  # the pool's, as a trainer last said
        self.sources: list[tuple[str, Address]] = []
        self.standby = ""
        self.must_copy = False  # it has drifted, or applied an attempt that was given up
        self.ahead = False  # it holds training that the trainer never saw
        self._connected, self._clock = connected, clock
        self._claim = Claim(0, "", "")
        self._heard_at: float | None = None
        self._sums: Sums = {}
        self._ids: set[str] = set()
        self._generation = 0
        self._last_order: Header | None = None

    @property
    def led(self) -> bool:
        """Whether a live trainer has claimed it."""
        heard_at = self._heard_at
        return (
            heard_at is not None
            and self._clock() < heard_at + LEASE_S
            and self._connected(self._claim.client)
        )

    @property
    def goal(self) -> Version:
        """The oldest weights that it may serve."""
        return self.current if self.led else max(self.current, self.published)

    def standing(self) -> tuple[str, str]:
        if self.ahead and self.led:
            return "standby", f"it is at step {self.version.step}, ahead of what its trainer started from"
        if self.standby and self.led:
            return "standby", self.standby
        if self.version < (goal := self.goal) or self.must_copy:
            return "joining", f"it is at step {self.version.step}, and its pool at step {goal.step}"
        return "serving", ""

    def check_call(self, floor: Version | None, exactly: Version | None) -> None:
        needed = max(self.goal, floor or Version(), exactly or Version())
        if self.version < needed:
            raise Behind(f"it is at step {self.version.step}, and its pool at step {needed.step}")
        if exactly and self.version != exactly:
            raise WeightsChanged(
                "the expert's weights have been modified by an inplace operation: this backward's forward "
                f"ran at step {exactly.step}, and they are now at step {self.version.step}"
            )

    def counts(self, credit: Header) -> bool:
        with self.changed:
            epoch, generation = field(credit, "epoch", int), field(credit, "generation", int)
            self._check_epoch(epoch)
            if epoch > self._claim.epoch:  # the trainer has not claimed us yet, and will have this replayed
                return False
            if generation > self._generation:  # zero_grad was called
                self._generation = generation
                self._discard()
            return field(credit, "id", str) not in self._ids

    def add(self, credit: Header, sums: Sums, rows: int) -> None:
        with self.changed:
            if self.counts(credit):
                self._sums = add(self._sums, sums)
                self._ids.add(credit["id"])

    def status(self) -> dict[str, Any]:
        with self.changed:
            reduced = self.round is not None and self.round.total is not None
            return {
                "version": self.version,
                "epoch": self._claim.epoch,
                "job": self._claim.job if self.led else None,
                "heard_at": self._heard_at,
                "pending": self.round.version if self.round and reduced else None,
                "order": self._last_order,
                "in_step": not self.must_copy,
                "ahead": self.ahead,
                "link_s": self.link_s,
                "copy_s": self.copy_s,
            }

    def obey(self, claim: Claim) -> None:
        """Renews or transfers the lease. A new trainer drops its predecessor's uncommitted sum."""
        with self.changed:
            self._check_epoch(claim.epoch)
            if claim != self._claim:
                if claim.epoch == self._claim.epoch or (self.led and claim.job != self._claim.job):
                    raise TrainerConflict(f"it is being trained by {self._claim.job}")
                self._claim, self._generation = claim, 0
                self.current, self.standby, self.ahead = Version(), "", False
                self._discard()
            self._heard_at = self._clock()

    def resign(self, claim: Claim) -> None:
        with self.changed:
            if claim == self._claim:
                self._heard_at = None
                self._discard()

    def direct(self, order: Header) -> None:
        """Hears where the pool stands. Orders can overtake each other, so older news is ignored."""
        with self.changed:
            current = Version.read(order["current"])
            if current < self.current:
                return
            self.current, self.standby = current, str(order["standby"])
            self.sources = [(str(key), (str(host), int(port))) for key, (host, port) in order["sources"]]
            base = Version.read(order["base"]) if order["base"] else None
            # One step more can be the last commit of a trainer that died in the middle of it.
            foreign = self.version.epoch < self._claim.epoch
            self.ahead = bool(base and foreign and base < self.version and base.step + 1 < self.version.step)
            self.must_copy = (self.must_copy or bool(order["copy"])) and not self.ahead
            self.changed.notify_all()

    def seal(self, order: Header) -> dict[str, Any]:
        """Fixes our share of a round, if it is exactly the backwards that the trainer expects."""
        with self.changed:
            if self.version != Version.read(order["current"]) or self.must_copy:
                return {"sealed": False, "in_step": False}
            self._end_round()
            if self._ids != set(order["ids"]):
                self._discard()  # a sum cannot be undone
                if order["ids"]:
                    return {"sealed": False, "in_step": True}
            self.round = Round(Version.read(order["next"]), self._sums, order["assignment"])
            reply: dict[str, Any] = {"sealed": True, "finite": is_finite(self._sums), "audit": self.audit}
            if order["alone"] and reply["finite"]:
                self.round.total = self._sums
                reply["norms"] = self.norms(self._sums) if order["norms"] else None
            return reply

    def norms(self, total: Sums) -> list[float]:
        """The 2-norm of each parameter's gradient."""
        return [
            float(torch.linalg.vector_norm(part.float() if part.element_size() < 4 else part))
            for slot, part in total.items()
            if slot < len(self.learner.parameters)
        ]

    def apply(self, version: Version, order: Header) -> bool:
        """Whether the weights are now at `version`. Repeating it changes nothing."""
        with self.changed:
            round_ = self.round
            if round_ and round_.version == version and round_.total is not None:
                self.learner.step(round_.total, order["scale"], order["groups"], round_.assignment)
                self._last_order = order
                self._moved_to(version)
            return self.version == version

    def snapshot(self) -> State:
        return {**super().snapshot(), "order": self._last_order}

    def restore(self, state: State) -> None:
        with self.changed:
            super().restore(state)
            self._last_order, self.must_copy, self.ahead, self.audit = state.get("order"), False, False, None

    def _moved_to(self, version: Version) -> None:
        self._discard()
        self._end_round()
        super()._moved_to(version)

    def _check_epoch(self, epoch: int) -> None:
        if epoch < self._claim.epoch:
            raise TrainerConflict(f"it has been taken over by {self._claim.job}")

    def _discard(self) -> None:
        self._sums, self._ids = {}, set()

    def _end_round(self) -> None:
        if self.round:
            self.round.failed = True
        self.round = None
        self.changed.notify_all()

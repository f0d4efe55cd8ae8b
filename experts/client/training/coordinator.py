"""Decides each commit: who is in it, that every backward is in it once, and that it is applied.

No I/O and no tensors here: it acts through `Swarm` and `Ledgers`, and a simulation can stand in for both.
The replicas' side is experts/server/training/participant.py.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from experts.client.training import admission, loading, takeover
from experts.client.training.channel import MAX_ROUNDS, Channel, Held, Key, Ledgers, Swarm
from experts.client.training.round import Reduced, Round
from experts.errors import NoReplicaError, OutOfStepError, WeightsChanged
from experts.wire.frames import Header, Op

_AUDIT_S = 10.0  # between checksums: 28 ms per 10M weights is then under 1% up to 30M, and off the device


class Coordinator:
    def __init__(self, swarm: Swarm, ledgers: Ledgers, uids: Sequence[str], job: str, wait_s: float) -> None:
        self._channel, self._ledgers = Channel(swarm, uids, job, wait_s), ledgers
        self.rosters = self._channel.rosters
        self._assignments: Mapping[str, Sequence[int]] = {}
        self._steps: dict[str, int] = {}  # the pools in the open commit, and the step that it takes each to
        self._audit_at = 0.0

    @property
    def epoch(self) -> int:
        return self._channel.epoch

    def take_over(self, least_epoch: int) -> dict[str, dict[str, Any]]:
        """Fences out earlier trainers, and finishes a commit that one applied somewhere.

        Returns each expert's description. Raises TrainerConflict if another is alive, or NoReplicaError.
        """
        return {uid: status for (uid, _), status in takeover.take_over(self._channel, least_epoch).items()}

    def reduce(self, assignments: Mapping[str, Sequence[int]], norms: bool) -> Reduced:
        """Has every member of each pool with a backward hold the pool's sum. Changes no weights."""
        self._channel.commit += 1
        held = self._ledgers.held()
        for uid, roster in self.rosters.items():
            roster.summed, roster.attempts = None, []
            admission.review(self._channel, uid, sum(rows for _, _, rows in held[uid]))
        admission.admit(self._channel, self.rosters)
        self._assignments = assignments
        self._steps = {uid: roster.version.step + 1 for uid, roster in self.rosters.items() if held[uid]}
        return self._sum(list(self._steps), norms, held)

    def apply(self, order: Header) -> None:
        """Applies what `reduce` summed. If it raises, calling it again finishes the commit."""
        order = {**order, "steps": self._steps}  # from any one pool, a successor learns of the others
        for _ in range(MAX_ROUNDS):
            self._apply_once(order)
            # Where nobody answered, one may turn out to have applied it. If not, it is summed again.
            if bad := self._sum(self._open(), False, None).not_finite:
                raise OutOfStepError(f"the replayed gradient of {bad[0]} is not finite: load a saved state")
            if not self._open():
                return
        raise NoReplicaError(f"the commit of {', '.join(self._open())} failed {MAX_ROUNDS} times")

    def load(self, states: Mapping[str, Header]) -> dict[str, str]:
        """Gives each pool the `weights`, `moments` and `step` that are not None. Returns checksums."""
        return loading.load(self._channel, states)

    def heartbeat(self) -> tuple[Header, dict[Key, Header]]:
        """A STATUS that renews the lease and tells laggards to copy. Any thread may build it."""
        orders = {
            (uid, key): admission.direction(self._channel, uid, key)
            for uid in self.rosters
            for key, replica in self._channel.swarm.replicas(uid).items()
            if replica.reachable
        }
        return self._channel.claim, orders

    def _sum(self, todo: list[str], norms: bool, held: Held | None) -> Reduced:
        result = Reduced([], [])
        for _ in range(MAX_ROUNDS):
            admission.await_members(self._channel, todo)
            # Admitting a replica can show that it has applied this commit already.
            if not (todo := [uid for uid in todo if self.rosters[uid].version.step < self._steps[uid]]):
                return result
            held = held or self._ledgers.held()
            lost = {uid: {holder for holder, _, _ in held[uid]} - self.rosters[uid].members for uid in todo}
            if not any(lost.values()):
                attempt = Round(self._channel, todo, norms)
                lost = attempt.seal(held, self._assignments)
                attempt.reduce()
                todo = attempt.conclude(result)
            if any(lost.values()):
                self._replay(lost)
                held = self._ledgers.held()
                for uid in todo:  # if no member took a replay, whoever did has to become one
                    self.rosters[uid].pardon(holder for holder, _, _ in held[uid])
                admission.admit(self._channel, todo)
        raise NoReplicaError(f"summing the gradients of {', '.join(todo)} failed {MAX_ROUNDS} times")

    def _replay(self, lost: Mapping[str, set[str]]) -> None:
        try:
            self._ledgers.replay(lost)
        except (WeightsChanged, NoReplicaError):
            # An APPLY that we gave up on may have arrived after all.
            doubtful = [uid for uid in lost if self.rosters[uid].attempts]
            for uid in doubtful:
                self.rosters[uid].members = set()
            admission.admit(self._channel, doubtful)
            if all(self.rosters[uid].attempts for uid in doubtful):
                raise

    def _apply_once(self, order: Header) -> None:
        orders: dict[Key, Header] = {}
        summed = {uid: roster.summed for uid, roster in self.rosters.items() if roster.summed}
        for uid, version in summed.items():
            self.rosters[uid].offer(version)
            orders |= {(uid, key): {"next": version} for key in self.rosters[uid].members}
        now = self._channel.swarm.now()
        if audit := now >= self._audit_at and len(orders) > len(summed):
            self._audit_at = now + _AUDIT_S
        answers = self._channel.ask(Op.APPLY, orders, order=order, audit=audit)
        for uid, version in summed.items():
            roster = self.rosters[uid]
            if applied := {key for key in roster.members if answers.get((uid, key), {}).get("applied")}:
                roster.move_to(version, applied)
            else:
                roster.members = set()

    def _open(self) -> list[str]:
        return [uid for uid, roster in self.rosters.items() if roster.summed]

"""Decides each commit: who is in it, that every backward is in it once, and that it is applied.

No I/O and no tensors here: it acts through `Swarm` and `Ledgers`, and a simulation can stand in for both.
The replicas' side is experts/server/training/sync/replica.py.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from experts.client.training import takeover
from experts.client.training.membership import (
    MAX_ROUNDS,
    Answers,
    ClaimedPools,
    Held,
    Key,
    Ledgers,
    Swarm,
)
from experts.client.training.save_points import SavePoints
from experts.errors import NoReplicaError, OutOfStepError, WeightsChanged, few
from experts.wire.frames import Header, Op
from experts.wire.manifest import Plan, write_plans
from experts.wire.messages import Version
from experts.wire.orders import digest

logger = logging.getLogger(__name__)

_AUDIT_S = 10.0  # between checksums, each of which costs a small part of one optimizer step
_AUDIT_EXPERT_S = 0.02  # likewise, since even the smallest expert's takes 0.2 ms


class Beyond(NamedTuple):
    """What a pool's gradient has beyond its backwards."""

    carry: Any = None  # the version and weights of a step's gradient that replicas have kept
    zeros: bool = False  # it is to step even if there is nothing to sum


class Reduced(NamedTuple):
    norms: dict[str, list[float] | None]  # for each pool that has a sum: of its parameters, if asked for
    not_finite: dict[str, str]  # on which replicas
    forgotten: list[str]  # whose carry no replica has any more


class Coordinator:
    def __init__(self, swarm: Swarm, ledgers: Ledgers, uids: Sequence[str], job: str, wait_s: float) -> None:
        self.pools, self._ledgers = ClaimedPools(swarm, uids, job, wait_s), ledgers
        self._carries: dict[str, Any] = {}
        self._forgot: dict[str, set[str]] = {}  # the members that lack their pool's carry
        self._steps: dict[str, int] = {}  # the pools in the open commit, and the step that it takes each to
        self._audit_at = 0.0
        self._save_points = SavePoints(self.pools)

    @property
    def epoch(self) -> int:
        return self.pools.epoch

    def take_over(self, least_epoch: int, seen: Mapping[str, Version]) -> dict[str, dict[str, Any]]:
        """Fences out earlier trainers, and finishes a commit that one applied somewhere.

        `seen` are the versions that this client knows to have existed.
        Returns each expert's description. Raises TrainerConflict if another is alive, or NoReplicaError.
        """
        return takeover.take_over(self.pools, least_epoch, dict(seen))

    def reduce(self, wanted: Mapping[str, Beyond], norms: bool) -> Reduced:
        """Has every member of each of these pools with a gradient hold the pool's sum. Changes no weights."""
        self.pools.commit += 1
        held = self._ledgers.held()
        for uid, pool in self.pools.items():
            pool.summed, pool.attempts = None, []
            self.pools.review(uid, sum(rows for _, _, rows in held[uid]))
        self.pools.admit(self.pools)
        self._carries, self._forgot = {uid: one.carry for uid, one in wanted.items() if one.carry}, {}
        self._steps = {
            uid: self.pools[uid].version.step + 1 for uid in wanted if held[uid] or any(wanted[uid])
        }
        return self._sum(list(self._steps), norms, held)

    def apply(self, step: Header, plans: Mapping[str, Plan]) -> None:
        """Steps the pools in `plans` on what `reduce` summed. If it raises, calling it again finishes."""
        for uid, pool in self.pools.items():
            pool.summed = pool.summed if uid in plans else None
        step = step | write_plans(plans)
        for _ in range(MAX_ROUNDS):
            self._apply_once(step)
            # Where nobody answered, one may turn out to have applied it. If not, it is summed again.
            again = self._sum(self._open(), False, None)
            if bad := [*again.not_finite, *again.forgotten]:
                raise OutOfStepError(
                    f"the gradient of {bad[0]} could not be summed again: load a saved state"
                )
            if not self._open():
                self._save_points.after_commit()
                return
        raise NoReplicaError(f"the commit of {', '.join(self._open())} failed {MAX_ROUNDS} times")

    def load(self, states: Mapping[str, Header]) -> dict[str, str]:
        """Gives each pool the `weights`, `moments` and `step` that are not None. Returns checksums.

        With `first`, the weights are those that it began with.
        """
        return takeover.load(self.pools, states)

    def heartbeat(self) -> tuple[Header, dict[Key, Header]]:
        """A STATUS that renews each server's lease, and tells laggards to copy. Any thread may build it."""
        commands: dict[Key, Header] = {}
        member_of: dict[str, str] = {}  # one of a server's experts is enough for a renewal
        for uid, pool in self.pools.items():
            for key in self.pools.swarm.servers(uid):
                if key in pool.members:
                    member_of[key] = uid
                elif key in self.pools.usable(uid):  # on a hung server, these would only pile up
                    commands[uid, key] = self.pools.pool_state_for(uid, key)
        return self.pools.claim, commands | {(uid, key): {} for key, uid in member_of.items()}

    def _sum(self, todo: list[str], norms: bool, held: Held | None) -> Reduced:
        result, doubted = Reduced({}, {}, []), dict[str, list[str]]()
        for _ in range(MAX_ROUNDS):
            self.pools.await_members(todo)
            # Admitting a replica can show that it has applied this commit already.
            if not (todo := [uid for uid in todo if self.pools[uid].version.step < self._steps[uid]]):
                self._judge(doubted, overflows=bool(result.not_finite))
                return result
            held = held or self._ledgers.held()
            lost = {uid: {holder for holder, _, _ in held[uid]} - self.pools[uid].members for uid in todo}
            if not any(lost.values()):
                attempt = ReduceAttempt(self.pools, todo, norms)
                lost = attempt.seal(held, self._choose_carriers(todo, result), self._forgot)
                attempt.reduce()
                if not (doubted or result.not_finite):
                    doubted = attempt.doubt()
                todo = attempt.conclude(result)
            if any(lost.values()):
                self._replay(lost)
                held = self._ledgers.held()
                for uid in todo:  # if no member took a replay, whoever did has to become one
                    self.pools[uid].unban(holder for holder, _, _ in held[uid])
                self.pools.admit(todo)
        raise NoReplicaError(f"summing the gradients of {', '.join(todo)} failed {MAX_ROUNDS} times")

    def _choose_carriers(self, uids: Sequence[str], result: Reduced) -> dict[Key, Any]:
        """All who applied a step have kept the same gradient, and one of them adds it to its share."""
        chosen = {}
        for uid in self._carries.keys() & uids:
            if able := self.pools[uid].members - self._forgot.get(uid, set()):
                chosen[uid, min(able)] = self._carries[uid]
            else:
                del self._carries[uid]
                result.forgotten.append(uid)
        return chosen

    def _judge(self, doubted: Mapping[str, list[str]], overflows: bool) -> None:
        """A server is at fault if its backwards were finite elsewhere."""
        for server, uids in doubted.items():
            if overflows:
                for uid in uids:
                    self.pools[uid].unban([server])
                    self.pools[uid].members.add(server)
            else:
                logger.warning("only on server %s was the gradient of %s not finite", server, few(uids))
                self.pools.swarm.report_not_finite(server, uids)

    def _replay(self, lost: Mapping[str, set[str]]) -> None:
        try:
            self._ledgers.replay(lost)
        except (WeightsChanged, NoReplicaError):
            # An APPLY that we gave up on may have arrived after all.
            doubtful = [uid for uid in lost if self.pools[uid].attempts]
            for uid in doubtful:
                self.pools[uid].members = set()
            self.pools.admit(doubtful)
            if all(self.pools[uid].attempts for uid in doubtful):
                raise

    def _apply_once(self, step: Header) -> None:
        commands: dict[Key, Header] = {}
        summed = {uid: pool.summed for uid, pool in self.pools.items() if pool.summed}
        for uid, version in summed.items():
            self.pools[uid].note_attempt(version)
            commands |= {(uid, key): {"next": version} for key in self.pools[uid].members}
        now = self.pools.swarm.now()
        if audit := now >= self._audit_at and len(commands) > len(summed):
            self._audit_at = now + max(_AUDIT_S, _AUDIT_EXPERT_S * len(summed))
        answers = self.pools.ask(
            Op.APPLY, commands, order={**step, **self.pools.manifest(summed)}, audit=audit
        )
        for uid, version in summed.items():
            pool = self.pools[uid]
            if applied := {key for key in pool.members if answers.get((uid, key), {}).get("applied")}:
                pool.move_to(version, applied)
            else:
                pool.members = set()
        causes = {key: answer["spoiled"] for key, answer in answers.items() if "spoiled" in answer}
        spared = {uid for uid, key in commands if (uid, key) not in causes}
        for (uid, _), cause in causes.items():
            if uid not in spared:
                self.pools[uid].loaded = False  # or the next load would wait for a replica that has the last
                raise OutOfStepError.spoiled(uid, cause)

    def _open(self) -> list[str]:
        return [uid for uid, pool in self.pools.items() if pool.summed]


class ReduceAttempt:
    """One attempt at summing some pools' gradients: `seal`, `reduce`, then `conclude`. Changes no weights."""

    def __init__(self, pools: ClaimedPools, uids: Sequence[str], norms: bool) -> None:
        pools.attempt += 1
        self._pools, self._norms = pools, norms
        self._members = {uid: sorted(self._pools[uid].members) for uid in uids}
        self._next = {
            uid: Version(pools.epoch, pools.commit, pools.attempt, self._pools[uid].version.step + 1)
            for uid in uids
        }
        self._sealed: Answers = {}
        self._summed: Answers = {}

    def seal(
        self, held: Held, carries: Mapping[Key, Any], forgot: dict[str, set[str]]
    ) -> dict[str, set[str]]:
        """Returns the members that held other backwards than the ledgers say, and discarded their share.

        Those that lack the carry that they were to add are put in `forgot`.
        """
        commands = {
            (uid, key): {
                "current": self._pools[uid].version,
                "next": self._next[uid],
                "ids": digest(name for holder, name, _ in held[uid] if holder == key),
                "carry": carries.get((uid, key)),
                "alone": len(members) == 1,
                "norms": self._norms,
            }
            for uid, members in self._members.items()
            for key in members
        }
        discarded: dict[str, set[str]] = {uid: set() for uid in self._members}
        for (uid, key), answer in self._pools.ask_members(Op.SEAL, commands).items():
            if answer["sealed"]:
                self._sealed[uid, key] = answer
            elif answer.get("forgot"):
                forgot.setdefault(uid, set()).add(key)
            elif answer["in_step"]:
                discarded[uid].add(key)
            else:
                self._pools[uid].members.discard(key)
        return discarded

    def reduce(self) -> None:
        commands: dict[Key, Header] = {}
        rosters: dict[Any, Any] = {}  # equal ones travel once if they are one object
        for uid, members in self._members.items():
            if not (shares := self._of_all(self._sealed, uid)):
                continue
            if len(members) == 1 or not all(share["finite"] for share in shares):  # nothing to add up
                self._summed |= {(uid, key): {**self._sealed[uid, key], "reduced": True} for key in members}
                continue
            published = self._pools.swarm.replicas(uid)
            self._pools[uid].members &= published.keys()
            if all(key in published for key in members):
                roster = tuple((key, published[key].address) for key in members)
                command = {"next": self._next[uid], "members": rosters.setdefault(roster, roster)}
                commands |= {
                    (uid, key): {**command, "norms": self._norms and key == members[0]} for key in members
                }
        self._summed |= self._pools.ask_members(Op.REDUCE, commands)

    def doubt(self) -> dict[str, list[str]]:
        """If just one server's shares are not finite and others can redo them, it is left out of those pools.

        Returns it, with the pools.
        """
        bad: dict[str, list[str]] = {}
        for (uid, key), answer in self._sealed.items():
            if not answer["finite"]:
                bad.setdefault(key, []).append(uid)
        if len(bad) != 1:
            return {}
        ((server, uids),) = bad.items()
        if not all(self._pools.usable(uid) & self._pools[uid].members - {server} for uid in uids):
            return {}
        for uid in uids:
            self._pools[uid].ban(server, self._pools.swarm.now())
            self._summed.pop((uid, server), None)
        return bad

    def conclude(self, result: Reduced) -> list[str]:
        """Adds what was summed to `result`. Returns the pools that need another round."""
        again = []
        for uid, members in self._members.items():
            answers = self._of_all(self._summed, uid)
            if not answers or not all(answer["reduced"] for answer in answers):
                self._ban_accused(uid, answers)
                again.append(uid)
            elif bad := [key for key in members if not self._summed[uid, key]["finite"]]:
                result.not_finite[uid] = ", ".join(bad)
            else:
                self._pools[uid].summed = self._next[uid]
                result.norms[uid] = answers[0]["norms"]
        return again

    def _of_all(self, answers: Answers, uid: str) -> list[dict[str, Any]]:
        """Every member's answer, or none if any is missing."""
        found = [answers[uid, key] for key in self._members[uid] if (uid, key) in answers]
        return found if len(found) == len(self._members[uid]) else []

    def _ban_accused(self, uid: str, answers: Sequence[dict[str, Any]]) -> None:
        """If we could reach them all but they could not reach each other, one has to go."""
        pool = self._pools[uid]
        accused = Counter(key for answer in answers if (key := answer.get("unreachable")) in pool.members)
        for key, _ in accused.most_common(1):
            pool.ban(key, self._pools.swarm.now())

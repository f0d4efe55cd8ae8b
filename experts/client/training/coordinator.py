"""Decides each commit: who is in it, that every backward is in it once, and that it is applied.

No I/O and no tensors here: it acts through `Swarm` and `Ledgers`, and a simulation can stand in for both.
The replicas' side is experts/server/training/participant.py.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from experts.client.training.roster import Roster
from experts.errors import NoReplicaError, OutOfStepError, TrainerConflict
from experts.wire.frames import Header, Op
from experts.wire.tcp import Address
from experts.wire.version import Version

logger = logging.getLogger(__name__)

Key = tuple[str, str]  # a replica: its expert's uid, and its server's id

_MAX_ROUNDS = 100  # of one commit. Each failed one drops a member or replays a share
_JOIN_WAIT_S = 1.0  # that a commit waits for a copying replica, beyond twice its last copy's time
_SHUN_S = 30.0  # for a replica that its peers could not reach, or that did not finish copying in time
_AUDIT_S = 10.0  # between checksums: 28 ms per 10M weights is then under 1% up to 30M, and off the device


class Published(NamedTuple):
    address: Address
    version: Version
    rate: float  # rows per second of forward and backward together; 0 if unknown
    reachable: bool


class Swarm(Protocol):
    def replicas(self, uid: str) -> Mapping[str, Published]: ...

    def ask(self, op: Op, common: Header, orders: Mapping[Key, Header]) -> dict[Key, dict[str, Any]]:
        """Asks all at once. A replica that failed, and may or may not have acted, has no answer."""

    def now(self) -> float: ...

    def pause(self) -> None:
        """Lets a little time pass."""


class Ledgers(Protocol):
    """Of all ranks together."""

    def held(self) -> dict[str, list[tuple[str, str, int]]]:
        """For each uid, every backward's holder, id and rows."""

    def replay(self, lost: Mapping[str, Collection[str]]) -> None:
        """Has the backwards that these replicas held done again by the members."""


class Reduced(NamedTuple):
    norms: list[float]  # of each parameter's gradient, if they were asked for
    not_finite: list[str]  # whose gradient was not


class Coordinator:
    def __init__(self, swarm: Swarm, ledgers: Ledgers, uids: Sequence[str], job: str, wait_s: float) -> None:
        self.rosters = {uid: Roster() for uid in uids}
        self.epoch = 0
        self._swarm, self._ledgers, self._job, self._wait_s = swarm, ledgers, job, wait_s
        self._commit = self._attempt = 0
        self._assignments: Mapping[str, Sequence[int]] = {}
        self._reduced: dict[str, Version] = {}  # every member holds these pools' sums
        self._audit_at = 0.0

    def take_over(self, least_epoch: int) -> dict[str, dict[str, Any]]:
        """Fences out earlier trainers, and finishes a commit that one applied somewhere.

        Returns each expert's description. Raises TrainerConflict if another is alive, or NoReplicaError.
        """
        found = self._await_vacancy()
        used = [max(status["epoch"], status["version"].epoch) for status in found.values()]
        self.epoch = max(least_epoch, 1 + max(used))
        found = self._survey()
        applied = {s["version"][:2]: s["order"] for s in found.values() if s["order"]}
        unfinished = {
            key: {"next": status["pending"], "order": applied[status["pending"][:2]]}
            for key, status in found.items()
            if status["pending"] and status["pending"][:2] in applied
        }
        deadline = self._swarm.now() + self._wait_s
        while unfinished:
            answers = self._ask(Op.APPLY, unfinished)
            done = {uid for (uid, _), answer in answers.items() if answer["applied"]}
            unfinished = {
                k: order for k, order in unfinished.items() if k[0] not in done and k not in answers
            }
            if unfinished:
                self._pause(deadline, [uid for uid, _ in unfinished])
        found = self._adopt_newest(self.rosters, describe=True)
        for roster in self.rosters.values():
            roster.base = roster.version
        return {uid: status for (uid, _), status in found.items()}

    def reduce(self, assignments: Mapping[str, Sequence[int]], norms: bool) -> Reduced:
        """Has every member of each pool with a backward hold the pool's sum. Changes no weights."""
        self._commit += 1
        self._assignments, self._reduced = assignments, {}
        held = self._ledgers.held()
        for uid, roster in self.rosters.items():
            published = self._swarm.replicas(uid)
            roster.attempts = []
            roster.forget_all_but(set(published))
            if drifted := roster.drifted():
                logger.info("repairing %s on %s, whose weights have drifted", uid, ", ".join(sorted(drifted)))
                roster.must_copy |= drifted
                roster.members -= drifted
            if held[uid]:
                rates = {key: replica.rate for key, replica in published.items() if replica.reachable}
                roster.choose_standbys(rates, sum(rows for _, _, rows in held[uid]))
        self._admit(self.rosters)
        return self._reduce([uid for uid in self.rosters if held[uid]], norms, held)

    def apply(self, order: Header) -> None:
        """Applies what `reduce` summed. If it raises, calling it again finishes the commit."""
        if audit := self._swarm.now() >= self._audit_at:
            self._audit_at = self._swarm.now() + _AUDIT_S
        for _ in range(_MAX_ROUNDS):
            if not self._reduced:
                return
            orders: dict[Key, Header] = {}
            for uid, version in self._reduced.items():
                self.rosters[uid].attempts.append(version)
                orders |= {(uid, key): {"next": version} for key in self.rosters[uid].members}
            shared = any(len(self.rosters[uid].members) > 1 for uid in self._reduced)
            answers = self._ask(Op.APPLY, orders, order=order, audit=audit and shared)
            for uid, version in list(self._reduced.items()):
                roster = self.rosters[uid]
                roster.members = {key for key in roster.members if answers.get((uid, key), {}).get("applied")}
                if roster.members:
                    self._committed(uid, version)
            # Where nobody answered, one may turn out to have applied it. If not, it is summed again.
            if self._reduced and (bad := self._reduce(list(self._reduced), False).not_finite):
                raise OutOfStepError(f"the replayed gradient of {bad[0]} is not finite: load a saved state")
        raise NoReplicaError(f"the commit of {', '.join(self._reduced)} failed {_MAX_ROUNDS} times")

    def load(self, states: Mapping[str, Header]) -> dict[str, str]:
        """Gives each pool the `weights`, `moments` and `step` that are not None. Returns checksums."""
        checksums: dict[str, str] = {}
        for _ in range(_MAX_ROUNDS):
            if not (todo := [uid for uid in states if uid not in checksums]):
                return checksums
            self._adopt_newest(todo, fresh_too=True)
            self._commit += 1
            orders: dict[Key, Header] = {}
            for uid in todo:
                roster, step = self.rosters[uid], states[uid]["step"]
                version = Version(self.epoch, self._commit, 0, roster.version.step if step is None else step)
                order = {**states[uid], "current": roster.version, "next": version}
                orders |= {(uid, key): order for key in roster.members}
                roster.members, roster.base, roster.attempts = set(), None, []
                self._reduced.pop(uid, None)
            for (uid, key), answer in self._ask(Op.LOAD, orders).items():
                if answer["loaded"]:
                    self.rosters[uid].version, checksums[uid] = answer["version"], answer["checksum"]
                    self.rosters[uid].members.add(key)
        raise NoReplicaError(f"loading into {', '.join(states)} failed {_MAX_ROUNDS} times")

    def heartbeat(self) -> tuple[Header, dict[Key, Header]]:
        """A STATUS that renews the lease and tells laggards to copy. Any thread may build it."""
        orders = {
            (uid, key): self._direction(uid, key)
            for uid in self.rosters
            for key, replica in self._swarm.replicas(uid).items()
            if replica.reachable
        }
        return {"claim": (self.epoch, self._job)}, orders

    def missing(self, uid: str) -> NoReplicaError:
        """Why nobody can serve the pool at this trainer's version."""
        roster, published = self.rosters[uid], self._swarm.replicas(uid)
        steps = [
            roster.reports.get(key, {}).get("version", r.version).step
            for key, r in published.items()
            if r.reachable
        ]
        if not steps:
            return NoReplicaError(f"no replica of {uid} answered within {self._wait_s:g} s")
        return OutOfStepError.behind(uid, max(steps), roster.version.step)

    def _reduce(
        self, todo: list[str], norms: bool, held: dict[str, list[tuple[str, str, int]]] | None = None
    ) -> Reduced:
        result = Reduced([], [])
        for _ in range(_MAX_ROUNDS):
            if not (todo := self._await_members(todo)):
                return result
            held = held or self._ledgers.held()
            lost = {uid: {holder for holder, _, _ in held[uid]} - self.rosters[uid].members for uid in todo}
            if not any(lost.values()):
                lost, todo = self._round(todo, held, norms, result)
            if any(lost.values()):
                self._ledgers.replay(lost)
                self._admit(todo)  # with no member left, a replay goes to whoever has the right weights
                held = None
        raise NoReplicaError(f"summing the gradients of {', '.join(todo)} failed {_MAX_ROUNDS} times")

    def _round(
        self, todo: list[str], held: Mapping[str, list[tuple[str, str, int]]], norms: bool, result: Reduced
    ) -> tuple[dict[str, set[str]], list[str]]:
        """Seals and sums. Returns the members that discarded their share, and the pools to try again."""
        self._attempt += 1
        members = {uid: sorted(self.rosters[uid].members) for uid in todo}
        nexts = {
            uid: Version(self.epoch, self._commit, self._attempt, self.rosters[uid].version.step + 1)
            for uid in todo
        }
        seals = {
            (uid, key): {
                "current": self.rosters[uid].version,
                "next": nexts[uid],
                "ids": [name for holder, name, _ in held[uid] if holder == key],
                "assignment": list(self._assignments[uid]),
                "alone": len(members[uid]) == 1,
                "norms": norms,
            }
            for uid in todo
            for key in members[uid]
        }
        answers = self._ask_members(Op.SEAL, seals)
        discarded: dict[str, set[str]] = {uid: set() for uid in todo}
        for (uid, key), answer in answers.items():
            if not answer["sealed"]:
                (discarded[uid].add if answer["in_step"] else self.rosters[uid].members.discard)(key)
        sealed = [
            uid for uid in todo if all(answers.get((uid, key), {}).get("sealed") for key in members[uid])
        ]

        sums: dict[Key, Header] = {}
        for uid in sealed:
            if len(members[uid]) > 1 and all(answers[uid, key]["finite"] for key in members[uid]):
                published = self._swarm.replicas(uid)
                if not published.keys() >= set(members[uid]):
                    self.rosters[uid].members &= published.keys()
                    answers[uid, members[uid][0]] = {"reduced": False}
                    continue
                order = {
                    "next": nexts[uid],
                    "members": [(key, published[key].address) for key in members[uid]],
                }
                sums |= {
                    (uid, key): {**order, "norms": norms and key == members[uid][0]} for key in members[uid]
                }
        summed = self._ask_members(Op.REDUCE, sums)
        answers |= {key: summed.get(key, {"reduced": False}) for key in sums}

        again = [uid for uid in todo if uid not in sealed]
        for uid in sealed:
            theirs = {key: answers[uid, key] for key in members[uid]}
            if not all(answer.get("reduced", True) for answer in theirs.values()):
                self._shun_accused(uid, theirs)
                again.append(uid)
            elif bad := [key for key, answer in theirs.items() if not answer["finite"]]:
                result.not_finite.append(f"{uid} on replica {', '.join(bad)}")
            else:
                self._reduced[uid] = nexts[uid]
                result.norms.extend(theirs[members[uid][0]]["norms"] or ())
        return discarded, again

    def _shun_accused(self, uid: str, answers: Mapping[str, dict[str, Any]]) -> None:
        """If we could reach them all but they could not reach each other, one has to go."""
        roster = self.rosters[uid]
        accused = Counter(
            key for answer in answers.values() if (key := answer.get("unreachable")) in roster.members
        )
        if accused and len(roster.members) == len(answers):
            key = accused.most_common(1)[0][0]
            roster.members.discard(key)
            roster.shunned_until[key] = self._swarm.now() + _SHUN_S

    def _await_members(self, todo: list[str]) -> list[str]:
        """The pools that still need summing, once each has a member."""
        deadline = self._swarm.now() + self._wait_s
        was_open = set(self._reduced)
        while empty := [uid for uid in todo if not self.rosters[uid].members]:
            self._admit(empty)
            if empty := [uid for uid in empty if not self.rosters[uid].members]:
                self._pause(deadline, empty)
        return [uid for uid in todo if uid not in was_open or uid in self._reduced]

    def _admit(self, uids: Collection[str]) -> None:
        """Makes members of the replicas that are at their pool's version, or get there in a moment."""
        orders, now = {}, self._swarm.now()
        for uid in uids:
            roster = self.rosters[uid]
            if len(roster.members) < 2:
                roster.standby = {}
            for key, replica in self._swarm.replicas(uid).items():
                shunned = roster.members and now < roster.shunned_until.get(key, now)
                if (
                    replica.reachable
                    and key not in roster.members
                    and key not in roster.standby
                    and not shunned
                ):
                    wait_s = _JOIN_WAIT_S + 2 * roster.reports.get(key, {}).get("copy_s", 0.0)
                    copy = key in roster.must_copy and bool(roster.members)
                    orders[uid, key] = self._direction(uid, key) | {
                        "copy": copy,
                        "wait_s": wait_s if roster.members else 0,
                    }
        for (uid, key), status in sorted(self._ask(Op.STATUS, orders).items()):
            roster, version = self.rosters[uid], status["version"]
            roster.report(key, status)
            roster.must_copy.discard(key)
            if status["ahead"]:
                raise OutOfStepError.ahead(uid, key, version.step, roster.version.step)
            if version in roster.attempts:
                roster.members = set()
                self._committed(uid, version)
            if version == roster.version and (status["in_step"] or not roster.members):
                roster.members.add(key)
            elif version > roster.version:  # it applied an attempt that was given up
                roster.must_copy.add(key)
            elif orders[uid, key]["wait_s"]:
                roster.shunned_until[key] = now + min(_SHUN_S, 4 * orders[uid, key]["wait_s"])

    def _committed(self, uid: str, version: Version) -> None:
        self.rosters[uid].version, self.rosters[uid].attempts = version, []
        self._reduced.pop(uid, None)

    def _direction(self, uid: str, key: str) -> Header:
        roster, published = self.rosters[uid], self._swarm.replicas(uid)
        sources = [
            (member, published[member].address) for member in sorted(roster.members) if member in published
        ]
        standby = roster.standby.get(key, "")
        return {
            "current": roster.version,
            "base": roster.base,
            "sources": sources,
            "standby": standby,
            "copy": False,
        }

    def _await_vacancy(self) -> dict[Key, dict[str, Any]]:
        """A holder that is heard from again while we watch is alive. One that is not loses its lease."""
        deadline = self._swarm.now() + self._wait_s
        first_heard: dict[Key, float] = {}
        while True:
            found = self._survey(claim=False)
            held = {key: status for key, status in found.items() if status["job"] not in (None, self._job)}
            if not held:
                return found
            for key, status in held.items():
                if (
                    first_heard.setdefault(key, status["heard_at"]) != status["heard_at"]
                    or self._swarm.now() > deadline
                ):
                    raise TrainerConflict(
                        f"{key[0]} is being trained by {status['job']}: "
                        "stop that trainer, or close() its optimizer"
                    )
            self._swarm.pause()

    def _adopt_newest(
        self, uids: Collection[str], describe: bool = False, fresh_too: bool = False
    ) -> dict[Key, dict[str, Any]]:
        found = self._survey(uids, describe=describe, any_version=fresh_too)
        for uid in uids:
            versions = {key: status["version"] for (of, key), status in found.items() if of == uid}
            roster = self.rosters[uid]
            roster.version = max(versions.values())
            roster.members = {key for key, version in versions.items() if version == roster.version}
        return found

    def _survey(
        self,
        uids: Collection[str] = (),
        claim: bool = True,
        describe: bool = False,
        any_version: bool = False,
    ) -> dict[Key, dict[str, Any]]:
        """Every reachable replica's status, once each pool has one as new as any that is published."""
        deadline, uids = self._swarm.now() + self._wait_s, uids or self.rosters
        common = {"describe": describe} | ({"claim": (self.epoch, self._job)} if claim else {})
        while True:
            published = {uid: self._swarm.replicas(uid) for uid in uids}
            found = self._swarm.ask(
                Op.STATUS, common, {(uid, key): {} for uid in uids for key in published[uid]}
            )
            lacking = []
            for uid, replicas in published.items():
                newest = (
                    Version()
                    if any_version
                    else max((r.version for r in replicas.values()), default=Version())
                )
                if not any(found[uid, key]["version"] >= newest for key in replicas if (uid, key) in found):
                    lacking.append(uid)
            if not lacking:
                return found
            self._pause(deadline, lacking)

    def _ask(self, op: Op, orders: Mapping[Key, Header], **common: Any) -> dict[Key, dict[str, Any]]:
        return self._swarm.ask(op, {"claim": (self.epoch, self._job), **common}, orders) if orders else {}

    def _ask_members(self, op: Op, orders: Mapping[Key, Header]) -> dict[Key, dict[str, Any]]:
        """One that does not answer is a member no more."""
        answers = self._ask(op, orders)
        for uid, key in orders:
            if (uid, key) in answers:
                self.rosters[uid].report(key, answers[uid, key])
            else:
                self.rosters[uid].members.discard(key)
        return answers

    def _pause(self, deadline: float, waiting_for: Sequence[str]) -> None:
        if self._swarm.now() >= deadline:
            raise self.missing(waiting_for[0])
        self._swarm.pause()

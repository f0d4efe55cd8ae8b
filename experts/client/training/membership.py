"""What the trainer knows about each pool, and who is a member of its next commit."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from experts.errors import NoReplicaError, OutOfStepError
from experts.wire.frames import Header, Op
from experts.wire.manifest import write_manifest
from experts.wire.messages import Version
from experts.wire.tcp import Address

logger = logging.getLogger(__name__)

BAN_S = 30.0  # for a replica that its peers could not reach, that gave NaN, or that was slow to copy
_JOIN_WAIT_S = 1.0  # that a commit waits for a copying replica, beyond twice its last copy's time
MAX_ROUNDS = 100  # of one commit or load. Each failed one drops a member or replays a share
MIN_MEMBERS = 2  # nobody is put on standby below this: one crash would then lose the weights
_SLOW_LINK_S = 0.25  # per commit. Less than this is cheap for one more copy of the weights
_SLOWER = 2.0  # times the slowest other member's link: below that it is not the bottleneck

Key = tuple[str, str]  # a replica: its expert's uid, and its server's id
Answers = dict[Key, dict[str, Any]]
Held = dict[str, list[tuple[str, str, int]]]  # for each uid, every backward's holder, id and rows


class Published(NamedTuple):
    address: Address
    version: Version
    rate: float  # rows per second of forward and backward together; 0 if unknown
    reachable: bool


class Swarm(Protocol):
    """How replicas are reached. A simulation can stand in for it."""

    def replicas(self, uid: str) -> Mapping[str, Published]: ...

    def servers(self, uid: str, suspects: bool = True) -> Collection[str]:
        """The ids of those that are reachable. A *suspect* has hung, or has given wrong results."""

    def ask(self, op: Op, common: Header, commands: Mapping[Key, Header]) -> Answers:
        """Asks all at once. A replica that failed, and may or may not have acted, has no answer."""

    def report_not_finite(self, server: str, uids: Collection[str]) -> None:
        """Its gradients of these experts were not finite, where another's were."""

    def now(self) -> float: ...

    def pause(self) -> None:
        """Lets a little time pass."""


class Ledgers(Protocol):
    """Of all ranks together."""

    def held(self) -> Held: ...

    def replay(self, lost: Mapping[str, Collection[str]]) -> None:
        """Has the backwards that these replicas held done again by the members."""


@dataclass
class PoolState:
    """One pool, and the decisions that follow from it alone."""

    version: Version = field(default_factory=Version)
    base: Version | None = None  # where this trainer found the pool; None once it has loaded a state
    members: set[str] = field(default_factory=set)  # at `version`, and part of the next commit
    summed: Version | None = None  # the open commit, once every member holds its sum
    attempts: list[Version] = field(default_factory=list)  # of the open commit: any may have been applied
    settled: bool = True  # no APPLY or LOAD is unaccounted for
    loaded: bool = False  # `version` comes straight from a load
    must_copy: set[str] = field(default_factory=set)
    standby: dict[str, str] = field(default_factory=dict)  # and why
    banned_until: dict[str, float] = field(default_factory=dict)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # each replica's latest figures
    audited: Version | None = None
    job: str | None = None  # that had trained it when this trainer came, until this one takes it on

    def note_attempt(self, version: Version) -> None:
        """Call it before an APPLY goes out."""
        self.attempts.append(version)
        self.settled = False

    def move_to(self, version: Version, members: set[str]) -> None:
        self.version, self.members = version, members
        self.summed, self.attempts, self.settled, self.loaded = None, [], True, False

    def candidates(self, reachable: Iterable[str], now: float) -> list[str]:
        """Who may join. Standbys come back when members are few, and everyone when none is left."""
        if len(self.members) < MIN_MEMBERS:
            self.standby = {}
        banned = {key for key, until in self.banned_until.items() if now < until and self.members}
        left_out = self.members | self.standby.keys() | banned
        return [key for key in reachable if key not in left_out]

    def ban(self, replica_id: str, now: float) -> None:
        self.members.discard(replica_id)
        self.banned_until[replica_id] = now + BAN_S

    def unban(self, replica_ids: Iterable[str]) -> None:
        for key in replica_ids:
            self.banned_until.pop(key, None)

    def report(self, replica_id: str, answer: Mapping[str, Any]) -> None:
        figures = {key: answer[key] for key in ("version", "link_s", "copy_s", "audit") if key in answer}
        self.reports.setdefault(replica_id, {}).update(figures)

    def forget_all_but(self, published: set[str]) -> None:
        self.must_copy &= published
        for table in (self.standby, self.banned_until, self.reports):
            for key in table.keys() - published:
                del table[key]

    def drifted(self) -> set[str]:
        """Members whose checksum differs from most others', once all have audited the same version."""
        if len(self.members) < 2:
            return set()
        audits = {key: self.reports.get(key, {}).get("audit") for key in sorted(self.members)}
        versions = {audit[0] if audit else None for audit in audits.values()}
        if len(versions) != 1 or versions <= {None, self.audited}:
            return set()
        (self.audited,) = versions
        ((usual, _),) = Counter(audits.values()).most_common(1)
        return {key for key, audit in audits.items() if audit != usual}

    def choose_standbys(self, rates: Mapping[str, float], rows: int) -> None:
        """Leaves out the replicas whose link adds more to a commit than their device saves in a step.

        `rates` are rows per second of forward and backward together, or 0 if unknown.
        """
        commit_s = {key: 2 * self.reports.get(key, {}).get("link_s", 0.0) for key in rates}
        kept = sorted(rates, key=lambda key: commit_s[key])
        standby = {}
        while kept and len(self.members.intersection(kept[:-1])) >= MIN_MEMBERS:
            slowest = kept.pop()
            extra_s, rest = commit_s[slowest] - commit_s[kept[-1]], sum(rates[key] for key in kept)
            saved_s = rows / rest - rows / (rest + rates[slowest]) if rest else 0.0
            if extra_s <= max(saved_s, _SLOW_LINK_S) or commit_s[slowest] < _SLOWER * commit_s[kept[-1]]:
                break
            standby[slowest] = (
                f"its link adds {extra_s:.2g} s to a commit, and it would save {saved_s:.2g} s a step"
            )
        self.standby = standby
        self.members -= standby.keys()


class ClaimedPools(dict[str, PoolState]):
    """A trainer's pools, by uid. Commands to them carry its claim, and are numbered to tell a late one."""

    def __init__(self, swarm: Swarm, uids: Sequence[str], job: str, wait_s: float) -> None:
        super().__init__({uid: PoolState() for uid in uids})
        self.swarm, self.job = swarm, job
        self.epoch = self.commit = self.attempt = 0
        self._wait_s = wait_s

    @property
    def claim(self) -> Header:
        return {"claim": (self.epoch, self.job)}

    def manifest(self, moved: Mapping[str, Version]) -> Header:
        """For an order that takes some pools to these versions."""
        versions = {uid: moved.get(uid, pool.version) for uid, pool in self.items()}
        others = {uid: pool.job for uid, pool in self.items() if pool.job and uid not in moved}
        as_of = Version(self.epoch, self.commit, self.attempt)
        return write_manifest(as_of, versions) | {"job": self.job, "other_jobs": others}

    def ask(self, op: Op, commands: Mapping[Key, Header], **common: Any) -> Answers:
        return self.swarm.ask(op, self.claim | common, commands) if commands else {}

    def ask_members(self, op: Op, commands: Mapping[Key, Header]) -> Answers:
        """One that does not answer is a member no more."""
        answers = self.ask(op, commands)
        for uid, key in commands:
            if (uid, key) in answers:
                self[uid].report(key, answers[uid, key])
            else:
                self[uid].members.discard(key)
        return answers

    def reachable(self, uid: str) -> dict[str, Published]:
        return {key: replica for key, replica in self.swarm.replicas(uid).items() if replica.reachable}

    def usable(self, uid: str) -> set[str]:
        """Those that are reachable, less any suspects if a member is not one."""
        sound = set(self.swarm.servers(uid, suspects=False))
        return sound if sound & self[uid].members else set(self.swarm.servers(uid))

    def deadline(self) -> float:
        return self.swarm.now() + self._wait_s

    def pause(self, deadline: float, waiting_for: str) -> None:
        if self.swarm.now() >= deadline:
            raise self.missing(waiting_for)
        self.swarm.pause()

    def missing(self, uid: str) -> NoReplicaError:
        """Why nobody can serve the pool at this trainer's version."""
        pool = self[uid]
        steps = [
            pool.reports.get(key, {}).get("version", replica.version).step
            for key, replica in self.reachable(uid).items()
        ]
        if not steps:
            return NoReplicaError(f"no replica of {uid} answered within {self._wait_s:g} s")
        return OutOfStepError.behind(uid, max(steps), pool.version.step)

    def review(self, uid: str, rows: int) -> None:
        """Before a commit of `rows`, drops the members that have drifted or that cost more than they save."""
        pool, published = self[uid], self.swarm.replicas(uid)
        pool.forget_all_but(set(published))
        if drifted := pool.drifted():
            logger.info("repairing %s on %s, whose weights have drifted", uid, ", ".join(sorted(drifted)))
            pool.must_copy |= drifted
            pool.members -= drifted
        if rows and (pool.standby or len(published) > MIN_MEMBERS):
            pool.choose_standbys({key: one.rate for key, one in published.items() if one.reachable}, rows)

    def admit(self, uids: Collection[str]) -> None:
        """Makes members of the replicas that are at their pool's version, or get there in a moment."""
        now = self.swarm.now()
        commands = {key: command for uid in uids for key, command in self._join_commands(uid, now).items()}
        answers = self.ask(Op.STATUS, commands)
        # Those in step go first: one that has drifted is a member only if there is no other.
        for (uid, key), status in sorted(answers.items(), key=lambda one: (not one[1]["in_step"], one[0])):
            pool, version = self[uid], status["version"]
            pool.report(key, status)
            pool.must_copy.discard(key)
            if status["ahead"]:
                raise OutOfStepError.ahead(uid, key, version.step, pool.version.step)
            if version in pool.attempts:  # it applied the open commit, and its answer was lost
                pool.move_to(version, set())
            if version == pool.version and (status["in_step"] or not pool.members):
                pool.members.add(key)
            elif version > pool.version:  # it applied an attempt that was given up
                pool.must_copy.add(key)
            elif wait_s := commands[uid, key]["wait_s"]:
                pool.banned_until[key] = now + min(BAN_S, 4 * wait_s)

    def await_members(self, uids: Collection[str]) -> None:
        """Raises NoReplicaError unless each pool has a member in time."""
        for uid in uids:  # or replays would keep going to others, who are never let in while it is a member
            self[uid].members &= self.usable(uid)
        deadline = self.deadline()
        while empty := [uid for uid in uids if not self[uid].members]:
            self.admit(empty)
            if empty := [uid for uid in empty if not self[uid].members]:
                self.pause(deadline, empty[0])

    def pool_state_for(self, uid: str, key: str) -> Header:
        """Where the pool stands, and whom to copy from."""
        pool, published = self[uid], self.swarm.replicas(uid)
        return {
            "as_of": Version(self.epoch, self.commit, self.attempt),
            "current": pool.version,
            "base": pool.base,
            "sources": [(one, published[one].address) for one in sorted(pool.members) if one in published],
            "standby": pool.standby.get(key, ""),
            "copy": False,
        }

    def _join_commands(self, uid: str, now: float) -> dict[Key, Header]:
        pool, commands = self[uid], {}
        for key in pool.candidates(sorted(self.usable(uid)), now):
            wait_s = _JOIN_WAIT_S + 2 * pool.reports.get(key, {}).get("copy_s", 0.0)
            joining = {"copy": key in pool.must_copy, "wait_s": wait_s} if pool.members else {"wait_s": 0}
            commands[uid, key] = self.pool_state_for(uid, key) | joining
        return commands

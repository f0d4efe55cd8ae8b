"""How a coordinator reaches its replicas and its ranks. A simulation can stand in for both."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from experts.client.training.roster import Roster
from experts.errors import NoReplicaError, OutOfStepError
from experts.wire.frames import Header, Op
from experts.wire.messages import Version
from experts.wire.tcp import Address

MAX_ROUNDS = 100  # of one commit or load. Each failed one drops a member or replays a share

Key = tuple[str, str]  # a replica: its expert's uid, and its server's id
Answers = dict[Key, dict[str, Any]]
Held = dict[str, list[tuple[str, str, int]]]  # for each uid, every backward's holder, id and rows


class Published(NamedTuple):
    address: Address
    version: Version
    rate: float  # rows per second of forward and backward together; 0 if unknown
    reachable: bool


class Swarm(Protocol):
    def replicas(self, uid: str) -> Mapping[str, Published]: ...

    def ask(self, op: Op, common: Header, orders: Mapping[Key, Header]) -> Answers:
        """Asks all at once. A replica that failed, and may or may not have acted, has no answer."""

    def now(self) -> float: ...

    def pause(self) -> None:
        """Lets a little time pass."""


class Ledgers(Protocol):
    """Of all ranks together."""

    def held(self) -> Held: ...

    def replay(self, lost: Mapping[str, Collection[str]]) -> None:
        """Has the backwards that these replicas held done again by the members."""


class Channel:
    """One trainer's orders: signed with its claim, and numbered so that a late one can be told."""

    def __init__(self, swarm: Swarm, uids: Sequence[str], job: str, wait_s: float) -> None:
        self.swarm, self.job = swarm, job
        self.rosters = {uid: Roster() for uid in uids}
        self.epoch = self.commit = self.attempt = 0
        self._wait_s = wait_s

    @property
    def claim(self) -> Header:
        return {"claim": (self.epoch, self.job)}

    def ask(self, op: Op, orders: Mapping[Key, Header], **common: Any) -> Answers:
        return self.swarm.ask(op, self.claim | common, orders) if orders else {}

    def ask_members(self, op: Op, orders: Mapping[Key, Header]) -> Answers:
        """One that does not answer is a member no more."""
        answers = self.ask(op, orders)
        for uid, key in orders:
            if (uid, key) in answers:
                self.rosters[uid].report(key, answers[uid, key])
            else:
                self.rosters[uid].members.discard(key)
        return answers

    def deadline(self) -> float:
        return self.swarm.now() + self._wait_s

    def pause(self, deadline: float, waiting_for: str) -> None:
        if self.swarm.now() >= deadline:
            raise self.missing(waiting_for)
        self.swarm.pause()

    def missing(self, uid: str) -> NoReplicaError:
        """Why nobody can serve the pool at this trainer's version."""
        roster = self.rosters[uid]
        steps = [
            roster.reports.get(key, {}).get("version", replica.version).step
            for key, replica in self.swarm.replicas(uid).items()
            if replica.reachable
        ]
        if not steps:
            return NoReplicaError(f"no replica of {uid} answered within {self._wait_s:g} s")
        return OutOfStepError.behind(uid, max(steps), roster.version.step)

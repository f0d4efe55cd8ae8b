"""One attempt at summing some pools' gradients: seal each member's share, then reduce."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from experts.client.training.admission import SHUN_S
from experts.client.training.channel import Answers, Channel, Held, Key
from experts.wire.frames import Header, Op
from experts.wire.messages import Version


class Reduced(NamedTuple):
    norms: list[float]  # of each parameter's gradient, if they were asked for
    not_finite: list[str]  # whose gradient was not


class Round:
    """`seal`, `reduce`, then `conclude`. It changes no weights."""

    def __init__(self, channel: Channel, uids: Sequence[str], norms: bool) -> None:
        channel.attempt += 1
        self._channel, self._rosters, self._norms = channel, channel.rosters, norms
        self._members = {uid: sorted(self._rosters[uid].members) for uid in uids}
        self._next = {
            uid: Version(channel.epoch, channel.commit, channel.attempt, self._rosters[uid].version.step + 1)
            for uid in uids
        }
        self._sealed: Answers = {}
        self._summed: Answers = {}

    def seal(self, held: Held, assignments: Mapping[str, Sequence[int]]) -> dict[str, set[str]]:
        """Returns the members that held other backwards than the ledgers say, and discarded their share."""
        orders = {
            (uid, key): {
                "current": self._rosters[uid].version,
                "next": self._next[uid],
                "ids": [name for holder, name, _ in held[uid] if holder == key],
                "assignment": list(assignments[uid]),
                "alone": len(members) == 1,
                "norms": self._norms,
            }
            for uid, members in self._members.items()
            for key in members
        }
        discarded: dict[str, set[str]] = {uid: set() for uid in self._members}
        for (uid, key), answer in self._channel.ask_members(Op.SEAL, orders).items():
            if answer["sealed"]:
                self._sealed[uid, key] = answer
            elif answer["in_step"]:
                discarded[uid].add(key)
            else:
                self._rosters[uid].members.discard(key)
        return discarded

    def reduce(self) -> None:
        orders: dict[Key, Header] = {}
        for uid, members in self._members.items():
            if not (shares := self._of_all(self._sealed, uid)):
                continue
            if len(members) == 1 or not all(share["finite"] for share in shares):  # nothing to add up
                self._summed |= {(uid, key): {**self._sealed[uid, key], "reduced": True} for key in members}
                continue
            published = self._channel.swarm.replicas(uid)
            self._rosters[uid].members &= published.keys()
            if all(key in published for key in members):
                order = {
                    "next": self._next[uid],
                    "members": [(key, published[key].address) for key in members],
                }
                orders |= {
                    (uid, key): {**order, "norms": self._norms and key == members[0]} for key in members
                }
        self._summed |= self._channel.ask_members(Op.REDUCE, orders)

    def conclude(self, result: Reduced) -> list[str]:
        """Adds what was summed to `result`. Returns the pools that need another round."""
        again = []
        for uid, members in self._members.items():
            answers = self._of_all(self._summed, uid)
            if not answers or not all(answer["reduced"] for answer in answers):
                self._shun_accused(uid, answers)
                again.append(uid)
            elif bad := [key for key in members if not self._summed[uid, key]["finite"]]:
                result.not_finite.append(f"{uid} on replica {', '.join(bad)}")
            else:
                self._rosters[uid].summed = self._next[uid]
                result.norms.extend(answers[0]["norms"] or ())
        return again

    def _of_all(self, answers: Answers, uid: str) -> list[dict[str, Any]]:
        """Every member's answer, or none if any is missing."""
        found = [answers[uid, key] for key in self._members[uid] if (uid, key) in answers]
        return found if len(found) == len(self._members[uid]) else []

    def _shun_accused(self, uid: str, answers: Sequence[dict[str, Any]]) -> None:
        """If we could reach them all but they could not reach each other, one has to go."""
        roster = self._rosters[uid]
        accused = Counter(key for answer in answers if (key := answer.get("unreachable")) in roster.members)
        for key, _ in accused.most_common(1):
            roster.members.discard(key)
            roster.shunned_until[key] = self._channel.swarm.now() + SHUN_S

"""What the other servers host. Records can be stale or a dead server's, so each server is asked itself."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from balancer.hosts import Target
from experts.errors import ExpertsError
from experts.swarm.dialing import Dialer
from experts.swarm.discover import Directory
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire import frames, messages
from experts.wire.frames import Header, Op
from experts.wire.link import Link

LOOKUP_S = 4.0  # above hivemind's 3 s for a silent node
ASK_S = 2.0  # the answer needs no turn on the device
_MISSES = 2  # one lost answer must not make everybody cover a server's experts
_ASKED_AT_ONCE = 16  # so that a few silent servers cost one timeout


class Answer(NamedTuple):
    """The last three are empty unless the server has `--auto`."""

    keeping: dict[str, str]  # identities by expert
    leaving: dict[str, str]
    sizes: dict[str, int]  # of its candidates, in bytes
    budget: int
    target: Target  # if it leads


@dataclass
class Neighbour:
    link: Link
    records: dict[str, ReplicaRecord] = field(default_factory=dict)
    answer: Answer | None = None  # its last, while it counts as alive
    misses: int = 0


class Neighbours:
    """For one thread."""

    def __init__(self, dht: DHT, me: str, prefixes: set[str]) -> None:
        self._directory, self._me, self._prefixes = Directory.of(dht), me, tuple(prefixes)
        self._dht = dht
        self.known: dict[str, Neighbour] = {}
        self.own: dict[str, ReplicaRecord] = {}  # as the swarm sees them, so as old as the others'

    def refresh(self) -> None:
        """Raises SwarmError, with nothing changed, if the DHT does not answer."""
        listed: dict[str, dict[str, ReplicaRecord]] = {}
        for uid, pool in self._directory.pools(LOOKUP_S).items():
            for record in pool:
                if record.protocol == frames.VERSION and record.state == "serving":
                    listed.setdefault(record.id, {})[uid] = record
        self.own = listed.pop(self._me, {})
        for key, records in listed.items():
            if key not in self.known and any(uid.startswith(self._prefixes) for uid in records):
                one = next(iter(records.values()))
                self.known[key] = Neighbour(Link(key, one.address, Dialer(self._dht, one.address, one.p2p)))
            if key in self.known:
                self.known[key].records = records
        answers = self.ask()
        for key, neighbour in list(self.known.items()):
            neighbour.misses = 0 if key in answers else neighbour.misses + 1
            neighbour.answer = answers.get(key, neighbour.answer if neighbour.misses < _MISSES else None)
            if not neighbour.answer and key not in listed:
                del self.known[key]

    def ask(self) -> dict[str, Answer]:
        """What each server that answers now says."""
        with ThreadPoolExecutor(_ASKED_AT_ONCE, "experts-ask") as threads:
            answers = list(threads.map(_ask, [neighbour.link for neighbour in self.known.values()]))
        return {key: answer for key, answer in zip(self.known, answers, strict=True) if answer}


def placing(sizes: dict[str, int], budget: int, target: Target) -> Header:
    """An `--auto` server's part of its answer."""
    return {"sizes": sizes, "budget": budget, "target": {key: sorted(uids) for key, uids in target.items()}}


def _ask(link: Link) -> Answer | None:
    try:
        header = link.request(Op.PING, {"hosted": True}, (), time.monotonic() + ASK_S).header
        sizes, target = (messages.optional(header, name, dict) or {} for name in ("sizes", "target"))
        return Answer(
            messages.field(header, "keeping", dict),
            messages.field(header, "leaving", dict),
            {uid: messages.field(sizes, uid, int) for uid in sizes},
            messages.optional(header, "budget", int) or 0,
            {key: frozenset(map(str, messages.field(target, key, list))) for key in target},
        )
    except ExpertsError:
        return None

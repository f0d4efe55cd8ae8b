"""The other servers that list experts like ours, and what each last said that it hosts."""

from dataclasses import dataclass, field

from experts.swarm.dial import Dialer
from experts.swarm.dial.hosting import Hosted, ask_hosted
from experts.swarm.records import Origin, ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.link import Link

LOOKUP_S = 4.0  # above hivemind's 3 s for a silent node
ASK_S = 2.0  # the answer needs no turn on the device
_MISSES = 2  # one lost answer must not make everybody cover a server's experts


@dataclass
class Neighbour:
    link: Link
    records: dict[str, ReplicaRecord] = field(default_factory=dict)
    answer: Hosted | None = None  # its last, while it counts as alive
    misses: int = 0


class Neighbours:
    """For one thread. Servers of another checkpoint, dtype or packing than `origin` are no neighbours."""

    def __init__(self, dht: DHT, me: str, prefixes: set[str], origin: Origin) -> None:
        self._directory, self._me, self._prefixes = Directory.of(dht), me, tuple(prefixes)
        self._dht, self._model = dht, (origin.model, origin.dtype, origin.packing)
        self.known: dict[str, Neighbour] = {}
        self.own: dict[str, ReplicaRecord] = {}  # as the swarm sees them, so as old as the others'

    def refresh(self) -> None:
        """Raises SwarmError, with nothing changed, if the DHT does not answer."""
        listed: dict[str, dict[str, ReplicaRecord]] = {}
        for uid, pool in self._directory.pools(LOOKUP_S).items():
            for record in pool:
                ours = (record.model, record.dtype, record.packing) == self._model
                if ours and record.protocol == frames.VERSION and record.state == "serving":
                    listed.setdefault(record.id, {})[uid] = record
        self.own = listed.pop(self._me, {})
        for key, records in listed.items():
            one = next(iter(records.values()))
            if (known := self.known.get(key)) and known.link.address != one.address:
                known.link = Link(key, one.address, Dialer(self._dht, one.address, one.p2p))
            if not known and any(uid.startswith(self._prefixes) for uid in records):
                self.known[key] = Neighbour(Link(key, one.address, Dialer(self._dht, one.address, one.p2p)))
            if key in self.known:
                self.known[key].records = records
        answers = self.ask()
        for key, neighbour in list(self.known.items()):
            neighbour.misses = 0 if key in answers else neighbour.misses + 1
            neighbour.answer = answers.get(key, neighbour.answer if neighbour.misses < _MISSES else None)
            if not neighbour.answer and key not in listed:
                del self.known[key]

    def ask(self) -> dict[str, Hosted]:
        """What each server that answers now says."""
        return ask_hosted([neighbour.link for neighbour in self.known.values()], ASK_S)[0]

"""The other replicas in this server's pools: where the DHT lists them, and requests to them."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from threading import Lock
from typing import Any

from experts.limits import CEILING_S
from experts.swarm.dial import reach
from experts.swarm.dial.hosting import ask_hosted
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import FIRST_LOOKUP_S, Directory, Watch
from experts.swarm.upstream import DHT
from experts.wire import orders
from experts.wire.frames import Header, Op
from experts.wire.link import Link
from experts.wire.tcp import Address

_RECORDS_S = 2.0  # how old our view of a peer's version may be
_MAX_LINKS = 128  # kept open; a larger pool dials again
_IDLE_S = 30.0  # a restarted peer has a new id, so the link to its old one would stay for good

Source = tuple[str, Address]  # a server's id and address


class PoolPeers:
    def __init__(self, dht: DHT, own_id: str, identities: Mapping[str, str]) -> None:
        self.dht, self.own_id, self.identities = dht, own_id, identities
        self._records: dict[str, list[ReplicaRecord]] = {}
        self._watches: list[Watch] = []
        self._links: OrderedDict[str, tuple[Link, float]] = OrderedDict()  # and when it was last used
        self._lock = Lock()

    def watch(self, on_read: Callable[[str], None] = lambda uid: None) -> None:
        """Returns when every pool has been read once, or the DHT has had its time.

        `on_read` is called, on the directory's thread, with the name of each expert whose pool was read.
        """

        def note(uid: str, records: list[ReplicaRecord]) -> None:
            self._records[uid] = self.among(uid, records)
            on_read(uid)

        directory, deadline = Directory.of(self.dht), time.monotonic() + FIRST_LOOKUP_S
        self._watches = [directory.watch(uid, partial(note, uid), _RECORDS_S) for uid in self.identities]
        while len(self._records) < len(self.identities) and time.monotonic() < deadline:
            time.sleep(0.02)

    def of(self, uid: str) -> list[ReplicaRecord]:
        """Those of our identity, the newest weights first."""
        return self._records.get(uid, [])

    def among(self, uid: str, records: list[ReplicaRecord]) -> list[ReplicaRecord]:
        peers = [r for r in records if r.identity == self.identities[uid] and r.id != self.own_id]
        return sorted(peers, key=lambda record: record.version, reverse=True)

    def ask(
        self, server: Source, op: Op, asks: dict[str, Header], patient: bool = True
    ) -> tuple[dict[str, Any], float]:
        """The answer about each expert, and the seconds that the peer spent before sending it."""
        parts = [{"uid": uid, "identity": self.identities[uid]} for uid in asks]
        header, tensors = orders.write_request(parts, {}, list(asks.values()))
        watch = 0 if patient else len(self.identities)
        reply = self._link_to(server).request(op, header, tensors, time.monotonic() + CEILING_S, watch)
        spent_s = float(reply.header.get("compute_s", 0.0))
        return dict(zip(asks, orders.read_reply(reply, len(asks)), strict=True)), spent_s

    def keeping(self, servers: Iterable[Source], timeout_s: float) -> dict[str, set[str]]:
        """The experts that each goes on hosting, by its id. One that does not answer is left out."""
        answers, _ = ask_hosted(map(self._link_to, servers), timeout_s, time.monotonic() + timeout_s)
        return {key: set(answer.keeping) for key, answer in answers.items()}

    def close(self) -> None:
        self._watches = []
        with self._lock:
            self._links.clear()

    def _link_to(self, server: Source) -> Link:
        with self._lock:
            link, now = reach(self.dht, *server, Directory.of(self.dht).p2p_of(server[0])), time.monotonic()
            self._links[server[0]] = link, now
            self._links.move_to_end(server[0])
            while len(self._links) > _MAX_LINKS or next(iter(self._links.values()))[1] < now - _IDLE_S:
                self._links.popitem(last=False)
        return link

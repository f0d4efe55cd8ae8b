"""Requests from one server to another."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from threading import Lock
from typing import Any

from experts.limits import CEILING_S
from experts.swarm.dial import reach
from experts.swarm.dial.hosting import ask_hosted
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import orders
from experts.wire.frames import Header, Op
from experts.wire.link import Link
from experts.wire.tcp import Address

_MAX_LINKS = 128  # kept open; a larger pool dials again
_IDLE_S = 30.0  # a restarted peer has a new id, so the link to its old one would stay for good


class Peers:
    def __init__(self, dht: DHT, identities: Mapping[str, str]) -> None:
        self._dht, self._identities = dht, identities
        self._links: OrderedDict[str, tuple[Link, float]] = OrderedDict()  # and when it was last used
        self._lock = Lock()

    def ask(
        self, server: tuple[str, Address], op: Op, asks: dict[str, Header]
    ) -> tuple[dict[str, Any], float]:
        """The answer about each expert, and the seconds that the peer spent before sending it."""
        parts = [{"uid": uid, "identity": self._identities[uid]} for uid in asks]
        header, tensors = orders.write_request(parts, {}, list(asks.values()))
        reply = self._link_to(server).request(op, header, tensors, time.monotonic() + CEILING_S)
        spent_s = float(reply.header.get("compute_s", 0.0))
        return dict(zip(asks, orders.read_reply(reply, len(asks)), strict=True)), spent_s

    def keeping(self, servers: Iterable[tuple[str, Address]], timeout_s: float) -> dict[str, set[str]]:
        """The experts that each goes on hosting, by its id. One that does not answer is left out."""
        answers, _ = ask_hosted(map(self._link_to, servers), timeout_s, time.monotonic() + timeout_s)
        return {key: set(answer.keeping) for key, answer in answers.items()}

    def close(self) -> None:
        with self._lock:
            self._links.clear()

    def _link_to(self, server: tuple[str, Address]) -> Link:
        with self._lock:
            link, now = reach(self._dht, *server, Directory.of(self._dht).p2p_of(server[0])), time.monotonic()
            self._links[server[0]] = link, now
            self._links.move_to_end(server[0])
            while len(self._links) > _MAX_LINKS or next(iter(self._links.values()))[1] < now - _IDLE_S:
                self._links.popitem(last=False)
        return link

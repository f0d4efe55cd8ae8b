"""Follows a node whose machine gets another address, as a laptop or a DHCP host does."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from experts import hosts
from experts.errors import ExpertsError, UsageError
from experts.hosts import Location
from experts.swarm.node.channel import ANSWER_TIMEOUT_S, DhtChannel
from experts.swarm.node.peers import parse_peers
from experts.swarm.node.process import OwnedDHT
from experts.swarm.upstream import DHT, hang_up

logger = logging.getLogger(__name__)

_POLL_S = 1.0  # a look costs a few system calls, or one lookup if the host is a name


class AddressWatch:
    """Calls `move` with each new place, and again later if that raises. Idle on a swarm within one host."""

    def __init__(self, dht: DHT, move: Callable[[Location], None]) -> None:
        self._dht, self._move = dht, move
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="experts-address", daemon=True)
        if isinstance(dht, OwnedDHT) and dht.place.exposed:
            self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_POLL_S)

    def _run(self) -> None:
        dht, source, complaint = self._dht, "", ""
        # Once: a name server that fails later must not pass for a move.
        peers = hosts.distant_ips([peer.host for peer in parse_peers(dht.initial_peers or ())])
        while not self._stopped.is_set():
            try:
                with suppress(UsageError):  # between two networks
                    facing = hosts.own_address("::", peers)
                    if source and not hosts.is_own(source):
                        DhtChannel.of(dht).call(hang_up, ANSWER_TIMEOUT_S)
                    source = facing
                place = hosts.relocate(dht.first_place, dht.place, peers)
                if place != dht.place and not self._stopped.is_set():
                    self._move(place)
                    where = f"at {place.public} on {place.ip}" if place.public else "only through a relay"
                    logger.warning("this machine's address has changed: the server is now reached %s", where)
                complaint = ""
            except ExpertsError as error:
                if complaint != (complaint := str(error)) and not self._stopped.is_set():
                    logger.warning("cannot follow this machine's new address, and will try again: %s", error)
            self._stopped.wait(_POLL_S)

"""Keeps a snapshot of the swarm fresh. Lookups and pings run apart, so a slow DHT hides no death."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable

from experts.dashboard.memory import Listing, Memory, Snapshot, servers_of, union
from experts.dashboard.probe import PING_S, Prober
from experts.errors import SwarmError
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

PERIOD_S = 1.0  # between lookups, and between pings: half of what servers take to refresh
QUICK_S = 0.25  # a slower answer to a ping is shown in the next round
_JOIN_S = 1.0  # a lookup that is still out ends with the DHT

logger = logging.getLogger(__name__)


class Monitor:
    """Looks once when made, which raises SwarmError if no peer answers. Once started, it keeps looking."""

    def __init__(self, dht: DHT) -> None:
        self._directory = Directory.of(dht)
        self._last: Listing = self._directory.pools()
        self._found: tuple[Listing, str] = (self._last, "")  # the listing to show, and why it is old
        self._memory, self._prober = Memory(), Prober(dht)
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[step], name="experts-monitor", daemon=True)
            for step in (self._look_up, self._refresh)
        ]
        self.snapshot = Snapshot()
        self._refresh(PING_S + QUICK_S)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(_JOIN_S)
        self._prober.close()

    def _repeat(self, step: Callable[[], None]) -> None:
        began = time.monotonic()
        while not self._stopped.wait(max(QUICK_S, began + PERIOD_S - time.monotonic())):
            began = time.monotonic()
            try:
                step()
            except Exception as error:  # a view that froze must not pass for a live one
                if not self._stopped.is_set():
                    logger.exception("could not look at the swarm")
                self.snapshot = dataclasses.replace(self.snapshot, error=repr(error))

    def _look_up(self) -> None:
        try:
            listing = self._directory.pools()
        except SwarmError as error:
            self._found = (self._last, str(error))
        else:
            self._found, self._last = (union(self._last, listing), ""), listing

    def _refresh(self, wait_s: float = QUICK_S) -> None:
        listing, error = self._found
        faults = self._prober.probe(servers_of(listing), wait_s)
        self.snapshot = self._memory.update(listing, faults, time.monotonic(), error)

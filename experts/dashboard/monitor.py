"""Keeps a snapshot of the swarm fresh. Lookups and pings run apart, so a slow DHT hides no death."""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from experts.dashboard.snapshot import Hang, History, Leaving, Listing, Snapshot, servers_of, union
from experts.errors import ExpertsError, Refusal, SwarmError
from experts.swarm.dial import reach
from experts.swarm.dial.ping import distances_s
from experts.swarm.node.peers import Peer, answering, parse_peers
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire.frames import Op
from experts.wire.link import Link
from experts.wire.messages import optional

PERIOD_S = 1.0  # between lookups, and between pings: half of what servers take to refresh
QUICK_S = 0.25  # a slower answer to a ping is shown in the next round
_JOIN_S = 1.0  # a lookup that is still out ends with the DHT

logger = logging.getLogger(__name__)

PING_S = 4.0  # a busy server answers well within this, and a frozen one still shows within 10 s
_TIMED_EVERY_S = 20.0  # a server's distance takes a connection and several pings
_TIMING_S = 1.0  # for them all: a server that freezes meanwhile must still show soon
MAX_PINGS = 128  # in flight; only silent servers hold a thread for long


class Monitor:
    """Looks once when made, which raises SwarmError if no peer answers. Once started, it keeps looking.

    Lookups go on through the servers while `entry_points` are down, so those are tried by themselves.
    """

    def __init__(self, dht: DHT, entry_points: Sequence[str] = ()) -> None:
        self._directory = Directory.of(dht)
        self._last: Listing = self._directory.pools()
        # The listing to show, when it was read, and why it is old.
        self._found: tuple[Listing, float, str] = (self._last, time.monotonic(), "")
        self._entry_points: dict[str, bool] = {}
        greetings = [partial(self._greet, peer) for peer in parse_peers(entry_points)]
        self._history, self._prober = History(), Prober(dht)
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[step], name="experts-monitor", daemon=True)
            for step in (self._look_up, self._refresh, *greetings)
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
                age_s = time.monotonic() - self._shown_from
                self.snapshot = dataclasses.replace(self.snapshot, error=repr(error), age_s=age_s)

    def _look_up(self) -> None:
        try:
            listing = self._directory.pools()
        except SwarmError as error:
            self._found, self._last = (*self._found[:2], str(error)), {}
        else:
            self._found, self._last = (union(self._last, listing), time.monotonic(), ""), listing

    def _greet(self, peer: Peer) -> None:
        try:
            self._entry_points[peer.address] = bool(answering([peer]))
        except SwarmError:
            self._entry_points[peer.address] = False

    def _refresh(self, wait_s: float = QUICK_S) -> None:
        listing, read_at, error = self._found
        began = time.monotonic()
        faults = self._prober.probe(self._history.servers() | servers_of(listing), wait_s)
        snapshot = self._history.update(
            listing, faults, time.monotonic(), error, self._prober.distances_s, began - read_at
        )
        self.snapshot = dataclasses.replace(snapshot, entry_points=self._entry_points.copy())
        self._shown_from = read_at


class Prober:
    """Pings servers, since a record outlives its server and proves nothing of the path.

    For one thread. A silent server delays no other's verdict.
    """

    def __init__(self, dht: DHT) -> None:
        self._dht = dht
        self._threads = ThreadPoolExecutor(MAX_PINGS, "experts-probe")
        self._pings: dict[str, Future[tuple[str, float | None]]] = {}
        self._links: dict[str, Link] = {}  # held so that their connections stay open
        self._faults: dict[str, str] = {}
        self.distances_s: dict[str, float] = {}
        self._timed_at: dict[str, float] = {}

    def probe(self, servers: Mapping[str, ReplicaRecord], wait_s: float) -> dict[str, str]:
        """By server id, what its last ping found wrong, or "". One whose first is still out is left out."""
        self._collect()
        for server_id in self._links.keys() - servers.keys():
            del self._links[server_id]
            for known in (self._faults, self.distances_s, self._timed_at):
                known.pop(server_id, None)
            if ping := self._pings.pop(server_id, None):
                ping.cancel()
        for server_id in servers.keys() - self._pings.keys():
            record = servers[server_id]
            link = self._links[server_id] = reach(self._dht, server_id, record.address, record.p2p)
            if timed := time.monotonic() >= self._timed_at.get(server_id, -math.inf) + _TIMED_EVERY_S:
                self._timed_at[server_id] = time.monotonic()
            self._pings[server_id] = self._threads.submit(_look_at, link, timed)
        wait(self._pings.values(), wait_s)
        self._collect()
        return dict(self._faults)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._links.clear()

    def _collect(self) -> None:
        for server_id in [server_id for server_id, ping in self._pings.items() if ping.done()]:
            self._faults[server_id], distance_s = self._pings.pop(server_id).result()
            if distance_s is not None:
                self.distances_s[server_id] = distance_s


def _look_at(link: Link, timed: bool) -> tuple[str, float | None]:
    """What is wrong with it, and its distance if that is wanted."""
    if (fault := _ping(link)) or not timed:
        return fault, None
    return "", min(distances_s(link, time.monotonic() + _TIMING_S), default=None)


def _ping(link: Link) -> str:
    deadline = time.monotonic() + PING_S
    try:
        header = link.request(Op.PING, {}, (), deadline).header
        if hung_s := optional(header, "hung_s", float):
            return Hang(f"its device has not finished work that was due {hung_s:,.0f} s ago")
        if optional(header, "closing", bool):
            return Leaving("it is shutting down")
    except Refusal:
        pass  # it is there, and busy
    except ExpertsError as error:
        return f"no answer in {PING_S:g} s" if time.monotonic() >= deadline else str(error) or repr(error)
    return ""

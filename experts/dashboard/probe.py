"""Asks servers whether they can be called: a record outlives its server, and proves nothing of the path."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

from experts.errors import ExpertsError, Refusal
from experts.swarm.dial import reach
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire.frames import Op
from experts.wire.link import Link

PING_S = 4.0  # a busy server answers well within this, and a frozen one still shows within 10 s
MAX_PINGS = 128  # in flight; only silent servers hold a thread for long


class Prober:
    """For one thread. A silent server delays no other's verdict."""

    def __init__(self, dht: DHT) -> None:
        self._dht = dht
        self._threads = ThreadPoolExecutor(MAX_PINGS, "experts-probe")
        self._pings: dict[str, Future[str]] = {}
        self._links: dict[str, Link] = {}  # held so that their connections stay open
        self._faults: dict[str, str] = {}

    def probe(self, servers: Mapping[str, ReplicaRecord], wait_s: float) -> dict[str, str]:
        """By server id, why its last ping failed, or "". A server whose first is still out is left out."""
        self._collect()
        for server_id in self._links.keys() - servers.keys():
            del self._links[server_id]
            self._faults.pop(server_id, None)
            if ping := self._pings.pop(server_id, None):
                ping.cancel()
        for server_id in servers.keys() - self._pings.keys():
            record = servers[server_id]
            link = self._links[server_id] = reach(self._dht, server_id, record.address, record.p2p)
            self._pings[server_id] = self._threads.submit(_ping, link)
        wait(self._pings.values(), wait_s)
        self._collect()
        return dict(self._faults)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._links.clear()

    def _collect(self) -> None:
        for server_id in [server_id for server_id, ping in self._pings.items() if ping.done()]:
            self._faults[server_id] = self._pings.pop(server_id).result()


def _ping(link: Link) -> str:
    deadline = time.monotonic() + PING_S
    try:
        link.request(Op.PING, {}, (), deadline)
    except Refusal:
        pass  # it is there, and busy
    except ExpertsError as error:
        return f"no answer in {PING_S:g} s" if time.monotonic() >= deadline else str(error) or repr(error)
    return ""

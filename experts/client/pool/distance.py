"""Pings the servers among which a client can choose, so that a distant one costs no call to discover."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from balancer.calls.choose import Balancer
from balancer.calls.measure import Device
from experts.errors import SwarmError
from experts.swarm.dial import reach
from experts.swarm.dial.ping import distances_s
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.link import Link
from experts.wire.tcp import SILENCE_S

_POOL_SIZES = range(2, 33)  # one replica leaves no choice, and a larger pool is only ever sampled
_AT_ONCE = 64  # servers, each with a thread
_PERIOD_S = 20.0  # without a reply or a ping, before the next ping
_UNANSWERED_S = 1.0  # how far a server counts until its first answer: farther than any on Earth
_WAIT_S = (0.1, 0.5)  # for newcomers' answers, and while no server at all has answered


class Distances:
    """For the directory's thread, before it passes a pool's records on."""

    def __init__(self, dht: DHT, directory: Directory) -> None:
        self._dht, self._directory = dht, directory
        self._devices: dict[str, Device] = {}  # kept, as other pools may not have got their records yet

    def measure(self, records: Sequence[ReplicaRecord], balancer: Balancer, lock: threading.Lock) -> None:
        """Waits briefly for servers that are new. One pool pings for all, so that they wait only once."""
        if len(records) not in _POOL_SIZES:
            return
        now = time.monotonic()

        def is_due(record: ReplicaRecord) -> bool:
            device = balancer.device(record.id)
            return (
                record.protocol == frames.VERSION and now - max(device.pinged_at, device.heard_at) > _PERIOD_S
            )

        with lock:
            if not any(map(is_due, records)):
                return
        listed = self._directory.listed()
        sizes, new = Counter(record.uid for record in listed), dict[threading.Thread, Device]()
        servers = {one.id: one for one in (*records, *listed) if sizes[one.uid] in _POOL_SIZES}
        with lock:
            self._devices = {key: balancer.device(key) for key in servers}
            due = [(one, self._devices[one.id]) for one in servers.values() if is_due(one)][:_AT_ONCE]
        with suppress(RuntimeError, SwarmError):  # the interpreter or the DHT is shutting down
            for record, device in due:
                link = reach(self._dht, record.id, record.address, record.p2p)
                thread = threading.Thread(
                    target=_ping, args=(link, device, lock), name="experts-ping", daemon=True
                )
                with lock:
                    if max(device.pinged_at, device.heard_at) == -math.inf:
                        new[thread] = device
                        device.observe_distance(_UNANSWERED_S)
                    device.pinged_at = now
                thread.start()
        waited_s, step_s = 0.0, _WAIT_S[0] / 10
        for thread in new:
            while thread.is_alive() and waited_s < self._patience_s():
                began = time.monotonic()
                thread.join(step_s)
                waited_s += min(step_s, time.monotonic() - began)  # a stall here holds up the pings too

    def _patience_s(self) -> float:
        return _WAIT_S[all(device.distance_s == _UNANSWERED_S for device in self._devices.values())]


def _ping(link: Link, device: Device, lock: threading.Lock) -> None:
    began, distance_s = time.monotonic(), None
    for distance_s in distances_s(link, began + SILENCE_S):
        with lock:
            device.observe_distance(distance_s)
    if distance_s is None and time.monotonic() - began < _UNANSWERED_S:
        with lock:  # it refused: that costs a call as little to find out, and it may be back by then
            device.observe_distance(0.0)

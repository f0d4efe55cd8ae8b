"""Carries the coordinator's orders to real servers: one request to each, all at once."""

import time
from collections.abc import Mapping
from typing import Any

from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, send, together
from experts.client.pool.pool import Booking, Pool
from experts.client.pool.replica import Replica
from experts.client.training.membership import Key, Published
from experts.limits import CEILING_S
from experts.wire import orders as bodies
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import Version

_PAUSE_S = 0.1  # between looks for a replica that is not there yet


class Transport:
    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self._pools = pools

    def replicas(self, uid: str) -> dict[str, Published]:
        return {key: _published(replica) for key, replica in self._pools[uid].membership.published.items()}

    def ask(
        self, op: Op, common: Header, orders: Mapping[Key, Header], timeout_s: float = CEILING_S
    ) -> dict[Key, dict[str, Any]]:
        by_server: dict[str, dict[Key, Replica]] = {}
        for uid, key in orders:
            if replica := self._pools[uid].membership.published.get(key):
                by_server.setdefault(key, {})[uid, key] = replica
        attempts = []
        for replicas in by_server.values():
            parts = [replica.part for replica in replicas.values()]
            header, tensors = bodies.write_request(parts, common, [orders[key] for key in replicas])

            def read(
                booking: Booking, reply: Frame, keys: tuple[Key, ...] = tuple(replicas)
            ) -> dict[Key, Any]:
                return dict(zip(keys, bodies.read_reply(reply, len(keys)), strict=True))

            booking = Booking([], [next(iter(replicas.values()))])  # a commit is no load to balance
            attempts.append(Attempt(booking, op, header, tensors, timeout_s, read))
        run(together([send(attempt, Timeouts()) for attempt in attempts]))
        return {key: answer for one in attempts if not one.failure for key, answer in one.value.items()}

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        for directory in {pool.membership.directory for pool in self._pools.values()}:
            directory.hurry()
        time.sleep(_PAUSE_S)


def _published(replica: Replica) -> Published:
    record = replica.record
    speeds = [speed for speed in (record.capacity, record.backward_capacity) if speed]
    rate = 1 / sum(1 / speed for speed in speeds) if speeds else 0.0
    return Published(record.address, Version(*record.version), rate, not replica.link.down)

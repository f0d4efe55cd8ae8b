"""Carries the coordinator's orders to real servers: one request to each, all at once."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, Steps, run, send, together
from experts.client.pool.pool import Booking, Pool
from experts.client.pool.replica import Replica
from experts.client.training.membership import Key, Published
from experts.errors import NoReplicaError, few
from experts.limits import CEILING_S
from experts.swarm.records import LEFT_OUT
from experts.wire import orders as bodies
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import stuck
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_PAUSE_S = 0.1  # between looks for a replica that is not there yet
_SLOWER = 3.0  # times as long as the quickest server took, before another is given up on


class Transport:
    """`hung_s` is how long it waits for a hung server that it cannot do without."""

    def __init__(self, pools: Mapping[str, Pool], hung_s: float) -> None:
        self._pools, self._hung_s = pools, hung_s

    def replicas(self, uid: str) -> dict[str, Published]:
        return {key: _published(replica) for key, replica in self._pools[uid].membership.published.items()}

    def servers(self, uid: str, suspects: bool = True) -> list[str]:
        return [
            key
            for key, one in self._pools[uid].membership.published.items()
            if not one.link.down and (suspects or not (key in stuck or one.record.state == LEFT_OUT))
        ]

    def ask(
        self, op: Op, common: Header, orders: Mapping[Key, Header], timeout_s: float = CEILING_S
    ) -> dict[Key, dict[str, Any]]:
        by_server: dict[str, dict[Key, Replica]] = {}
        for uid, key in orders:
            if replica := self._pools[uid].membership.published.get(key):
                by_server.setdefault(key, {})[uid, key] = replica
        attempts = {}
        for server, replicas in by_server.items():
            parts = [replica.part for replica in replicas.values()]
            header, tensors = bodies.write_request(parts, common, [orders[key] for key in replicas])

            def read(
                booking: Booking, reply: Frame, keys: tuple[Key, ...] = tuple(replicas)
            ) -> dict[Key, Any]:
                return dict(zip(keys, bodies.read_reply(reply, len(keys)), strict=True))

            booking = Booking([], [next(iter(replicas.values()))])  # a commit is no load to balance
            attempts[server] = Attempt(booking, op, header, tensors, timeout_s, read)
        sending = [send(attempt, Timeouts()) for attempt in attempts.values()]
        run(together([self._leave_stalled(op, attempts, by_server), *sending]))
        return {key: got for one in attempts.values() if not one.failure for key, got in one.value.items()}

    def report_not_finite(self, server: str, uids: Collection[str]) -> None:
        found = [self._pools[uid].membership.published.get(server) for uid in uids]
        if replica := next(filter(None, found), None):
            replica.link.report_not_finite(uids)

    def now(self) -> float:
        return time.monotonic()

    def pause(self) -> None:
        for directory in {pool.membership.directory for pool in self._pools.values()}:
            directory.hurry()
        time.sleep(_PAUSE_S)

    def _leave_stalled(
        self, op: Op, attempts: Mapping[str, Attempt[Any]], asked: Mapping[str, Collection[Key]]
    ) -> Steps[None]:
        """Gives up on a frozen or hung server once others have answered for all of its pools."""
        began, leave_at = time.monotonic(), 0.0
        while waiting := {server: one for server, one in attempts.items() if not one.done}:
            answered = _answered(attempts.values())
            # What slows them all is not one's fault. In a REDUCE the others have waited for it already.
            if answered and not leave_at and op is not Op.REDUCE:
                leave_at = began + _SLOWER * (time.monotonic() - began)
            for server, attempt in waiting.items() if time.monotonic() >= leave_at else ():
                attempt.poll(0.0)  # its heartbeat may have come while another's reply was being read
                if not (exchange := attempt.pending) or not exchange.stalled(len(self._pools)):
                    continue
                uids = {uid for uid, _ in asked[server]}
                needed = uids - answered
                if op is Op.STATUS:  # members are not asked
                    needed = {uid for uid in needed if not self._has_member_outside(uid, asked)}
                if not needed:
                    attempt.replica.link.mark_stuck()
                    attempt.overtake("it is frozen or hung")
                    logger.info("going on without server %s, which is frozen or hung", server)
                elif exchange.stuck_s > self._hung_s:
                    raise NoReplicaError(
                        f"server {server} has been hung for over the timeout of {self._hung_s:g} s, "
                        f"and no other replica can commit {few(sorted(needed))}"
                    )
            yield []

    def _has_member_outside(self, uid: str, servers: Collection[str]) -> bool:
        members = self._pools[uid].membership.members
        return any(not (key in servers or key in stuck or one.link.down) for key, one in members.items())


def _answered(attempts: Iterable[Attempt[Any]]) -> set[str]:
    return {uid for one in attempts if one.done and not one.failure for uid, _ in one.value}


def _published(replica: Replica) -> Published:
    record = replica.record
    speeds = [speed for speed in (record.capacity, record.backward_capacity) if speed]
    rate = 1 / sum(1 / speed for speed in speeds) if speeds else 0.0
    return Published(record.address, Version(*record.version), rate, not replica.link.down)

"""Lets servers that start together choose their blocks one after another, before any has loaded them.

Each says in the DHT that it is choosing, waits for those with a lower id, and then says what it took.
"""

import contextlib
import threading
import time
from collections.abc import Callable

import msgpack

from experts.errors import SwarmError
from experts.swarm.node import lookup
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records.announce import PUBLISH_TIMEOUT_S, REFRESH_S, TICK_S, TTL_S
from experts.swarm.upstream import DHT

_SPREAD_S = 1.0  # by then, whoever began before us can be seen
_LOOK_S = 0.1
_TURN_S = 120.0  # for all those ahead together; one that died is waited for only until its claim expires


class SpanClaim:
    """It is renewed for as long as the DHT runs. Raises SwarmError."""

    def __init__(
        self, dht: DHT, chain: str, server_id: str, choose: Callable[[dict[str, range]], range]
    ) -> None:
        """`choose` is given what the other servers of the `chain` have taken, by their ids."""
        self._channel, self._id = DhtChannel.of(dht), server_id
        self._key = bytes(msgpack.packb(["experts", self._channel.namespace, "claims", chain]))
        self._value, self._expires = b"", 0.0
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._publish()
        self._thread = threading.Thread(target=self._renew, name="experts-claim", daemon=True)
        self._thread.start()
        self._channel.stop_on_close(self)
        try:
            self.span = choose(self._await_turn())
            self._value = f"{self.span.start}:{self.span.stop}".encode()
            self._publish()
        except BaseException:
            self.stop_thread()
            raise

    def stop_thread(self) -> None:
        self._stopped.set()
        self._thread.join(REFRESH_S)

    def _await_turn(self) -> dict[str, range]:
        time.sleep(_SPREAD_S)
        deadline = time.monotonic() + _TURN_S
        while True:
            channel = self._channel
            found = channel.call(lookup.read, PUBLISH_TIMEOUT_S, keys=[self._key], secret=channel.secret)
            claims = {
                key: one.value for key, one in found.get(self._key, {}).items() if one.expires > time.time()
            }
            if not (ahead := [key for key, value in claims.items() if not value and key < self._id]):
                return {key: span for key, value in claims.items() if (span := _read(value))}
            if time.monotonic() > deadline:
                raise SwarmError(f"server {min(ahead)} has not chosen its blocks within {_TURN_S:g} s")
            time.sleep(_LOOK_S)

    def _publish(self) -> None:
        with self._lock:
            self._expires = max(time.time() + TTL_S, self._expires + TICK_S)
            write = lookup.Write(self._key, self._id, self._value, self._expires)
        self._channel.call(lookup.write, PUBLISH_TIMEOUT_S, writes=[write], secret=self._channel.secret)

    def _renew(self) -> None:
        while not self._stopped.wait(REFRESH_S) and not self._channel.ended:
            with contextlib.suppress(SwarmError):
                self._publish()


def _read(value: bytes) -> range | None:
    start, _, stop = value.partition(b":")
    return range(int(start), int(stop)) if start.isdigit() and stop.isdigit() and len(value) < 20 else None

"""Publishing a server's replicas, keeping them fresh, and withdrawing them."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from experts.errors import SwarmError
from experts.swarm.node import lookup
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records import ReplicaRecord, layout, prefix_of
from experts.swarm.upstream import DHT

REFRESH_S = 2.0  # five refreshes to a lifetime, so a few may be lost
TTL_S = 10.0  # how long a killed server stays listed; well above the 3 s by which clocks may differ
PUBLISH_TIMEOUT_S = 8.0  # a search and a store that each wait out one of hivemind's 3 s timeouts
WITHDRAW_TIMEOUT_S = 2.0  # leaving must be quick, and the records expire anyway
NUDGE_GAP_S = 0.1  # a burst of changes costs ten rounds a second at most
REUSE_S = 0.0009  # for each record, unless nudged: making and reading thousands then takes a few percent
TICK_S = 0.001  # a store wins only with a later expiry

logger = logging.getLogger(__name__)


class Announcer:
    """Keeps what `records()` returns published. A replica that it stops returning is withdrawn."""

    def __init__(self, dht: DHT, records: Callable[[], Sequence[ReplicaRecord]]) -> None:
        self._channel = DhtChannel.of(dht)
        self._records = records
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        self._stopped = threading.Event()
        self._lock = threading.Lock()  # orders rounds by expiry; never held across I/O
        self._listed: dict[tuple[str, str], float] = {}  # the last expiry, by prefix and server id
        self._expires = 0.0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Publish once, then refresh in the background. Raises SwarmError if the first round fails."""
        if self._thread is not None or self._stopped.is_set():
            return
        self._publish(_encode(self._records()), PUBLISH_TIMEOUT_S)
        thread = threading.Thread(target=self._refresh, name="experts-announcer", daemon=True)
        thread.start()
        self._thread = thread
        self._channel.stop_on_close(self)

    def nudge(self) -> None:
        """Publish soon. Never blocks."""
        if self._wake.empty():
            self._wake.put(None)

    def close(self) -> None:
        """Withdraw every record. Never raises: what cannot be withdrawn in time is left to expire."""
        if self._channel.forked:
            return
        self._stopped.set()
        self.nudge()
        with contextlib.suppress(SwarmError):
            self._publish({}, WITHDRAW_TIMEOUT_S)
        self._listed = {}
        self.stop_thread()

    def stop_thread(self) -> None:
        self._stopped.set()
        self.nudge()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(WITHDRAW_TIMEOUT_S)

    def _refresh(self) -> None:
        failing, began = False, time.monotonic()
        values, reuse_until = dict[tuple[str, str], bytes](), 0.0
        while not self._stopped.wait(NUDGE_GAP_S):
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(0.0, began + REFRESH_S - time.monotonic()))
                reuse_until = 0.0
            if self._stopped.is_set() or self._channel.ended:
                break
            began = time.monotonic()
            try:
                if began >= reuse_until:
                    records = self._records()
                    values, reuse_until = _encode(records), began + REUSE_S * len(records)
                self._publish(values, PUBLISH_TIMEOUT_S)
                failing = False
            except Exception as error:  # one bad round must not unlist a server for good
                if not failing and not self._stopped.is_set():
                    logger.warning("could not announce, and will keep trying: %s", error)
                failing = True
        if not self._stopped.is_set():
            logger.warning("the DHT has ended, so new clients will not find this server")

    def _publish(self, groups: Mapping[tuple[str, str], bytes], timeout_s: float) -> None:
        with self._lock:
            if groups and self._stopped.is_set():
                return  # this round lost a race with close(), and would outlive the tombstones
            now = time.time()
            expires = self._expires = max(now + TTL_S, self._expires + TICK_S)
            # Tombstones are repeated for as long as some node may hold the record that they bury.
            self._listed = {slot: until for slot, until in self._listed.items() if until > now}
            self._listed.update(dict.fromkeys(groups, expires))
            slots = list(self._listed)
        namespace = self._channel.namespace
        writes = [
            lookup.Write(
                layout.prefix_key(namespace, prefix),
                server_id,
                groups.get((prefix, server_id)) or layout.encode(()),
                expires,
            )
            for prefix, server_id in slots
        ]
        # Another server may have a later entry in the index, so a refusal there is no failure.
        index = [
            lookup.Write(layout.index_key(namespace), prefix, b"", expires)
            for prefix in {prefix for prefix, _ in groups}
        ]
        if writes:
            taken = self._channel.call(
                lookup.write, timeout_s, writes=writes + index, secret=self._channel.secret
            )
            for (prefix, _), item in zip(slots, writes, strict=True):
                if (item.key, item.subkey) not in taken:
                    raise SwarmError(
                        f"no DHT node took the records of {prefix}*: check that the peers are up"
                    )


def _encode(records: Sequence[ReplicaRecord]) -> dict[tuple[str, str], bytes]:
    """By prefix and server id."""
    groups: dict[tuple[str, str], list[ReplicaRecord]] = {}
    for record in records:
        groups.setdefault((prefix_of(record.uid), record.id), []).append(record)
    return {slot: layout.encode(own) for slot, own in groups.items()}

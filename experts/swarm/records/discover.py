"""Keeping pools fresh in the background, so that no call waits on the DHT."""

import contextlib
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from experts.errors import SwarmError, UsageError
from experts.swarm.node import lookup
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records import ReplicaRecord, layout, prefix_of
from experts.swarm.upstream import DHT

FIRST_LOOKUP_S = 5.0  # what a first answer is given: above hivemind's 3 s for a silent node
MAX_PERIOD_S = 2.0  # servers refresh this often, and a newcomer must be seen within seconds
MIN_GAP_S = 0.2  # hurried or not, five lookups a second at most
COALESCE_S = 0.02  # the watches of one model are made in a burst, and share a lookup
LOOKUP_TIMEOUT_S = lookup.WALK_TIMEOUT_S + 1.0  # the walk's own limit, and the trip through the pipe
LISTING_PATIENCE_S = 1.0  # a listing gets no second look, so it waits longer for a slow node
STOP_TIMEOUT_S = 2.0  # only a slow callback can hold the thread this long
MAX_WARNINGS = 1024  # servers remembered as warned about: the largest pool that we test

logger = logging.getLogger(__name__)

_directories: "weakref.WeakKeyDictionary[DHT, Directory]" = weakref.WeakKeyDictionary()


class Watch:
    """A subscription to one pool. It ends when it is closed or dropped."""

    def __init__(
        self,
        uid: str,
        on_change: Callable[[list[ReplicaRecord]], None],
        period_s: float,
        wake: Callable[[], None],
    ) -> None:
        self.uid = uid
        self.period_s = period_s
        self._on_change: Callable[[list[ReplicaRecord]], None] | None = on_change
        self._delivered: list[ReplicaRecord] | None = None
        self._wake = weakref.finalize(self, wake)

    @property
    def closed(self) -> bool:
        return self._on_change is None

    def close(self) -> None:
        """Takes no lock and does not wait, so a callback that has already begun may still be running."""
        self._on_change = None
        self._wake()

    def _deliver(self, records: list[ReplicaRecord]) -> None:
        on_change = self._on_change
        if on_change is not None and records != self._delivered:
            self._delivered = records
            try:
                on_change(list(records))
            except Exception:  # the other watches share this thread
                logger.exception("the watcher of %s failed", self.uid)


@dataclass(frozen=True)
class _Listing:
    """What one server said about one prefix. A tombstone has no records, and keeps older copies out."""

    entry: lookup.StoredValue
    records: list[ReplicaRecord]


class Directory:
    """What one DHT knows about pools. In a forked child, watching and hurrying do nothing."""

    def __init__(self, channel: DhtChannel) -> None:
        self._channel = channel
        self._lock = threading.Lock()  # guards the next two; finalizers never take it
        self._watches: list[weakref.ref[Watch]] = []
        self._thread: threading.Thread | None = None
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a finalizer
        self._hurried = False
        self._unserved = False  # some watch is waiting for its first lookup
        self._known: dict[str, dict[str, _Listing]] = {}  # by watched prefix, then by server id
        self._warned: set[str] = set()
        self.complaint = ""  # about the last record that was ignored
        channel.stop_on_close(self)

    @staticmethod
    def of(dht: DHT) -> "Directory":
        """The directory that all users of `dht` share."""
        channel = DhtChannel.of(dht)
        return _directories.get(dht) or _directories.setdefault(dht, Directory(channel))

    def watch(self, uid: str, on_change: Callable[[list[ReplicaRecord]], None], period_s: float) -> Watch:
        """Follow the pool of `uid` for as long as the result is kept. Does not block.

        `on_change` gets the whole pool, ordered by server id, on the directory's thread: after the first
        lookup, even an empty or failed one, and then on every change. While lookups fail nothing changes.
        """
        if not period_s > 0:
            raise UsageError(f"the period between lookups must be above 0 seconds, not {period_s}")
        watch = Watch(uid, on_change, period_s, self._rouse)
        if self._channel.forked:
            return watch
        with self._lock:
            self._watches.append(weakref.ref(watch))
            self._unserved = True
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="experts-directory", daemon=True)
                thread.start()
                self._thread = thread
        self._rouse()
        return watch

    def hurry(self) -> None:
        """Look again now, or as soon as the rate limit allows. Never blocks."""
        if not self._hurried:
            self._hurried = True
            self._rouse()

    def pools(self, timeout_s: float = FIRST_LOOKUP_S) -> dict[str, list[ReplicaRecord]]:
        """Every pool in the namespace that has a replica, by uid. Raises SwarmError if no peer answers."""
        deadline = time.monotonic() + timeout_s
        patience_s = min(LISTING_PATIENCE_S, timeout_s / 4)

        def read(keys: list[bytes]) -> dict[bytes, dict[str, lookup.StoredValue]]:
            while (left_s := deadline - time.monotonic()) > 0:
                try:
                    found = self._channel.call(
                        lookup.read, left_s, keys=keys, secret=self._channel.secret, patience_s=patience_s
                    )
                except SwarmError:
                    if time.monotonic() < deadline:
                        raise
                    break
                if len(found) == len(keys):
                    return found
                time.sleep(min(MIN_GAP_S, left_s))
            raise SwarmError(f"no peer answered in {timeout_s:g} s: check that the swarm is running")

        index_key = layout.index_key(self._channel.namespace)
        keys = self._keys(read([index_key])[index_key])
        pools: dict[str, list[ReplicaRecord]] = {}
        for key, entries in read(list(keys)).items():
            pools.update(_by_uid(self._merge(keys[key], {}, entries)))
        return {uid: pools[uid] for uid in sorted(pools, key=lambda uid: (prefix_of(uid), len(uid), uid))}

    def listed(self) -> list[ReplicaRecord]:
        """What the last lookup found under every watched prefix."""
        return [record for own in self._known.values() for one in own.values() for record in one.records]

    def p2p_of(self, server_id: str) -> tuple[str, ...]:
        """The libp2p addresses of a server that has a replica in a watched pool."""
        listings = (own.get(server_id) for own in self._known.values())
        return next((one.records[0].p2p for one in listings if one and one.records), ())

    def stop_thread(self) -> None:
        """Wait for the thread to notice that the DHT has ended."""
        self._rouse()
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join(STOP_TIMEOUT_S)

    def _rouse(self) -> None:
        if not self._channel.forked and self._wake.empty():
            self._wake.put(None)

    def _run(self) -> None:
        began = -math.inf
        while (period_s := self._period_or_exit()) is not None:
            gap_s = 0.0 if self._unserved else MIN_GAP_S if self._hurried else max(period_s, MIN_GAP_S)
            if (wait_s := began + gap_s - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=wait_s)
                continue
            if self._unserved:
                time.sleep(COALESCE_S)
            began = time.monotonic()
            self._look()

    def _period_or_exit(self) -> float | None:
        """The shortest period asked for, or None once the thread has nothing left to do."""
        watches: list[Watch] = []  # outlives the lock: dropping a watch may run its owner's finalizer
        with self._lock:
            watches += _alive(self._watches)
            if len(watches) < len(self._watches):
                self._watches = [weakref.ref(watch) for watch in watches]
            if watches and (self._unserved or not self._channel.ended):
                return min(MAX_PERIOD_S, *(watch.period_s for watch in watches))
            self._thread = None
            if not watches:
                self._known = {}
            return None

    def _look(self) -> None:
        with self._lock:
            self._hurried = self._unserved = False
            refs = list(self._watches)
        keys = self._keys({prefix_of(watch.uid) for watch in _alive(refs)})
        try:
            found = self._channel.call(
                lookup.read, LOOKUP_TIMEOUT_S, keys=list(keys), secret=self._channel.secret
            )
        except SwarmError as error:
            logger.debug("lookup failed: %s", error)
            found = {}
        known = {prefix: self._known.get(prefix, {}) for prefix in keys.values()}
        for key, entries in found.items():
            known[keys[key]] = self._merge(keys[key], known[keys[key]], entries)
        self._known = known
        pools = {uid: pool for listings in known.values() for uid, pool in _by_uid(listings).items()}
        for watch in _alive(refs):
            watch._deliver(pools.get(watch.uid, []))
            del watch  # a logged traceback keeps this frame

    def _keys(self, prefixes: Iterable[str]) -> dict[bytes, str]:
        return {layout.prefix_key(self._channel.namespace, prefix): prefix for prefix in prefixes}

    def _merge(
        self, prefix: str, known: dict[str, _Listing], entries: dict[str, lookup.StoredValue]
    ) -> dict[str, _Listing]:
        """Each server's latest word that has not expired, whether or not this lookup found it."""
        merged = dict(known)
        for server_id, entry in entries.items():
            old = known.get(server_id)
            if old is not None and entry.expires <= old.entry.expires:
                continue
            if old is not None and entry.value == old.entry.value:
                records = old.records
            else:
                records, fault = layout.decode(entry.value, prefix, server_id)
                if fault is not None:
                    self._warn_once(server_id, prefix, fault)
            merged[server_id] = _Listing(entry, records)
        now = time.time()
        return {server_id: listing for server_id, listing in merged.items() if listing.entry.expires > now}

    def _warn_once(self, server_id: str, prefix: str, fault: str) -> None:
        self.complaint = f"ignoring a record of {prefix!r:.60} from server {server_id!r:.60}: {fault}"
        if server_id not in self._warned:
            if len(self._warned) >= MAX_WARNINGS:
                self._warned.clear()
            self._warned.add(server_id)
            logger.warning("%s", self.complaint)


def _alive(refs: Iterable[weakref.ref[Watch]]) -> Iterator[Watch]:
    return (watch for ref in refs if (watch := ref()) is not None and not watch.closed)


def _by_uid(listings: dict[str, _Listing]) -> dict[str, list[ReplicaRecord]]:
    pools: dict[str, list[ReplicaRecord]] = {}
    for server_id in sorted(listings):
        for record in listings[server_id].records:
            pools.setdefault(record.uid, []).append(record)
    return pools

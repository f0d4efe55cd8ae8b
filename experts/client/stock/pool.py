"""A pool that takes stock hivemind servers in beside ours."""

import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Container
from typing import cast

from balancer.calls.choose import Balancer
from balancer.calls.measure import Work
from experts.client.pool.membership import Membership
from experts.client.pool.pool import Pool, Reservation
from experts.client.pool.replica import Replica
from experts.client.stock.link import StockLink
from experts.client.stock.scout import Scout
from experts.errors import UsageError
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire.link import Link

TRIALS = 3  # calls that time a newcomer, which publishes no capacity: each corrects a guess 15-fold or more

# Protocol 0 gives it no vote on the pool's identity. Like an async replica, it steps on every backward.
_STOCK = ReplicaRecord("", "", ("", 0), identity="", protocol=0, started=0.0, train="async")


class _MixedMembership(Membership):
    """Our own replicas, if there are any, decide the pool's identity and training mode."""

    def __init__(self, dht: DHT, uid: str, period_s: float, balancer: Balancer, lock: threading.Lock) -> None:
        if DhtChannel.of(dht).secret:
            raise UsageError(
                "hivemind servers cannot prove a swarm secret: use hivemind_servers=True only without one"
            )
        self._ours: list[ReplicaRecord] = []
        self.stock: dict[str, StockLink] = {}
        self._trials: Counter[str] = Counter()
        self._scouted = self._exact = False
        super().__init__(dht, uid, period_s, balancer, lock)
        self._scout = Scout(DhtChannel.of(dht), uid, period_s, self._on_stock)

    def close(self) -> None:
        super().close()
        self._scout.stop_thread()

    def awaits_first_lookup(self) -> bool:
        scouting = not self._scouted and time.monotonic() < self._first_lookup_by
        return super().awaits_first_lookup() or (scouting and not self.alive)

    def _on_records(self, records: list[ReplicaRecord]) -> None:
        with self._lock:
            if records and not self._ours:
                self.description = {}  # it may be a stock server's
            self._ours, self.looked_up = records, True
            self._exact |= any(record.train == "sync" for record in records)
            self._merge()

    def _on_stock(self, links: list[StockLink]) -> None:
        with self._lock:
            self.stock = {f"{link.listing.uid}@{link.listing.peer[-8:]}": link for link in links}
            self._trials = Counter({key: self._trials[key] for key in self.stock})
            self._scouted = True
            self._merge()

    def _merge(self) -> None:
        if self.closed:
            return
        # Until ours have been looked up, the pool may yet turn out to be `sync`.
        stock = self.stock if self.looked_up else {}
        theirs = [dataclasses.replace(_STOCK, uid=link.listing.uid, id=key) for key, link in stock.items()]
        self._records = [*theirs, *self._ours]  # the last one admitted sets the mode
        if self.identity is None:  # calls on stock servers must not settle that there is none
            self.identity = self._most_common_identity()
        self._admit()
        for link in stock.values():
            link.has_peers = any(key not in stock for key in self.members)
        self._changed.notify_all()

    def _objection(self, record: ReplicaRecord) -> str | None:
        if record.id not in self.stock:
            return super()._objection(record)
        return "it is a hivemind server, and would drift from the sync replicas" if self._exact else None

    def _link_to(self, record: ReplicaRecord) -> Link:
        link = self.stock.get(record.id)
        return cast(Link, link) if link else super()._link_to(record)  # it has what a pool and a call use

    def reset(self, balancer: Balancer, lock: threading.Lock) -> None:
        for link in self.stock.values():
            link.reset()
        super().reset(balancer, lock)

    def trial(self, avoid: Container[str]) -> Replica | None:
        """An idle stock replica that has yet to be timed."""
        with self._lock:
            for key, link in self.stock.items():
                idle = not (
                    link.down or link.clock.in_flight or self._balancer.resting(key, time.monotonic())
                )
                if self._trials[key] < TRIALS and idle and key in self.members and key not in avoid:
                    self._trials[key] += 1
                    return self.members[key]
            return None


class MixedPool(Pool):
    _membership_class = _MixedMembership
    membership: _MixedMembership

    def pick(self, work: Work, avoid: Container[str] = ()) -> Reservation | None:
        membership = self.membership
        if work.rows:
            newcomer = membership.trial(avoid)
            return self.reserve(newcomer, work) if newcomer else super().pick(work, avoid)
        # Ours describe themselves more fully, and take empty batches.
        others = {key for key in membership.members if key in membership.stock or key in avoid}
        return super().pick(work, others) or super().pick(work, avoid)

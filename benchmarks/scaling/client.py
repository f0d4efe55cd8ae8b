"""A client's pools, fed with records whose servers do not exist. Nothing is dialled."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from statistics import fmean

from balancer.calls.measure import Report, Work
from experts.client.call.retry import Timeouts
from experts.client.pool.pool import Booking, Pool
from experts.pipeline.routes import RouteFinder
from experts.swarm.node.dht import start_node
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire import link
from scaling.records import sample_record
from scaling.timing import Row, cpu_s, sweep

REPLICAS = (100, 1000, 10_000)
BLOCKS = 8  # of the chain; every server has them all
HOPS = (3, 30, 300)
SPAN, SPARES = 2, 4  # blocks of a hop, and servers that have them
WORK = Work(8, 2**15)


class _TimedLock:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock, self.holds_s = lock, list[float]()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._began_s = time.thread_time()

    def __exit__(self, *error: object) -> None:
        self.holds_s.append(time.thread_time() - self._began_s)
        self._lock.release()


def measure() -> Iterator[Row]:
    dht = start_node()
    try:
        yield sweep("choosing a hop of a chain", "hops", HOPS, lambda hops: _hop_s(dht, hops))
        costs = [_costs_s(dht, replicas) for replicas in REPLICAS]
    finally:
        dht.shutdown()
    for work in costs[0]:
        yield Row(work, "replicas", REPLICAS, [own[work] for own in costs])


def _open_pools(stack: ExitStack, dht: DHT, blocks: list[list[ReplicaRecord]]) -> list[Pool]:
    pools = [stack.enter_context(closing(Pool(dht, f"ffn.{at}", 30.0, 2.5))) for at in range(len(blocks))]
    for pool, records in zip(pools, blocks, strict=True):
        pool.membership.await_alive()  # the DHT's first answer, an empty one, must come first
        pool.membership._on_records([replace(record, uid=pool.uid) for record in records])
    return pools


def _hop_s(dht: DHT, hops: int) -> float:
    spans = [[sample_record(dht, hop * SPARES + at) for at in range(SPARES)] for hop in range(hops)]
    with ExitStack() as stack:
        pools = _open_pools(stack, dht, [records for records in spans for _ in range(SPAN)])

        def cross() -> None:
            search, block = RouteFinder(pools, Timeouts()), 0
            while block < len(pools):
                block = search.next_span(block, len(pools), WORK).stop

        return cpu_s(cross) / hops


def _update_s(pool: Pool, records: list[ReplicaRecord], changing: int) -> tuple[float, float]:
    """For each replica, when so many publish a new load each time: in all, and under the lock."""
    news = cycle([records, [replace(one, load=0.5) for one in records[:changing]] + records[changing:]])
    lock, pool.membership._lock = pool.membership._lock, (timed := _TimedLock(pool.membership._lock))
    total_s = cpu_s(lambda: pool.membership._on_records(next(news)))
    pool.membership._lock = lock
    return total_s / len(records), fmean(timed.holds_s[1:]) / len(records)


def _costs_s(dht: DHT, replicas: int) -> dict[str, float]:
    records = [sample_record(dht, at) for at in range(replicas)]
    with ExitStack() as stack:
        pools = _open_pools(stack, dht, [records] * BLOCKS)
        pool, search = pools[0], RouteFinder(pools, Timeouts())

        def pick() -> None:
            reservation = pool.pick(WORK)
            assert reservation and reservation.replica.capacity
            booking = Booking([reservation])
            booking.report = Report(0.0, WORK.rows / reservation.replica.capacity, 0.0)
            booking.release(None)

        costs = {
            "booking a call": cpu_s(pick),
            "a block of a route": cpu_s(lambda: search.route(0, BLOCKS, WORK)) / BLOCKS,
        }
        total_s, held_s = _update_s(pool, records, replicas)
        return costs | {
            "a changed record in a pool's update": total_s,
            "a changed record, under the lock": held_s,
            "an unchanged record, under the lock": _update_s(pool, records, 1)[1],
            "a link's periodic upkeep": cpu_s(link._registry._tend) / replicas,
        }

"""A client's pools, fed with records whose servers do not exist. Nothing is dialled."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from balancer.values import Report, Work
from experts.client.failover import Patience
from experts.client.pool import Pool
from experts.pipeline.routes import RouteSearch
from experts.swarm.dht import start_node
from experts.swarm.upstream import DHT
from experts.wire import link
from scaling.records import sample_record
from scaling.timing import Row, cpu_s

REPLICAS = (100, 1000, 10_000)
BLOCKS = 8  # of the chain; every server has them all
WORK = Work(8, 2**15)


def measure() -> Iterator[Row]:
    dht = start_node()
    try:
        costs = [_costs_s(dht, replicas) for replicas in REPLICAS]
    finally:
        dht.shutdown()
    for work in costs[0]:
        yield Row(work, "replicas", REPLICAS, [own[work] for own in costs])


def _costs_s(dht: DHT, replicas: int) -> dict[str, float]:
    records = [sample_record(dht, at) for at in range(replicas)]
    with ExitStack() as stack:
        pools = [stack.enter_context(closing(Pool(dht, f"ffn.{at}", 30.0, 2.5))) for at in range(BLOCKS)]
        for pool in pools:
            pool.await_alive()  # the DHT's first answer, that there are none, must come before ours
            pool._on_records([replace(record, uid=pool.uid) for record in records])
        pool, search = pools[0], RouteSearch(pools, Patience())

        def pick() -> None:
            lease = pool.pick(WORK)
            assert lease and lease.replica.capacity
            lease.report = Report(0.0, WORK.rows / lease.replica.capacity, 0.0)
            lease.end(None)

        return {
            "booking a call": cpu_s(pick),
            "a block of a route": cpu_s(lambda: search.route(0, BLOCKS, WORK)) / BLOCKS,
            "a replica in a pool's update": cpu_s(lambda: pool._on_records(records)) / replicas,
            "a link in the tender's round": cpu_s(link._registry._tend) / replicas,
        }

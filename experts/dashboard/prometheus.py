"""A snapshot as Prometheus reads it: targets to scrape, and the swarm's own metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from experts.dashboard.snapshot import GONE, HUNG, UNLISTED, Snapshot, usable
from experts.hosts import with_port
from experts.metrics import Labels, gauge
from experts.swarm.records import LEFT_OUT

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def targets(snapshot: Snapshot) -> list[dict[str, object]]:
    """One group for each listed server that has a metrics port and an address."""
    # A restarted server is listed beside its predecessor for a while. The newer wins, or rows count twice.
    by_target = {
        with_port(record.address[0], record.metrics_port): record
        for record in sorted(snapshot.listed.values(), key=lambda record: (record.started, record.id))
        if record.address[0] and 0 < record.metrics_port < 65536
    }
    return [
        {"targets": [target], "labels": {"server": record.id, "host": record.hostname}}
        for target, record in by_target.items()
    ]


def metrics(snapshot: Snapshot) -> bytes:
    return generate_latest(_Swarm(snapshot))


class _Swarm(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._pools = snapshot, snapshot.pools

    def collect(self) -> Iterator[Metric]:
        replicas = {f"{prefix}{i}": 0 for prefix, size in self._snapshot.sizes.items() for i in range(size)}
        replicas.update((uid, usable(pool)) for uid, pool in self._pools.items())
        statuses = [one for pool in self._pools.values() for one in pool if one.state != GONE]
        records = [one.record for one in statuses if one.measured]
        capacity = {(r.uid, r.id): r.capacity for r in records if r.capacity is not None}
        demand, loads = {(r.uid, r.id): r.demand for r in records}, {r.id: r.load for r in records}
        yield gauge("experts_swarm_replicas", "Replicas of one identity that serve.", replicas, "expert")
        hung = {one.record.id: one.state == HUNG for one in statuses}
        left_out = {(one.record.uid, one.record.id): one.state == LEFT_OUT for one in statuses}
        yield gauge("experts_swarm_hung", "Whether the server's device hangs.", hung, "server")
        unlisted = {one.record.id: one.state == UNLISTED for one in statuses}
        yield gauge("experts_swarm_unlisted", "Whether it answers, but is not listed.", unlisted, "server")
        yield gauge(
            "experts_swarm_left_out", "Whether it is out for giving NaN or inf.", left_out, "expert", "server"
        )
        yield gauge(
            "experts_swarm_capacity_rows_per_second",
            "Forward rows per busy second.",
            capacity,
            "expert",
            "server",
        )
        yield gauge(
            "experts_swarm_demand_rows_per_second", "Forward rows lately served.", demand, "expert", "server"
        )
        yield gauge(
            "experts_swarm_load_ratio", "The share of recent time that the device was busy.", loads, "server"
        )
        memory = {r.id: r.memory_bytes for r in records if r.memory_bytes}
        used = {r.id: r.memory_used_bytes for r in records if r.memory_used_bytes is not None}
        yield gauge("experts_swarm_memory_bytes", "The memory of the server's device.", memory, "server")
        yield gauge("experts_swarm_memory_used_bytes", "What the server uses of it.", used, "server")
        entry_points: Mapping[Labels, float] = dict(self._snapshot.entry_points.items())
        yield gauge("experts_swarm_entry_point_up", "Whether it answers.", entry_points, "address")

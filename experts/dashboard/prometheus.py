"""A snapshot as Prometheus reads it: targets to scrape, and the swarm's own metrics."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from experts.dashboard.memory import GONE, SERVING, Snapshot
from experts.hosts import with_port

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
        self._pools = snapshot.pools

    def collect(self) -> Iterator[GaugeMetricFamily]:
        replicas = _gauge("replicas", "Replicas that serve, and answer the dashboard.", "expert")
        capacity = _gauge("capacity_rows_per_second", "Forward rows per busy second.", "expert", "server")
        demand = _gauge("demand_rows_per_second", "Forward rows lately served.", "expert", "server")
        load = _gauge("load_ratio", "The share of recent time that the device was busy.", "server")
        loads = {}
        for uid, pool in self._pools.items():
            replicas.add_metric([uid], sum(sighting.state == SERVING for sighting in pool))
            for record in (sighting.record for sighting in pool if sighting.state != GONE):
                if record.capacity is not None:
                    capacity.add_metric([uid, record.id], record.capacity)
                demand.add_metric([uid, record.id], record.demand)
                loads[record.id] = record.load
        for server_id, ratio in loads.items():
            load.add_metric([server_id], ratio)
        yield from (replicas, capacity, demand, load)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"experts_swarm_{name}", meaning, labels=labels)

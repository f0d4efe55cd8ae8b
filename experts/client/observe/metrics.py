"""The Prometheus metrics of every client in this process."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from experts.client.pool.pool import Pool, open_pools
from experts.errors import UsageError
from experts.http import HttpServer
from experts.metrics import DRAIN_S, counter, gauge, histogram, metrics_app
from experts.wire.tcp import close_on_fork

_STATES = ("serving", "resting", "unreachable")


class MetricsCollector(Collector):
    """The `experts_client_*` metrics, for a registry of your own: `REGISTRY.register(MetricsCollector())`.

    They cover all of this process's open clients, whether made before it or after.
    """

    def collect(self) -> Iterator[Metric]:
        pools = open_pools()
        yield from _of_experts(pools)
        yield from _of_replicas(pools)


class MetricsServer(HttpServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, "port")
        close_on_fork(self._sock)  # or a DHT or a DataLoader's worker would keep the port


def serve_metrics(port: int, host: str = "127.0.0.1") -> MetricsServer:
    """Serves this process's client metrics from a thread, to anyone who can reach `host`. 0 picks a port.

    The result has `.url` and `.close()`, is a context manager, and may be forgotten. Raises ExpertsError if
    the port is taken.
    """
    if type(port) is not int or not 0 <= port <= 65535:
        raise UsageError(f"port should be a number from 0 to 65535, not {port!r}")
    server = MetricsServer(host, port)
    server.start(metrics_app(MetricsCollector()), DRAIN_S)
    return server


def _of_experts(pools: list[Pool]) -> Iterator[Metric]:
    tallies = {pool.uid: pool.tally for pool in pools}
    for name, about in [
        ("retries", "Attempts that met a setback, after which another was sought."),
        ("failovers", "Retries that followed a replica's fault."),
        ("ejections", "Times that a working replica failed and was rested."),
        ("unserved", "Searches for a replica that gave up."),
    ]:
        values = {uid: getattr(tally, name) for uid, tally in tallies.items()}
        yield counter(f"experts_client_{name}", about, values, "expert")
    states: dict[tuple[str, str], str] = {}
    for pool in pools:
        for stats in pool.stats():  # where two clients of one expert disagree, the worse news counts
            key = (pool.uid, stats.id)
            states[key] = max(stats.state, states.get(key, stats.state), key=_STATES.index)
    found = Counter((uid, state) for (uid, _), state in states.items())
    replicas = {(uid, state): found[uid, state] for uid in tallies for state in _STATES}
    yield gauge("experts_client_replicas", "Replicas that this client knows.", replicas, "expert", "state")


def _of_replicas(pools: list[Pool]) -> Iterator[Metric]:
    rows, servers = {}, {}
    for pool in pools:
        for server, replica in pool.membership.published.items():
            tally = replica.tally
            rows[pool.uid, server, "forward"] = tally.forward_rows
            rows[pool.uid, server, "backward"] = tally.backward_rows
            servers[server] = tally.server
    yield counter("experts_client_rows", "Rows served.", rows, "expert", "server", "op")
    requests = {(server, *key): n for server, one in servers.items() for key, n in one.requests().items()}
    yield counter("experts_client_requests", "Requests that ended.", requests, "server", "op", "outcome")
    nbytes = {(server, way): n for server, one in servers.items() for way, n in one.nbytes().items()}
    yield counter("experts_client_tensor_bytes", "Tensor bytes moved.", nbytes, "server", "direction")
    seconds = {(server, op): own for server, one in servers.items() for op, own in one.served.items()}
    yield histogram("experts_client_request_seconds", "From a request to its reply.", seconds, "server", "op")

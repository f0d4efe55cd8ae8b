"""A server's Prometheus metrics. Only a server with a metrics port imports this."""

from collections.abc import Iterator

import torch
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from experts.http import HttpServer
from experts.metrics import DRAIN_S, counter, gauge, histogram, metrics_app
from experts.server.compute.device import memory_bytes
from experts.server.compute.memory import used_bytes
from experts.server.net.connection import ServerContext
from experts.wire.tcp import close_on_fork


class MetricsPort(HttpServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, "--metrics-port")
        close_on_fork(self._sock)

    def show(self, server: ServerContext, device: torch.device) -> None:
        self.start(metrics_app(_Collector(server, device)), DRAIN_S)


class _Collector(Collector):
    """Never waits for the device, so a server that is stuck in a kernel can still be seen."""

    def __init__(self, server: ServerContext, device: torch.device) -> None:
        self._server, self._device = server, device

    def collect(self) -> Iterator[Metric]:
        rows, capacity, serving, left_out, steps = {}, {}, {}, {}, {}
        hosted, hung_s = self._server.hosted, self._server.worker.hung_s()
        for uid, replica in dict(hosted.replicas).items():
            rows[uid, "forward"], rows[uid, "backward"] = replica.rows, replica.backward_rows
            for op, meter in [("forward", replica.speed.forward), ("backward", replica.speed.backward)]:
                if rows_per_s := meter.rows_per_s:
                    capacity[uid, op] = rows_per_s
            serving[uid] = not (hosted.closing or hung_s) and hosted.standing(replica)[0] == "serving"
            left_out[uid] = bool(hosted.left_out.why(uid))
            if replica.training:
                steps[uid] = replica.training.version.step
        yield counter("experts_server_rows", "Rows computed.", rows, "expert", "op")
        yield gauge(
            "experts_server_capacity_rows_per_second", "Rows per busy second.", capacity, "expert", "op"
        )
        yield gauge("experts_server_serving", "Whether the replica takes new calls.", serving, "expert")
        yield gauge("experts_server_left_out", "Whether it is out for giving NaN or inf.", left_out, "expert")
        yield gauge("experts_server_step", "The optimizer step of a trained replica.", steps, "expert")

        server, traffic = self._server, self._server.traffic
        yield counter("experts_server_requests", "Requests that ended.", traffic.requests(), "op", "outcome")
        yield counter("experts_server_tensor_bytes", "Tensor bytes moved.", traffic.nbytes(), "direction")
        yield histogram(
            "experts_server_request_seconds", "From a request's header to its reply.", traffic.served, "op"
        )
        yield histogram("experts_server_queue_seconds", "Waiting for the device.", server.queue_s, "op")
        yield histogram("experts_server_compute_seconds", "On the device.", server.compute_s, "op")
        yield gauge("experts_server_connections", "Open connections of clients.", len(server.clients))

        worker, room = self._server.worker, self._server.room
        yield counter("experts_server_busy_seconds", "Time that the device has computed.", worker.busy_s())
        yield gauge(
            "experts_server_backlog_seconds", "Predicted time of unfinished work.", worker.backlog_s()
        )
        yield gauge("experts_server_hung_seconds", "For how long a hung device is overdue.", hung_s)
        yield gauge("experts_server_queue_requests", "Requests taken and not yet answered.", room.calls)
        yield gauge("experts_server_queue_budget_requests", "--max-queue.", room.max_calls)

        yield gauge("experts_server_memory_bytes", "The device's memory.", memory_bytes(self._device))
        if (used := used_bytes(self._device)) is not None:
            yield gauge("experts_server_memory_used_bytes", "What this server uses of it.", used)

        graphs, sessions = self._server.graphs, self._server.sessions
        yield gauge("experts_server_graphs", "Graphs held for a backward.", len(graphs))
        yield gauge("experts_server_graph_bytes", "Memory of held graphs.", graphs.nbytes)
        yield gauge("experts_server_graph_budget_bytes", "--graph-bytes.", graphs.budget_bytes)
        yield counter("experts_server_graph_evictions", "Graphs that found no room.", graphs.evicted)
        yield gauge("experts_server_sessions", "Open sessions.", len(sessions))
        yield gauge("experts_server_cache_bytes", "Caches that are in use.", sessions.needed_bytes())
        yield gauge("experts_server_cache_budget_bytes", "--cache-bytes.", sessions.budget_bytes)

"""A server's books, without sockets or a device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from experts.server.compute.graphs import Graph, HeldGraphs
from experts.server.compute.sessions import Sessions
from experts.server.net.connection import Clients
from experts.server.schedule.queue import FairQueue
from scaling.timing import Row, cpu_s, sweep

CLIENTS = (40, 400, 4000)  # a server takes 4,096 connections


@dataclass(eq=False)
class _Call:
    client: str
    queued_at: float
    batch_key: str | None
    cost_s: float = 0.011
    extra_s: float = 0.01  # so a batch has six


def measure() -> Iterator[Row]:
    yield sweep("a turn in the queue", "waiting clients", CLIENTS, lambda n: _turn_s(n, None))
    yield sweep("a batch from the queue", "waiting clients", CLIENTS, lambda n: _turn_s(n, "alike"))
    yield sweep("a client that comes and goes", "clients with a graph", CLIENTS, _visit_s)


def _turn_s(clients: int, batch_key: str | None) -> float:
    queue = FairQueue()
    clock = count()
    for client in range(clients):
        queue.push(_Call(str(client), next(clock), batch_key))

    def turn() -> None:
        for call in queue.pop():
            queue.push(_Call(call.client, next(clock), batch_key))

    return cpu_s(turn)


def _visit_s(clients: int) -> float:
    connected = Clients(graphs := HeldGraphs(2**30), Sessions(0))

    def come(client: str) -> object:
        connected.add(connection := object(), client)
        graphs.hold((client, 1), Graph([], [], [], 1, (), (), 1, [], connection))
        return connection

    def visit() -> None:
        connected.remove(come("visitor"))
        assert "visitor" not in connected

    for client in range(clients):
        come(str(client))
    return cpu_s(visit)

"""BalancedRemoteExpert over libp2p. Its server announces an address at which nothing listens."""

import select
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import experts
from contenders.processes import server_process
from contenders.workload import Client, ModuleClient, Scale
from experts import allocator
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import start_node
from experts.swarm.upstream import DHT


class Daemons(NamedTuple):
    near: DHT
    far_address: str
    far_socket: str


_running: list[Daemons] = []


def serve() -> None:
    dht = start_node(announce="127.0.0.2", open_to_all=True)
    with Server(dht, lambda: ({"scale.0": Scale()}, ""), ServerOptions(device="cpu", threads=1)) as server:
        print(dht.nearby_address, DhtChannel.of(dht).daemon_socket(), flush=True)
        while not select.select([0], [], [], 0.05)[0]:  # until its stdin closes
            server.check()


@contextmanager
def daemons() -> Iterator[Daemons]:
    """The raw echo goes through the same two: one pair of p2pds can be a tenth faster than the next."""
    if _running:
        yield _running[0]
        return
    with server_process(
        "balanced-experts-libp2p", **allocator.environment()
    ) as line:  # as `experts serve` has it
        address, far_socket = line.split()
        _running.append(Daemons(experts.connect(address), address, far_socket))
        try:
            yield _running[0]
        finally:
            _running.pop().near.shutdown()


@contextmanager
def connect() -> Iterator[Client]:
    with daemons() as both, experts.BalancedRemoteExpert(dht=both.near, uid_prefix="scale.") as expert:
        yield ModuleClient(expert)

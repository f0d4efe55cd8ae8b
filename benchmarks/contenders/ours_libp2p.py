"""BalancedRemoteExpert over libp2p. Its server announces an address at which nothing listens."""

import select
from collections.abc import Iterator
from contextlib import contextmanager

import experts
from contenders.processes import server_process
from contenders.workload import Client, ModuleClient, Scale
from experts.server import heap
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.dht import start_node


def serve() -> None:
    dht = start_node(announce="127.0.0.2", open_to_all=True)
    with Server(dht, lambda: ({"scale.0": Scale()}, ""), ServerOptions(device="cpu", threads=1)) as server:
        print(dht.nearby_address, flush=True)
        while not select.select([0], [], [], 0.05)[0]:  # until its stdin closes
            server.check()


@contextmanager
def connect() -> Iterator[Client]:
    with (
        server_process("balanced-experts-libp2p", **heap.environment()) as address,  # as `experts serve` does
        experts.BalancedRemoteExpert(dht=experts.connect(address), uid_prefix="scale.") as expert,
    ):
        yield ModuleClient(expert)

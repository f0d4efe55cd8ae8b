"""BalancedRemoteExpert over libp2p. Its server announces an address at which nothing listens."""

from collections.abc import Iterator
from contextlib import contextmanager

import experts
from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import Client, ModuleClient, Scale
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.dht import start_node


def serve() -> None:
    dht = start_node(announce="127.0.0.2", open_to_all=True)
    with Server(dht, lambda: ({"scale.0": Scale()}, ""), ServerOptions(device="cpu", threads=1)):
        print(dht.nearby_address, flush=True)
        wait_until_dismissed()


@contextmanager
def connect() -> Iterator[Client]:
    with (
        server_process("balanced-experts-libp2p") as address,
        experts.BalancedRemoteExpert(dht=experts.connect(address), uid_prefix="scale.") as expert,
    ):
        yield ModuleClient(expert)

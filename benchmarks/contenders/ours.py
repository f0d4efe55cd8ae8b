"""BalancedRemoteExpert with its defaults, over a pool of one replica."""

from collections.abc import Iterator
from contextlib import contextmanager

from contenders.workload import Client, ModuleClient, Scale
from experts import BalancedRemoteExpert, local_swarm


@contextmanager
def connect() -> Iterator[Client]:
    with (
        local_swarm({"scale.0": Scale()}, replicas=1, threads=1) as swarm,
        BalancedRemoteExpert(dht=swarm.dht, uid_prefix="scale.") as expert,
    ):
        yield ModuleClient(expert)

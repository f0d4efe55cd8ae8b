"""Call PyTorch layers that live on other machines as if they were local."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from experts.errors import ExpertsError, NonFiniteGradientError, NoReplicaError, RemoteExpertError

if TYPE_CHECKING:
    from experts.client.expert import BalancedRemoteExpert
    from experts.client.load_balancer import LoadBalancer
    from experts.client.optimizer import RemoteOptimizer
    from experts.local.swarm import local_swarm
    from experts.moe.layer import RemoteMoE
    from experts.swarm.dht import connect

__all__ = [
    "BalancedRemoteExpert",
    "ExpertsError",
    "LoadBalancer",
    "NoReplicaError",
    "NonFiniteGradientError",
    "RemoteExpertError",
    "RemoteMoE",
    "RemoteOptimizer",
    "connect",
    "local_swarm",
]

# Loaded on first use: importing torch takes seconds, and `experts --help` does not need it.
_HOMES = {
    "BalancedRemoteExpert": "experts.client.expert",
    "LoadBalancer": "experts.client.load_balancer",
    "RemoteMoE": "experts.moe.layer",
    "RemoteOptimizer": "experts.client.optimizer",
    "connect": "experts.swarm.dht",
    "local_swarm": "experts.local.swarm",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'experts' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__

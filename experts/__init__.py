"""Call PyTorch layers that live on other machines as if they were local."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from experts.errors import ExpertsError as ExpertsError
from experts.errors import NonFiniteGradientError as NonFiniteGradientError
from experts.errors import NoReplicaError as NoReplicaError
from experts.errors import RemoteExpertError as RemoteExpertError
from experts.errors import TrainerConflict as TrainerConflict

if TYPE_CHECKING:
    from experts.client.expert import BalancedRemoteExpert as BalancedRemoteExpert
    from experts.client.load_balancer import LoadBalancer as LoadBalancer
    from experts.client.observe.metrics import MetricsCollector as MetricsCollector
    from experts.client.observe.metrics import serve_metrics as serve_metrics
    from experts.client.observe.profile import profile as profile
    from experts.client.optimizer import RemoteOptimizer as RemoteOptimizer
    from experts.local.swarm import local_swarm as local_swarm
    from experts.models.auto import RemoteModelForCausalLM as RemoteModelForCausalLM
    from experts.models.mixtures.offload import offload_experts as offload_experts
    from experts.moe.layer import RemoteMoE as RemoteMoE
    from experts.pipeline.sequential import RemoteSequential as RemoteSequential
    from experts.swarm.node.dht import connect as connect

# Loaded on first use: importing torch takes seconds, and `experts --help` does not need it.
_HOMES = {
    "BalancedRemoteExpert": "experts.client.expert",
    "LoadBalancer": "experts.client.load_balancer",
    "MetricsCollector": "experts.client.observe.metrics",
    "serve_metrics": "experts.client.observe.metrics",
    "profile": "experts.client.observe.profile",
    "RemoteMoE": "experts.moe.layer",
    "RemoteModelForCausalLM": "experts.models.auto",
    "offload_experts": "experts.models.mixtures.offload",
    "RemoteOptimizer": "experts.client.optimizer",
    "RemoteSequential": "experts.pipeline.sequential",
    "connect": "experts.swarm.node.dht",
    "local_swarm": "experts.local.swarm",
}

if not TYPE_CHECKING:
    __all__ = [
        "ExpertsError",
        "NoReplicaError",
        "NonFiniteGradientError",
        "RemoteExpertError",
        "TrainerConflict",
    ]
    # Without the two names that need transformers, so that `import *` works without it.
    __all__ += [name for name, home in _HOMES.items() if not home.startswith("experts.models.")]

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'experts' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *_HOMES})

"""The experts of a checkpoint, as modules for a server to host."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers.activations import ACT2FN

from experts.errors import ExpertsError, UsageError
from experts.models.checkpoint import Checkpoint
from experts.models.families import default_moe_prefix, layer_prefix, moe_family
from experts.models.fingerprint import stored_digests
from experts.server.hosting.loading import OnDemand
from experts.server.parallel.plan import Cut, ShardPlan


class GatedExpert(nn.Module):
    """One slice of transformers' stacked experts, under the same parameter names."""

    def __init__(self, gate_up: torch.Tensor, down: torch.Tensor, activation: str) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Parameter(gate_up), nn.Parameter(down)
        self.act_fn = ACT2FN[activation]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = nn.functional.linear(x.to(self.down_proj.dtype), self.gate_up_proj).chunk(2, -1)
        return nn.functional.linear(self.act_fn(gate) * up, self.down_proj)

    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        return ShardPlan({"gate_up_proj": Cut(0, fused=2), "down_proj": Cut(1)}, enter=[""], leave=[""])

    def example_inputs(self, rows: int) -> tuple[torch.Tensor]:
        return (torch.randn(rows, len(self.down_proj), dtype=self.down_proj.dtype),)


class CheckpointExperts(OnDemand):
    """The experts with these `indices` in every MoE layer, by name. Each is read when it is asked for."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        indices: Sequence[int] | None,
        dtype: str = "auto",
        prefix: str | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._family, self._dtype = moe_family(checkpoint.config), checkpoint.dtype(dtype)
        layers = range(checkpoint.config.num_hidden_layers)
        routers = {
            layer: checkpoint.read(key, torch.float32)
            for layer in layers
            if (key := self._key(layer, self._family.router)) in checkpoint
        }
        if not routers:
            raise ExpertsError(
                f"the model {checkpoint.name} has no tensor like {self._key(0, self._family.router)}"
            )
        count = len(next(iter(routers.values())))
        if indices and max(indices) >= count:
            raise UsageError(
                f"--experts asks for expert {max(indices)}, but each layer has {count}, from 0 to {count - 1}"
            )
        self.prefix = prefix or default_moe_prefix(checkpoint.config, routers.values())
        self._places = {
            f"{layer_prefix(self.prefix, layer)}{expert}": (layer, expert)
            for layer in routers
            for expert in indices or range(count)
        }
        self.origin = checkpoint.origin(self._dtype)
        super().__init__(self._places, self._read)

    def _read(self, uid: str) -> nn.Module:
        layer, expert = self._places[uid]

        def read(name: str) -> torch.Tensor:
            key = self._key(layer, name.format(expert=expert))
            return self._checkpoint.read(key, None, None if "{expert}" in name else expert)

        parts = [read(name) for name in self._family.gate_up]
        gate_up, down = parts[0] if len(parts) == 1 else torch.cat(parts), read(self._family.down)
        module = GatedExpert(
            gate_up.to(self._dtype), down.to(self._dtype), self._checkpoint.config.hidden_act
        )
        digests = stored_digests([gate_up, down], type(module.act_fn).__name__)
        vars(module)["origin"] = self.origin._replace(digests=digests)
        return module

    def _key(self, layer: int, name: str) -> str:
        return f"model.layers.{layer}.{self._family.block}.{name}.weight"

"""The soak's experts, as `--module` makes them. In float64, so that a wrong number stands out."""

import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from experts.kv_cache import Step

DIM = 64
ORDERS = "SOAK_ORDERS"  # the variable that names a folder, whose files tell processes how to fail


def ordered(what: str) -> bool:
    return Path(os.environ[ORDERS], f"{what} {os.getpid()}").exists()


def obey(stage: str, tensor: Tensor) -> Tensor:
    while ordered(f"hang {stage}"):
        time.sleep(0.05)
    return tensor * torch.nan if ordered(f"NaN {stage}") else tensor


def fallible(y: Tensor) -> Tensor:
    if y.requires_grad:
        y.register_hook(lambda grad: obey("backward", grad))
    return obey("forward", y)


class Ffn(nn.Sequential):
    def __init__(self, dropout: float) -> None:
        super().__init__(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * DIM, DIM))

    def forward(self, x: Tensor) -> Tensor:
        return fallible(super().forward(x))

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, DIM, dtype=torch.float64),)


class Block(nn.Module):
    """Mixes each token with the mean of those before it, so that a wrong cache gives a wrong number."""

    token_bytes = DIM * 8

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(DIM, DIM)

    def forward(self, x: Tensor) -> Tensor:
        return fallible(x + self.linear(x + x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]).tanh())

    def forward_cached(self, x: Tensor, step: Step) -> Tensor:
        sums, slots = step.extend(id(self), x).cumsum(1), step.slots.clamp(min=0)[..., None]
        return fallible(x + self.linear(x + sums.take_along_dim(slots, 1) / (slots + 1)).tanh())

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, 1, DIM, dtype=torch.float64),)


def make(name: str) -> nn.Module:
    return (Block() if name.startswith("block.") else Ffn(0.1 if name == "ffn.0" else 0.0)).double()

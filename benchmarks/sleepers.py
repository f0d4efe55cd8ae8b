"""An expert and a block that sleep for each token, and so take no processor."""

import time

import torch
from torch import nn

from experts.kv_cache import Step

DIM = 64


class Expert(nn.Module):
    identity_ignores = ("token_s",)

    def __init__(self, token_s: float) -> None:
        super().__init__()
        self.token_s = token_s

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(x.shape[:-1].numel() * self.token_s)
        return x + 1

    def example_inputs(self, rows: int) -> tuple[torch.Tensor]:
        return (torch.randn(rows, DIM),)


class Block(Expert):
    token_bytes = 4

    def forward_cached(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        return self.forward(x)

    def example_inputs(self, rows: int) -> tuple[torch.Tensor]:
        return (torch.randn(rows, 1, DIM),)

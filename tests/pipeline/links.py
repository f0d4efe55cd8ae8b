"""Small blocks for chains, and their local twin."""

import os
import time

import torch
from torch import nn

from tests.helpers import eventually

DIM = 8


class Link(nn.Module):
    """Mixes each token with the mean of those before it, so that a wrong cache gives a wrong number."""

    token_bytes = DIM * 8
    identity_ignores = ("pause_s", "dies_on")

    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(DIM, DIM).double(), nn.Dropout(dropout)
        self.pause_s = 0.0  # for each token
        self.dies_on = None  # the number of tokens in a step that kills its server

    def forward(self, x, shift=None):
        counts = torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        return self._finish(x if shift is None else x + shift, x.cumsum(1) / counts)

    def forward_cached(self, x, step):
        if x.shape[1] == self.dies_on:
            os.kill(os.getpid(), 9)
        sums, slots = step.extend(id(self), x).cumsum(1), step.slots.clamp(min=0)[..., None]
        return self._finish(x, sums.take_along_dim(slots, 1) / (slots + 1))

    def example_inputs(self, rows):
        return (torch.randn(rows, 1, DIM).double(),)

    def _finish(self, x, mean):
        time.sleep(self.pause_s * x.shape[:2].numel())
        return x + self.dropout(self.linear(x + mean).tanh())


def links(count, **options):
    torch.manual_seed(0)
    return [Link(**options) for _ in range(count)]


def hosted(prefix, blocks, indices):
    return {f"{prefix}.{index}": blocks[index] for index in indices}


def locally(blocks, x, **shared):
    for block in blocks:
        x = block(x, **shared)
    return x


def await_servers(chain, servers):
    def seen():
        return {stats.id for block in chain.children() for stats in block.expert_balancer.stats()}

    eventually(lambda: seen() >= {server.id for server in servers})


def sample(rows, tokens, seed=0):
    return torch.randn(rows, tokens, DIM, generator=torch.Generator().manual_seed(seed)).double()

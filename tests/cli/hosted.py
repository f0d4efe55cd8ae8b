"""Factories for `--module`."""

import time
from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, dim, activation, offset):
        super().__init__()
        self.linear = nn.Linear(dim, dim)
        self.activation = getattr(torch, activation)
        self.offset = offset

    def forward(self, x, started_file=None):
        if started_file:
            Path(started_file).touch()
            time.sleep(1.0)
        return self.activation(self.linear(x)) + self.offset

    def example_inputs(self, rows):
        return (torch.ones(rows, self.linear.in_features),)


def make(name, index, dim=4, activation="relu"):
    print("making", name)  # must not come before the ready line
    return Block(dim, activation, offset=index + len(name))

"""Release 0.1.0 wrote scaled_0.1.0.safetensors for `Scaled(2.0)`. Its code must stay as it is."""

import torch
from torch import nn


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.ones(2)), scale

    def forward(self, x):
        return x * self.weight * self.scale

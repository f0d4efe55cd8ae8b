"""The expert that every contender serves, and what the timer needs of a client."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from contenders import WIDTH

MOE_EXPERTS, MOE_WIDTH = 16, 64


class Scale(nn.Module):
    """Next to no arithmetic. Frozen, so that every contender's backward does the same work."""

    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.w

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.ones(rows, WIDTH),)


def feed_forward() -> nn.Module:
    """The expert that is trained: 10.0M weights, the same in every process."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 4880), nn.GELU(), nn.Linear(4880, WIDTH))


def moe_expert() -> nn.Module:
    return nn.Sequential(nn.Linear(MOE_WIDTH, 256), nn.GELU(), nn.Linear(256, MOE_WIDTH))


class Client(Protocol):
    @property
    def reference(self) -> nn.Module:
        """The local module whose results this client must give."""

    def forward(self, x: Tensor) -> Tensor: ...

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and the input's gradient."""


class ModuleClient:
    """A client for anything that takes part in ordinary autograd."""

    def __init__(self, module: Callable[[Tensor], Tensor]) -> None:
        self.module = module
        self.reference = Scale()

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self.module(x)

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        y = self.module(x)
        (grad_x,) = torch.autograd.grad(y, x, grad_y)
        return y.detach(), grad_x

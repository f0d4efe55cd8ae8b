"""Makes one machine stand in for several of unequal speed."""

import time

import torch
from torch import Tensor, nn

from experts_cli.demo.model import DIM


class Paced(nn.Module):
    """Gives `module`'s numbers, at no more than `rows_per_s` forward and the same backward."""

    def __init__(self, module: nn.Module, rows_per_s: float) -> None:
        super().__init__()
        self.module = module
        self.rows_per_s = rows_per_s

    def forward(self, x: Tensor) -> Tensor:
        pace = _Pace(len(x) / self.rows_per_s)
        pace.start()
        x = x.view_as(x)  # so that the hook goes on our tensor, not the caller's
        y: Tensor = self.module(x)
        if x.requires_grad and y.requires_grad:
            y.register_hook(lambda _: pace.start())
            x.register_hook(lambda _: pace.finish())
        pace.finish()
        return y

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.zeros(rows, DIM, dtype=torch.float64),)


class _Pace:
    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._due = 0.0

    def start(self) -> None:
        self._due = time.monotonic() + self._duration_s

    def finish(self) -> None:
        time.sleep(max(0.0, self._due - time.monotonic()))

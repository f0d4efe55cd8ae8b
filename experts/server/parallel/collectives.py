"""The ranks' process group, and the two sums that make shards act as one module."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from experts.errors import RankLost, one_line
from experts.server.parallel.plan import ShardPlan

TIMEOUT_S = 120.0  # ranks do equal work, so one that is this late is frozen
AGREE_S = 10.0  # for all to meet an error that one has met: after the same sum, little work is left


def join(folder: str, rank: int, size: int, device: torch.device) -> None:
    """Call it once every rank has loaded, since it waits only `TIMEOUT_S` for the others."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # or they would listen on the host's address
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=TIMEOUT_S)
    _guarded(
        lambda: dist.init_process_group(
            backend, f"file://{folder}/ranks", timeout, world_size=size, rank=rank
        )
    )


def abort() -> None:
    """Ends the sums that wait for a lost rank. NCCL would wait for `TIMEOUT_S`."""
    group: Any = dist.group.WORLD
    with suppress(AttributeError, RuntimeError):  # an older torch has none, and the server ends anyway
        group.abort()


def broadcast(tensor: torch.Tensor) -> None:
    """Of a contiguous tensor, as bytes: the backends lack some dtypes."""
    if tensor.numel():
        _guarded(lambda: dist.broadcast(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), 0))


def connect(module: nn.Module, plan: ShardPlan) -> None:
    """Adds up the outputs of the layers that leave, and the input gradients of those that enter."""
    enter: Callable[[torch.Tensor], torch.Tensor] = _CopyToRanks.apply
    leave: Callable[[torch.Tensor], torch.Tensor] = _ReduceFromRanks.apply
    for name in plan.enter:
        module.get_submodule(name).register_forward_pre_hook(lambda _, args: (enter(args[0]), *args[1:]))
    for name in plan.leave:
        module.get_submodule(name).register_forward_hook(lambda _, args, output: leave(output))


class _CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _sum(grad)


class _ReduceFromRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor) -> torch.Tensor:
        return _sum(y)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _sum(own: torch.Tensor) -> torch.Tensor:
    total = own.clone(memory_format=torch.contiguous_format)
    if total.numel():
        _guarded(lambda: dist.all_reduce(total))
    return total


def _guarded(collective: Callable[[], object]) -> None:
    try:
        collective()
    except RuntimeError as error:
        raise RankLost(f"its ranks have lost each other: {one_line(error):.200}") from None

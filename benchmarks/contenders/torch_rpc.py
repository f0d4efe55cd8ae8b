"""torch.distributed.rpc on its default transports, with distributed autograd for backward."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import autograd as distributed_autograd
from torch.distributed import rpc

from contenders import START_TIMEOUT_S
from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import Client, Scale

RANKS = {"server": 0, "client": 1}
EXPERT = Scale()


def run_expert(x: Tensor) -> Tensor:
    return EXPERT.forward(x)


class StartFrom(torch.autograd.Function):
    """Distributed autograd starts only from scalars. This one hands `grad_y` to `y` with no arithmetic."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, grad_y: Tensor) -> Tensor:
        ctx.grad_y = grad_y
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.grad_y, None


class RpcClient:
    reference = EXPERT

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = rpc.rpc_sync("server", run_expert, (x,))
        return y

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        with distributed_autograd.context() as context_id:
            y = self.forward(x)
            root = StartFrom.apply(y, grad_y)  # type: ignore[no-untyped-call]
            distributed_autograd.backward(context_id, [root])  # type: ignore[attr-defined]
            return y.detach(), distributed_autograd.get_gradients(context_id)[x]  # type: ignore[attr-defined]


@contextmanager
def joined(name: str, directory: str, ranks: Mapping[str, int] = RANKS, tcp: bool = True) -> Iterator[None]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{directory}/rendezvous",
        rpc_timeout=START_TIMEOUT_S,
        _transports=["uv"] if tcp else None,
        _channels=["basic"] if tcp else None,
    )
    rpc.init_rpc(name, rank=ranks[name], world_size=len(ranks), rpc_backend_options=options)
    try:
        yield
    finally:
        rpc.shutdown(graceful=False)


def serve(directory: str, carrier: str) -> None:
    print("joining", flush=True)  # first, because joining waits for the client
    with joined("server", directory, tcp=carrier == "tcp"):
        wait_until_dismissed()


@contextmanager
def connect(carrier: str = "default") -> Iterator[Client]:
    with (
        tempfile.TemporaryDirectory() as directory,
        server_process("torch-rpc", directory, carrier),
        joined("client", directory, tcp=carrier == "tcp"),
    ):
        yield RpcClient()

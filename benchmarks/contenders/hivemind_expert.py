"""hivemind's RemoteExpert and Server, at their fastest: no compression, optimizer or wait for a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import hivemind
import torch
from hivemind.moe.server import ModuleBackend, Server, declare_experts, get_experts
from hivemind.utils import get_dht_time
from hivemind.utils.tensor_descr import BatchTensorDescriptor

from contenders import START_TIMEOUT_S, WIDTH
from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import MOE_EXPERTS, MOE_WIDTH, Client, ModuleClient, Scale, feed_forward, moe_expert

UID = "scale.0"
CONNECTION_HANDLERS = 4  # what Server's documentation recommends for one expert


@contextmanager
def loopback_dht(*peers: str) -> Iterator[hivemind.DHT]:
    dht = hivemind.DHT(
        initial_peers=list(peers),
        host_maddrs=["/ip4/127.0.0.1/tcp/0"],
        nat_port_map=False,
        start=True,
        await_ready=False,
    )
    try:
        dht.wait_until_ready(START_TIMEOUT_S)
        yield dht
    finally:
        if dht.is_alive():
            dht.shutdown()


def serve(lr: str | None = None, half: str | None = None, *peers: str) -> None:
    """With `lr` it trains the feed-forward expert, or with `half` every second expert of the MoE."""
    modules, width = {UID: feed_forward() if lr else Scale()}, WIDTH
    if half:
        modules, width = {f"moe.{i}": moe_expert() for i in range(int(half), MOE_EXPERTS, 2)}, MOE_WIDTH
    backends = {
        uid: ModuleBackend(
            uid,
            module,
            optimizer=torch.optim.AdamW(module.parameters(), float(lr)) if lr else None,
            args_schema=(BatchTensorDescriptor(width),),
            max_batch_size=2**31,
        )
        for uid, module in modules.items()
    }
    with loopback_dht(*peers) as dht:
        server = Server(dht, backends, CONNECTION_HANDLERS, device=torch.device("cpu"))
        # hivemind would fork its handlers while this thread runs, and a lock that it held would hang them.
        announce, server.dht_handler_thread.start = server.dht_handler_thread.start, lambda: None
        server.run_in_background(timeout=START_TIMEOUT_S)
        declare_experts(dht, list(backends), get_dht_time() + START_TIMEOUT_S)
        announce()
        try:
            print(dht.get_visible_maddrs()[0], flush=True)
            wait_until_dismissed()
        finally:
            server.shutdown()


@contextmanager
def remote_expert(*arguments: str) -> Iterator[torch.nn.Module]:
    with server_process("hivemind", *arguments) as address, loopback_dht(address) as dht:
        (expert,) = get_experts(dht, [UID], return_future=True).result(START_TIMEOUT_S)
        if expert is None:
            raise RuntimeError(f"hivemind's server is up, but {UID} is not in its DHT")
        yield expert


@contextmanager
def remote_moe(top_k: int, lr: float) -> Iterator[torch.nn.Module]:
    with (
        server_process("hivemind", str(lr), "0") as address,
        server_process("hivemind", str(lr), "1", address),
        loopback_dht(address) as dht,
    ):
        yield hivemind.RemoteMixtureOfExperts(
            in_features=MOE_WIDTH, grid_size=(MOE_EXPERTS,), dht=dht, uid_prefix="moe.", k_best=top_k
        )


@contextmanager
def connect() -> Iterator[Client]:
    with remote_expert() as expert:
        yield ModuleClient(expert)

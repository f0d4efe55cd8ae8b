"""hivemind's RemoteExpert and Server, at their fastest: no compression, optimizer or wait for a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import hivemind
import torch
from hivemind.moe.server import ModuleBackend, Server, get_experts
from hivemind.utils.tensor_descr import BatchTensorDescriptor

from contenders import START_TIMEOUT_S, WIDTH
from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import Client, ModuleClient, Scale, feed_forward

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


def serve(lr: str | None = None) -> None:
    """With `lr` it trains the feed-forward expert."""
    module = feed_forward() if lr else Scale()
    optimizer = torch.optim.AdamW(module.parameters(), float(lr)) if lr else None
    schema = (BatchTensorDescriptor(WIDTH),)
    backend = ModuleBackend(UID, module, optimizer=optimizer, args_schema=schema, max_batch_size=2**31)
    with loopback_dht() as dht:
        server = Server(dht, {UID: backend}, CONNECTION_HANDLERS, device=torch.device("cpu"))
        server.run_in_background(timeout=START_TIMEOUT_S)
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
def connect() -> Iterator[Client]:
    with remote_expert() as expert:
        yield ModuleClient(expert)

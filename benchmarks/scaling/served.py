"""Calls to a real server. The time is the client's and the server's together."""

import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

import psutil
import torch
from contenders import ROW_BYTES, WIDTH
from contenders.workload import Scale
from torch import nn

from experts import BalancedRemoteExpert, RemoteMoE, local_swarm
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import frames, tcp
from experts.wire.frames import Frame, Op
from experts.wire.messages import Mode, flatten
from scaling.timing import Row, cpu_s, sweep

MIB = (1, 10, 100)
CLIENTS = (10, 100, 1000)
EXPERTS = (8, 80, 800)
MOE_WIDTH, TOKENS_PER_EXPERT = 64, 4
TIMEOUT_S = 60.0


def measure() -> Iterator[Row]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * max(CLIENTS)), hard))
    # The queue has room for every client, so that no cell times a refusal.
    with local_swarm({"scale.0": Scale()}, threads=1, max_queue=max(CLIENTS)) as swarm:
        dht, server = swarm.dht, [psutil.Process(swarm.servers[0].pid)]
        (record,) = Directory.of(dht).pools()["scale.0"]
        yield sweep("a MiB, forward+backward", "MiB in a call", MIB, lambda n: _mib_s(dht, server, n))
        yield sweep("a 4 KiB forward", "clients at once", CLIENTS, lambda n: _call_s(record, server, n))
        experts = {f"moe.{at}": nn.Linear(MOE_WIDTH, MOE_WIDTH) for at in range(max(EXPERTS))}
        server = [psutil.Process(swarm.add_server(experts).pid)]
        yield sweep("an expert of a MoE forward", "experts", EXPERTS, lambda n: _expert_s(dht, server, n))


def _mib_s(dht: DHT, server: list[psutil.Process], mib: int) -> float:
    x = torch.ones(mib * 2**20 // ROW_BYTES, WIDTH, requires_grad=True)
    with BalancedRemoteExpert(dht=dht, uid_prefix="scale.") as expert:
        return cpu_s(lambda: torch.autograd.grad(expert(x), x, x), server) / mib


def _call_s(record: ReplicaRecord, server: list[psutil.Process], clients: int) -> float:
    """Bare connections, since a process has one client id. Each sends a call, and then all are awaited."""
    tree, tensors = flatten(((torch.ones(1, WIDTH),), {}))
    header = {
        "inputs": tree,
        "mode": Mode(training=False, grad=False, autocast=None),
        "wanted": [],
        "server": record.id,
        "parts": [{"uid": record.uid, "identity": record.identity}],
    }

    def one_round() -> None:
        for at, lane in enumerate(lanes):
            lane.send(frames.encode(Frame(Op.FORWARD, 1, {**header, "client": str(at)}, tensors)))
        for lane in lanes:
            while (reply := lane.receive_body(lane.receive_head())).op is Op.ALIVE:
                pass
            assert reply.op is Op.OK, reply.header

    with ExitStack() as stack:
        deadline = time.monotonic() + TIMEOUT_S
        lanes = [
            stack.enter_context(closing(tcp.Channel(tcp.dial(record.address, deadline), TIMEOUT_S)))
            for _ in range(clients)
        ]
        return cpu_s(one_round, server) / clients


@torch.no_grad()
def _expert_s(dht: DHT, server: list[psutil.Process], experts: int) -> float:
    """Tokens are dealt in turn: a learned router's own cost is tokens times experts."""
    x = torch.ones(TOKENS_PER_EXPERT * experts, MOE_WIDTH)
    chosen, gates = torch.arange(len(x))[:, None] % experts, torch.ones(len(x), 1)
    with RemoteMoE(dht=dht, uid_prefix="moe.", in_features=MOE_WIDTH, num_experts=experts) as moe:
        return cpu_s(lambda: moe.experts(x, chosen, gates), server) / experts

"""A MoE training step beside hivemind's RemoteMixtureOfExperts, and how a client of many experts starts.

    python benchmarks/moe.py [--steps 5]

16 experts (64 to 256 to 64) on two servers, top-2, 512 tokens, AdamW on the router and the experts, one torch
thread in each process. Each contender runs alone, in fresh processes. Cells are medians after a warm-up step.
"""

import argparse
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from contenders.report import describe_machine
from contenders.workload import MOE_EXPERTS, MOE_WIDTH, moe_expert
from torch import nn

TOKENS, TOP_K, LR = 512, 2, 1e-3
MANY_EXPERTS, MANY_SERVERS = 768, 4
TIMEOUT_S = 900

Contender = tuple[nn.Module, torch.optim.Optimizer]


@contextmanager
def ours() -> Iterator[Contender]:
    from experts import RemoteMoE, RemoteOptimizer, local_swarm

    with local_swarm({}, replicas=0, train="sync", optimizer="adamw", lr=LR) as swarm:
        halves = [{f"moe.{i}": moe_expert() for i in range(first, MOE_EXPERTS, 2)} for first in (0, 1)]
        for server in [swarm.add_server(half, wait=False) for half in halves]:
            server.wait_ready()
        moe = RemoteMoE(
            dht=swarm.dht, uid_prefix="moe.", in_features=MOE_WIDTH, num_experts=MOE_EXPERTS, top_k=TOP_K
        )
        with RemoteOptimizer(moe, local=torch.optim.AdamW(moe.parameters(), LR)) as optimizer:
            yield moe, optimizer


@contextmanager
def hivemind_moe() -> Iterator[Contender]:
    from contenders.hivemind_expert import remote_moe

    with remote_moe(TOP_K, LR) as moe:
        yield moe, torch.optim.AdamW(moe.parameters(), LR)


def time_steps(name: str, steps: int) -> float:
    x, times_s = torch.randn(TOKENS, MOE_WIDTH), []
    with {"ours": ours, "hivemind": hivemind_moe}[name]() as (moe, optimizer):
        for _ in range(1 + steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            (moe(x.detach().requires_grad_()) - x).square().mean().backward()
            optimizer.step()
            times_s.append(time.perf_counter() - start)
    return statistics.median(times_s[1:])


def start_many() -> str:
    from experts import RemoteMoE, connect, local_swarm

    def footprint() -> tuple[int, int]:
        return threading.active_count(), len(psutil.Process().net_connections("tcp"))

    with local_swarm({}, replicas=0) as swarm:
        shares = [
            {f"moe.{i}": moe_expert() for i in range(s, MANY_EXPERTS, MANY_SERVERS)}
            for s in range(MANY_SERVERS)
        ]
        for server in [swarm.add_server(share, wait=False) for share in shares]:
            server.wait_ready()
        before, start = footprint(), time.perf_counter()
        dht = connect(swarm.peers)
        moe = RemoteMoE(dht=dht, uid_prefix="moe.", in_features=MOE_WIDTH, num_experts=MANY_EXPERTS, top_k=8)
        moe(torch.randn(TOKENS, MOE_WIDTH))
        seconds, after = time.perf_counter() - start, footprint()
        dht.shutdown()
    return f"{seconds:.1f} s, {after[0] - before[0]} more threads and {after[1] - before[1]} connections"


def main(steps: int) -> None:
    machine = describe_machine()

    def alone(name: str, steps: int) -> str:
        command = [sys.executable, __file__, "--only", name, "--steps", str(steps)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
        return done.stdout.splitlines()[-1]

    ours_s, theirs_s = float(alone("ours", 20 * steps)), float(alone("hivemind", steps))
    print("| | training step, ms |\n| --- | ---: |")
    print(f"| `RemoteMoE` | {ours_s * 1e3:.1f} |")
    print(f"| hivemind's `RemoteMixtureOfExperts` | {theirs_s * 1e3:.0f} ({theirs_s / ours_s:.0f}x) |")
    many = alone("many", 0)
    print(f"\n{MANY_EXPERTS} experts on {MANY_SERVERS} servers, from `connect` to the first result: {many}.")
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--steps", type=int, default=5, help="hivemind's; ours are short, and get 20 times as many"
    )
    parser.add_argument("--only", choices=["ours", "hivemind", "many"], help="run one, and print its figure")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only:
        print(start_many() if arguments.only == "many" else time_steps(arguments.only, arguments.steps))
    else:
        main(arguments.steps)

"""A MoE training step beside hivemind's, a mixture's fixed cost, and how a client of many experts starts.

    python benchmarks/moe.py [--steps 5]

16 experts (64 to 256 to 64) on two servers, top-2, 512 tokens, AdamW on the router and the experts, one torch
thread in each process. Each contender runs alone, in fresh processes. Cells are medians after a warm-up step.

The fixed cost is that of one token through 8 of 32 experts (one 64 x 64 linear layer each) on two servers,
with fresh choices for each token, beside a call to one of those experts. The two take turns.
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
TOKEN_EXPERTS, TOKEN_TOP_K, ROUNDS, CALLS = 32, 8, 10, 300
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


@torch.no_grad()
def time_one_token() -> str:
    from experts import RemoteMoE, local_swarm

    local = [nn.Linear(MOE_WIDTH, MOE_WIDTH) for _ in range(TOKEN_EXPERTS)]
    x = torch.randn(1, MOE_WIDTH)
    gates, chosen = torch.rand(CALLS, 1, TOKEN_EXPERTS).topk(TOKEN_TOP_K)
    routed = list(zip(chosen, gates, strict=True))
    with local_swarm({}, replicas=0) as swarm:
        halves = [{f"moe.{i}": local[i] for i in range(first, TOKEN_EXPERTS, 2)} for first in (0, 1)]
        for server in [swarm.add_server(half, wait=False) for half in halves]:
            server.wait_ready()
        experts = RemoteMoE(
            dht=swarm.dht, uid_prefix="moe.", in_features=MOE_WIDTH, num_experts=TOKEN_EXPERTS
        ).experts
        for own, weights in routed:
            expected = sum(gate * local[at](x) for at, gate in zip(own[0], weights[0], strict=True))
            torch.testing.assert_close(experts(x, own, weights), expected)
        single = experts[0]
        times_s: dict[bool, list[float]] = {True: [], False: []}
        for mixed in [True, False] * ROUNDS:
            for own, weights in routed:
                start = time.perf_counter()
                experts(x, own, weights) if mixed else single(x)
                times_s[mixed].append(time.perf_counter() - start)
    mixed_s, single_s = map(statistics.median, times_s.values())
    return f"{mixed_s * 1e6:.0f} us, or {mixed_s / single_s:.2f} single calls of {single_s * 1e6:.0f} us"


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
    print(f"\nOne token through {TOKEN_TOP_K} of {TOKEN_EXPERTS} experts: {alone('token', 0)}.")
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
    parser.add_argument(
        "--only", choices=["ours", "hivemind", "token", "many"], help="run one, and print its figure"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only:
        other = {"token": time_one_token, "many": start_many}.get(arguments.only)
        print(other() if other else time_steps(arguments.only, arguments.steps))
    else:
        main(arguments.steps)

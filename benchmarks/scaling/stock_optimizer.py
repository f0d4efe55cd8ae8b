"""What handles cost: a step with clipping under a stock optimizer, and under `RemoteOptimizer`."""

import statistics
import time
from collections.abc import Callable

import torch
from contenders.report import describe_machine
from torch import nn

from experts import BalancedRemoteExpert, RemoteMoE, RemoteOptimizer, local_swarm
from experts.local.swarm import LocalSwarm
from scaling.many_experts import EXPERTS, START_S, TOKENS, TOP_K, WIDTH

SIZES = {1: 1500, 768: 41}  # experts, and the steps that are timed
WARM_UP_STEPS = 3
JOBS = ("stock", "remote")


def stepper(swarm: LocalSwarm, job: str, count: int) -> Callable[[], float]:
    options = {"dht": swarm.dht, "in_features": WIDTH, "num_experts": EXPERTS, "top_k": TOP_K}
    torch.manual_seed(0)
    layers = [RemoteMoE(uid_prefix=f"{job}.{layer}.", **options) for layer in range(count // EXPERTS)]
    model = nn.ModuleList(layers or [BalancedRemoteExpert(dht=swarm.dht, uid_prefix=f"{job}.0.")])
    model.append(nn.Linear(WIDTH, WIDTH))
    x, optimizer = torch.randn(TOKENS, WIDTH), torch.optim.AdamW(model.parameters())
    if job == "remote":
        optimizer = RemoteOptimizer(model, local=optimizer)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.stack([layer(x).square().mean() for layer in model]).sum().backward()
        if job == "remote":
            optimizer.clip_grad_norm_(0.1)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(count: int, steps: int) -> list[float]:
    names = [f"{job}.{at // EXPERTS}.{at % EXPERTS}" for job in JOBS for at in range(count)]
    with local_swarm({}, replicas=0, train="sync") as swarm:
        swarm.add_server({name: nn.Linear(WIDTH, WIDTH) for name in names}, wait=False).wait_ready(START_S)
        steppers = [stepper(swarm, job, count) for job in JOBS]
        turns = [[step() for step in steppers] for _ in range(WARM_UP_STEPS + steps)]
    return [statistics.median(times) for times in zip(*turns[WARM_UP_STEPS:], strict=True)]


def main() -> None:
    torch.set_num_threads(1)
    machine = describe_machine()
    print("| experts | stock `AdamW`, ms | `RemoteOptimizer`, ms | ratio |")
    print("| ---: | ---: | ---: | ---: |")
    for count, steps in SIZES.items():
        stock_s, remote_s = measure(count, steps)
        print(
            f"| {count} | {1e3 * stock_s:.2f} | {1e3 * remote_s:.2f} | {stock_s / remote_s:.3f} |", flush=True
        )
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine.items()))

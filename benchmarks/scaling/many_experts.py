"""A `sync` job of many layers of 128 tiny experts on two servers: its steps, its idling, and its restart."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch
from contenders.report import describe_machine
from torch import nn

from experts import RemoteMoE, RemoteOptimizer, local_swarm

LAYOUTS = ("halves", "replicas")  # each server has half of every layer, or both have everything
EXPERTS, WIDTH, TOKENS, TOP_K = 128, 4, 256, 8  # 16 tokens for each expert, so that nearly all are stepped
START_S = 600.0
IDLE_S = 6.0  # three rounds of announcements


class Cost(NamedTuple):
    wall_s: float
    cpu_s: list[float]  # of each process

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} ({sum(self.cpu_s):.2f})"


def cost_of(act: Callable[[], object]) -> Cost:
    """Over this process and all below it: the servers, and everyone's DHT and p2pd."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before, start = [sum(one.cpu_times()[:2]) for one in processes], time.perf_counter()
    act()
    wall_s = time.perf_counter() - start
    return Cost(wall_s, [sum(one.cpu_times()[:2]) - was for one, was in zip(processes, before, strict=True)])


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(c.wall_s for c in costs), [statistics.median(sum(c.cpu_s) for c in costs)])


def measure(layers: int, layout: str) -> list[str]:
    prefixes = [f"model.layers.{layer}.experts." for layer in range(layers)]
    modules = {f"{prefix}{i}": nn.Linear(WIDTH, WIDTH) for prefix in prefixes for i in range(EXPERTS)}
    shares = [dict(list(modules.items())[at::2]) if layout == "halves" else modules for at in range(2)]
    x = torch.randn(TOKENS, WIDTH)
    with local_swarm({}, replicas=0, train="sync") as swarm:
        for server in [swarm.add_server(share, wait=False) for share in shares]:
            server.wait_ready(START_S)
        options = {"dht": swarm.dht, "in_features": WIDTH, "num_experts": EXPERTS, "top_k": TOP_K}
        model = [RemoteMoE(uid_prefix=prefix, **options) for prefix in prefixes]
        optimizers = [RemoteOptimizer(model)]

        def forward_and_backward() -> None:
            torch.stack([layer(x).square().mean() for layer in model]).sum().backward()

        def restart() -> None:
            optimizers.pop().close()
            optimizers.append(RemoteOptimizer(model))

        def step() -> tuple[Cost, Cost]:
            return cost_of(forward_and_backward), cost_of(optimizers[0].step)

        step()  # a warm-up
        steps = [step(), step()]
        time.sleep(
            4 + layers / 5
        )  # until the last step's versions, and then a load of 0, have been announced
        idle, restarting = cost_of(lambda: time.sleep(IDLE_S)), cost_of(restart)
        passes, commits = map(median, zip(*steps, step(), strict=True))
        optimizers[0].close()
    ratio = f"{commits.wall_s / passes.wall_s:.2f} ({commits.cpu_s[0] / passes.cpu_s[0]:.2f})"
    shares_of_a_core = [f"{cpu_s / idle.wall_s:.1%}" for cpu_s in (idle.cpu_s[0], max(idle.cpu_s[1:]))]
    return [str(passes), str(commits), ratio, str(restarting), *shares_of_a_core]


def main(sizes: Sequence[int], layouts: Sequence[str]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    machine = describe_machine()
    print("Seconds on the clock, and in brackets of CPU in all processes together.\n")
    print("| experts | layout | both passes | `step()` | ratio | restart | idle: trainer | others |")
    print("| ---: | --- |" + " ---: |" * 6)
    for layout in layouts:
        for layers in sizes:
            print(f"| {layers} x {EXPERTS} | {layout} | {' | '.join(measure(layers, layout))} |", flush=True)
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine.items()))

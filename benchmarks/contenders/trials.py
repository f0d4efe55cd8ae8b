"""Three measurements that are no cell of the table. Each returns ours as a multiple of its yardstick."""

import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from contenders import WIDTH
from contenders.workload import ModuleClient, Scale
from experts import BalancedRemoteExpert, RemoteOptimizer, local_swarm
from experts.wire import ring

GIB = 2**30


def in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median seconds of each, after a round to warm up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]


def wide() -> float:
    """Forward+backward of 512 rows through 4096 to 16384 to 4096. Neither side computes weight gradients."""
    module = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)).requires_grad_(False)
    x, grad_y = torch.randn(2, 512, 4096)
    with local_swarm({"wide.0": module}, threads=1) as swarm:
        clients = map(ModuleClient, [BalancedRemoteExpert(dht=swarm.dht, uid_prefix="wide."), module])
        remote_s, local_s = in_turns([lambda one=one: one.forward_backward(x, grad_y) for one in clients], 3)
    return remote_s / local_s


def slow_link() -> float:
    """A sync step of 512 rows through 1024 to 1024 to 1024 in int8, over one in float32.

    It must run in a network namespace of its own, whose loopback it limits to 100 Mbit/s.
    """
    if not _loopback_is_down():
        raise RuntimeError("this is not a fresh network namespace")
    os.environ[ring.VARIABLE] = "0"  # or the tensors would go around the limit
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1500"], check=True)
    limit = ["rate", "100mbit", "burst", "16kb", "latency", "200ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "tbf", *limit], check=True)
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    x, target = torch.randn(2, 512, WIDTH)
    with local_swarm({"slow.0": module, "slow.1": module}, train="sync", threads=1) as swarm:

        def stepper(index: int, compression: str) -> Callable[[], None]:
            expert = BalancedRemoteExpert(
                dht=swarm.dht, uid_prefix="slow.", index=index, compression=compression
            )
            optimizer = RemoteOptimizer(expert)

            def step() -> None:
                optimizer.zero_grad()
                nn.functional.mse_loss(expert(x.detach().requires_grad_()), target).backward()
                optimizer.step()

            return step

        coded_s, plain_s = in_turns([stepper(0, "int8"), stepper(1, "none")], 21)
    return coded_s / plain_s


def memory() -> float:
    """The rise in peak memory over a 1 GiB forward+backward, on the worse side.

    Each side must hold the input, the output and both gradients.
    """
    with local_swarm({"scale.0": Scale()}, threads=1) as swarm:
        client, pids = (
            ModuleClient(BalancedRemoteExpert(dht=swarm.dht, uid_prefix="scale.")),
            ("self", swarm.servers[0].pid),
        )
        client.forward_backward(*torch.ones(2, 1, WIDTH))
        before = [_status(pid, "VmRSS") for pid in pids]
        client.forward_backward(*torch.ones(2, GIB // 4 // WIDTH, WIDTH))
        return max(_status(pid, "VmHWM") - base for pid, base in zip(pids, before, strict=True)) / (4 * GIB)


def _status(pid: object, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def _loopback_is_down() -> bool:
    return "UP" not in subprocess.run(["ip", "link", "show", "lo"], capture_output=True, text=True).stdout

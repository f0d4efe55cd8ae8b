"""One training step of a 10M-weight expert: local, on `sync` pools, and on hivemind's server.

    python benchmarks/training.py [--steps 15]
    python benchmarks/training.py --many [--layers 5 48]
    python benchmarks/training.py --stock

AdamW, float32, 256 rows, one torch thread in each process. Cells are medians after three steps of warm-up.
With --many it measures layers of 128 tiny experts on two servers, where only the cost of each expert counts.
With --stock it compares a stock optimizer with RemoteOptimizer, on such experts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from contenders import WIDTH
from contenders.report import describe_machine
from contenders.workload import feed_forward
from scaling import many_experts, stock_optimizer
from torch import Tensor

ROWS, LR = 256, 1e-4
WARM_UP_STEPS = 3
TIMEOUT_S = 600

Contender = tuple[Callable[[Tensor], Tensor], torch.optim.Optimizer | None]


class TimedAdamW(torch.optim.AdamW):
    """Prints its own time, so that a commit can be set beside the very steps that it ran."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        start = time.perf_counter()
        super().step()
        # One write, since replicas share the pipe.
        os.write(1, f"optimizer_s {time.perf_counter() - start}\n".encode())


@contextmanager
def local() -> Iterator[Contender]:
    expert = feed_forward()
    yield expert, TimedAdamW(expert.parameters(), LR)


@contextmanager
def sync_pool(replicas: int) -> Iterator[Contender]:
    from experts import BalancedRemoteExpert, RemoteOptimizer, local_swarm

    options = {"train": "sync", "optimizer": TimedAdamW, "lr": LR, "rowwise": True}
    with local_swarm({"ffn.0": feed_forward()}, replicas, **options) as swarm:
        expert = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.")
        with RemoteOptimizer(expert) as optimizer:
            yield expert, optimizer


@contextmanager
def hivemind_server() -> Iterator[Contender]:
    """Its backward steps the optimizer."""
    from contenders.hivemind_expert import remote_expert

    with remote_expert(str(LR)) as remote:
        yield remote, None


CONTENDERS = {
    "local": local,
    "sync, one replica": partial(sync_pool, 1),
    "sync, two replicas": partial(sync_pool, 2),
    "hivemind": hivemind_server,
}


def run(name: str, steps: int) -> None:
    torch.set_num_threads(1)
    x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(1))
    with CONTENDERS[name]() as (expert, optimizer):
        for _ in range(WARM_UP_STEPS + steps):
            start = time.perf_counter()
            loss = (expert(x.detach().requires_grad_()) - x).square().mean()
            loss.backward()
            middle = time.perf_counter()
            if optimizer:
                optimizer.step()
            end = time.perf_counter()
            if optimizer:
                optimizer.zero_grad()
            print("step", json.dumps([end - start, end - middle, loss.item()]), flush=True)


def main(steps: int) -> None:
    machine = describe_machine()
    print("| | step, ms | of which `step()` | beyond the optimizer's own time | last loss |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in CONTENDERS:
        command = [sys.executable, __file__, "--steps", str(steps), "--only", name]
        output = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, check=True, timeout=TIMEOUT_S
        ).stdout
        rows, optimizer_s = [], 0.0
        for kind, _, rest in (line.partition(" ") for line in output.splitlines()):
            if kind == "optimizer_s":
                optimizer_s = max(optimizer_s, float(rest))
            elif kind == "step":
                step_s, commit_s, loss = json.loads(rest)
                rows.append((step_s, commit_s, commit_s - optimizer_s))
                optimizer_s = 0.0
        step, commit, extra = (
            f"{1e3 * statistics.median(c):.1f}" for c in zip(*rows[WARM_UP_STEPS:], strict=True)
        )
        cells = [step, "in backward", ""] if name == "hivemind" else [step, commit, extra]
        print(f"| {name} | {' | '.join(cells)} | {loss:.5f} |", flush=True)
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--only", choices=list(CONTENDERS), help="run one, and print each step's raw timings")
    parser.add_argument("--many", action="store_true", help="measure thousands of tiny experts instead")
    parser.add_argument("--stock", action="store_true", help="compare a stock optimizer with RemoteOptimizer")
    parser.add_argument("--layers", type=int, nargs="+", default=[5, 48], help="for --many")
    parser.add_argument("--layouts", nargs="+", choices=many_experts.LAYOUTS, default=many_experts.LAYOUTS)
    arguments = parser.parse_args()
    if arguments.many:
        many_experts.main(arguments.layers, arguments.layouts)
    elif arguments.stock:
        stock_optimizer.main()
    elif arguments.only:
        run(arguments.only, arguments.steps)
    else:
        main(arguments.steps)

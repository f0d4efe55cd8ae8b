"""What a fault costs a call: the extra time of one forward+backward whose server is killed or frozen.

    python benchmarks/faults.py [--long-call SECONDS]

Default settings throughout. Every result, with dropout on, must equal the local module's bit for bit.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from experts import BalancedRemoteExpert, local_swarm

X = torch.randn(64, 256)


class Expert(nn.Module):
    """Leaves its pid in `folder`, and obeys the order that it finds there for a stage."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 256))
        self.folder = folder

    def forward(self, x: Tensor) -> Tensor:
        (self.folder / "pid").write_text(str(os.getpid()))
        self.obey("forward")
        y: Tensor = self.layers(x)
        y.register_hook(lambda _: self.obey("backward"))
        return y

    def obey(self, stage: str) -> None:
        with suppress(FileNotFoundError):
            order = (self.folder / stage).rename(self.folder / "obeyed").read_text()
            if order.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[order])
            else:
                time.sleep(float(order))


def step(module: nn.Module, between: Callable[[], object]) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x = X.clone().requires_grad_()
    y = module(x)
    between()
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def main(folder: Path, long_call_s: float) -> None:
    torch.set_num_threads(1)
    local = Expert(folder)

    def nothing() -> None:
        pass

    def kill_last_used() -> None:
        os.kill(int((folder / "pid").read_text()), signal.SIGKILL)

    def order(stage: str, what: object) -> Callable[[], object]:
        return lambda: (folder / stage).write_text(str(what))

    faults = {
        "`kill -9` before forward": (kill_last_used, nothing),
        "`kill -9` during forward": (order("forward", "SIGKILL"), nothing),
        "`kill -9` between forward and backward": (nothing, kill_last_used),
        "`kill -9` during backward": (order("backward", "SIGKILL"), nothing),
        "SIGSTOP during forward": (order("forward", "SIGSTOP"), nothing),
        f"none, but forward computes for {long_call_s:g} s": (order("forward", long_call_s), nothing),
    }
    expected = step(local, nothing)
    with local_swarm({"ffn.0": local}, replicas=len(faults)) as swarm:
        remote = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.")

        def timed(between: Callable[[], object]) -> float:
            start = time.perf_counter()
            result = step(remote, between)
            seconds = time.perf_counter() - start
            torch.testing.assert_close(result, expected, rtol=0, atol=0)
            return seconds

        print("| fault | extra seconds |\n| --- | ---: |")
        for name, (before, between) in faults.items():
            usual_s = statistics.median(timed(nothing) for _ in range(20))
            before()
            print(f"| {name} | {timed(between) - usual_s:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--long-call", type=float, default=60.0, metavar="SECONDS")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().long_call)

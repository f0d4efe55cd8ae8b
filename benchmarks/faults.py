"""What a fault costs a call: the extra time of one forward+backward whose server is killed, frozen or hung.

    python benchmarks/faults.py [--long-call SECONDS]

A fault's cost includes the calls of the next three seconds, so that going back to a bad replica counts too.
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
AFTERMATH_S = 3.0
HEALTHY_CALLS = 2000


class Expert(nn.Module):
    """Leaves its pid in `folder`, and obeys the order that it finds there for a stage."""

    identity_ignores = ("folder",)
    recheck = False  # a recheck could take an order that is meant for a call

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 256))
        self.folder = folder

    def forward(self, x: Tensor) -> Tensor:
        (self.folder / "pid").write_text(str(os.getpid()))
        with open(self.folder / "forwards", "a") as log:
            log.write(".")
        self.obey("forward")
        with suppress(FileNotFoundError):
            time.sleep(float((self.folder / "always").read_text()))
        y: Tensor = self.layers(x)
        if y.requires_grad:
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
        "a hang during forward": (order("forward", 3600), nothing),
        "a hang during backward": (order("backward", 3600), nothing),
    }
    expected = step(local, nothing)
    with local_swarm({"ffn.0": local}, replicas=len(faults) + 2) as swarm:
        remote = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.")

        def timed(between: Callable[[], object]) -> float:
            start = time.perf_counter()
            result = step(remote, between)
            seconds = time.perf_counter() - start
            torch.testing.assert_close(result, expected, rtol=0, atol=0)
            return seconds

        def forwards() -> int:
            return (folder / "forwards").stat().st_size

        began = forwards()
        for _ in range(HEALTHY_CALLS // 2):
            timed(nothing)
            with torch.no_grad():
                remote(X)
        print(f"With no fault, {forwards() - began} forwards ran for {HEALTHY_CALLS} calls.\n")
        print("| fault | extra seconds |\n| --- | ---: |")
        for name, (before, between) in faults.items():
            usual_s = statistics.mean(timed(nothing) for _ in range(100))
            before()
            extra_s, until = timed(between) - usual_s, time.monotonic() + AFTERMATH_S
            while time.monotonic() < until:
                extra_s += seconds - usual_s if (seconds := timed(nothing)) > 10 * usual_s else 0.0
            print(f"| {name} | {extra_s:.3f} |", flush=True)
        order("always", long_call_s)()
        print(
            f"| none, but forward takes {long_call_s:g} s on every replica | {timed(nothing) - usual_s:.3f} |"
        )
        for server in swarm.servers:  # the hung ones would not drain
            server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--long-call", type=float, default=60.0, metavar="SECONDS")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().long_call)

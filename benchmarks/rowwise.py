"""What `--rowwise` buys: one caller using a whole pool, and small calls batched on the server.

python benchmarks/rowwise.py [--seconds 5]
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn

from experts import BalancedRemoteExpert, local_swarm
from experts_cli.demo.model import DIM, Paced, feed_forward

RATES = (1000, 2000, 4000)  # rows per second, forward and backward alike
LARGE_ROWS = 1024
CALLERS = 64
WIDTHS = (1024, 2048)  # the feed-forward blocks of GPT-2 medium, and of a 1B model


def calls_per_s(call: Callable[[], object], seconds: float, callers: int = 1) -> float:
    def loop(until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(callers) as threads:
        for duration_s in (seconds / 3, seconds):  # the first round warms up
            start = time.perf_counter()
            calls = sum(threads.map(loop, [start + duration_s] * callers))
        return calls / (time.perf_counter() - start)


def forward_backward(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y, x, x.detach())[0]


def one_caller(rowwise: bool, seconds: float) -> str:
    ffn, x = feed_forward().double(), torch.randn(LARGE_ROWS, DIM, dtype=torch.float64)
    with local_swarm({}, replicas=0, rowwise=rowwise) as swarm:
        for server in [swarm.add_server({"ffn.0": Paced(ffn, rate)}, wait=False) for rate in RATES]:
            server.wait_ready()
        remote = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.")
        forward = calls_per_s(partial(remote, x), seconds) * LARGE_ROWS / sum(RATES)
        both = calls_per_s(partial(forward_backward, remote, x), seconds) * 2 * LARGE_ROWS / sum(RATES)
        torch.testing.assert_close(forward_backward(remote, x), forward_backward(ffn, x))
    return f"{forward:.1%} forward, {both:.1%} forward+backward"


def many_callers(width: int, rowwise: bool, seconds: float) -> float:
    ffn = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    x = torch.randn(1, width)
    expected = ffn(x).detach()
    with local_swarm({"ffn.0": ffn}, rowwise=rowwise) as swarm:
        remote = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.")
        call = torch.no_grad()(partial(remote, x))
        with ThreadPoolExecutor(CALLERS) as threads:
            torch.testing.assert_close(list(threads.map(lambda _: call(), range(256))), [expected] * 256)
        return calls_per_s(call, seconds, CALLERS)


def main(seconds: float) -> None:
    torch.set_num_threads(1)
    print("| | without `--rowwise` | with |\n| --- | --- | --- |")
    whole, split = (one_caller(rowwise, seconds) for rowwise in (False, True))
    print(f"| one caller of {LARGE_ROWS} rows: share of a 1:2:4 pool's set rates | {whole} | {split} |")
    for width in WIDTHS:
        alone, batched = (many_callers(width, rowwise, seconds) for rowwise in (False, True))
        gain = f"{batched:.0f} ({batched / alone:.1f}x)"
        print(f"| {CALLERS} callers of one row, width {width}: calls per second | {alone:.0f} | {gain} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=5.0, help="per measurement")
    main(parser.parse_args().seconds)

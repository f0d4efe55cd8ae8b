"""A chain's other figures: what micro-batches gain, and a block server's peak memory.

    python benchmarks/pipeline.py [--model NAME_OR_PATH] [--blocks 0:15]

The three stages sleep for each row, so they do not share a processor. The memory figure needs Linux.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from commands import await_ready, running, swarm
from torch import nn

from experts import RemoteSequential, local_swarm
from experts.models.blocks.loading import BlockLoader
from experts.models.storage.checkpoint import Checkpoint

ROWS, ROW_S, DIM = 64, 0.004, 64
IMPORTS = "import experts.server.server, experts.server.hosting.trials as t; t.warm_up()"


class Sleeper(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(len(x) * ROW_S)
        return x + 1

    def example_inputs(self, rows: int) -> tuple[torch.Tensor]:
        return (torch.randn(rows, 1, DIM),)


def rows_per_s(run: Callable[[torch.Tensor], torch.Tensor]) -> float:
    x, times = torch.zeros(ROWS, 1, DIM), []
    for _ in range(7):
        started = time.perf_counter()
        assert torch.equal(run(x), x + 3)
        times.append(time.perf_counter() - started)
    return ROWS / statistics.median(times)


def report_micro_batches() -> None:
    with local_swarm({}, replicas=0, rowwise=True, threads=1) as local, torch.no_grad():
        for server in [local.add_server({f"stage.{index}": Sleeper()}, wait=False) for index in range(3)]:
            server.wait_ready()
        whole, cut = (RemoteSequential(3, local.dht, "stage", micro_batches=count) for count in (1, None))
        print("| rows/s | whole batches | micro-batches |\n| --- | ---: | ---: |")
        for name, pair in [
            ("one forward", (whole, cut)),
            ("decoding", (whole.inference_session().step, cut.inference_session().step)),
        ]:
            before, after = map(rows_per_s, pair)
            print(f"| {name} | {before:.0f} | {after:.0f} ({after / before:.2f}x) |")


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def report_memory(model: str, blocks: str, dtype: str) -> None:
    loader, (start, stop) = BlockLoader(Checkpoint(model), dtype), map(int, blocks.split(":"))
    kind, weights = loader.config.model_type, (stop - start) * loader.block_bytes
    idle = []
    for imports in (
        IMPORTS,
        f"{IMPORTS}; import experts.models.blocks.loading, transformers.models.{kind}.modeling_{kind}",
    ):
        with running(sys.executable, "-c", f"{imports}; print('ready', flush=True); input()") as process:
            await_ready(process)
            idle.append(peak_bytes(process.pid))
    with swarm(["--model", model, "--dtype", dtype], ["--blocks", blocks]) as (_, (server,)):
        peak = peak_bytes(server.pid)
    print(f"\nBlocks {blocks} hold {weights / 1e6:.0f} MB, and their server peaks at {peak / 1e6:.0f} MB.")
    for name, base in zip(["torch and hivemind", "those and transformers"], idle, strict=True):
        print(f"Beyond {name} ({base / 1e6:.0f} MB), that is {(peak - base) / weights:.2f} times the blocks.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--blocks", default="0:15")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    report_micro_batches()
    report_memory(options.model, options.blocks, options.dtype)

"""What each codec costs: its error, its speed, and the demo's loss with its remote block's traffic coded.

python benchmarks/compression.py [--steps 200]
"""

import argparse
import copy
import io
import statistics
import time

import torch

from experts import BalancedRemoteExpert, local_swarm
from experts.wire import codecs
from experts_cli.demo.model import feed_forward
from experts_cli.demo.text import python_documentation
from experts_cli.demo.training import Corpus, TrainingRun


def error_and_speed(codec: int) -> str:
    x = torch.randn(1 << 22)
    started = time.process_time()
    if (pieces := codecs.encode(x, codec)) is None:
        return "1 | 0 | "
    coded, restored = b"".join(pieces), torch.empty_like(x)
    codecs.decode(io.BytesIO(coded).readinto, codec, restored)
    rate = x.nbytes / (time.process_time() - started) / 1e9
    return f"{x.nbytes / len(coded):.2f} | {(restored - x).norm() / x.norm():.1e} | {rate:.1f}"


def main(steps: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    block, corpus = feed_forward().double(), Corpus(python_documentation())
    print("| codec | times smaller | relative error | GB/s there and back | loss |\n|---|--:|--:|--:|--:|")
    blocks = {f"ffn.{codec}": copy.deepcopy(block) for codec in codecs.CODECS.values()}
    with local_swarm(blocks, train="sync") as swarm:
        for name, codec in codecs.CODECS.items():
            expert = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.", index=codec, compression=name)
            trainer = TrainingRun(corpus, expert, steps)
            for _ in range(steps):
                trainer.learn(trainer.forward())
            print(
                f"| {name} | {error_and_speed(codec)} | {statistics.mean(trainer.losses[-20:]):.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args().steps)

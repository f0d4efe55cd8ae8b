"""A real model's perplexity under --quantize, by blocks and by experts, through a kill.

    python benchmarks/quantized.py [--model NAME_OR_PATH] [--dtype float32] [--windows 4]

The text is the prose of Python's documentation, in windows of 512 tokens. Two servers hold half of the model
each, and a third holds replicas of the first half. The one that serves that is killed in the middle of a
greedy run, which must give the tokens that it gave before. Exits 1 if it does not.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from commands import Process, swarm

import experts
from experts_cli.demo.text import python_documentation

WINDOW, NEW_TOKENS = 512, 8


def perplexity(model: Any, windows: torch.Tensor) -> float:
    with torch.no_grad():
        return math.exp(sum(float(model(ids[None], labels=ids[None]).loss) for ids in windows) / len(windows))


def survives(model: Any, prompt: torch.Tensor, twins: list[Process]) -> bool:
    """`twins` are two servers of the same weights."""
    count = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    before = {one: cpu_ticks(one) for one in twins}

    def kill_halfway(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] == prompt.shape[1] + 1:
            before.update({one: cpu_ticks(one) for one in twins})
        if ids.shape[1] == prompt.shape[1] + NEW_TOKENS // 2:
            max(twins, key=lambda one: cpu_ticks(one) - before[one]).kill()
        return scores

    expected = model.generate(prompt, **count)
    return torch.equal(model.generate(prompt, **count, logits_processor=[kill_halfway]), expected)


def cpu_ticks(server: Process) -> int:
    return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def main(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(
        python_documentation()[:100_000]
    ).input_ids
    windows = torch.tensor(ids[: WINDOW * options.windows]).view(-1, WINDOW)
    local = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    config, plain = local.config, perplexity(local, windows)
    del local
    print("| weights | split | perplexity | change | survives a kill |\n| --- | --- | ---: | ---: | --- |")
    print(f"| the checkpoint's | transformers | {plain:.3f} | | |", flush=True)
    counts = {
        "blocks": config.num_hidden_layers,
        "experts": getattr(config, "num_local_experts", None) or config.num_experts,
    }
    same = []
    for packing in ("int8", "int4"):
        for split, count in counts.items():
            low, high = f"0:{count // 2}", f"{count // 2}:{count}"
            common = ["--model", options.model, "--dtype", options.dtype, "--quantize", packing]
            with swarm(common, *([f"--{split}", span] for span in (low, low, high))) as (peers, servers):
                dht = experts.connect(peers)
                model = experts.RemoteModelForCausalLM.from_pretrained(options.model, dht=dht)
                found = perplexity(model, windows)
                same.append(survives(model, windows[:1, :24], servers[:2]))
                dht.shutdown()
            cells = [packing, split, f"{found:.3f}", f"{found / plain - 1:+.2%}", "yes" if same[-1] else "no"]
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(not all(same))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32", help="of the activations; bfloat16 is slow on old CPUs")
    parser.add_argument("--windows", type=int, default=4)
    main(parser.parse_args())

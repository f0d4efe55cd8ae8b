"""A real MoE model with its experts on servers, beside the whole model in transformers.

    python benchmarks/offload.py [--model NAME_OR_PATH] [--dtype float32] [--tokens 48]

Two servers hold half of the experts each, and a third holds replicas of the first half. After the timed runs
the first is killed in the middle of one more. All three share this machine's cores with the client.
Exits 1 if a token differs from transformers' own.
"""

import argparse
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from commands import swarm

PROMPT = "Explain in a few paragraphs why the sky is blue."
RUNS = 3
TIMEOUT_S = 1800


def decode(options: argparse.Namespace) -> dict[str, Any]:
    import torch
    import transformers

    if options.peers:
        from experts import RemoteModelForCausalLM, connect

        model = RemoteModelForCausalLM.from_pretrained(
            options.model, dht=connect(options.peers), dtype=options.dtype
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    chat = [{"role": "user", "content": PROMPT}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def generate(halfway: Callable[[], object] = lambda: None) -> tuple[list[int], float]:
        stamps = []

        def stamp(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            stamps.append(time.perf_counter())
            if len(stamps) == options.tokens // 2:
                halfway()
            return scores

        count = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
        ids = model.generate(**prompt, **count, do_sample=False, logits_processor=[stamp])
        return ids[0].tolist(), (len(stamps) - 1) / (stamps[-1] - stamps[0])

    runs = [generate() for _ in range(RUNS)]
    rate = statistics.median(rate for _, rate in runs)
    if options.victim:
        runs.append(generate(lambda: os.kill(options.victim, signal.SIGKILL)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    weights = sum(weight.nbytes for weight in model.parameters())
    return {
        "ids": [ids for ids, _ in runs],
        "tokens_per_s": rate,
        "peak_bytes": peak,
        "weight_bytes": weights,
    }


def main(options: argparse.Namespace) -> None:
    import transformers

    def client(*flags: str, env: dict[str, str] | None = None) -> Any:
        command = [sys.executable, __file__, *sys.argv[1:], "--client", *flags]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT_S, env=env)
        return json.loads(done.stdout.splitlines()[-1])

    config = transformers.AutoConfig.from_pretrained(options.model)
    count = getattr(config, "num_local_experts", None) or config.num_experts
    low, high = f"0:{count // 2}", f"{count // 2}:{count}"
    local = client()
    common = ["--model", options.model, "--dtype", options.dtype, "--threads", str(options.threads)]
    with swarm(common, *(["--experts", span] for span in (low, high, low))) as (peers, (first, *_)):
        remote = client("--peers", peers, "--victim", str(first.pid))

    print("| | tokens/s | peak memory, GB | weights held, GB |\n| --- | ---: | ---: | ---: |")
    for name, run in [("transformers", local), ("client of remote experts", remote)]:
        rate = f"{run['tokens_per_s']:.2f} ({run['tokens_per_s'] / local['tokens_per_s']:.0%})"
        print(f"| {name} | {rate} | {run['peak_bytes'] / 1e9:.2f} | {run['weight_bytes'] / 1e9:.2f} |")
    if any(ids != local["ids"][0] for ids in remote["ids"]):
        sys.exit("the tokens differ from transformers' own")
    print(f"\nAll {options.tokens} greedy tokens are transformers' own in each run, also through the kill.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=1, help="of each server, since they share the cores")
    parser.add_argument("--client", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--peers", help=argparse.SUPPRESS)
    parser.add_argument("--victim", type=int, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.client:
        print(json.dumps(decode(parsed)))
    else:
        main(parsed)

"""Decoding and prompts of a real MoE model over two servers, beside llama.cpp and transformers.

    python benchmarks/decode.py [--llama FOLDER] [--bits 16 8 4] [--runs llama.cpp blocks ...]

FOLDER has llama.cpp's sources, compiled for this processor into build/ with -DGGML_RPC=ON. Without it,
llama.cpp is left out. The model is converted once, into that folder. llama.cpp is tried with each setting of
its threads. Ours gets no flag or variable: two servers hold half of the model each.

In 16 bits, one of our servers is then killed in the middle of one more run, and started again.
Exits 1 if that changes a token.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import llama_bench
from commands import EXPERTS, START_TIMEOUT_S, await_ready, running

PROMPT_TOKENS = 128
RUNS = ("llama.cpp", "transformers", "blocks", "experts")
PACKING = {16: [], 8: ["--quantize", "int8"], 4: ["--quantize", "int4"]}


class Speed(NamedTuple):
    decode: float  # tokens a second
    prompt: float
    note: str


def generate(options: argparse.Namespace, peers: str | None = None, victim: int | None = None) -> Speed:
    """In a process of its own. The first round warms up, and each has another prompt."""
    import transformers

    import experts
    from experts_cli.demo.text import python_documentation

    with ExitStack() as stack:
        if peers:
            stack.callback((dht := experts.connect(peers)).shutdown)
            patient = {"wait_timeout": START_TIMEOUT_S}
            model = experts.RemoteModelForCausalLM.from_pretrained(options.model, dht=dht, remote=patient)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        prompts = tokenizer(python_documentation()[:20_000], return_tensors="pt").input_ids.split(
            PROMPT_TOKENS, 1
        )

        def run(prompt: Any, kills: int | None = None) -> tuple[list[int], float, float]:
            stamps = [time.perf_counter()]

            def stamp(ids: Any, scores: Any) -> Any:
                stamps.append(time.perf_counter())
                if kills and len(stamps) == options.tokens // 2:
                    os.kill(kills, signal.SIGKILL)
                return scores

            count = {"min_new_tokens": options.tokens + 1, "max_new_tokens": options.tokens + 1}
            ids = model.generate(prompt, **count, do_sample=False, logits_processor=[stamp])
            return (
                ids[0].tolist(),
                options.tokens / (stamps[-1] - stamps[1]),
                PROMPT_TOKENS / (stamps[1] - stamps[0]),
            )

        ids, decodes, reads = zip(*[run(prompt) for prompt in prompts[: options.rounds + 1]][1:], strict=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        note = f"{'the client' if peers else 'it'} peaks at {peak / 1e9:.1f} GB"
        if victim:
            if run(prompts[1], victim)[0] != ids[0]:
                sys.exit("the kill changed a token")
            note += "; a kill changed no token"
    return Speed(statistics.median(decodes), statistics.median(reads), note)


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def over_servers(options: argparse.Namespace, split: str, count: int, bits: int) -> Speed:
    with fresh_process() as client, ExitStack() as stack:

        def start(*words: str) -> Any:
            return stack.enter_context(running(*EXPERTS, *words))

        peers = await_ready(start("dht"))["peers"]
        serve = ["serve", "--model", options.model, "--dtype", "bfloat16", *PACKING[bits]]
        serve += ["--peers", peers, f"--{split}"]
        other_half = [*serve, f"{count // 2}:{count}"]
        first, second = start(*serve, f"0:{count // 2}"), start(*other_half)
        await_ready(first)
        await_ready(second)
        result = client.submit(generate, options, peers, second.pid if bits == 16 else None)
        if bits == 16:
            result.add_done_callback(lambda _: second.kill())  # if the client fails first
            second.wait()
            start(*other_half)
        return result.result(START_TIMEOUT_S)


def measure(options: argparse.Namespace, bits: int) -> Iterator[tuple[str, Speed]]:
    from transformers import AutoConfig

    if "llama.cpp" in options.runs and options.llama:
        for name, found in llama_bench.measure(options, bits, PROMPT_TOKENS):
            yield name, Speed(*found)
    if "transformers" in options.runs and bits == 16:
        with fresh_process() as process:
            yield "transformers", process.submit(generate, options).result(START_TIMEOUT_S)
    config = AutoConfig.from_pretrained(options.model)
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 0)
    for split, count in (("blocks", config.num_hidden_layers), ("experts", experts)):
        if split in options.runs and count:
            yield f"ours, by {split}", over_servers(options, split, count, bits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--llama", type=Path, metavar="FOLDER")
    parser.add_argument("--bits", type=int, nargs="+", choices=PACKING, default=list(PACKING))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parsed = parser.parse_args()
    print("| bits | | decoding, tokens/s | prompt, tokens/s | |\n| ---: | --- | ---: | ---: | --- |")
    for bits in parsed.bits:
        for name, speed in measure(parsed, bits):
            print(f"| {bits} | {name} | {speed.decode:.1f} | {speed.prompt:.0f} | {speed.note} |", flush=True)

"""How soon the turns of a long chat start, with the gateway's prefix cache and without, also after a kill.

    python benchmarks/prefixes.py [--model NAME_OR_PATH] [--tokens 1500] [--tiny]

Two servers have all of the blocks. The one in use is killed between two turns, and the next turn comes once
the other has gone quiet. Exits 1 if a text differs from that of a gateway with no cache.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import httpx
import psutil
import transformers
from commands import EXPERTS, await_ready, running, swarm

QUESTIONS = ["Sum up these notes.", "What did I see on day 3?", "And on day 7?"]
SIGHTS = ["a heron", "two foxes", "an old mill", "a ferry", "wild garlic", "a lighthouse", "snow"]
QUIET_S, REBUILD_TIMEOUT_S = 1.5, 600.0


class Turn(NamedTuple):
    first_token_s: float
    text: str
    prompt_tokens: int
    cached_tokens: int


def notes(model: str, tokens: int) -> str:
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(model), list[str]()
    while tokens > 0:
        lines.append(f"On day {len(lines) + 1} I walked far and saw {SIGHTS[len(lines) % len(SIGHTS)]}.\n")
        tokens -= len(tokenizer.encode(lines[-1]))
    return "".join(lines)


def ask(url: str, system: str, earlier: Sequence[Turn]) -> Turn:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTIONS[0]}]
    for turn, question in zip(earlier, QUESTIONS[1:], strict=False):
        messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 24, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    with httpx.stream(
        "POST", f"{url}/v1/chat/completions", json=body, timeout=1800, trust_env=False
    ) as reply:
        lines = (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {"))
        events = [(time.perf_counter() - began, json.loads(line[6:])) for line in lines]
    pieces = [(at, one["delta"].get("content")) for at, event in events for one in event["choices"]]
    usage = events[-1][1]["usage"]
    return Turn(
        next(at for at, text in pieces if text),
        "".join(text or "" for _, text in pieces),
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )


def await_quiet(server: psutil.Process) -> float:
    """For how long it worked."""
    began = busy_at = time.monotonic()
    while time.monotonic() < min(busy_at + QUIET_S, began + REBUILD_TIMEOUT_S):
        if server.cpu_percent(0.2) > 20:
            busy_at = time.monotonic()
    return busy_at - began


def compare(model: str, tokens: int, dtype: str) -> None:
    common, system = ["--model", model, "--dtype", dtype], notes(model, tokens)
    with swarm(common, [], []) as (peers, started):
        command = [*EXPERTS, "gateway", *common, "--peers", peers, "--port", "0"]
        servers, cached, plain = [psutil.Process(one.pid) for one in started], list[Turn](), list[Turn]()
        with running(*command) as gateway:
            url = await_ready(gateway)["http"]
            before = [one.cpu_times().user for one in servers]
            for _ in range(2):
                cached.append(ask(url, system, cached))
            used = [one.cpu_times().user - was for one, was in zip(servers, before, strict=True)]
            servers.pop(used.index(max(used))).kill()
            rebuilt_s = await_quiet(servers[0])
            cached.append(ask(url, system, cached))
        with running(*command, "--prefix-cache-bytes", "0") as gateway:
            url = await_ready(gateway)["http"]
            for _ in cached:
                plain.append(ask(url, system, plain))
    print("| first token | prompt | cached | no cache, s | with the cache, s | sooner than turn 1 |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, one, other in zip(["turn 1", "turn 2", "turn 3, after the kill"], cached, plain, strict=True):
        times = f"{other.first_token_s:.2f} | {one.first_token_s:.2f}"
        gain = cached[0].first_token_s / one.first_token_s
        print(f"| {name} | {one.prompt_tokens:,} | {one.cached_tokens:,} | {times} | {gain:.0f}x |")
    print(f"\nThe other server had the prefix {rebuilt_s:.1f} s after the kill.")
    if [turn.text for turn in cached] != [turn.text for turn in plain]:
        sys.exit(f"the texts differ: {cached} and {plain}")


def save_tiny(folder: str, model: str) -> None:
    """Random weights with a long context, and the model's tokenizer."""
    (tokenizer := transformers.AutoTokenizer.from_pretrained(model)).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), max_position_embeddings=32_768, initializer_range=0.1, **sizes
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=1500, help="in the system prompt")
    parser.add_argument("--tiny", action="store_true", help="a random model with a context of 32,768")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.tiny:
            save_tiny(folder, options.model)
        compare(folder if options.tiny else options.model, options.tokens, options.dtype)

"""Decoding over two block servers, beside local transformers and a plain torch RPC pipeline.

    python benchmarks/generate.py [--model NAME_OR_PATH] [--tokens 32] [--rounds 5]

All three run the same greedy loop on this machine's cores, and take turns, so that noise hits them alike.
Each pipeline has half of the blocks in each of two processes, and the embedding and the head in its client.
Exits 1 if a token differs from transformers' own. The RPC pipeline is written for Llama-like models.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from commands import await_ready, running, swarm
from contenders.torch_rpc import joined
from torch import nn
from torch.distributed import rpc

BATCHES, PROMPT_TOKENS = (1, 16), 32
RANKS = {"client": 0, "stage0": 1, "stage1": 2}
Step = Callable[[torch.Tensor], torch.Tensor]  # new tokens to the logits of the next
stage: dict[str, Any] = {}  # in an RPC worker


def load(options: argparse.Namespace) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)


@torch.inference_mode()
def run_stage(hidden: torch.Tensor, first: bool) -> torch.Tensor:
    if first:
        stage["cache"] = transformers.DynamicCache()
    return stage["model"](inputs_embeds=hidden, cache=stage["cache"], use_cache=True).last_hidden_state


def serve_stage(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    model = stage["model"] = load(options).model
    half = len(model.layers) // 2
    model.layers = model.layers[:half] if options.role == "stage0" else model.layers[half:]
    model.norm = nn.Identity()
    for index, layer in enumerate(model.layers):
        layer.self_attn.layer_idx = index
    with joined(options.role, options.at, RANKS):
        sys.stdin.read()


@contextmanager
def contender(options: argparse.Namespace) -> Iterator[Callable[[], Step]]:
    """Yields what begins a conversation."""
    if options.role == "transformers":
        model = load(options)
        yield lambda: with_cache(model, transformers.DynamicCache())
    elif options.role == "balanced-experts":
        from experts import RemoteModelForCausalLM, connect

        remote = RemoteModelForCausalLM.from_pretrained(
            options.model, dht=connect(options.at), dtype=options.dtype
        )
        yield lambda: with_cache(remote, remote.new_cache())
    else:
        whole = load(options)
        del whole.model.layers

        def step(ids: torch.Tensor) -> torch.Tensor:
            hidden = whole.model.embed_tokens(ids)
            for name in ("stage0", "stage1"):
                hidden = rpc.rpc_sync(name, run_stage, (hidden, ids.shape[1] > 1))
            return whole.lm_head(whole.model.norm(hidden[:, -1]))

        with joined("client", options.at, RANKS):
            yield lambda: step


def with_cache(model: Any, cache: Any) -> Step:
    return lambda ids: model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]


def take_turns(options: argparse.Namespace) -> None:
    """Decodes once for each batch size that comes on standard input."""
    with contender(options) as begin, torch.inference_mode():
        print("ready", flush=True)
        for line in sys.stdin:
            ids = torch.randint(90, (int(line), PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
            step, stamps, chosen = begin(), [time.perf_counter()], []
            for _ in range(options.tokens):
                chosen.append(ids := step(ids).argmax(-1, keepdim=True))
                stamps.append(time.perf_counter())
            rate = len(ids) * (options.tokens - 1) / (stamps[-1] - stamps[1])
            print(json.dumps([stamps[1] - stamps[0], rate, torch.cat(chosen, 1).tolist()]), flush=True)


def main(options: argparse.Namespace) -> None:
    count = transformers.AutoConfig.from_pretrained(options.model).num_hidden_layers
    common = ["--model", options.model, "--dtype", options.dtype, "--threads", str(options.threads)]
    halves = [["--blocks", span] for span in (f"0:{count // 2}", f"{count // 2}:{count}")]
    with ExitStack() as stack:
        peers, _ = stack.enter_context(swarm(common, *halves))
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(role: str, at: str, env: Any = None) -> "subprocess.Popen[str]":
            return stack.enter_context(
                running(sys.executable, __file__, *sys.argv[1:], "--role", role, "--at", at, env=env)
            )

        for name in ("stage0", "stage1"):
            start(name, folder)
        clients = {
            "transformers": start("transformers", "", os.environ),
            "torch-rpc": start("torch-rpc", folder),
            "balanced-experts": start("balanced-experts", peers),
        }
        for client in clients.values():
            await_ready(client)
        runs: dict[tuple[str, int], list[Any]] = {(name, batch): [] for batch in BATCHES for name in clients}
        for _ in range(options.rounds + 1):  # the first warms up
            for (name, batch), own in runs.items():
                print(batch, file=clients[name].stdin, flush=True)
                own.append(json.loads(clients[name].stdout.readline()))

    print("| batch | | first token, ms | tokens/s |\n| ---: | --- | ---: | ---: |")
    medians = {
        key: [statistics.median(run[at] for run in own[1:]) for at in (0, 1)] for key, own in runs.items()
    }
    for (name, batch), (first_s, rate) in medians.items():
        share = rate / medians["transformers", batch][1]
        print(f"| {batch} | {name} | {first_s * 1000:.0f} | {rate:.1f} ({share:.0%}) |")
    for (name, batch), own in runs.items():
        if any(run[2] != runs["transformers", batch][0][2] for run in own):
            sys.exit(f"at batch {batch}, the tokens of {name} differ from transformers' own")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of each stage")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--at", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    (main if not parsed.role else serve_stage if parsed.role in RANKS else take_turns)(parsed)

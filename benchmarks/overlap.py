"""What a client gains from running one request's attention while the servers run another's experts.

    python benchmarks/overlap.py [--tokens 12]

A tiny Mixtral decodes 8 requests, with its experts on two servers. In the paced cases, the client's attention
and the servers' experts each sleep 4 ms for a row in a layer, and the client runs one attention at a time.
Each process has one thread, so that the arithmetic, which is not paced and does share the cores, stays small.
"""

import argparse
import itertools
import queue
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from unittest.mock import patch

import tokenizers
import torch
import transformers

from balancer.trial import Trial
from experts import RemoteModelForCausalLM, local_swarm
from experts.gateway.adapter import ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.gateway.engine import Engine
from experts.gateway.job import GenerationJob, Token
from experts.gateway.limits import Limits
from experts.gateway.sampling import Sampler, Sampling
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.models.tokenizer import Detokenizer

REQUESTS, LAYERS, ROW_S, FEW = 8, 12, 0.004, 3
WHOLE_STEPS = 4  # the prompts', and those that the gateway times before it tries halves
PROMPTS = [[at + 1] for at in range(REQUESTS)]
WORDS = tokenizers.models.WordLevel({str(at): at for at in range(64)}, "0")
TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(WORDS))

Texts = list[list[int]]


def save_model(folder: str, seed: int, layers: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        num_hidden_layers=layers, initializer_range=0.3, eos_token_id=None, **sizes, **heads
    )
    model = transformers.MixtralForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def paced_experts(folder: str, index: int) -> dict[str, torch.nn.Module]:
    experts = dict(CheckpointExperts(Checkpoint(folder), [index]))
    for expert in experts.values():
        expert.register_forward_pre_hook(lambda _, args: time.sleep(len(args[0]) * ROW_S))
    return experts


def pace_attention(model: Any) -> None:
    device = threading.Lock()

    def sleep(_: object, args: tuple[torch.Tensor]) -> None:
        with device:
            time.sleep(len(args[0]) * ROW_S)

    for layer in model.model.layers:
        layer.input_layernorm.register_forward_pre_hook(sleep)


def generate(model: Any, tokens: int, threads: int = 1) -> tuple[float, Texts]:
    def run(ids: torch.Tensor) -> torch.Tensor:
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        ids = torch.cat(list(pool.map(run, torch.tensor(PROMPTS).chunk(threads))))
    return REQUESTS * tokens / (time.perf_counter() - began), ids[:, 1:].tolist()


def by_engine(model: Any, tokens: int, untimed: int = 1) -> tuple[float, Texts]:
    events, jobs = queue.SimpleQueue[Any](), []
    for prompt in PROMPTS:
        sampler, words = Sampler(Sampling(), prompt), Detokenizer(TOKENIZER, prompt, [], False)
        jobs.append(GenerationJob(prompt, untimed + tokens, sampler, words, (), events.put))
    with closing(Engine(decoder_for(model, ServedAdapters(model, {})), Limits())) as engine:
        for job in jobs:
            engine.submit(job)
        for count in (untimed, tokens):
            began = time.perf_counter()
            assert all(isinstance(events.get(timeout=60), Token) for _ in range(REQUESTS * count))
        return REQUESTS * tokens / (time.perf_counter() - began), [job.tokens[1:] for job in jobs]


def by_whole_batches(model: Any, tokens: int) -> tuple[float, Texts]:
    with patch.object(Trial, "choose", return_value=False):
        return by_engine(model, tokens)


def report(
    name: str, local: Any, plain: list[tuple[float, Texts]], overlapped: list[tuple[float, Texts]]
) -> None:
    expected = generate(local, len(overlapped[0][1][0]))[1]
    for _, texts in itertools.chain(plain, overlapped):
        assert texts == [text[: len(texts[0])] for text in expected]
    before, after = (statistics.median(rate for rate, _ in runs) for runs in (plain, overlapped))
    print(f"| {name} | {before:.1f} | {after:.1f} ({after / before:.2f}x) |", flush=True)


def main(tokens: int) -> None:
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as slow,
        tempfile.TemporaryDirectory() as quick,
        local_swarm({}, replicas=0, rowwise=True) as swarm,
    ):
        paced_local, quick_local = save_model(slow, 0, LAYERS), save_model(quick, 1, 2)
        hosted = [{**paced_experts(slow, at), **CheckpointExperts(Checkpoint(quick), [at])} for at in (0, 1)]
        for server in [swarm.add_server(own, wait=False) for own in hosted]:
            server.wait_ready()
        paced, unpaced = (RemoteModelForCausalLM.from_pretrained(one, dht=swarm.dht) for one in (slow, quick))
        for model in (paced, unpaced):
            generate(model, 1)
        pace_attention(paced)
        print("| tokens/s | one batch | with overlap |\n| --- | ---: | ---: |")
        report(
            "paced, the gateway",
            paced_local,
            [by_whole_batches(paced, FEW)],
            [by_engine(paced, tokens, WHOLE_STEPS)],
        )
        report(
            "paced, `generate` on two threads", paced_local, [generate(paced, FEW)], [generate(paced, FEW, 2)]
        )
        rounds = [(by_whole_batches(unpaced, 128), by_engine(unpaced, 128)) for _ in range(3)]
        report("on shared cores, the gateway", quick_local, *map(list, zip(*rounds, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=12)
    main(parser.parse_args().tokens)

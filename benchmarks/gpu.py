"""Calls, a mixture, training through a kill, packed weights and decoding, with all processes on one GPU.

    python benchmarks/gpu.py [--device cuda] [--parts calls mixture training packed decoding]

Each row stands beside the same work done locally on that device, and counts only if the numbers agree.
Weights are random, so nothing is downloaded. With --device cpu every size is tiny: that only shows that it
runs. Times are medians after a warm-up. Exits 1 if a part fails, after trying the others.
"""

import argparse
import copy
import itertools
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from contenders import ROW_BYTES, WIDTH
from contenders.workload import ModuleClient, Scale
from torch import Tensor, nn
from torch.testing import assert_close

import experts
from experts.packed import quantize

EXPERTS, TOP_K, PROMPT_TOKENS = 16, 2, 32
MOST_LOGITS_ERROR = 0.1  # relative: in bfloat16, a router's near ties fall either way


class Sizes(NamedTuple):
    payloads: tuple[int, ...]
    width: int
    rows: int
    layers: int
    tokens: int
    seconds: float  # for each cell


FULL = Sizes((4 << 10, 1 << 20, 64 << 20), width=1024, rows=4096, layers=4, tokens=32, seconds=1.0)
TINY = Sizes((4 << 10,), width=128, rows=32, layers=1, tokens=2, seconds=0.02)


class Row(NamedTuple):
    name: str
    ours_s: float
    local_s: float
    note: str = ""


def timed(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def in_turns(works: list[Callable[[], object]], device: torch.device, sizes: Sizes) -> tuple[float, float]:
    """Ours and the local one."""
    rounds, end = list[list[float]](), time.monotonic() + sizes.seconds
    while len(rounds) < 4 or time.monotonic() < end:
        rounds.append([timed(work, device) for work in works])
    ours_s, local_s = map(statistics.median, zip(*rounds[1:], strict=True))
    return ours_s, local_s


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def calls(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    with (
        experts.local_swarm({"scale.0": Scale()}, device=str(device)) as swarm,
        experts.BalancedRemoteExpert(dht=swarm.dht, uid_prefix="scale.") as expert,
    ):
        clients = [ModuleClient(expert), ModuleClient(Scale().to(device))]
        for nbytes in sizes.payloads:
            x = torch.randn(nbytes // ROW_BYTES, WIDTH, device=device)
            for name, inputs in (("forward", [x]), ("forward_backward", [x, -x])):
                works: list[Callable[[], object]] = [partial(getattr(one, name), *inputs) for one in clients]
                assert_close(works[0](), works[1](), rtol=0, atol=0)
                label = f"{name.replace('_', ' and ')} of {nbytes >> 10:,} KiB"
                yield Row(label, *in_turns(works, device, sizes))


def mixture(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    local = [feed_forward(sizes.width).requires_grad_(False) for _ in range(EXPERTS)]

    def mix_locally(x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for at in chosen.unique().tolist():
            rows, places = (chosen == at).nonzero(as_tuple=True)
            total.index_add_(0, rows, gates[rows, places, None] * local[at](x[rows]))
        return total

    with experts.local_swarm({}, replicas=0, device=str(device)) as swarm:
        halves = [{f"moe.{at}": local[at] for at in range(first, EXPERTS, 2)} for first in (0, 1)]
        for server in [swarm.add_server(half, wait=False) for half in halves]:
            server.wait_ready()
        nn.ModuleList(local).to(device)
        moe = experts.RemoteMoE(
            dht=swarm.dht, uid_prefix="moe.", in_features=sizes.width, num_experts=EXPERTS
        )
        for rows in (1, sizes.rows):
            x = torch.randn(rows, sizes.width, device=device)
            gates, chosen = torch.rand(rows, EXPERTS, device=device).topk(TOP_K)
            clients = [
                ModuleClient(partial(mix, chosen=chosen, gates=gates)) for mix in (moe.experts, mix_locally)
            ]
            works: list[Callable[[], object]] = [partial(one.forward_backward, x, -x) for one in clients]
            assert_close(works[0](), works[1](), rtol=1e-3, atol=1e-3)
            label = f"{rows} x {TOP_K} of {EXPERTS} experts on two servers, forward and backward"
            yield Row(label, *in_turns(works, device, sizes))


def training(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    """In float64, so that a lost or doubled backward cannot hide in the rounding."""
    local = feed_forward(sizes.width).double()
    batches = torch.randn(8, sizes.rows // 4, sizes.width, dtype=torch.float64, device=device)
    with (
        experts.local_swarm({"ffn.0": local}, replicas=2, device=str(device), train="sync") as swarm,
        experts.BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.") as expert,
    ):

        def kill_holder() -> None:
            assert expert._pool.ledger
            ((holder, _, _),) = expert._pool.ledger.held()
            next(server for server in swarm.servers if server.id == holder).kill()

        def train(model: nn.Module, halfway: Callable[[], None]) -> list[float]:
            optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-3)

            def step(at: int) -> None:
                optimizer.zero_grad()
                (model(batches[at]) - batches[at]).square().mean().backward()
                if at == len(batches) - 2:
                    halfway()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()

            return [timed(partial(step, at), device) for at in range(len(batches))]

        ours, theirs = train(expert, kill_holder), train(local, lambda: None)
        found = {name: one.to(device) for name, one in expert.state_dict().items()}
        assert_close(found, dict(local.state_dict()), rtol=0, atol=1e-9)
        yield Row(
            "an AdamW step on two replicas", statistics.median(ours[1:-2]), statistics.median(theirs[1:])
        )
        yield Row("the step in which one is killed", ours[-2], theirs[-2], "weights within 1e-9 of local")


@torch.no_grad()
def packed(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    weight = (torch.randn(8 * sizes.width, 4 * sizes.width) / sizes.width).bfloat16()
    for kind in ("int8", "int4"):
        small = quantize(weight, kind)
        pair = [small.to(device), small.unpack().to(device)]
        for rows in (1, sizes.rows // 8):
            x = torch.randn(rows, weight.shape[1], device=device).bfloat16()
            works: list[Callable[[], Any]] = [partial(nn.functional.linear, x, one) for one in pair]
            note = checked_error(works[0](), works[1](), 0.02)
            label = f"{rows} x {list(weight.shape)} in {kind}, beside the same values in bfloat16"
            yield Row(label, *in_turns(works, device, sizes), note)


@torch.no_grad()
def decoding(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    import transformers

    from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
    from experts.models.decoding import load_for_decoding
    from experts.models.mixtures.loading import CheckpointExperts
    from experts.models.storage.checkpoint import Checkpoint
    from experts.models.storage.loading import empty_model, fill

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=8 * sizes.width,
        hidden_size=sizes.width,
        moe_intermediate_size=sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=8,
        num_experts=EXPERTS,
        num_experts_per_tok=EXPERTS // 2,
    )
    local: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS), device=device)
    count = {"min_new_tokens": sizes.tokens, "max_new_tokens": sizes.tokens, "do_sample": False}
    with tempfile.TemporaryDirectory() as folder:
        local.save_pretrained(folder)
        for kind, split in itertools.product(("", "int8", "int4"), ("blocks", "experts")):
            checkpoint = Checkpoint(folder, kind)
            hosted = (
                CheckpointBlocks(BlockLoader(checkpoint), None)
                if split == "blocks"
                else CheckpointExperts(checkpoint, None)
            )
            fill(rounded := empty_model(checkpoint), checkpoint)
            served = {
                key: one for key, one in rounded.state_dict().items() if split == "blocks" or "experts" in key
            }
            twin = copy.deepcopy(local)  # with the values that the servers have, unpacked
            twin.load_state_dict(served, strict=False)
            expected = twin.to(device)(prompt).logits
            with experts.local_swarm(hosted, device=str(device)) as swarm:
                model = load_for_decoding(folder, str(device), dht=swarm.dht)
                note = checked_error(model(prompt).logits, expected, MOST_LOGITS_ERROR)
                works: list[Callable[[], object]] = [
                    partial(one.generate, prompt, **count) for one in (model, twin)
                ]
                label = f"{sizes.tokens} tokens by {split}, {kind or 'bfloat16'}"
                yield Row(label, *in_turns(works, device, sizes), note)


def checked_error(found: Tensor, expected: Tensor, most: float) -> str:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not error <= most:
        raise AssertionError(f"the relative error is {error:.3f}, and may be {most}")
    return f"relative error {error:.3f}"


PARTS = {part.__name__: part for part in (calls, mixture, training, packed, decoding)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()
    device, on_gpu, failed = torch.device(options.device), options.device == "cuda", []
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} finds no CUDA GPU")
    torch.set_num_threads(min(4, torch.get_num_threads()) if on_gpu else 1)
    print("| part | | ours, ms | local, ms | |\n| --- | --- | ---: | ---: | --- |")
    for name in options.parts:
        torch.manual_seed(0)
        try:
            for row in PARTS[name](device, FULL if on_gpu else TINY):
                cells = [name, row.name, f"{row.ours_s * 1e3:.2f}", f"{row.local_s * 1e3:.2f}", row.note]
                print(f"| {' | '.join(cells)} |", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, at tiny sizes"
    print(f"\nOn {where}, with torch {torch.__version__}." + f" FAILED: {', '.join(failed)}" * bool(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

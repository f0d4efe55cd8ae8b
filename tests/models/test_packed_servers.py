"""Servers run packed weights with the numbers of the unpacked model, and never mix two packings."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import transformers

from experts import NoReplicaError, RemoteModelForCausalLM, RemoteSequential, allocator
from experts.errors import UsageError
from experts.models.blocks.causal import chain_model
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.loading import empty_model, fill
from experts.packed import PackedWeight, quantize
from experts.server.hosting import identity
from experts.server.options import ServerOptions
from experts.server.parallel.plan import make_shard, open_whole
from experts.server.server import Server
from tests.helpers import reused_node
from tests.models import quantized, tiny

IDS = torch.arange(3, 15).view(2, 6)


def parts(name, split, kind="", indices=None, dtype="auto"):
    checkpoint = Checkpoint(name, kind)
    if split == "experts":
        return CheckpointExperts(checkpoint, indices, dtype)
    return CheckpointBlocks(BlockLoader(checkpoint, dtype), indices)


@pytest.fixture
def swarm():
    with ExitStack() as stack:
        dht = stack.enter_context(reused_node())

        def serve(hosted, **options):
            return stack.enter_context(
                Server(dht, lambda: (hosted, ""), ServerOptions(device="cpu", **options))
            )

        yield serve, partial(RemoteModelForCausalLM.from_pretrained, dht=dht, remote={"wait_timeout": 2})


def plain(folder, model_type="qwen3_moe"):
    tiny.model(model_type, num_hidden_layers=2).save_pretrained(folder / "plain")
    return str(folder / "plain")


def rounded(name, kind, split):
    """transformers' own model, with the values that `--quantize` gives the served weights."""
    checkpoint, model = Checkpoint(name, kind), transformers.AutoModelForCausalLM.from_pretrained(name)
    fill(packed := empty_model(checkpoint), checkpoint)
    served = {key: one for key, one in packed.state_dict().items() if split == "blocks" or "experts" in key}
    model.load_state_dict(served, strict=False)
    return model


def assert_runs_as(model, local):
    results = []
    for one in (model, local):
        x = one.get_input_embeddings()(IDS).detach().requires_grad_()
        logits = one(inputs_embeds=x).logits
        tokens = one.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3, do_sample=False)
        results.append((logits, *torch.autograd.grad(logits.square().mean(), x), tokens))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


PUBLISHED = {
    "fp8": quantized.fp8,
    "mxfp4": quantized.mxfp4,
    "int4": quantized.compressed,
    "gguf": partial(quantized.ggml, architecture="qwen35moe"),
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_moe_is_served_by_its_blocks_with_its_numbers(tmp_path, swarm, kind):
    serve, load = swarm
    name, local = PUBLISHED[kind](tmp_path)
    serve(hosted := parts(name, "blocks"))
    loader = BlockLoader(Checkpoint(name))
    assert_runs_as(
        chain_model(loader, RemoteSequential(loader.config, load.keywords["dht"], hosted.prefix), []).eval(),
        local,
    )


@pytest.mark.parametrize(
    ("write", "split"),
    [
        *((write, "experts") for write in PUBLISHED.values()),
        (partial(quantized.ggml, architecture="llama"), "blocks"),
    ],
    ids=[*PUBLISHED, "dense gguf"],
)
def test_a_published_format_is_served_and_exported_with_its_numbers(tmp_path, swarm, write, split):
    serve, load = swarm
    name, local = write(tmp_path)
    serve(hosted := parts(name, split))
    assert any(isinstance(one, PackedWeight) for one in hosted[next(iter(hosted))].parameters())
    assert_runs_as(model := load(name), local)
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), local.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("split", ["experts", "blocks"])
def test_a_model_keeps_to_one_packing_and_says_which(tmp_path, swarm, split):
    serve, load = swarm
    name = plain(tmp_path, "qwen3_moe" if split == "experts" else "qwen3")
    serve(parts(name, split, "int8", [0]))
    first = serve(parts(name, split, "int4"))
    assert_runs_as(model := load(name), rounded(name, "int4", split))
    first.close()
    serve(parts(name, split))
    with pytest.raises(NoReplicaError, match="packed as int4"):
        model(IDS)


@pytest.mark.parametrize("split", ["experts", "blocks"])
def test_a_client_packs_its_own_weights_and_no_others(tmp_path, swarm, split):
    serve, load = swarm
    tiny.model("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    serve(parts(name := str(tmp_path), split))
    model, local = load(name, quantize="int4"), tiny.load(name)
    kinds = {"embed_tokens": "int8"} | {f"{one}_proj": "int4" for one in "qkvo" if split == "experts"}
    for key, weight in local.named_parameters():
        if kind := kinds.get(key.split(".")[-2]):
            assert model.get_parameter(key).packing.name == kind
            weight.data = quantize(weight, kind).unpack()
    assert_runs_as(model, local)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tiny.load(tmp_path / "saved").state_dict(), local.state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match="no weights here to pack"):
        load(name, quantize="int8", thin=True)


@pytest.mark.parametrize("split", ["experts", "blocks"])
def test_a_server_refuses_to_train_packed_weights(tmp_path, swarm, split):
    with pytest.raises(UsageError, match=r"--train cannot train .* quantized"):
        swarm[0](parts(plain(tmp_path), split, "int8", [0]), train="sync")


def test_identity_and_sizes_follow_the_packing_and_unpack_nothing(tmp_path, monkeypatch):
    name, identities = plain(tmp_path), set()
    monkeypatch.delattr(PackedWeight, "unpack")
    for kind in ("", "int8", "int4", "int4"):
        loader = BlockLoader(Checkpoint(name, kind), "bfloat16")
        identities.add(identity.examine(block := loader.block(0)).identity)
        assert loader.block_bytes == sum(weight.nbytes for weight in block.parameters())
    assert len(identities) == 3


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_shards_of_a_packed_expert_stay_packed_and_add_up(tmp_path, kind):
    hosted = parts(quantized.fp8(tmp_path)[1].name_or_path, "experts", kind)
    uid, x, outputs = next(iter(hosted)), torch.randn(3, 64), []
    for rank in range(2):
        shard, read = open_whole(hosted, uid)
        make_shard(uid, shard, read, rank, 2, torch.device("cpu"))
        assert all(isinstance(weight, PackedWeight) for weight in shard.parameters())
        outputs.append(shard(x))
    torch.testing.assert_close(sum(outputs), hosted[uid](x))


def test_a_packed_block_runs_on_two_ranks(tmp_path, swarm):
    serve, load = swarm
    name, local = quantized.fp8(tmp_path, "qwen3")
    serve(parts(name, "blocks"), tensor_parallel=2)
    assert_runs_as(load(name), local)


PEAK = """
import re, sys, torch
from experts.models.blocks.loading import BlockLoader
from experts.models.storage.checkpoint import Checkpoint
from experts.models.mixtures.loading import CheckpointExperts
from experts.server.hosting.replica import HostedReplica

def used(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def host(make):
    module = HostedReplica("m.0", make(), torch.device("cpu")).module
    return module, module(torch.ones(1, 2, 256, dtype=torch.bfloat16, requires_grad=True))  # with its graph

torch.set_num_threads(1)
checkpoint, kept = Checkpoint(sys.argv[1], "int8"), []
loader, experts = BlockLoader(checkpoint), CheckpointExperts(checkpoint, [0])
for make, count in [(lambda: loader.block(0), 8), (lambda: experts[next(iter(experts))], 200)]:
    kept.append(host(make))  # imports what it needs
    before = used("VmRSS")
    kept += [host(make) for _ in range(count)]
    print((used("VmHWM") - before) / count / sum(weight.nbytes for weight in kept[-1][0].parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_and_running_takes_little_more_memory_than_the_packed_weights(tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "num_experts": 24, "moe_intermediate_size": 2048}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config("qwen3_moe", **sizes))
    for weight in model.bfloat16().to_empty(device="cpu").parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(tmp_path)
    as_a_server = {**os.environ, **allocator.environment()}
    ratios = subprocess.check_output([sys.executable, "-c", PEAK, str(tmp_path)], env=as_a_server).split()
    by_blocks, by_experts = map(float, ratios)
    assert by_blocks < 1.15 and by_experts < 1.15

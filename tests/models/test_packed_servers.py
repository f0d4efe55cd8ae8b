"""Servers run packed weights with the numbers of the unpacked model, and never mix two packings."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import transformers

from experts import NoReplicaError, RemoteModelForCausalLM, RemoteSequential
from experts.errors import UsageError
from experts.models.block_loading import BlockLoader, CheckpointBlocks
from experts.models.causal import chain_model
from experts.models.checkpoint import Checkpoint
from experts.models.expert_loading import CheckpointExperts
from experts.models.loading import empty_model, fill
from experts.packed import PackedWeight
from experts.server.hosting import identity
from experts.server.options import ServerOptions
from experts.server.parallel.plan import make_shard, open_whole
from experts.server.server import Server
from experts.swarm.node.dht import start_node
from tests.models import quantized, tiny

IDS = torch.arange(3, 15).view(2, 6)


def parts(name, split, quantize="", indices=None, dtype="auto"):
    checkpoint = Checkpoint(name, quantize)
    if split == "experts":
        return CheckpointExperts(checkpoint, indices, dtype)
    return CheckpointBlocks(BlockLoader(checkpoint, dtype), indices)


@pytest.fixture
def swarm():
    with ExitStack() as stack:
        dht = start_node()
        stack.callback(dht.shutdown)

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
from experts.models.block_loading import BlockLoader
from experts.models.checkpoint import Checkpoint
from experts.server.hosting.replica import HostedReplica

def host(loader, index):
    replica = HostedReplica("m.0", loader.block(index), torch.device("cpu"))
    x = torch.ones(1, 2, loader.config.hidden_size, dtype=loader.dtype, requires_grad=True)
    return replica, replica.module(x)  # with its graph

def used(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

torch.set_num_threads(1)
loader = BlockLoader(Checkpoint(sys.argv[1], "int8"))
first = host(loader, 0)  # imports what it needs
before, second = used("VmRSS"), host(loader, 1)
print((used("VmHWM") - before) / loader.block_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_and_running_a_block_takes_little_more_than_its_packed_weights(tmp_path):
    config = tiny.config("qwen3_moe", num_hidden_layers=2, num_experts=256, moe_intermediate_size=768)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.fill_(0.01)
    model.save_pretrained(tmp_path)
    assert float(subprocess.check_output([sys.executable, "-c", PEAK, str(tmp_path)])) < 1.15

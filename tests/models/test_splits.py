"""A client uses whichever split the swarm serves, and servers that choose their blocks cover the model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from experts import NoReplicaError, RemoteModelForCausalLM, connect
from experts.models.blocks.choice import choose_blocks
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import addresses, start_node
from scripts import architectures
from tests.models import tiny

IDS = torch.randint(3, 97, (2, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def node(stack):
    stack.callback((dht := start_node()).shutdown)
    return dht


@pytest.mark.parametrize(
    ("kind", "stored", "dtype"),
    [("deepseek_v3", torch.float32, "bfloat16"), ("gemma4_text", torch.bfloat16, "float32")],
)
def test_a_client_that_came_first_takes_each_dtype_that_transformers_would(
    stack, node, tmp_path, kind, stored, dtype
):
    tiny.model(kind, num_hidden_layers=2).to(stored).save_pretrained(tmp_path)
    early = RemoteModelForCausalLM.from_pretrained(tmp_path, dht=node)
    hosted = CheckpointExperts(Checkpoint(str(tmp_path)), None, dtype)
    stack.enter_context(Server(node, lambda: (hosted, ""), ServerOptions(device="cpu")))
    early(IDS)
    local = tiny.load(tmp_path, dtype=dtype)
    ours, theirs = (one.state_dict() | dict(one.named_buffers()) for one in (early, local))
    torch.testing.assert_close(ours, {key: theirs[key] for key in ours}, rtol=0, atol=0)
    assert early.config.dtype == local.config.dtype


def test_an_moe_is_split_as_its_servers_are(stack, node, tmp_path):
    folder = tiny.save(tmp_path, "mixtral", **tiny.MOE["mixtral"])
    checkpoint, expected = Checkpoint(folder), tiny.load(folder)(IDS).logits

    def serve(hosted):
        stack.enter_context(Server(node, lambda: (hosted, ""), ServerOptions(device="cpu")))

    def load(wait_timeout=30, **options):
        return RemoteModelForCausalLM.from_pretrained(
            folder, dht=node, remote={"wait_timeout": wait_timeout}, **options
        )

    def is_chain(model):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
        return hasattr(model, "blocks")

    early, blocks = load(wait_timeout=0.2), CheckpointBlocks(BlockLoader(checkpoint), None)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(load, split="wait")
        serve(blocks)
        assert is_chain(waiting.result())
    with pytest.raises(NoReplicaError, match=r"The swarm serves .* by blocks"):
        early(IDS)
    serve(CheckpointExperts(checkpoint, [0, 1]))
    assert is_chain(load())
    serve(CheckpointExperts(checkpoint, [2, 3]))
    assert not is_chain(load())
    assert is_chain(load(split="blocks"))


def test_servers_that_choose_at_once_cover_the_model(stack, node, tmp_path):
    folder = tiny.save(tmp_path, "llama", num_hidden_layers=9)
    loader, hosts = BlockLoader(Checkpoint(folder)), [node, connect(addresses(node))]
    stack.callback(hosts[1].shutdown)

    def choose(at, count):
        return choose_blocks(
            hosts[at % 2], loader, "chain", count * loader.block_bytes, False, f"server {at}"
        )

    with ThreadPoolExecutor(4) as threads:
        spans = list(threads.map(choose, range(4), [2, 3, 1, 3]))
    assert sorted(index for span in spans for index in span) == list(range(9))


@pytest.mark.parametrize("model_type", ["gpt_oss", "phi3", "bert"])
def test_the_manuals_table_is_what_servers_say(model_type):
    (row,) = [
        line
        for line in architectures.PAGE.read_text().splitlines()
        if f"`{model_type}`" in line and line.startswith(("| yes", "| no"))
    ]
    assert row.startswith(architectures.ROWS[architectures.ways(model_type)])

"""A tensor-parallel server is one more replica of the same experts."""

from collections import ChainMap
from contextlib import ExitStack

import psutil
import pytest
import torch
from torch import nn

from experts import (
    BalancedRemoteExpert,
    ExpertsError,
    NoReplicaError,
    RemoteExpertError,
    RemoteModelForCausalLM,
    local_swarm,
)
from experts.client.pool.adapter import CarriedAdapter, LowRank
from experts.errors import UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.stacks import GatedExpert, find_stacks, weight_names
from experts.models.storage.checkpoint import Checkpoint
from experts.server.parallel.plan import make_shard, open_whole
from tests.cli.processes import EXPERTS, Process
from tests.helpers import eventually, output_and_grad, remote, serve_here
from tests.models import tiny
from tests.modules import DIM, Ffn, seeded

IDS = torch.randint(2, 97, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [3], [5]])).long()
CPU = torch.device("cpu")


def one_expert(kind):
    stack = next(iter(find_stacks(tiny.model(kind, hidden_size=DIM)).values())).module
    shapes = {name: getattr(stack, name).shape[1:] for name in weight_names(stack)}
    return GatedExpert(stack, {name: torch.randn(shape) / 4 for name, shape in shapes.items()})


EXPERTS_BY_NAME = {
    "ffn.0": seeded(lambda: nn.Sequential(nn.LayerNorm(DIM), Ffn(), nn.Dropout(0.5))),
    "kept.0": seeded(lambda: nn.Sequential(nn.Dropout(0.5).eval(), Ffn())),
    "gated.0": seeded(lambda: one_expert("mixtral")),
    "interleaved.0": seeded(lambda: one_expert("gpt_oss")),
    "ungated.0": seeded(lambda: one_expert("ergo")),
}


class Together(ChainMap):
    on_demand = True

    def skeleton(self, uid):
        return next((one.skeleton(uid) for one in self.maps[1:] if uid in list(one)), None)


class Lopsided(Ffn):
    """Given 13 rows, it raises on rank 0 alone."""

    def forward(self, x):
        y = super().forward(x)
        if len(x) == 13 and not torch.distributed.get_rank():
            raise ValueError("only here")
        return y


def with_biases(folder):
    """They start as zeros, which would hide one that is added twice."""
    model = tiny.load(folder)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(weight, std=0.1)
    model.save_pretrained(f"{folder}/biased")
    return f"{folder}/biased"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        kind: with_biases(tiny.save(tmp_path_factory.mktemp(kind), kind, **own))
        for kind, own in tiny.DENSE.items()
    }


@pytest.fixture(scope="module")
def swarm(folders):
    blocks = [
        CheckpointBlocks(BlockLoader(Checkpoint(folder)), None, ends=True) for folder in folders.values()
    ]
    with local_swarm({}, replicas=0) as swarm:
        swarm.add_server(
            Together(EXPERTS_BY_NAME | {"lopsided.0": Lopsided()}, *blocks), tensor_parallel=2, device="cpu"
        )
        yield swarm


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_sharded_blocks_give_the_whole_ones_logits_gradients_and_beams(swarm, folders, kind):
    def behaviour(model):
        embeds = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
        logits = model(inputs_embeds=embeds, attention_mask=MASK).logits[MASK.bool()]
        logits.square().mean().backward()
        return logits, embeds.grad, model.generate(IDS, attention_mask=MASK, max_new_tokens=6, num_beams=2)

    sharded = RemoteModelForCausalLM.from_pretrained(folders[kind], dht=swarm.dht, thin=kind == "gpt2")
    assert_close(behaviour(sharded), behaviour(tiny.load(folders[kind])))


def test_every_rank_follows_a_sessions_autocast(swarm, folders):
    blocks = RemoteModelForCausalLM.from_pretrained(folders["llama"], dht=swarm.dht).blocks
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(2))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), blocks.inference_session() as session:
        stepped, whole = torch.cat([session.step(x[:, :3]), session.step(x[:, 3:])], 1), blocks(x)
    torch.testing.assert_close(stepped, whole, rtol=0.05, atol=0.05)
    assert not torch.allclose(stepped, blocks(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("uid", EXPERTS_BY_NAME)
def test_a_sharded_expert_gives_the_whole_ones_numbers_also_after_a_bad_input(swarm, uid):
    expert, x = remote(swarm, uid[:-1]), torch.randn(5, DIM)
    with pytest.raises(RemoteExpertError):
        expert(torch.randn(5, 3))
    with pytest.raises(RemoteExpertError):
        expert(torch.ones(5, 3, dtype=torch.int16))  # which gloo cannot send
    for rows in (x, x[:0]):
        assert_close(output_and_grad(expert, rows), output_and_grad(EXPERTS_BY_NAME[uid], rows))


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_a_rank_reads_and_holds_about_half_of_a_block(folders, kind):
    blocks, sizes = CheckpointBlocks(BlockLoader(Checkpoint(folders[kind])), [0], "m"), []
    module, read = open_whole(blocks, "m.0")
    make_shard("m.0", module, lambda *part: sizes.append((t := read(*part)).numel()) or t, 1, 2, CPU)
    held, whole = (sum(weight.numel() for weight in one.parameters()) for one in (module, blocks["m.0"]))
    assert sum(sizes) == held < 0.52 * whole


def test_what_does_not_divide_is_refused_with_the_numbers(folders):
    blocks = CheckpointBlocks(BlockLoader(Checkpoint(folders["llama"])), [0], "m")
    for modules, size, words in [
        (blocks, 3, "4 heads do not divide among 3 ranks"),
        (blocks, 4, "2 key-value heads do not divide among 4 ranks"),
        ({"m.0": Ffn()}, 3, "64 features of 0.weight in m.0 do not divide among 3 ranks"),
        ({"m.0": nn.Linear(2, 2)}, 2, "give its module a tp_plan"),
    ]:
        with pytest.raises(UsageError, match=words):
            make_shard("m.0", *open_whole(modules, "m.0"), 0, size, CPU)


def test_a_sharded_expert_refuses_an_adapter(swarm):
    expert, term = remote(swarm, "gated."), LowRank("down_proj", torch.ones(1, 2), torch.ones(DIM, 1), 1.0)
    expert._pool.adapter = CarriedAdapter(lambda: [term])
    with pytest.raises(RemoteExpertError, match=r"gated\.0 is served with --tensor-parallel"):
        expert(torch.ones(2, DIM))


def test_a_module_whose_features_mix_between_its_layers_is_refused(swarm):
    with pytest.raises(ExpertsError, match=r"cannot be sharded.*its output changes"):
        swarm.add_server({"mixing.0": Ffn(activation=lambda: nn.Softmax(-1))}, tensor_parallel=2)


def test_when_a_rank_dies_its_server_exits_and_a_whole_replica_takes_over(swarm, folders):
    flags = [
        "serve",
        "--model",
        folders["llama"],
        "--prefix",
        "m",
        "--blocks",
        "0",
        "--peers",
        swarm.peers[0],
    ]
    block, x = BlockLoader(Checkpoint(folders["llama"])).block(0), torch.randn(2, 5, 32)
    with Process(EXPERTS, *flags, "--tensor-parallel", "2") as sharded, ExitStack() as stack:
        sharded.ready()
        expert = BalancedRemoteExpert(dht=swarm.dht, uid_prefix="m.")

        def kill_a_rank():
            stack.enter_context(serve_here(swarm.dht, {"m.0": block}))
            eventually(lambda: len(expert.expert_balancer.stats()) == 2)
            children = psutil.Process(sharded.popen.pid).children()
            (rank,) = [child for child in children if "parallel.follower" in " ".join(child.cmdline())]
            rank.kill()

        assert_close(output_and_grad(expert, x, between=kill_a_rank), output_and_grad(block, x))
        assert sharded.finish() == 1
        assert "its rank 1 has ended" in sharded.stderr
        eventually(lambda: len(expert.expert_balancer.stats()) == 1, 8)


def test_an_error_on_one_rank_alone_ends_the_server(swarm):
    with pytest.raises(NoReplicaError, match=r"rank 0 met ValueError\('only here'\)"):
        remote(swarm, "lopsided.", wait_timeout=0)(torch.randn(13, DIM))
    eventually(lambda: not swarm.servers[0].alive)

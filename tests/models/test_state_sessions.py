"""Sessions over layers that sum up a row in a state reorder, rewind and survive a kill, like any other."""

from contextlib import ExitStack

import pytest
import torch

from experts import RemoteModelForCausalLM, local_swarm
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from tests.helpers import eventually, replicas_of, serve_here, usage
from tests.models import tiny

KINDS = ["qwen3_next", "jamba", "gpt_oss", "gemma4_text"]
IDS = torch.randint(3, 128, (2, 11), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(11) >= torch.tensor([[0], [3]])).long()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {kind: str(tmp_path_factory.mktemp(kind)) for kind in KINDS}
    for kind, folder in found.items():
        tiny.model(kind).save_pretrained(folder)
    return found


def blocks(folders, indices):
    loaders = [BlockLoader(Checkpoint(folder)) for folder in folders.values()]
    return {uid: block for loader in loaders for uid, block in CheckpointBlocks(loader, indices).items()}


@pytest.fixture(scope="module")
def swarm(folders):
    with (
        local_swarm(blocks(folders, range(1, 4)), rowwise=True) as swarm,
        serve_here(swarm.dht, blocks(folders, range(1)), rowwise=True),
    ):
        yield swarm


def both(swarm, folder):
    return RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht), tiny.load(folder)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_session_rewinds_to_any_position_and_goes_on_in_any_order(swarm, folders, kind):
    model, local = both(swarm, folders[kind])
    cache, expected = model.new_cache(), local(IDS).logits
    model(IDS[:, :6], cache=cache)
    for steps, kept in [(1, 6), (3, 4)]:
        for _ in range(steps):
            model(IDS[:, :2].flip(0), cache=cache)
        cache.crop(kept)
        logits = model(IDS[:, kept : kept + 3], cache=cache).logits
        torch.testing.assert_close(logits, expected[:, kept : kept + 3], rtol=0, atol=1e-4)
        cache.crop(kept)
    cache.reorder_cache(torch.tensor(order := [1, 0, 1]))
    logits = model(IDS[order, 4:], cache=cache).logits
    torch.testing.assert_close(logits, expected[order, 4:], rtol=0, atol=1e-4)


def test_states_count_against_the_budget(swarm, folders):
    model, local = both(swarm, folders["qwen3_next"])
    eventually(lambda: not any(usage(model.blocks, "cache_bytes")))
    cache, layer = model(IDS, use_cache=True).cache, local(IDS, use_cache=True).cache.layers[0]
    assert usage(model.blocks[0], "cache_bytes")[0] > 2 * layer.recurrent_states[0].nbytes
    cache.reset()


def test_beams_are_unchanged_by_a_kill_in_mid_generation(swarm, folders):
    """All of the models are in the middle of a generation when their last server is killed."""
    options = {"attention_mask": MASK, "max_new_tokens": 8, "num_beams": 3, "eos_token_id": None}
    pairs, heirs = [both(swarm, folder) for folder in folders.values()], ExitStack()

    def generate_from(at):
        if at == len(pairs):
            heirs.enter_context(serve_here(swarm.dht, blocks(folders, range(1, 4)), rowwise=True))
            eventually(lambda: all(len(replicas_of(model.blocks[1])) == 2 for model, _ in pairs))
            swarm.servers[0].kill()
            return

        def interrupt(ids, scores):
            if ids.shape[1] == IDS.shape[1] + 4:
                generate_from(at + 1)
            return scores

        model, local = pairs[at]
        found = model.generate(IDS, logits_processor=[interrupt], **options)
        assert found.tolist() == local.generate(IDS, **options).tolist()

    with heirs:
        generate_from(0)
    assert not swarm.servers[0].alive

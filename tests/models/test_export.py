"""A model with remote parts has transformers' names, trains as the local one, and is saved as one."""

import copy
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

from experts import RemoteModelForCausalLM, RemoteOptimizer, offload_experts
from experts.errors import UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from tests.helpers import reused_node, swarm_in_this_process
from tests.models import tiny

IDS = torch.randint(2, 97, (16, 7), generator=torch.Generator().manual_seed(0))
IDS[0, 0] = tiny.COMMON["pad_token_id"]  # its embedding gets no gradient
EAGER = {"experts_implementation": "eager"}  # the others have no float64


def save(folder, kind, **settings):
    settings = {**(tiny.MOE | tiny.DENSE)[kind], "num_hidden_layers": 2, **settings}
    return tiny.save(folder, kind, **settings)


def load(folder):
    return tiny.load(folder, dtype=torch.float64, **EAGER)


def parts(folder, indices=None):
    checkpoint = Checkpoint(str(folder))
    if checkpoint.config.model_type in tiny.MOE:
        return dict(CheckpointExperts(checkpoint, indices, "float64"))
    return dict(CheckpointBlocks(BlockLoader(checkpoint, "float64"), indices, ends=True))


@contextmanager
def served(folder, train="sync", way="whole", **options):
    with swarm_in_this_process(parts(folder), node=reused_node, train=train) as swarm:
        if way == "offloaded":
            yield offload_experts(load(folder), dht=swarm.dht)
        else:
            yield RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, thin=way == "thin", **options)


def train(model, optimizer, batches=IDS[:3, None, :2]):
    """So few tokens that some experts get none."""
    for ids in batches:
        optimizer.zero_grad()
        model(ids).logits.square().mean().backward()
        optimizer.step()
    return optimizer


def assert_close(actual, expected, atol=1e-9):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_loads_as(folder, local):
    saved, report = tiny.load(folder, output_loading_info=True, **EAGER)
    assert not any(report.values())
    assert type(saved) is type(local)
    assert saved.config.architectures == [type(local).__name__]
    assert_close(saved.state_dict(), local.state_dict())


@pytest.mark.parametrize(
    ("kind", "way", "tied"),
    [
        ("mixtral", "whole", False),
        ("granitemoe", "whole", True),
        ("qwen2_moe", "offloaded", False),
        ("llama", "whole", True),
        ("bloom", "whole", True),
        ("gpt2", "thin", False),
        ("qwen3", "thin", False),
    ],
)
def test_names_steps_and_the_saved_checkpoint_are_the_local_models(tmp_path, kind, way, tied):
    local = load(base := save(tmp_path / "base", kind, tie_word_embeddings=tied))
    with served(base, way=way) as model:
        assert isinstance(model, type(local))
        shapes = [[(name, one.shape) for name, one in m.named_parameters()] for m in (model, local)]
        assert shapes[0] == shapes[1]
        states = [train(m, torch.optim.AdamW(m.parameters(), 1e-2)).state_dict() for m in (model, local)]
        assert_close(states[0]["state"], states[1]["state"])
        assert_close(model.state_dict(), local.state_dict())
        best = copy.deepcopy(model)
        train(model, torch.optim.SGD(model.parameters(), 1e-2))
        best.save_pretrained(tmp_path / "tuned", max_shard_size="40KB")
        model.load_state_dict(local.state_dict())
        assert_close(model(IDS).logits, local(IDS).logits)
    assert_loads_as(tmp_path / "tuned", local)
    assert len(parts(tmp_path / "tuned")) == len(parts(base))  # servers can read it too


@pytest.mark.parametrize(
    ("kind", "way"), [("olmoe", "whole"), ("qwen3_moe", "offloaded"), ("qwen2", "whole"), ("llama", "thin")]
)
def test_frozen_weights_are_saved_from_the_checkpoint_but_never_over_it(tmp_path, kind, way):
    local = load(base := save(tmp_path / "base", kind))
    with served(base, "frozen", way) as model:
        for one in (model, local) if way != "thin" else ():
            one.model.norm.weight.data *= 2
        model.save_pretrained(tmp_path / "saved")
        with pytest.raises(UsageError, match="save it somewhere else"):
            model.save_pretrained(base)
    assert_loads_as(tmp_path / "saved", local)


def test_a_shard_is_written_before_the_next_ones_weights_are_read(tmp_path, monkeypatch):
    with served(save(tmp_path / "base", "llama", num_hidden_layers=3), "frozen") as model:
        written, read = [], BlockLoader.block
        count = lambda: len(list(tmp_path.glob("saved/*.safetensors")))  # noqa: E731
        monkeypatch.setattr(BlockLoader, "block", lambda *given: written.append(count()) or read(*given))
        model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    assert written[-3] < written[-2] < written[-1]


def test_weights_that_cannot_be_had_are_refused_before_anything_is_written(tmp_path):
    base = save(tmp_path / "base", "mixtral")
    with served(base, "async") as model, pytest.raises(UsageError, match="--train async"):
        model.save_pretrained(tmp_path / "saved")
    with served(base, "frozen", "offloaded") as model:
        shutil.rmtree(base)
        tiny.save(base, "mixtral", seed=1, num_hidden_layers=2, **tiny.MOE["mixtral"])
        with pytest.raises(UsageError, match=f"is not the one in {base}"):
            model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_deep_copy_of_stacked_experts_trains_as_the_local_model(tmp_path):
    local = load(base := save(tmp_path, "mixtral"))
    with served(base) as model:
        twin = copy.deepcopy(model)
        assert_close(model.state_dict(), local.state_dict())
        for one in twin, local:
            train(one, torch.optim.AdamW(one.parameters(), 1e-2))
        assert_close(twin.state_dict(), local.state_dict())
        assert_close(model.state_dict(), load(base).state_dict())


@pytest.mark.parametrize(("kind", "way"), [("mixtral", "whole"), ("qwen2", "thin")])
def test_a_reset_takes_the_remote_weights_back_to_the_checkpoint(tmp_path, kind, way):
    first = load(base := save(tmp_path, kind)).state_dict()
    with served(base, way=way) as model:
        loss = model(IDS, labels=IDS).loss  # before anything has asked for its parameters
        remote = {name: one for name, one in model.named_parameters() if way == "thin" or ".experts." in name}
        loss.backward(inputs=list(remote.values()))
        torch.optim.SGD(remote.values(), 1.0).step()
        assert not any(torch.equal(one, first[name]) for name, one in remote.items())
        model.reset_parameters()
        assert_close(model.state_dict(), first)


@pytest.mark.parametrize(
    ("kind", "way", "name"),
    [("mixtral", "whole", "model.layers.1.mlp.experts.down_proj"), ("qwen2", "thin", "lm_head.weight")],
)
def test_a_write_to_a_state_dict_reaches_the_model_and_no_weight_is_swapped_in_vain(
    tmp_path, kind, way, name
):
    local = load(base := save(tmp_path / "base", kind))
    with served(base, way=way) as model:
        for one in model, local:
            one.state_dict()[name][1:].mul_(0.5)
        with pytest.raises(UsageError, match="cannot be replaced"):
            torch.func.functional_call(model, {name: local.get_parameter(name) * 2}, IDS)
        assert_close(model(IDS).logits, local(IDS).logits)
        model.save_pretrained(tmp_path / "saved", state_dict=model.state_dict())
    assert_loads_as(tmp_path / "saved", local)


def test_a_thin_model_trains_with_tied_ends_only_if_they_are_frozen(tmp_path):
    local = load(base := save(tmp_path / "base", "llama"))
    with served(base, way="thin") as model:
        with pytest.raises(UsageError, match="embedding and head are one tensor"):
            train(model, torch.optim.SGD(model.parameters(), 1e-2))
        for one in model, local:
            one.model.embed_tokens.requires_grad_(False)
            one.lm_head.requires_grad_(False)
            train(one, torch.optim.SGD(one.parameters(), 1e-2))
        model.save_pretrained(tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", local)


def test_a_layer_of_which_only_some_experts_train_shows_and_saves_those(tmp_path):
    local = load(base := save(tmp_path / "base", "mixtral"))
    with swarm_in_this_process(parts(base, [0, 1]), node=reused_node, train="sync") as swarm:
        swarm.add_server(parts(base, [2, 3]), train="frozen")
        model = RemoteModelForCausalLM.from_pretrained(base, dht=swarm.dht)
        assert "model.layers.0.mlp.experts.1.down_proj" in dict(model.named_parameters())
        for layer in local.model.layers:
            for weight in layer.mlp.experts.parameters():
                weight.register_hook(lambda grad: grad * torch.tensor([1, 1, 0, 0])[:, None, None])
        for one in model, local:
            train(one, torch.optim.SGD(one.parameters(), 1e-2))
        model.save_pretrained(tmp_path / "saved")
        model.load_state_dict(local.state_dict())
    assert_loads_as(tmp_path / "saved", local)


@pytest.mark.parametrize(("kind", "shard"), [("mixtral", "2GB"), ("qwen3_moe", "40KB"), ("gpt2", "2GB")])
def test_trainer_trains_saves_and_resumes_to_the_local_runs_weights(tmp_path, kind, shard):
    def run(model, name, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / name, max_steps=4, save_steps=2, learning_rate=1e-2, weight_decay=0.1, use_cpu=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return model.state_dict()

    # Servers in this process would draw their dropout masks from Trainer's generator.
    base = save(tmp_path / "base", kind, attn_pdrop=0.0, resid_pdrop=0.0)
    expected = run(load(base), "local")
    with served(base) as model:
        own = model.save_pretrained
        model.save_pretrained = lambda *given, **options: own(*given, **options, max_shard_size=shard)
        assert_close(run(model, "remote"), expected)
    with served(base) as model:
        assert_close(run(model, "resumed", str(tmp_path / "remote/checkpoint-2")), expected)


@pytest.mark.parametrize(("kind", "way"), [("mixtral", "whole"), ("gpt2", "whole"), ("bloom", "thin")])
def test_a_state_that_the_first_release_saved_resumes(tmp_path, kind, way):
    """The file has the model's and the RemoteOptimizer's state after a step, and the next step's logits."""
    saved = torch.load(Path(__file__).with_name("first_release.pt"))[kind]
    model = tiny.load(save(tmp_path / "random", kind, **saved["config"]))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight) % 7 - 3) / 8
    model.save_pretrained(tmp_path / "base")
    with served(tmp_path / "base", way=way) as model:
        optimizer = RemoteOptimizer(model, local=torch.optim.AdamW(model.parameters(), 1e-2), lr=1e-2)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, [saved["ids"]])
        assert_close(model(saved["ids"]).logits, saved["logits"])

import shutil
from pathlib import Path

import peft
import pytest
import torch

from experts import RemoteModelForCausalLM, offload_experts
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.tensors import FileTensor
from tests.cli.processes import EXPERTS, Process
from tests.helpers import remote, swarm_in_this_process
from tests.models import released_moe, tiny

IDS = torch.randint(2, 97, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [3]])).long()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny.save(tmp_path_factory.mktemp(kind), kind, **own) for kind, own in tiny.MOE.items()}


@pytest.fixture(scope="module")
def swarm(folders):
    with swarm_in_this_process() as swarm:
        for indices in (range(2), range(2, 4)):
            experts = {
                uid: m
                for folder in folders.values()
                for uid, m in CheckpointExperts(Checkpoint(folder), indices).items()
            }
            swarm.add_server(experts)
        yield swarm


def behaviour(model):
    out = model(IDS, MASK, labels=IDS, output_router_logits=True)
    out.loss.backward()
    grads = {name: weight.grad for name, weight in model.named_parameters() if ".experts." not in name}
    return (
        out.logits,
        out.loss,
        grads,
        model.generate(IDS, attention_mask=MASK, max_new_tokens=8, do_sample=False),
    )


@pytest.mark.parametrize("kind", tiny.MOE)
@pytest.mark.parametrize("way", ["offloaded", "loaded without experts"])
def test_forward_backward_and_generate_are_transformers_own(swarm, folders, kind, way):
    local = tiny.load(folders[kind])
    if way == "offloaded":
        model = offload_experts(tiny.load(folders[kind]), dht=swarm.dht)
    else:
        model = RemoteModelForCausalLM.from_pretrained(folders[kind], dht=swarm.dht)
    assert type(model) is type(local)
    assert not [name for name in model.state_dict() if ".experts." in name]
    torch.testing.assert_close(behaviour(model), behaviour(local), rtol=1e-4, atol=1e-4)


def test_lora_adapters_train_through_frozen_remote_experts(swarm, folders):
    def train(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).train()
        optimizer, losses = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1), []
        for _ in range(4):
            optimizer.zero_grad()
            (loss := model(IDS, labels=IDS).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    losses = train(RemoteModelForCausalLM.from_pretrained(folders["granitemoe"], dht=swarm.dht))
    assert losses == pytest.approx(train(tiny.load(folders["granitemoe"])), rel=1e-4)
    assert losses[-1] < losses[0]


def test_a_client_in_another_dtype_finds_the_same_servers(swarm, folders):
    model = RemoteModelForCausalLM.from_pretrained(folders["mixtral"], dht=swarm.dht, dtype=torch.bfloat16)
    assert model(IDS).logits.dtype == torch.bfloat16


def test_a_folder_may_be_named_from_the_home_directory(swarm, folders, monkeypatch):
    folder = Path(folders["mixtral"])
    monkeypatch.setenv("HOME", str(folder.parent))
    model = RemoteModelForCausalLM.from_pretrained(f"~/{folder.name}", dht=swarm.dht)
    torch.testing.assert_close(
        model(IDS).logits, tiny.load(folders["mixtral"])(IDS).logits, rtol=1e-4, atol=1e-4
    )


def test_another_training_of_the_same_architecture_has_other_names(folders, tmp_path):
    other = tiny.save(tmp_path, "mixtral", seed=1, **tiny.MOE["mixtral"])
    assert not set(CheckpointExperts(Checkpoint(other), None)) & set(
        CheckpointExperts(Checkpoint(folders["mixtral"]), None)
    )


def test_a_server_reads_only_its_own_experts_and_the_routers(folders, monkeypatch):
    checkpoint, offsets, read = Checkpoint(folders["olmoe"]), set(), FileTensor.read_into
    monkeypatch.setattr(
        FileTensor, "read_into", lambda self, to: offsets.add((self.file, self.offset)) or read(self, to)
    )
    assert len(dict(CheckpointExperts(checkpoint, [2]))) == 3
    keys = {key for key, one in checkpoint.tensors.items() if (one.file, one.offset) in offsets}
    assert keys == {key for key in checkpoint.tensors if ".experts.2." in key or ".mlp.gate.weight" in key}


def test_servers_checkpoints_of_0_1_0_resume_with_no_flag(tmp_path):
    saved = shutil.copytree(Path(released_moe.__file__).with_suffix(""), tmp_path / "checkpoints")
    experts, x = {}, torch.ones(1, 8)
    for kind in tiny.MOE:
        experts |= CheckpointExperts(Checkpoint(released_moe.save(tmp_path / kind, kind)), [0])
    with swarm_in_this_process(experts, train="sync", optimizer="sgd", checkpoint_dir=saved) as swarm:
        for uid, local in experts.items():
            local(x).sum().backward()
            torch.optim.SGD(local.parameters(), 0.1).step()
            torch.testing.assert_close(remote(swarm, uid[:-1]).state_dict(), local.state_dict())


def test_generation_goes_on_when_its_only_server_is_killed_and_another_comes(tmp_path):
    @torch.enable_grad()  # a server's trials would switch it on for the rest of `generate`
    def replace_the_server(ids, scores):
        if ids.shape[1] == IDS.shape[1] + 2:
            doomed.popen.kill()
            swarm.add_server(dict(CheckpointExperts(Checkpoint(str(tmp_path)), None)))
        return scores

    (local := tiny.model("qwen3_next")).save_pretrained(tmp_path)
    options = {"attention_mask": MASK, "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    with (
        swarm_in_this_process() as swarm,
        Process(
            EXPERTS, "serve", "--model", tmp_path, "--experts", "0:4", "--peers", swarm.peers[0]
        ) as doomed,
    ):
        doomed.ready()
        model = RemoteModelForCausalLM.from_pretrained(tmp_path, dht=swarm.dht)
        tokens = model.generate(IDS, logits_processor=[replace_the_server], **options)
        assert doomed.popen.poll() == -9
    assert torch.equal(tokens, local.generate(IDS, **options))


def test_what_cannot_be_served_is_refused_by_name(swarm, folders, tmp_path):
    dense = tiny.save(tmp_path, "gemma", head_dim=8)
    for attempt in (
        lambda: CheckpointExperts(Checkpoint(dense), None),
        lambda: offload_experts(tiny.load(dense), dht=swarm.dht),
    ):
        with pytest.raises(ValueError, match=r"architecture gemma .*experts interface"):
            attempt()
    with pytest.raises(ValueError, match="expert 15, but each layer has 4"):
        CheckpointExperts(Checkpoint(folders["olmoe"]), range(16))
    with pytest.raises(ValueError, match="--dtype int8"):
        CheckpointExperts(Checkpoint(folders["olmoe"]), None, "int8")
    with pytest.raises(ValueError, match="absent is not a folder"):
        CheckpointExperts(Checkpoint(str(tmp_path / "absent")), None)

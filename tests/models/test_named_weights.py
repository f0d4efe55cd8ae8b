"""Whoever names a checkpoint gets its numbers, or an error that says what the swarm does serve."""

import copy
import json
import os
import shutil
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch

from experts import (
    ExpertsError,
    NoReplicaError,
    RemoteModelForCausalLM,
    RemoteOptimizer,
    RemoteSequential,
    offload_experts,
)
from experts.client.expert import Resettable
from experts.client.pool.choice import ModelChoice
from experts.client.pool.readiness import await_pools
from experts.errors import UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage import fingerprint
from experts.models.storage.checkpoint import Checkpoint
from experts.server.hosting import identity
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.records.announce import Announcer
from tests.helpers import assert_same, reused_node
from tests.models import tiny

IDS = torch.randint(2, 97, (2, 7), generator=torch.Generator().manual_seed(0))


class Swarm:
    """Its servers are in this process, which saves their imports."""

    def __init__(self, stack):
        self.dht, self._stack = stack.enter_context(reused_node()), stack

    def serve(self, folder, indices=None, dtype="auto", prefix=None, variant=None, **options):
        hosted = parts(folder, indices, dtype, prefix, variant)
        options = ServerOptions(device="cpu", **options)
        return self._stack.enter_context(Server(self.dht, lambda: (hosted, ""), options))

    def load(self, folder, wait_timeout=5, **options):
        remote = {"wait_timeout": wait_timeout}
        return RemoteModelForCausalLM.from_pretrained(folder, dht=self.dht, remote=remote, **options)


@pytest.fixture
def swarm():
    with ExitStack() as stack:
        yield Swarm(stack)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def parts(folder, indices=None, dtype="auto", prefix=None, variant=None):
    checkpoint = Checkpoint(folder, variant=variant)
    if checkpoint.config.model_type in tiny.MOE:
        return CheckpointExperts(checkpoint, indices, dtype, prefix)
    return CheckpointBlocks(BlockLoader(checkpoint, dtype), indices, prefix)


def save(folder, kind, dtype=torch.float32):
    tiny.save(folder, kind, num_hidden_layers=2, **tiny.MOE.get(kind, {}))
    return (
        folder.as_posix() if dtype is torch.float32 else resave(tiny.load(folder, dtype=dtype), f"{folder}2")
    )


def resave(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    return str(folder)


def tuned(folder, part):
    model = tiny.load(folder)
    for name, weight in model.named_parameters():
        if part in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def edited(folder, to, **settings):
    path = shutil.copytree(folder, to) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(to)


def assert_runs_as(model, local):
    torch.testing.assert_close(model(IDS).logits, local(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "prefix"), [("llama", None), ("mixtral", None), ("llama", "m")])
def test_a_fine_tune_never_runs_on_its_base_and_with_both_served_each_gets_its_own(
    swarm, tmp_path, kind, prefix
):
    base = save(tmp_path / "base", kind)
    other = resave(tuned(base, "experts" if kind == "mixtral" else "layers.0."), tmp_path / "tuned")
    swarm.serve(base, prefix=prefix)
    with pytest.raises(NoReplicaError, match=f"no server has {other}.*The swarm serves {base} "):
        swarm.load(other, wait_timeout=None, prefix=prefix)
    wanted = parts(other, prefix=prefix)
    with pytest.raises(NoReplicaError, match=f"The swarm serves {base} "):
        await_pools(swarm.dht, list(wanted), 1, time.monotonic(), ModelChoice(wanted, wanted.origin.model))
    swarm.serve(other, prefix=prefix)
    for folder in base, other:
        assert_runs_as(copy.deepcopy(swarm.load(folder, prefix=prefix)), tiny.load(folder))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_variant_or_an_adapter_beside_the_weights_is_another_model(swarm, tmp_path, kind):
    base = save(tmp_path / "base", kind)
    tuned(base, "mlp").save_pretrained(tmp_path / "variant", variant="v")
    shutil.copy(tmp_path / "variant" / "model.v.safetensors", base)
    adapted = shutil.copytree(base, tmp_path / "adapted")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.load(base), lora).save_pretrained(adapted)
    swarm.serve(base, prefix="m")
    for folder, options in (base, {"variant": "v"}), (str(adapted), {}):
        with pytest.raises(NoReplicaError, match=f"The swarm serves {base} "):
            swarm.load(folder, wait_timeout=None, prefix="m", **options)
    for folder, options in (base, {"variant": "v"}), (str(adapted), {}):
        swarm.serve(folder, prefix="m", **options)
        assert_runs_as(swarm.load(folder, prefix="m", **options), tiny.load(folder, **options))


def test_a_model_with_other_names_is_told_at_once_what_is_served(swarm, tmp_path):
    swarm.serve(base := save(tmp_path / "base", "llama"))
    with pytest.raises(NoReplicaError, match=f"The swarm serves {base} "):
        swarm.load(resave(tuned(base, "layers"), tmp_path / "tuned"), wait_timeout=None)


@pytest.mark.parametrize("difference", ["config", "dtype"])
def test_hosts_that_differ_form_no_chain_even_by_a_bare_name(swarm, tmp_path, difference):
    base = save(tmp_path / "base", "llama")
    swarm.serve(base, [0], prefix="m")
    if difference == "config":
        swarm.serve(edited(base, tmp_path / "other", rms_norm_eps=0.1), [1], prefix="m")
    else:
        swarm.serve(base, [1], "bfloat16", "m")
    why = f"no replica of m.1.*it serves {tmp_path}"
    with pytest.raises(NoReplicaError, match=why):
        swarm.load(base, wait_timeout=0, prefix="m")(IDS)
    with pytest.raises(NoReplicaError, match=why):
        RemoteSequential(2, swarm.dht, "m", wait_timeout=0)(torch.zeros(1, 2, 32))


def test_a_killed_servers_record_does_not_decide_the_dtype(swarm, tmp_path):
    base, x = save(tmp_path, "llama"), torch.randn(1, 2, 32)
    live = swarm.serve(base, prefix="m")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        own = {"id": "dead", "address": unused.getsockname(), "p2p": (), "started": 1.0}
        left = [replace(one, **own, identity="other", dtype="bfloat16") for one in live.records()]
        with closing(Announcer(swarm.dht, lambda: left)) as announcer:
            announcer.start()
            model = swarm.load(base, prefix="m")
            assert_runs_as(model, tiny.load(base))
            assert_same(RemoteSequential(2, swarm.dht, "m", wait_timeout=10).eval()(x), model.blocks(x))


def test_two_checkpoints_that_share_a_block_do_not_share_its_training(swarm, tmp_path):
    base = save(tmp_path / "base", "llama")
    other = resave(tuned(base, "layers.0."), tmp_path / "tuned")
    one, two = (swarm.serve(folder, [1], train="sync").records()[0] for folder in (base, other))
    assert (one.uid == two.uid, one.identity == two.identity) == (True, False)


def test_offloading_needs_the_served_experts_and_leaves_the_rest_to_the_user(swarm, tmp_path):
    swarm.serve(base := save(tmp_path, "mixtral"), prefix="m")
    for part in "self_attn", "mlp.gate.":
        local = tuned(base, part)
        assert_runs_as(offload_experts(copy.deepcopy(local), dht=swarm.dht, prefix="m"), local)
    for dtype in torch.bfloat16, torch.float16, torch.float64:
        model = offload_experts(tiny.load(base, dtype=dtype), dht=swarm.dht, prefix="m")
        assert model(IDS).logits.dtype == dtype
    for changed in tuned(base, "experts"), tiny.load(base, hidden_act="relu"):
        with pytest.raises(NoReplicaError, match=f"The swarm serves {base} "):
            offload_experts(changed, dht=swarm.dht, prefix="m")
    slightly = tiny.load(base)
    slightly.model.layers[1].mlp.experts.down_proj.data[:, 3, 3] += 1e-6
    with pytest.raises(NoReplicaError, match="whose expert is not the one in this model"):
        offload_experts(slightly, dht=swarm.dht, prefix="m", wait_timeout=0)(IDS)


def test_an_override_of_the_config_is_followed_or_refused(swarm, tmp_path):
    swarm.serve(base := save(tmp_path, "mixtral"))
    assert_runs_as(swarm.load(base, num_experts_per_tok=1), tiny.load(base, num_experts_per_tok=1))
    with pytest.raises(UsageError, match=r"hidden_act is relu, but .* with silu"):
        swarm.load(base, hidden_act="relu")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_client_follows_the_served_dtype_even_if_it_came_first(swarm, tmp_path, kind):
    folder = save(tmp_path / "base", kind, torch.bfloat16)
    early = swarm.load(folder)
    swarm.serve(folder, dtype="float32")
    for model in early, swarm.load(folder):
        assert_runs_as(model, tiny.load(folder, dtype=torch.float32))
    assert swarm.load(folder, dtype=torch.bfloat16)(IDS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(("kind", "train"), [("llama", "sync"), ("mixtral", "sync"), ("llama", "async")])
def test_trained_weights_go_only_to_trainers_and_to_those_who_ask(swarm, tmp_path, kind, train):
    def step(model):
        optimizer = RemoteOptimizer(model, lr=0.1, job="tuning") if train == "sync" else None
        model.train()(IDS, labels=IDS).loss.backward()
        if optimizer:
            optimizer.step()
            optimizer.close()
        return model.eval()(IDS).logits

    base = save(tmp_path, kind)
    swarm.serve(base, train=train, **{"target_rows": 1} if train == "async" else {})
    assert_runs_as(reader := swarm.load(base), local := tiny.load(base))
    first = step(swarm.load(base))
    for call in reader, partial(reader.generate, max_new_tokens=1), swarm.load(base):
        with pytest.raises(ExpertsError, match=r"no longer has the weights of .* step 1\. .*trained=True"):
            call(IDS)
    resumed = step(swarm.load(base))
    assert not torch.equal(resumed, first)
    swarm.serve(base)
    assert_runs_as(swarm.load(base), local)
    assert_same(swarm.load(base, trained=True)(IDS).logits, resumed)


@pytest.mark.parametrize(
    ("kind", "uid", "former"),
    [
        ("llama", "llama-2f4c75a5.0", "ef3c7e6f354b0864"),
        ("mixtral", "mixtral-21bf0a95.0.0", "3377e78d9a913a99"),
    ],
)
def test_names_and_identities_are_those_in_the_first_releases_server_checkpoints(tmp_path, kind, uid, former):
    model = tiny.load(save(tmp_path / "random", kind))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight) % 7 - 3) / 8
    assert identity.examine(parts(resave(model, tmp_path / "fixed"))[uid]).former == former


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_pool_that_was_reset_has_the_checkpoints_own_weights_again(swarm, tmp_path, kind):
    swarm.serve(base := save(tmp_path, kind), train="sync")
    reader, model = swarm.load(base), swarm.load(base)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(ExpertsError, match="no longer has the weights"):
        reader(IDS)
    for part in model.modules():
        if isinstance(part, Resettable):
            part.reset_parameters()
    assert_runs_as(reader, tiny.load(base))


def test_the_fingerprint_follows_every_tensor_and_setting_but_not_the_folder(tmp_path):
    base = save(tmp_path / "base", "llama")
    same = edited(base, tmp_path / "same", use_cache=False, transformers_version="9", dtype="float16")
    others = [
        edited(base, tmp_path / "unknown", novel=1),
        resave(tuned(base, "model.norm"), tmp_path / "norm"),
    ]
    assert Checkpoint(same).fingerprint == Checkpoint(base).fingerprint
    assert len({Checkpoint(folder).fingerprint for folder in [base, *others]}) == 3


def test_a_file_is_hashed_once_until_it_is_edited_and_nothing_is_written_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    folder, opened, real = Path(save(tmp_path / "base", "llama")), [], Path.open
    files, running = sorted(folder.iterdir()), parts(str(folder))
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path.suffix) or real(path, *a, **k))
    assert Checkpoint(str(folder)).fingerprint == running.origin.model
    assert ".safetensors" not in opened
    assert sorted(folder.iterdir()) == files
    for shard in folder.glob("*.safetensors"):
        before, data = shard.stat(), shard.read_bytes()
        shard.write_bytes(data[:-4] + b"1234")
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Checkpoint(str(folder)).fingerprint != running.origin.model
    for shard in folder.glob("*.safetensors"):
        shard.touch()
    with pytest.raises(ExpertsError, match="has changed since the model"):
        dict(running)


def test_a_folder_that_lacks_a_shard_needs_its_hash(tmp_path):
    whole, shard = (
        Checkpoint(save(tmp_path / "base", "llama")).fingerprint,
        min(tmp_path.glob("*/*.safetensors")),
    )
    line = f"{fingerprint.hash_file(shard)}  {shard.name}\n"
    shard.unlink()
    with pytest.raises(UsageError, match=f"lacks {shard.name}.*SHA256SUMS"):
        parts(str(shard.parent), prefix="m")
    (shard.parent / "SHA256SUMS").write_text(line)
    assert Checkpoint(str(shard.parent)).fingerprint == whole


def test_a_hub_model_is_its_folders_model_without_a_download(tmp_path, monkeypatch):
    folder, repo, commit = Path(save(tmp_path / "base", "llama")), tmp_path / "models--a--b", "c" * 40
    absent, *present = sorted(folder.glob("*.safetensors"))
    shutil.copytree(folder, repo / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors"))
    (repo / "blobs").mkdir()
    for shard in present:
        blob = shutil.copy(shard, repo / "blobs" / fingerprint.hash_file(shard))
        (repo / "snapshots" / commit / shard.name).symlink_to(blob)
    published = {absent.name: SimpleNamespace(etag=fingerprint.hash_file(absent))}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda url, **_: published.pop(Path(url).name)
    )
    for _ in range(2):  # the second time, the hub is not asked
        hub = Checkpoint("a/b", cache_dir=tmp_path, revision=commit)
        assert hub.fingerprint == Checkpoint(str(folder)).fingerprint

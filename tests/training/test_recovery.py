"""A job goes on whole, or says what was lost."""

import copy
import os
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from experts import ExpertsError, NoReplicaError, RemoteMoE, RemoteOptimizer, local_swarm
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.server.training import checkpoint
from experts.wire.manifest import read_manifest
from tests.helpers import eventually, remote, reused_node, serving
from tests.modules import DIM
from tests.training.jobs import EXPERT, LR, assert_alike, local_job, loss_of, remote_job, train

NEVER_S = 3000.0


@contextmanager
def hosts():
    """A new swarm, whose servers run in this process. Ending it is as good as losing every host."""
    with ExitStack() as stack:
        dht = stack.enter_context(reused_node())

        def serve(*uids, **options):
            modules = {uid: copy.deepcopy(EXPERT) for uid in uids}
            options = ServerOptions(**{"train": "sync", "device": "cpu", "lr": LR, **options})
            return stack.enter_context(Server(dht, lambda: (modules, ""), options))

        def client(prefix, count=1, **options):
            options = {"wait_timeout": 2, "job": "run", **options}
            experts = [remote(swarm, prefix, index=index, **options) for index in range(count)]
            return nn.Sequential(*map(stack.enter_context, experts))

        yield (swarm := SimpleNamespace(dht=dht, serve=serve, client=client))


@pytest.fixture(scope="module")
def swarm():
    with hosts() as swarm:
        yield swarm


def trained_locally(count, steps):
    model = nn.Sequential(*(copy.deepcopy(EXPERT) for _ in range(count)))
    train(model, torch.optim.AdamW(model.parameters(), LR), steps)
    return model


def start_two(swarm, prefix, folder):
    """Two experts on one server, and a third on another."""
    for name, indices in {"a": (0, 1), "b": (2,)}.items():
        uids = [f"{prefix}{index}" for index in indices]
        swarm.serve(*uids, checkpoint_dir=folder / name, checkpoint_every_s=NEVER_S)
    return swarm.client(prefix, 3, replicas=1)


def steps_in(folder):
    return sorted(int(path.stem.split("-")[-1]) for path in folder.glob("*/.save-points/*/*"))


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    """Copies of a job's folders at its save points of steps 2, 4 and 6, each taken a step later."""
    root = tmp_path_factory.mktemp("disks")
    with hosts() as swarm:
        model = start_two(swarm, "job.", root / "live")
        optimizer = RemoteOptimizer(model)
        points = optimizer._trainer._coordinator._save_points
        train(model, optimizer, [0])
        for step in (2, 4, 6):
            points._made_at = points._look_at = -NEVER_S
            train(model, optimizer, [step - 1, step])
            eventually(lambda step=step: steps_in(root / "live").count(step) == 3)
            shutil.copytree(root / "live", root / str(step))
    return root


def test_a_save_point_is_kept_only_until_a_later_one_is_known_to_be_whole(disks):
    assert steps_in(disks / "6") == [4, 4, 4, 6, 6, 6]


def test_a_round_of_checkpoints_has_the_manifest_once(disks):
    orders = [checkpoint.read(path)[1]["order"] for path in disks.glob("6/a/*.safetensors")]
    (order,) = filter(None, orders)
    assert {uid: one.step for uid, one in read_manifest(order).items()} == {f"job.{n}": 6 for n in range(3)}


@pytest.mark.parametrize(("first", "second", "step"), [("6", "6", 6), ("6", "4", 4), ("live", "6", 6)])
def test_a_job_resumes_whole_after_losing_every_host_even_in_a_save(
    disks, tmp_path, caplog, first, second, step
):
    shutil.copytree(disks / first / "a", tmp_path / "a")
    shutil.copytree(disks / second / "b", tmp_path / "b")
    with hosts() as swarm:
        model = start_two(swarm, "job.", tmp_path)
        train(model, RemoteOptimizer(model), [20, 21])
        assert_alike(model, trained_locally(3, [*range(step), 20, 21]))
    assert f"resuming from {tmp_path / 'b'}, at step {second}" in caplog.text
    assert (f"to {step}, job.1 from step" in caplog.text) == (first != second)


def test_an_expert_that_lost_its_steps_is_noticed_although_the_last_batch_missed_it(tmp_path):
    with hosts() as swarm:
        model = start_two(swarm, "job.", tmp_path)
        optimizer = RemoteOptimizer(model)
        train(model, optimizer, range(3))
        train(model[0], optimizer, [3])
    shutil.rmtree(tmp_path / "b")
    with hosts() as swarm:
        model = start_two(swarm, "job.", tmp_path)
        with pytest.raises(ExpertsError, match=r"job\.2 is behind: .* step 0, .* step 3"):
            train(model, RemoteOptimizer(model), [4])


def test_a_job_never_goes_back_to_a_save_point_of_an_earlier_trainer(disks, tmp_path):
    shutil.copytree(disks / "6", live := tmp_path / "live")
    for step in (20, 21):
        shutil.copytree(live / "b", tmp_path / "b", dirs_exist_ok=True)
        with hosts() as swarm:
            model = start_two(swarm, "job.", live)
            train(model, RemoteOptimizer(model), [step])
    shutil.copytree(tmp_path / "b", live / "b", dirs_exist_ok=True)  # it died before its last save
    with hosts() as swarm:
        model = start_two(swarm, "job.", live)
        with pytest.raises(ExpertsError, match=r"job\.2 is behind: .* step 7, .* step 8"):
            train(model, RemoteOptimizer(model), [22])


def test_loading_puts_a_job_right_also_where_a_server_came_back_with_those_very_weights(disks, tmp_path):
    shutil.copytree(disks / "6" / "a", tmp_path / "a")
    with hosts() as swarm:
        model = start_two(swarm, "job.", tmp_path)
        model.load_state_dict(trained_locally(3, []).state_dict())
        optimizer = RemoteOptimizer(model)
        assert not steps_in(tmp_path)
        train(model, optimizer, [0, 1])
        assert_alike(model, trained_locally(3, [0, 1]))


@pytest.mark.parametrize(("name", "value"), [("lr", "1e-3"), ("betas", 0.9), ("eps", None)])
def test_a_setting_of_the_wrong_type_is_refused_with_nothing_lost(swarm, name, value):
    swarm.serve(f"{name}.0")
    model = swarm.client(f"{name}.", replicas=1)
    optimizer = RemoteOptimizer(model)
    train(model, optimizer, range(2))
    optimizer.param_groups[0][name] = value
    with pytest.raises(ExpertsError, match=f"{name} should be like"):
        train(model, optimizer, [2])
    optimizer.close()
    assert_alike(model, trained_locally(1, range(2)))


def test_a_large_optimizer_state_is_loaded_in_several_requests(swarm, monkeypatch):
    swarm.serve("large.0", "large.1", "large.2")
    model = swarm.client("large.", 3, replicas=1)
    optimizer = RemoteOptimizer(model)
    train(model, optimizer, range(2))
    weights, moments = model.state_dict(), optimizer.state_dict()
    train(model, optimizer, [9])
    monkeypatch.setattr("experts.client.training.takeover._LOAD_TENSORS", 20)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, [2])
    assert_alike(model, trained_locally(3, range(3)))


def test_a_checkpoint_of_the_first_release_still_tells_of_the_other_experts():
    order = checkpoint.read(Path(__file__).with_name("format_1_with_steps.safetensors"))[1]["order"]
    assert read_manifest(order) == {"ffn.0": (2, 9, 1, 7), "ffn.1": (2, 9, 1, 5)}


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_stale_replica_tells_a_new_trainer_of_the_loss_and_takes_its_checkpoint(swarm, optimizer_first):
    prefix = f"stale{optimizer_first}."
    current = swarm.serve(f"{prefix}0")
    model = swarm.client(prefix, replicas=1)
    with RemoteOptimizer(model) as optimizer:
        train(model, optimizer, range(3))
        weights, moments = model.state_dict(), optimizer.state_dict()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experts.server.training.sync.catch_up.install", lambda *given: None)
        patch.setattr("experts.server.training.sync.catch_up._ADMISSION_S", 0.0)
        stale = swarm.serve(f"{prefix}0").replicas[f"{prefix}0"].training
        eventually(lambda: stale.published.step == 3)
        current.close()
        eventually(lambda: stale.published.step == 0)
    model = swarm.client(prefix)
    with RemoteOptimizer(model) as optimizer, pytest.raises(ExpertsError, match=r"behind.*load_state_dict"):
        train(model, optimizer, [3])
    model = swarm.client(prefix, wait_timeout=20)
    optimizer = RemoteOptimizer(model) if optimizer_first else None
    model.load_state_dict(weights)
    optimizer = optimizer or RemoteOptimizer(model)
    optimizer.load_state_dict(moments)
    train(model, optimizer, [3])
    assert_alike(model, trained_locally(1, range(4)))


def fail_once(optimizer, midway, error=torch.OutOfMemoryError):
    """Its next step raises, before it changes anything or once it has moved one weight."""

    def fail(optimizer, args, kwargs):
        hook.remove()
        if midway:
            optimizer.param_groups[0]["params"][0].detach().add_(1)
        raise error("out of memory")

    hook = optimizer.register_step_pre_hook(fail)


def optimizer_on(server, uid):
    return server.replicas[uid].training.train_state.optimizer


def test_a_replica_whose_step_fails_midway_copies_from_another(swarm):
    failing, other = swarm.serve("oom.0"), swarm.serve("oom.0")
    model = swarm.client("oom.", replicas=2, wait_timeout=20)
    optimizer = RemoteOptimizer(model)
    train(model, optimizer, [0])
    fail_once(optimizer_on(failing, "oom.0"), midway=True)
    train(model, optimizer, [1])
    eventually(lambda: failing.replicas["oom.0"].training.version.step == 2)
    other.close()
    train(model, optimizer, [2])
    assert_alike(model, trained_locally(1, range(3)))


def test_the_last_replicas_step_is_repeated_only_if_it_changed_nothing(swarm, tmp_path):
    server = swarm.serve("last.0", checkpoint_dir=tmp_path)
    model = swarm.client("last.", replicas=1)
    optimizer = RemoteOptimizer(model)
    fail_once(optimizer_on(server, "last.0"), midway=False)
    with pytest.raises(ExpertsError, match="out of memory"):
        train(model, optimizer, [0])
    optimizer.step()
    weights, moments = model.state_dict(), optimizer.state_dict()

    fail_once(optimizer_on(server, "last.0"), midway=True)
    with pytest.raises(ExpertsError, match=r"last\.0 failed midway on every replica \(OutOfMemoryError"):
        train(model, optimizer, [1])
    for use in (optimizer.step, model.state_dict):
        with pytest.raises(ExpertsError):
            use()
    assert server.unsaved() == []
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, [1])
    assert_alike(model, trained_locally(1, range(2)))


def test_half_stepped_weights_are_neither_saved_nor_made_whole_by_loading_moments(swarm, tmp_path):
    server = swarm.serve("half.0", checkpoint_dir=tmp_path)
    model = swarm.client("half.", replicas=1)
    optimizer = RemoteOptimizer(model)
    train(model, optimizer, [0])
    weights, moments = model.state_dict(), optimizer.state_dict()
    server._training.save()
    saved = (tmp_path / "half.0.safetensors").read_bytes()
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    fail_once(optimizer_on(server, "half.0"), midway=True)
    with pytest.raises(ExpertsError, match="failed midway"):
        train(model, optimizer, [1])
    with pytest.raises(ExpertsError, match="load the model's state_dict first"):
        optimizer.load_state_dict(moments)
    server._training.save()
    assert (tmp_path / "half.0.safetensors").read_bytes() == saved
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, [1])
    assert_alike(model, trained_locally(1, range(2)))


@pytest.mark.parametrize("fault", ["ctrl-c", "before", "midway"])
def test_the_local_optimizers_step_is_never_applied_twice(swarm, fault):
    swarm.serve(f"{fault}.0")
    (model, optimizer), local = remote_job(swarm.client(f"{fault}.", replicas=1)[0]), local_job()
    train(model, optimizer, [0])
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    if fault == "ctrl-c":
        hook = optimizer.local.register_step_post_hook(
            lambda *_: hook.remove() or os.kill(os.getpid(), signal.SIGINT)
        )
    else:
        fail_once(optimizer.local, fault == "midway", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, [1])
    if fault == "midway":
        for use in (optimizer.step, optimizer.zero_grad, optimizer.state_dict, model.state_dict):
            with pytest.raises(ExpertsError, match="local optimizer's step failed midway"):
                use()
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        loss_of(model, 1).backward()
    optimizer.step()
    train(*local, range(2))
    assert_alike(model, local[0])


def test_a_state_dict_raises_if_an_expert_was_never_seen_and_leaves_out_a_frozen_one(swarm):
    with pytest.raises(NoReplicaError, match=r"unseen\.0"):
        swarm.client("unseen.", wait_timeout=0.2).state_dict()
    with swarm.serve("frozen.0", train="frozen", lr=None):
        frozen = swarm.client("frozen.", replicas=1)
        options = {"in_features": DIM, "num_experts": 2, "top_k": 1, "on_missing": "skip", "wait_timeout": 2}
        with RemoteMoE(dht=swarm.dht, uid_prefix="frozen.", **options) as layer:
            eventually(lambda: serving(layer.experts[0]))
            assert list(layer.state_dict()) == ["router.weight"]
    assert frozen.state_dict() == {}


def test_leaving_a_local_swarm_saves_or_raises(tmp_path):
    with (
        pytest.raises(ExpertsError, match=r"may not have saved: cannot save ffn\.1"),
        local_swarm({"ffn.0": EXPERT, "ffn.1": EXPERT}, train="sync", checkpoint_dir=tmp_path) as swarm,
    ):
        model = nn.Sequential(remote(swarm), remote(swarm, index=1))
        train(model, RemoteOptimizer(model), range(3))
        (tmp_path / "ffn.1.safetensors").write_bytes(b"another program's")
    assert checkpoint.read(tmp_path / "ffn.0.safetensors")[1]["version"].step == 3
    assert not swarm.servers[0].alive

"""A checkpoint is whole or absent, moves only forward, and resumes the run that wrote it."""

import copy
import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from experts import BalancedRemoteExpert, ExpertsError, RemoteOptimizer, local_swarm
from experts.server.hosting.weights import load_weights
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.server.training import checkpoint
from experts.swarm.node.dht import addresses
from experts.wire.messages import Version
from tests.cli.processes import EXPERTS, Process
from tests.helpers import assert_same, eventually, remote, serve_here
from tests.modules import DIM, Ffn, seeded
from tests.training.jobs import EXPERT, LR, assert_alike, batch, local_job, remote_job, train
from tests.training.scaled import Scaled

UID, FILE = "team/ffn.0", "team%2Fffn.0.safetensors"


@pytest.fixture
def serve(dht, tmp_path):
    """A server in this process. Yields its one replica's training."""

    @contextmanager
    def serve(module=EXPERT, factory="", **options):
        options = ServerOptions(**{"train": "sync", "device": "cpu", "checkpoint_dir": tmp_path, **options})
        with Server(dht, lambda: ({UID: copy.deepcopy(module)}, factory), options) as server:
            yield server.replicas[UID].training

    return serve


def advance(training, step, gradient=1.0):
    with training.changed:
        train_state = training.train_state
        train_state.step({n: torch.full_like(w, gradient) for n, w in enumerate(train_state.parameters)}, 1.0)
        training.version = Version(1, step, 0, step)
        return training.snapshot()


def stored(path):
    return checkpoint.read(path)[1]


def saved_step(path):
    return stored(path)["version"].step if path.exists() else 0


@pytest.fixture
def saved(serve):
    with serve() as training:
        return advance(training, 1)


def test_a_restart_resumes_weights_moments_and_step_and_rewrites_nothing(serve, saved, tmp_path):
    inode = (tmp_path / FILE).stat().st_ino
    with serve() as training:
        assert_same(training.snapshot() | {"order": 0}, saved | {"order": 0})
    assert (tmp_path / FILE).stat().st_ino == inode


def test_the_weights_flag_reads_a_checkpoint(saved, tmp_path):
    module = Ffn().double()
    load_weights({UID: module}, tmp_path / FILE)
    assert_same(dict(module.state_dict()), saved["weights"])


def test_format_1_opens():
    owner, state = checkpoint.read(Path(__file__).with_name("format_1.safetensors"))
    assert (owner, state["version"]) == (("ffn.0", "0123456789abcdef", "SGD"), Version(2, 9, 1, 7))
    assert_same(state["weights"], {"weight": torch.tensor([[1.0, 2.0]])})
    assert_same(state["moments"], {"weight": {"momentum_buffer": torch.tensor([[0.5, -0.5]])}})


@pytest.mark.parametrize(
    ("spoil", "options", "said"),
    [
        (lambda data: data[:-10], {}, "is damaged .*move it away"),
        (lambda data: b"", {}, "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), {}, "is damaged .*fingerprint"),
        (lambda data: data.replace(b'"step":"1"', b'"step":"3"'), {}, "is damaged .*fingerprint"),
        (lambda data: safetensors.torch.save({}, {"experts_format": "2"}), {}, "has format 2.*upgrade"),
        (bytes, {"optimizer": "sgd", "adopt_checkpoint": True}, "was trained with AdamW, not SGD"),
        (bytes, {"module": Ffn(8), "adopt_checkpoint": True}, r"does not fit .*\[64, 16\].*\[32, 8\]"),
        (bytes, {"factory": "edited"}, "is of .* identity .*--adopt-checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_kept(serve, saved, tmp_path, spoil, options, said):
    path = tmp_path / FILE
    path.write_bytes(data := spoil(path.read_bytes()))
    with pytest.raises(ExpertsError, match=f"{FILE} {said}") as refusal, serve(**options):
        pass
    assert "\n" not in str(refusal.value)
    assert path.read_bytes() == data


def test_edited_code_needs_to_adopt_a_checkpoint_only_once(serve, saved):
    for adopt in (True, False):
        with serve(factory="edited", adopt_checkpoint=adopt) as training:
            assert_same(training.train_state.moments(), saved["moments"])


def test_a_checkpoint_of_0_1_0_opens_with_no_flag_and_from_then_on_knows_the_attributes(serve, tmp_path):
    (tmp_path / FILE).write_bytes(Path(__file__).with_name("scaled_0.1.0.safetensors").read_bytes())
    with pytest.raises(ExpertsError, match="--adopt-checkpoint"), serve(Scaled(2.0), "new", optimizer="sgd"):
        pass
    for _ in range(2):
        with serve(Scaled(2.0), optimizer="sgd") as training:
            assert_same(training.snapshot()["weights"], {"weight": torch.tensor([0.5, 0.5])})
    with pytest.raises(ExpertsError, match="attributes"), serve(Scaled(3.0), optimizer="sgd"):
        pass


def test_an_older_state_never_replaces_a_newer_one_in_a_shared_folder(serve, tmp_path):
    with serve() as older, serve() as newer:
        advance(older, 1)
        state = advance(newer, 2, gradient=-1.0)
    assert_same(stored(tmp_path / FILE)["weights"], state["weights"])


def test_another_experts_file_that_appears_later_is_not_replaced(serve, tmp_path):
    with (
        pytest.raises(ExpertsError, match="now belongs to identity"),
        serve() as ours,
        serve(seeded(Ffn, seed=1)) as theirs,
    ):
        advance(ours, 2)
        advance(theirs, 1)
    assert saved_step(tmp_path / FILE) == 1


def test_state_that_is_not_finite_is_never_saved_but_a_mask_is(serve, tmp_path):
    masked = copy.deepcopy(EXPERT)
    masked.register_buffer("mask", torch.tensor([0, -torch.inf]))
    with serve(masked) as training:
        advance(training, 1)
    with pytest.raises(ExpertsError, match=r"0\.weight is not finite"), serve(masked) as training:
        advance(training, 2, gradient=torch.nan)
    assert saved_step(tmp_path / FILE) == 1


def test_a_folder_that_cannot_be_written_fails_at_start(serve, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ExpertsError, match="cannot write"), serve(checkpoint_dir=tmp_path / "file" / "in"):
        pass


def test_a_live_trainer_carries_on_after_sigterm_and_is_told_of_steps_lost_to_kill_9(tmp_path):
    options = {"train": "sync", "lr": LR, "checkpoint_dir": tmp_path}
    with local_swarm({"ffn.0": EXPERT}, **options) as swarm:
        expert = remote(swarm, wait_timeout=20)
        job, local = remote_job(expert), local_job()
        restart = threading.Timer(0.3, lambda: (swarm.servers[0].stop(), swarm.add_server()))
        restart.start()
        step = 0
        while restart.is_alive() or step % 20:
            assert_alike(train(*job, [step]), train(*local, [step]))
            step += 1
        assert_alike(train(*job, range(3)), train(*local, range(3)))
        assert_alike(job[0], local[0])

        swarm.servers[1].kill()
        lost_from = saved_step(tmp_path / "ffn.0.safetensors")
        with (
            serve_here(swarm.dht, {"ffn.0": EXPERT}, **options),
            pytest.raises(ExpertsError, match=rf"ffn\.0 is behind: .* step {lost_from},"),
        ):
            train(*job, [0])


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="limits another process's files")
def test_a_full_disk_keeps_the_last_checkpoint_and_the_server_and_fails_the_exit(dht, tmp_path):
    path, root = tmp_path / "ffn.0.safetensors", Path(__file__).parents[2]
    flags = ["--train", "sync", "--checkpoint-dir", tmp_path, "--checkpoint-every", 0.05]
    flags += ["--module", f"{root}/tests/modules.py:Ffn", "--peers", addresses(dht)[0]]
    with Process(EXPERTS, "serve", "ffn.0", *flags) as server:
        server.ready()
        with BalancedRemoteExpert(dht=dht, uid_prefix="ffn.") as expert:
            optimizer = RemoteOptimizer(expert)

            def step():
                expert(torch.ones(2, DIM)).sum().backward()
                optimizer.step()

            step()
            eventually(lambda: saved_step(path) == 1)
            psutil.Process(server.popen.pid).rlimit(psutil.RLIMIT_FSIZE, (path.stat().st_size // 2,) * 2)
            step()
            eventually(lambda: "File too large; still serving" in server.stderr)
            step()
            optimizer.close()
        server.signal(signal.SIGTERM)
        assert server.finish() == 1
        assert server.stderr.splitlines()[-1].startswith(f"error: cannot save ffn.0 to {path}")
    assert saved_step(path) == 1
    assert sorted(os.listdir(tmp_path)) == [".ffn.0.write-lock", path.name]


def test_kill_9_during_a_write_leaves_the_last_checkpoint_and_the_next_save_clears_up(tmp_path):
    path, draft = tmp_path / "ffn.0.safetensors", tmp_path / ".ffn.0.unfinished"
    options = {"train": "sync", "checkpoint_dir": tmp_path, "checkpoint_every_s": 0.01}
    with local_swarm({"ffn.0": seeded(Ffn, 256)}, **options) as swarm:
        expert = remote(swarm, job="run")
        optimizer, server = RemoteOptimizer(expert), psutil.Process(swarm.servers[0].pid)

        def step():
            expert(torch.ones(2, 256)).sum().backward()
            optimizer.step()

        def frozen_in_a_write():
            step()
            server.suspend()
            eventually(lambda: server.status() == psutil.STATUS_STOPPED)
            return (path.exists() and draft.exists()) or server.resume()

        eventually(frozen_in_a_write, 60)
        swarm.servers[0].kill()
        optimizer.close()
        eventually(lambda: not expert.expert_balancer.stats(), 30)  # or its record would tell of lost steps
        expert.close()
        last = saved_step(path)
        with serve_here(swarm.dht, {"ffn.0": seeded(Ffn, 256)}, **options):
            expert = remote(swarm, job="run")
            optimizer = RemoteOptimizer(expert)
            step()
            eventually(lambda: saved_step(path) == last + 1 and not draft.exists())


def test_an_async_replica_is_saved_and_resumed(serve, dht):
    with (
        serve(train="async", target_rows=48) as training,
        BalancedRemoteExpert(dht=dht, uid_prefix="team/ffn.") as expert,
    ):
        for step in range(4):
            expert(batch(step, rows=24)[0]).sum().backward()
        weights = training.train_state.weights()
    with serve(train="async") as training:
        assert training.version.step == 2
        assert_same(training.train_state.weights(), weights)

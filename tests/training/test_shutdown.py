"""Servers are stopped on purpose: by a rolling restart, or by a preemption notice."""

import copy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from experts import RemoteOptimizer, local_swarm
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.server.training import checkpoint_format
from experts.server.training.checkpoint_file import CheckpointFile
from experts.swarm.dht import addresses, start_node
from experts.wire.version import Version
from tests.cli.processes import EXPERTS, Process
from tests.helpers import assert_same, eventually, remote
from tests.modules import DIM
from tests.training.jobs import EXPERT, LR, assert_alike, local_job, remote_job, train

ROWS = 140  # enough to be split

STUCK = """
import pathlib, time, torch

class Stuck(torch.nn.BatchNorm1d):
    def forward(self, x, started_file=None):
        y = super().forward(x)
        if started_file:
            pathlib.Path(started_file).touch()
            time.sleep(3600)
        return y
"""


def test_a_rolling_restart_of_every_server_fails_no_call_and_keeps_the_loss_curve():
    def roll():
        for server in list(swarm.servers):
            server.stop()
            assert server._process.returncode == 0
            swarm.add_server()

    with (
        local_swarm({"ffn.0": EXPERT}, replicas=2, train="sync", lr=LR, rowwise=True) as swarm,
        ThreadPoolExecutor(1) as thread,
    ):
        job, local = remote_job(remote(swarm, replicas=2)), local_job()
        losses, rolling = train(*job, range(5), ROWS), thread.submit(roll)
        while not rolling.done():
            losses += train(*job, [len(losses)], ROWS)
            time.sleep(0.02)
        rolling.result()
        losses += train(*job, range(len(losses), len(losses) + 5), ROWS)
        assert [server.alive for server in swarm.servers] == [False, False, True, True]
        assert_alike(losses, train(*local, range(len(losses)), ROWS))
        assert_alike(job[0], local[0])


@pytest.fixture(scope="module")
def node():
    class Node:
        dht = start_node()

    yield Node
    Node.dht.shutdown()


@pytest.fixture
def serve(node):
    """Servers in this process, whose experts have been trained."""

    def serve(*uids, **options):
        modules = {uid: copy.deepcopy(EXPERT) for uid in uids}
        server = Server(node.dht, lambda: (modules, ""), ServerOptions(train="sync", device="cpu", **options))
        for replica in server.replicas.values():
            replica.training.version = Version(1, 7, 0, 7)
        return stack.enter_context(server)

    with ExitStack() as stack:
        yield serve


def test_only_a_last_copy_with_no_checkpoint_is_warned_about(serve, caplog):
    first, second = serve("shared.0", "alone.0"), serve("shared.0")
    first.close()
    assert "last copy of alone.0 (step 7) and no --checkpoint-dir" in caplog.text
    assert "shared.0" not in caplog.text
    second.close()
    assert "last copy of shared.0 (step 7)" in caplog.text


def test_a_peer_that_is_stopping_too_is_no_copy(serve, caplog):
    first, second = serve("both.0"), serve("both.0")
    second._service.closing = True  # and its record is still listed
    first.close()
    assert "last copy of both.0" in caplog.text


def test_last_copies_are_saved_first_and_what_changes_in_the_drain_again(serve, tmp_path, monkeypatch):
    serve("kept.0")
    server, written, write = serve("kept.0", "last.0", checkpoint_dir=tmp_path), [], CheckpointFile.write

    def note(file, state):
        write(file, state)
        written.append((file.owner.uid, state["version"].step))

    def step_while_draining():
        eventually(lambda: len(written) == 2)
        server.replicas["last.0"].training.version = Version(1, 8, 0, 8)
        server._worker.leave("client", 0)

    monkeypatch.setattr(CheckpointFile, "write", note)
    server._worker.admit("client", 0, always=True)
    threading.Thread(target=step_while_draining).start()
    server.close()
    assert written == [("last.0", 7), ("kept.0", 7), ("last.0", 8)]


@pytest.mark.parametrize("disk_hangs", [False, True], ids=["saved", "disk-hangs"])
def test_a_stuck_call_or_disk_does_not_outlast_the_drain_timeout(node, tmp_path, disk_hangs):
    (tmp_path / "stuck.py").write_text(STUCK)
    name, started = f"stuck{'disk' * disk_hangs}.", tmp_path / "started"
    (tmp_path / "experts.toml").write_text(
        f"names = '{name}0'\nmodule = 'stuck.py:Stuck'\narg.num_features = {DIM}\n"
        f"train = 'sync'\ncheckpoint-dir = 'saved'\npeers = '{addresses(node.dht)[0]}'"
    )
    argv = [EXPERTS, "serve", "--config", tmp_path / "experts.toml", "--drain-timeout", 3]
    with Process(*argv) as server, ExitStack() as stack:
        server.ready()
        expert = stack.enter_context(remote(node, name, wait_timeout=1))
        optimizer, x = RemoteOptimizer(expert), torch.randn(4, DIM) + 5
        expert(x).sin().sum().backward()
        optimizer.step()
        committed = dict(expert.state_dict())
        optimizer.close()
        if disk_hangs:
            stack.enter_context(CheckpointFile(*_file_of(tmp_path, name))._locked())
        else:
            expert.submit(x, started_file=str(started))
            eventually(started.exists)
        server.signal(signal.SIGTERM)
        server.popen.wait(15)  # the default timeout is 25 s, and the lock is awaited for 20
        assert server.finish() == disk_hangs, server.stderr
        if disk_hangs:
            assert f"ran out before the latest state of {name}0 was saved" in server.stderr
        else:
            saved = checkpoint_format.read(tmp_path / "saved" / f"{name}0.safetensors")[1]
            assert_same(saved["weights"], committed)  # without the stuck call's statistics


def _file_of(folder, name):
    return folder / "saved", checkpoint_format.Owner(f"{name}0", "", "")

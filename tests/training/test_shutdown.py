"""Servers are stopped on purpose: by a rolling restart, or by a preemption notice."""

import copy
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from experts import RemoteOptimizer, local_swarm
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.server.training import checkpoint
from experts.server.training.checkpoint import CheckpointFile
from experts.server.training.peers import PoolPeers
from experts.swarm.node.dht import addresses, start_node
from experts.wire.messages import Version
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
    stopping = threading.Event()

    def roll():
        for server in list(swarm.servers):
            stopping.set()
            server.stop()
            stopping.clear()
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
            stopping.wait(0.2)  # full speed through a drain, and gently while a newcomer imports torch
        rolling.result()
        losses += train(*job, range(len(losses), len(losses) + 5), ROWS)
        assert [server.alive for server in swarm.servers] == [False, False, True, True]
        assert_alike(losses, train(*local, range(len(losses)), ROWS))
        assert_alike(job[0], local[0])


@pytest.fixture(scope="module")
def node():
    dht = start_node()
    yield SimpleNamespace(dht=dht)
    dht.shutdown()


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
    second._hosted.closing = True  # and its record is still listed
    first.close()
    assert "last copy of both.0" in caplog.text


def test_the_connection_to_a_peer_that_has_gone_is_not_kept(serve, node, monkeypatch):
    gone, staying, peers = serve("gone.0"), serve("staying.0"), PoolPeers(node.dht, "asker", {})

    def ask(server):
        return peers.keeping([(server.options.id, server._listener.address)], 30)[server.options.id]

    assert ask(gone) == {"gone.0"}
    link = weakref.ref(peers._links[gone.options.id][0])
    gone.close()
    monkeypatch.setattr("experts.server.training.peers._IDLE_S", 0.0)
    assert ask(staying) == {"staying.0"}
    eventually(lambda: link() is None)


def test_last_copies_are_saved_first_and_what_changes_in_the_drain_again(serve, tmp_path, monkeypatch):
    serve("kept.0")
    server, written, write = serve("kept.0", "last.0", checkpoint_dir=tmp_path), [], CheckpointFile.write

    def note(file, state):
        write(file, state)
        written.append((file.owner.uid, state["version"].step))

    def step_while_draining():
        eventually(lambda: len(written) == 2)
        server.replicas["last.0"].training.version = Version(1, 8, 0, 8)
        server._room.leave("client", 0)

    monkeypatch.setattr(CheckpointFile, "write", note)
    server._room.enter("client", 0, always=True)
    threading.Thread(target=step_while_draining).start()
    assert server.unsaved() == ["kept.0", "last.0"]
    server.close()
    assert (written, server.unsaved()) == ([("last.0", 7), ("kept.0", 7), ("last.0", 8)], [])


def test_a_stuck_call_holds_up_neither_the_save_nor_the_exit(node, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    (tmp_path / "experts.toml").write_text(
        f"names = 'stuck.0'\nmodule = 'stuck.py:Stuck'\narg.num_features = {DIM}\n"
        f"train = 'sync'\ncheckpoint-dir = 'saved'\npeers = '{addresses(node.dht)[0]}'"
    )
    with Process(EXPERTS, "serve", "--config", tmp_path / "experts.toml", "--drain-timeout", 3) as server:
        server.ready()
        with remote(node, "stuck.", wait_timeout=1) as expert:
            optimizer, x = RemoteOptimizer(expert), torch.randn(4, DIM) + 5
            expert(x).sin().sum().backward()
            optimizer.step()
            committed = dict(expert.state_dict())
            optimizer.close()
            expert.submit(x, started_file=str(tmp_path / "started"))
            eventually((tmp_path / "started").exists)
            server.signal(signal.SIGTERM)
            assert server.finish() == 0, server.stderr
        assert "--drain-timeout (3 s) ran out, so the server stops now" in server.stderr
    saved = checkpoint.read(tmp_path / "saved" / "stuck.0.safetensors")[1]
    assert_same(saved["weights"], committed)  # without the stuck call's statistics


def test_a_save_that_outlasts_the_timeout_is_named_and_fails_the_exit():
    script = "from experts_cli.running import exit_within; exit_within(0.1, lambda: ['ffn.0']); input()"
    with Process(sys.executable, "-c", script) as process:
        assert process.finish() == 1
        assert "ran out before the latest state of ffn.0 was saved" in process.stderr

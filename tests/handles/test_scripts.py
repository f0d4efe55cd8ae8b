"""Unchanged training scripts end as their local runs do, while a server is killed."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from experts import local_swarm
from tests.handles import scripts
from tests.handles.network import local_network, remote_network, served, with_a_kill
from tests.helpers import start, swarm_in_this_process
from tests.training.jobs import assert_alike

SCRIPTS = ["plain_loop", "transformers_trainer", "lightning_trainer", "accelerate_loop"]


@pytest.fixture(scope="module")
def swarm():
    with local_swarm({}, replicas=0, train="sync") as swarm:
        yield swarm


@pytest.fixture
def servers(swarm):
    """Two, by id. Whichever outlives one test serves the next."""
    experts = {
        uid: one
        for name in [*SCRIPTS, "data_parallel", "extras", "refusals"]
        for uid, one in served(name).items()
    }
    start(swarm, *[experts] * (2 - sum(server.alive for server in swarm.servers)))
    return {server.id: server for server in swarm.servers if server.alive}


@pytest.fixture
def folders(tmp_path):
    for name in ("local", "remote"):
        (tmp_path / name).mkdir()
    return tmp_path / "local", tmp_path / "remote"


@pytest.fixture(autouse=True)
def environment_is_restored():
    """The frameworks set variables, which later tests' processes would inherit."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_its_local_run_though_a_server_is_killed(swarm, servers, folders, name):
    script = getattr(scripts, name)
    build = with_a_kill(partial(remote_network, swarm.dht, name), lambda server: servers[server].kill())
    assert_alike(script(build, folders[1]), script(local_network, folders[0]))
    assert sum(server.alive for server in servers.values()) == 1


def test_two_ddp_ranks_end_as_their_local_run_though_a_server_is_killed(swarm, servers, folders, tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env |= {f"PID_{server.id}": str(server.pid) for server in servers.values()}
    command = [sys.executable, "-m", "tests.handles.rank", swarm.peers[0], tmp_path]
    ranks = [subprocess.Popen([*command, rank], env=env) for rank in "01"]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    for file in ("rank0.pt", "rank1.pt"):
        assert_alike(torch.load(folders[1] / file), torch.load(folders[0] / file))
    assert sum(server.alive for server in servers.values()) == 1


def test_lightning_averages_remote_weights_as_it_does_local_ones(folders):
    script = partial(scripts.lightning_trainer, averaging=True)
    with swarm_in_this_process(served("averaged"), train="sync") as swarm:
        build = partial(remote_network, swarm.dht, "averaged")
        assert_alike(script(build, folders[1]), script(local_network, folders[0]))

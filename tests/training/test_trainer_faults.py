"""Trainers die, resume and run as several ranks."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from experts import RemoteOptimizer, local_swarm
from tests.helpers import remote
from tests.training import script
from tests.training.jobs import EXPERT, LR, assert_alike, local_job, loss_of, train

STAGES = {"SEAL": 2, "REDUCE": 2, "APPLY": 3}  # and the steps that stand after a death there


@pytest.fixture(scope="module")
def swarm():
    names = ["resume.0", *(f"ddp.{index}" for index in range(4))]
    names += [f"{stage}.{index}" for stage in STAGES for index in (0, 1)]
    with local_swarm({name: copy.deepcopy(EXPERT) for name in names}, 2, train="sync", lr=LR) as swarm:
        yield swarm


@pytest.fixture
def start(swarm, tmp_path):
    started = []

    def start(prefix, action, **env):
        command = [sys.executable, "-m", "tests.training.script", swarm.peers[0], prefix, tmp_path, action]
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], env={**os.environ, **env}))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait(10)


def test_a_commit_cut_short_by_the_trainers_death_is_finished_everywhere_or_nowhere(swarm, start):
    assert start(",".join(STAGES), "die_in_commits").wait(120) == -signal.SIGKILL
    for stage, steps in STAGES.items():
        model = nn.Sequential(*(remote(swarm, f"{stage}.", index=index) for index in (0, 1)))
        local = nn.Sequential(copy.deepcopy(EXPERT), copy.deepcopy(EXPERT))
        train(model, RemoteOptimizer(model, job=stage), [7, 8])
        train(local, torch.optim.AdamW(local.parameters(), LR), [*range(steps), 7, 8])
        assert_alike(model, local)


def test_a_trainer_that_saves_at_100_dies_at_140_and_resumes_ends_as_an_unbroken_one(swarm, start, tmp_path):
    assert start("resume.", "resumable").wait(120) == -signal.SIGKILL
    script.resumable(lambda index: remote(swarm, "resume.", index=index), tmp_path)
    model, optimizer = local_job()
    train(model, optimizer, range(200))
    assert_alike(dict(torch.load(tmp_path / "final.pt")), dict(model.state_dict()))


def test_two_ddp_ranks_load_and_match_one_process_with_the_joint_batch_through_a_kill(swarm, start, tmp_path):
    """Last in this file: it ends a server."""
    env = {f"PID_{server.id}": str(server.pid) for server in swarm.servers}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [start("ddp.", "data_parallel", RANK=rank, **env) for rank in "01"]
    model, optimizer = local_job()
    norms = []
    for step in range(10):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert sum(server.alive for server in swarm.servers) == 1
    for rank in "01":
        assert_alike(torch.load(tmp_path / f"rank{rank}.pt"), (dict(model.state_dict()), norms))

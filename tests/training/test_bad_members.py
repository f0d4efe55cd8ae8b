"""A member hangs, freezes or gives NaN, and the commit goes on without it."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from experts import NonFiniteGradientError, NoReplicaError, RemoteOptimizer, local_swarm
from experts.wire.link import stuck
from tests.helpers import eventually, remote, replicas_of
from tests.modules import seeded

X = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4)


def told(folder, fault):
    return Path(folder, f"{fault}.{os.getpid()}").exists()


def hang_if_told(folder, fault):
    while told(folder, fault):
        Path(folder, "hanging").touch()
        time.sleep(0.02)


class Faulty(nn.Linear):
    recheck = False  # a recheck could take an order that is meant for a call

    def __init__(self, folder):
        super().__init__(4, 4, dtype=torch.float64)
        self.folder = str(folder)

    def forward(self, x):
        hang_if_told(self.folder, "call")
        weight = self.weight * 1
        if weight.requires_grad and told(self.folder, "nan"):
            weight.register_hook(lambda grad: grad * torch.nan)
        return nn.functional.linear(x, weight, self.bias)


class FaultySGD(torch.optim.SGD):
    def __init__(self, weights, lr, folder):
        super().__init__(weights, lr)
        self.folder = folder

    def step(self):
        hang_if_told(self.folder, "step")
        time.sleep(1.7 * told(self.folder, "slow"))
        super().step()


class Job:
    """A remote job and the local one. Every step leaves a backward on each member."""

    def __init__(self, swarm, folder):
        self.swarm, self.folder, self.victim = swarm, folder, swarm.servers[0]
        self.expert, self.local = (
            remote(swarm, replicas=2, backward_timeout=2),
            seeded(partial(Faulty, folder)),
        )
        self.optimizer = RemoteOptimizer(self.expert)
        self.local_optimizer = torch.optim.SGD(self.local.parameters(), 0.01)

    def members(self):
        return {replica.id for replica in replicas_of(self.expert)}

    def backward(self):
        ledger = self.expert._pool.ledger
        while {holder for holder, _, _ in ledger.held()} != self.members():
            for future in [self.expert.submit(X) for _ in range(4)]:
                future.result().sin().mean().backward()
                self.local(X).sin().mean().backward()

    def step(self):
        self.optimizer.step()
        self.local_optimizer.step()
        self.local_optimizer.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(self.expert(X), self.local(X), rtol=0, atol=1e-9)

    def settle(self):
        def trains_on_both():
            return not stuck and (self.backward() or self.step() or len(self.members()) == 2)

        eventually(trains_on_both, 60, 0.25)

    @contextmanager
    def fault(self, name, *servers):
        paths = [self.folder / f"{name}.{server.pid}" for server in servers or [self.victim]]
        (self.folder / "hanging").unlink(missing_ok=True)
        for path in paths:
            path.touch()
        try:
            yield
        finally:
            for path in paths:
                path.unlink()


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    options = {"optimizer": partial(FaultySGD, folder=str(folder)), "lr": 0.01, "train": "sync"}
    with local_swarm({"ffn.0": seeded(partial(Faulty, folder))}, 2, **options) as swarm:
        yield Job(swarm, folder)


@pytest.fixture
def job(shared_job):
    shared_job.settle()
    return shared_job


def test_a_commit_goes_on_without_a_member_that_hangs_in_it(job):
    job.backward()
    with job.fault("step"):
        job.step()
        assert job.members() == {job.swarm.servers[1].id}
        job.backward()
        job.step()


def test_a_commit_goes_on_without_a_member_that_hangs_in_another_clients_call(job):
    job.backward()
    other = remote(job.swarm, replicas=2)

    def call():
        with torch.no_grad():
            while not (job.folder / "hanging").exists():
                for future in [other.submit(X) for _ in range(4)]:
                    future.result()

    with job.fault("call"):
        (thread := threading.Thread(target=call)).start()
        eventually((job.folder / "hanging").exists)
        job.step()
        assert job.members() == {job.swarm.servers[1].id}
    thread.join(30)


def test_a_frozen_member_is_left_before_its_connection_counts_as_lost(job):
    job.backward()
    (link,) = {replica.link for replica in replicas_of(job.expert) if replica.id == job.victim.id}
    os.kill(job.victim.pid, signal.SIGSTOP)
    try:
        job.step()
        assert (job.victim.id in stuck, link.down) == (True, None)
    finally:
        os.kill(job.victim.pid, signal.SIGCONT)


def test_a_member_that_is_always_slow_stays(job):
    with job.fault("slow"):
        job.backward()
        job.step()  # a surprise
        job.settle()
        job.backward()
        job.step()
        assert len(job.members()) == 2


def test_when_every_member_hangs_the_step_follows_the_timeout_and_can_be_finished(job):
    job.backward()
    with job.fault("step", *job.swarm.servers), pytest.raises(NoReplicaError, match=r"hung for over .* 2 s"):
        job.optimizer.step()
    job.step()


def test_a_real_overflow_in_one_share_blames_nobody(job):
    (job.expert(X).sum() * torch.inf).backward()
    with pytest.raises(NonFiniteGradientError):
        job.optimizer.step()
    assert len(job.members()) == 2
    job.backward()
    job.step()
    assert len(job.members()) == 2


def test_a_share_that_is_finite_elsewhere_is_replayed_and_its_replica_left_out(job):
    with job.fault("nan"):
        job.backward()
        job.step()
    assert job.members() == {job.swarm.servers[1].id}
    eventually(lambda: "NaN" in job.expert._pool.membership.left_out()[job.victim.id])

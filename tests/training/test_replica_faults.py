"""Replicas die, freeze, join and drift, and training gives the local run's numbers."""

import os
import random
import signal
import threading
from contextlib import suppress

import pytest
import torch

from experts import ExpertsError, RemoteOptimizer, local_swarm
from experts.client.training.transport import Transport
from experts.wire.frames import Op
from experts.wire.tcp import SILENCE_S
from tests.helpers import assert_same, eventually, remote, start
from tests.modules import Paced
from tests.training.jobs import (
    EXPERT,
    LR,
    assert_alike,
    batch,
    local_job,
    loss_of,
    remote_job,
    state_on,
    train,
)

ROWS = 140  # enough to be split
RATES = (2000, 4000, 8000)
LOCAL = Paced(EXPERT, 1e12)


def members(optimizer):
    return set(optimizer._trainer._coordinator.pools["ffn.0"].members)


class Job:
    """A remote job and the local one, in step."""

    def __init__(self, swarm):
        self.swarm = swarm
        self.expert = remote(swarm, replicas=len(self.living()))
        self.model, self.optimizer = remote_job(self.expert)
        self.local, self.steps = local_job(LOCAL), 0

    def living(self):
        return [server for server in self.swarm.servers if server.alive]

    def step(self):
        steps, self.steps = [self.steps], self.steps + 1
        assert_alike(train(self.model, self.optimizer, steps, ROWS), train(*self.local, steps, ROWS))

    def settle(self):
        """Trains until every live server is a member, and checks their weights."""
        eventually(lambda: self.step() or members(self.optimizer) == {s.id for s in self.living()}, 90, 0.25)
        assert_alike(self.model, self.local[0])
        first, *others = (state_on(self.swarm, server, "ffn.0") for server in self.living())
        assert_same(others, [first] * len(others))


@pytest.fixture(scope="module")
def job_of_three():
    with local_swarm({}, replicas=0, train="sync", lr=LR, rowwise=True) as swarm:
        start(swarm, *({"ffn.0": Paced(EXPERT, rate)} for rate in RATES))
        yield Job(swarm)


@pytest.mark.timeout(400)
def test_200_steps_through_kills_freezes_and_restarts_give_the_local_run(job_of_three):
    rng, faults = random.Random(0), []

    def signal_at_a_random_moment(server, number, thaw_after_s=None):
        def send(number):
            with suppress(ProcessLookupError):
                os.kill(server.pid, number)

        delay_s = rng.uniform(0, 0.1)
        faults.append(threading.Timer(delay_s, send, [number]))
        faults[-1].start()
        if thaw_after_s:
            faults.append(threading.Timer(delay_s + thaw_after_s, send, [signal.SIGCONT]))
            faults[-1].start()

    job, swarm = job_of_three, job_of_three.swarm
    for freeze_s in (None, 1.0, None, SILENCE_S + 1, None):
        victim = rng.choice(job.living())
        if freeze_s:
            signal_at_a_random_moment(victim, signal.SIGSTOP, freeze_s)
        else:
            signal_at_a_random_moment(victim, signal.SIGKILL)
            swarm.add_server({"ffn.0": Paced(EXPERT, rng.choice(RATES))}, wait=False)
        for _ in range(40):
            job.step()
        for fault in faults:
            fault.join()
        job.settle()
    assert (job.steps >= 200, len(job.living()), len(swarm.servers)) == (True, 3, 6)


MOMENTS = ["before SEAL", "after SEAL", "during REDUCE", "after REDUCE", "after APPLY"]


@pytest.fixture(scope="module")
def job(job_of_three):
    """The same job, on enough servers to lose one at each moment."""
    missing = len(MOMENTS) + 1 - len(job_of_three.living())
    start(job_of_three.swarm, *[{"ffn.0": Paced(EXPERT, 4000)}] * missing)
    job_of_three.settle()
    return job_of_three


def test_a_replica_whose_weights_drift_is_repaired_from_the_others(job, monkeypatch):
    ask, victim = Transport.ask, job.living()[0]

    def miscalculate(self, op, common, asked, *rest):
        if op is not Op.APPLY:
            return ask(self, op, common, asked, *rest)
        monkeypatch.undo()
        own = {key: asked.pop(key) for key in [("ffn.0", victim.id)]}
        skewed = {**common, "order": {**common["order"], "scale": 1 + 1e-12}}
        return ask(self, op, skewed, own) | ask(self, op, common, asked)

    monkeypatch.setattr(Transport, "ask", miscalculate)
    job.step()

    def alike():
        states = [state_on(job.swarm, server, "ffn.0")[0] for server in job.living()]
        return all(torch.equal(state[key], states[0][key]) for state in states for key in state)

    assert not alike()
    eventually(lambda: job.step() or alike(), 60, 0.25)
    job.settle()


def test_a_replica_that_was_cut_off_never_serves_its_old_weights(job):
    victim, x = job.living()[0], batch(0)[0]
    os.kill(victim.pid, signal.SIGSTOP)
    try:
        for _ in range(3):
            job.step()
        reader = remote(job.swarm)
        eventually(lambda: reader._pool.membership.floor and reader._pool.membership.floor.step == job.steps)
    finally:
        os.kill(victim.pid, signal.SIGCONT)
    with torch.no_grad():
        for future in [reader.submit(x) for _ in range(100)]:
            assert_alike(future.result(60), job.local[0][1](x))
    job.settle()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_replica_killed_at_any_stage_of_a_commit_changes_no_number(job, monkeypatch, moment):
    """The victim is the first member, which is the one that reports the norms."""
    ask, (when, stage), before = Transport.ask, moment.split(), len(job.living())

    def ask_and_kill(self, op, common, asked, *rest):
        if op is not Op[stage]:
            return ask(self, op, common, asked, *rest)
        monkeypatch.undo()
        victim = min(job.living(), key=lambda server: server.id)
        if when == "during":
            os.kill(victim.pid, signal.SIGSTOP)
        killer = threading.Timer({"before": 0, "during": 0.3, "after": 600}[when], victim.kill)
        killer.start()
        if when == "before":
            killer.join()
        answers = ask(self, op, common, asked, *rest)
        killer.cancel()
        victim.kill()
        return answers

    monkeypatch.setattr(Transport, "ask", ask_and_kill)
    job.step()
    assert len(job.living()) == before - 1
    job.settle()


def test_a_newcomer_can_replace_the_last_replica_as_soon_as_it_is_ready(job):
    (last,) = job.living()
    for model, optimizer in [(job.model, job.optimizer), job.local]:
        optimizer.zero_grad()
        loss_of(model, 0).backward()
    job.swarm.add_server({"ffn.0": Paced(EXPERT, 4000)})
    last.kill()
    for _, optimizer in [(job.model, job.optimizer), job.local]:
        optimizer.step()
    job.settle()


def test_a_pool_that_has_lost_its_weights_is_an_error_until_saved_state_is_loaded(job):
    job.optimizer.close()
    expert = remote(job.swarm, wait_timeout=2)
    optimizer = RemoteOptimizer(expert)
    weights, moments = expert.state_dict(), optimizer.state_dict()
    job.living()[0].kill()
    job.swarm.add_server({"ffn.0": Paced(EXPERT, 4000)})
    with pytest.raises(ExpertsError, match=r"ffn\.0 is behind: .* step 0.*load_state_dict"):
        train(expert, optimizer, [0])
    expert.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    local = job.local[0][1]
    assert_alike(train(expert, optimizer, range(3)), train(local, job.local[1], range(3)))

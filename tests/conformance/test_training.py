"""`sync` training through every kind of call equals a local optimizer, whichever server is lost and when.

As in the failover tests, one fault hits all the jobs at once, and the victim alone holds their gradients.
"""

import os
import signal
from concurrent.futures import wait
from itertools import islice

import pytest
import torch

from experts import RemoteOptimizer, local_swarm
from tests.conformance.blocks import Block, Script
from tests.conformance.kinds import (
    EXPOSED,
    PATIENCE_S,
    SESSION,
    assert_alike,
    await_servers,
    in_thread,
    sample,
)
from tests.helpers import start

pytestmark = pytest.mark.timeout(4 * PATIENCE_S)

SETTINGS = {"lr": 0.1, "momentum": 0.9}  # SGD, since Adam would hide a gradient that counted twice
# For each stage, after how many of the second step's actions the job stops, and whether the next is sent.
STAGES = {"between": (3, False), "backward": (3, True), "before the commit": (4, False), "commit": (4, True)}
JOBS = [(kind, side, stage) for kind, side in EXPOSED for stage in STAGES if kind is not SESSION]
ACTIONS_IN_A_STEP = 5


def tag(side, stage):
    return f"-{side}-{stage.replace(' ', '-')}"


def train(model, optimizer):
    """Three steps of two backwards each. Yields after each action, and at last the numbers."""
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        for part in range(2):
            x = sample(2 * step + part)
            losses.append((model(x) - x.roll(1, -1)).square().sum(-1).mean())
            yield
            losses[-1].backward()
            yield
        optimizer.step()
        yield
    yield {"losses": torch.stack(losses).detach(), **model.state_dict()}


def local_numbers(kind):
    model = kind.local()
    return list(train(model, torch.optim.SGD(model.parameters(), **SETTINGS)))[-1]


def remote_optimizer(model):
    local = list(model.parameters())
    return RemoteOptimizer(model, local=torch.optim.SGD(local, **SETTINGS) if local else None)


def hosted(script, exposed):
    found = {}
    for kind, side, stage in JOBS:
        found |= kind.hosted(script, Block, kind.sides[side if exposed else 1 - side], tag(side, stage))
    return found | SESSION.hosted(script, Block, SESSION.sides[not exposed])


@pytest.fixture(scope="module", params=[signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def ends(request, tmp_path_factory):
    script = Script(tmp_path_factory.mktemp("script"))
    options = {"optimizer": "sgd", "lr": SETTINGS["lr"], "optimizer_args": {"momentum": SETTINGS["momentum"]}}
    with local_swarm({}, replicas=0, rowwise=True, train="sync", **options) as swarm:
        exposed = hosted(script, exposed=True)
        victim, _ = start(swarm, exposed, hosted(script, exposed=False))
        models = {job: job[0].remote(swarm, Block, tag(*job[1:]), wait_timeout=PATIENCE_S) for job in JOBS}
        runs = {job: train(model, remote_optimizer(model)) for job, model in models.items()}
        for (_, _, stage), run in runs.items():
            list(islice(run, ACTIONS_IN_A_STEP + STAGES[stage][0]))
        decoder = train_a_decoder(SESSION.remote(swarm, wait_timeout=PATIENCE_S), remote_optimizer)
        next(decoder)
        (heir,) = start(swarm, exposed)
        # A trainer's own client uses a new replica only after a commit, or when it has lost the others.
        await_servers(
            [job[0].connect(swarm.dht, job[0].prefix(Block, tag(*job[1:]))) for job in JOBS], {heir: exposed}
        )
        os.kill(victim.pid, signal.SIGSTOP)  # so that backwards and commits are under way at a kill
        ends = {job: in_thread(list, run) for job, run in runs.items() if STAGES[job[2]][1]}
        wait(ends.values(), 1)
        os.kill(victim.pid, request.param)
        ends |= {job: in_thread(list, run) for job, run in runs.items() if job not in ends}
        ends[SESSION] = in_thread(list, decoder)
        wait(ends.values(), PATIENCE_S)
        for model in models.values():
            model.close()
    return ends


def train_a_decoder(chain, make_optimizer):
    optimizer = make_optimizer(chain)
    chain(sample()).square().mean().backward()
    optimizer.step()
    call = SESSION.passes(chain)
    yield next(call)
    yield next(call)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job[0]}-{job[2]}" + "-later span" * job[1])
def test_every_backward_counts_once(ends, job):
    assert_alike(ends[job].result(0)[-1], local_numbers(job[0]))


def test_a_session_is_rebuilt_on_the_weights_that_were_committed(ends):
    local = train_a_decoder(SESSION.local(), lambda chain: torch.optim.SGD(chain.parameters(), **SETTINGS))
    assert_alike(ends[SESSION].result(0)[-1], list(local)[-1])

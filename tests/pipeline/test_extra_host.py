"""A new client's first tokens, in a swarm that has a slow server and a distant one beside a good one."""

import copy
import time
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from benchmarks.distant import distant_server
from experts import RemoteMoE, RemoteSequential
from experts.client.pool.distance import Distances
from experts.dashboard.monitor import Monitor
from experts.server.schedule.capacity import Speed
from experts_cli.status import _as_json
from tests.helpers import remote, replicas_of, swarm_in_this_process
from tests.pipeline.links import DIM, await_servers, hosted, links, locally, sample

BLOCKS = links(3)


@pytest.fixture(scope="module")
def swarm():
    """Speeds are given and the delay is long, so that no stall of this machine changes a choice."""
    modules = hosted("b", BLOCKS, range(3)) | {f"e.{index}": nn.Linear(DIM, DIM) for index in range(4)}

    def time_rows_at(row_s):
        patch.setattr(Speed, "calibrate", lambda speed, _: speed.forward.calibrate(row_s, 1, row_s))

    with (
        pytest.MonkeyPatch.context() as patch,
        swarm_in_this_process(rowwise=True) as swarm,
        ExitStack() as stack,
    ):
        time_rows_at(0.02)
        swarm.good = swarm.add_server(modules).options
        time_rows_at(0.01)
        swarm.far = stack.enter_context(distant_server(swarm.dht, copy.deepcopy(modules), 0.4)).options
        time_rows_at(0.2)
        swarm.slow = swarm.add_server(modules).options
        yield swarm


def used(module):
    return {replica.id for replica in replicas_of(module) if replica.calls}


def test_a_session_and_a_chain_leave_them_out(swarm):
    with RemoteSequential(3, swarm.dht, "b") as chain, chain.inference_session() as session, torch.no_grad():
        x = sample(1, 24)
        pieces = [session.step(piece) for piece in x.split([20, 1, 1, 1, 1], 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), locally(BLOCKS, x))
        chain(x[:, :1])
        await_servers(chain, [swarm.good, swarm.far, swarm.slow])
        assert used(chain) == {swarm.good.id}


def test_a_mixture_and_a_split_call_leave_them_out(swarm):
    with RemoteMoE(dht=swarm.dht, uid_prefix="e.", in_features=DIM, num_experts=4) as moe, torch.no_grad():
        for _ in range(5):
            moe(torch.randn(1, DIM))
        assert used(moe) == {swarm.good.id}
    with remote(swarm, "e.", replicas=3) as expert, torch.no_grad():
        expert(torch.randn(2, DIM))
        assert used(expert) == {swarm.good.id}


def test_status_says_why(swarm):
    monitor = Monitor(swarm.dht)
    monitor.close()
    reasons = {one["id"]: one["slows"] for one in _as_json(monitor.snapshot)["pools"]["b.0"]}
    assert reasons[swarm.good.id] == ""
    assert reasons[swarm.slow.id].endswith("times slower")
    assert reasons[swarm.far.id].endswith("ms farther away")


def test_a_call_made_before_the_first_lookup_ends_is_planned_like_any_other(swarm, monkeypatch):
    measure = Distances.measure
    monkeypatch.setattr(Distances, "measure", lambda *arguments: (time.sleep(0.2), measure(*arguments)))
    with remote(swarm, "b.") as expert, torch.no_grad():
        expert(sample(2000, 1))
        assert len(used(expert)) > 1

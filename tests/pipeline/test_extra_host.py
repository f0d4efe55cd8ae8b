"""A new client's first tokens, in a swarm that has a slow server and a distant one beside a good one."""

import copy
import itertools
import threading
import time
from contextlib import ExitStack
from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from balancer.calls.choose import Balancer
from balancer.calls.measure import Device, Estimate
from benchmarks.distant import distant_server
from experts import RemoteMoE, RemoteSequential
from experts.client.pool import distance
from experts.client.pool.distance import Distances
from experts.dashboard.monitor import Monitor
from experts.server.schedule.capacity import Speed
from experts_cli.status import _as_json
from tests.helpers import remote, replicas_of, swarm_in_this_process
from tests.pipeline.links import DIM, await_servers, hosted, links, locally, sample
from tests.swarm.helpers import record

BLOCKS = links(3)


@pytest.fixture(scope="module")
def loopback_is_near():
    """Not here."""


@pytest.fixture(scope="module")
def swarm():
    """Speeds are given and calls teach nothing, so that no stall of this machine changes a choice."""
    modules = hosted("b", BLOCKS, range(3)) | {f"e.{index}": nn.Linear(DIM, DIM) for index in range(4)}

    def time_rows_at(row_s):
        patch.setattr(Speed, "calibrate", lambda speed, _: speed.forward.calibrate(row_s, 1, row_s))

    with (
        pytest.MonkeyPatch.context() as patch,
        swarm_in_this_process(rowwise=True) as swarm,
        ExitStack() as stack,
    ):
        patch.setattr(Device, "observe_link", lambda *_: None)
        patch.setattr(Estimate, "observe", lambda *_: False)
        time_rows_at(0.02)
        swarm.good = swarm.add_server(modules).options
        time_rows_at(0.01)
        swarm.far = stack.enter_context(distant_server(swarm.dht, copy.deepcopy(modules), 0.4)).options
        time_rows_at(0.2)
        swarm.slow = swarm.add_server(modules).options
        yield swarm


@pytest.fixture
def patient(swarm, monkeypatch):
    """Clients wait for the pings of the two near servers, however long this machine takes over them."""

    def patience_s(distances):
        return 30.0 * any(distances._devices[one.id].distance_s > 0.05 for one in (swarm.good, swarm.slow))

    monkeypatch.setattr(Distances, "_patience_s", patience_s)


def used(module):
    return {replica.id for replica in replicas_of(module) if replica.calls}


def test_a_session_and_a_chain_leave_them_out(swarm, patient):
    with RemoteSequential(3, swarm.dht, "b") as chain, chain.inference_session() as session, torch.no_grad():
        x = sample(1, 24)
        pieces = [session.step(piece) for piece in x.split([20, 1, 1, 1, 1], 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), locally(BLOCKS, x))
        chain(x[:, :1])
        await_servers(chain, [swarm.good, swarm.far, swarm.slow])
        assert used(chain) == {swarm.good.id}


def test_a_mixture_and_a_split_call_leave_them_out(swarm, patient):
    with RemoteMoE(dht=swarm.dht, uid_prefix="e.", in_features=DIM, num_experts=4) as moe, torch.no_grad():
        for _ in range(5):
            moe(torch.randn(1, DIM))
        assert used(moe) == {swarm.good.id}
    with remote(swarm, "e.", replicas=3) as expert, torch.no_grad():
        expert(torch.randn(2, DIM))
        assert used(expert) == {swarm.good.id}


def test_a_stall_of_the_client_does_not_use_up_its_wait_for_pings(swarm, monkeypatch):
    monkeypatch.setattr(distance, "time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))
    monkeypatch.setattr(distance, "distances_s", lambda *_: time.sleep(0.05) or [0.01])
    monkeypatch.setattr(distance, "_WAIT_S", (30.0, 30.0))
    records, balancer = [record(id=name) for name in "ab"], Balancer(Random(0))
    distances = Distances(swarm.dht, SimpleNamespace(listed=lambda: records))
    distances.measure(records, balancer, threading.Lock())
    assert [balancer.device(name).distance_s for name in "ab"] == [0.01] * 2


def test_status_says_why(swarm, monkeypatch):
    monkeypatch.setattr("experts.dashboard.monitor._TIMING_S", 30.0)
    monkeypatch.setattr("experts.swarm.dial.ping._PINGS", 2)
    monitor = Monitor(swarm.dht)
    monitor.close()
    reasons = {one["id"]: one["slows"] for one in _as_json(monitor.snapshot)["pools"]["b.0"]}
    assert reasons[swarm.good.id] == ""
    assert "times slower" in reasons[swarm.slow.id]
    assert reasons[swarm.far.id].endswith("ms farther away")


def test_a_call_made_before_the_first_lookup_ends_is_planned_like_any_other(swarm, monkeypatch):
    measure = Distances.measure
    monkeypatch.setattr(Distances, "measure", lambda *arguments: (time.sleep(0.2), measure(*arguments)))
    with remote(swarm, "b.") as expert, torch.no_grad():
        expert(sample(2000, 1))
        assert len(used(expert)) > 1

"""Decoding: one token at a time, booked once for each server, and still counted for each expert."""

import pytest
import torch
from torch import nn

from balancer.calls.choose import Balancer
from experts import NoReplicaError
from experts.moe.experts import RemoteExperts
from experts.server import server
from experts.server.compute import execution
from experts.swarm.records import ReplicaRecord
from tests.helpers import client_metric, eventually, serving, swarm_in_this_process
from tests.modules import DIM, Ffn, Paced, seeded
from tests.training.jobs import assert_alike

COUNT = 6
LOCAL = [
    nn.Sequential(nn.LeakyReLU(0.5, inplace=True), seeded(nn.Linear, 8, 8, seed=index)).double()
    for index in range(COUNT)
]
X = torch.linspace(-1, 1, 8, dtype=torch.float64)[None]


def hosted(indices):
    return {f"lone.{index}": LOCAL[index] for index in indices}


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process() as swarm:
        swarm.servers = [swarm.add_server(hosted(range(first, COUNT, 2))) for first in (0, 1)]
        yield swarm


@pytest.fixture
def experts(swarm):
    experts = RemoteExperts(dht=swarm.dht, uid_prefix="lone.", num_experts=COUNT, wait_timeout=0.2)
    eventually(lambda: all(map(serving, experts)))
    yield experts
    experts.close()


def locally(x, chosen, gates):
    pairs = zip(chosen[0].tolist(), gates[0], strict=True)
    return sum(gate * LOCAL[index](x.clone()) for index, gate in pairs if index >= 0)


def results(mixture, choices):
    x, chosen = X.clone().requires_grad_(), torch.tensor([choices])
    gates = torch.linspace(0.1, 1, len(choices), dtype=torch.float64)[None].requires_grad_()
    with torch.no_grad():
        inferred = mixture(x, chosen, gates)
    return inferred, torch.autograd.grad(mixture(x, chosen, gates).square().sum(), [x, gates])


@pytest.mark.parametrize("choices", [[5, 0, 2, 4, 1], [3], [2, 0, 2], [4, -1, 1]], ids=str)
def test_it_gives_the_local_numbers_though_its_experts_work_in_place(experts, choices):
    assert_alike(results(experts, choices), results(locally, choices))


def test_each_expert_is_counted_on_both_sides(swarm, experts):
    def counts():
        served = {uid: one.rows for own in swarm.servers for uid, one in own.replicas.items()}
        return torch.tensor(
            [
                [serving(one)[0].calls, client_metric("rows_total", expert=one.uid), served[one.uid]]
                for one in experts
            ]
        )

    before = counts()
    for choices in ([0, 1, 2, 3], [2, 3, 4, 0], [2, 5, 3, 1]):
        experts(X, torch.tensor([choices]), torch.ones(1, 4))
    assert (counts() - before).T.tolist() == [[2, 2, 3, 3, 1, 1]] * 3


def test_spare_replicas_share_a_tokens_experts_and_each_server_is_booked_once(swarm, monkeypatch):
    local, x = seeded(Ffn), torch.ones(1, DIM)
    paced = {f"spare.{index}": Paced(local, 500) for index in range(COUNT)}
    with swarm.add_server(paced), swarm.add_server(paced):
        experts = RemoteExperts(dht=swarm.dht, uid_prefix="spare.", num_experts=COUNT)
        eventually(lambda: all(len(serving(one)) == 2 for one in experts))
        booked, book = [], Balancer.book
        monkeypatch.setattr(Balancer, "book", lambda *given: booked.append(given[1:3]) or book(*given))
        with torch.no_grad():
            y = experts(x, torch.arange(COUNT)[None], torch.ones(1, COUNT))
            torch.testing.assert_close(y, COUNT * local(x))
        experts.close()
    assert len(booked) == len(dict(booked)) == 2
    assert sum(work.rows for _, work in booked) == COUNT


def test_only_servers_of_one_host_are_told_to_divide_its_cores(swarm, experts, monkeypatch):
    def record(**fields):
        return ReplicaRecord(
            **fields | ({"hostname": fields["id"]} if fields["uid"].startswith("apart.") else {})
        )

    told, together = [], execution._together
    monkeypatch.setattr(execution, "_together", lambda *given: told.append(given[-1]) or together(*given))
    monkeypatch.setattr(server, "ReplicaRecord", record)
    with swarm.add_server({"apart.0": LOCAL[0]}), swarm.add_server({"apart.1": LOCAL[1]}):
        apart = RemoteExperts(dht=swarm.dht, uid_prefix="apart.", num_experts=2)
        eventually(lambda: all(map(serving, apart)))
        for mixture in (experts, apart):
            mixture(X, torch.tensor([[0, 1]]), torch.ones(1, 2))
        apart.close()
    assert told == [2, 2, 1, 1]


def test_a_fault_counts_against_each_expert_and_another_takes_over(swarm, experts, monkeypatch):
    choices = [0, 1, 2, 4]
    assert_alike(results(experts, choices), results(locally, choices))
    replicas = [next(iter(one._pool.membership.members.values())) for one in experts]
    monkeypatch.setattr(swarm.servers[0]._hosted, "replicas", {})  # its records still list them
    with pytest.raises(NoReplicaError):
        results(experts, choices)
    assert [replica.tally.ejected for replica in replicas] == [True, False] * 3
    swarm.add_server(hosted([0, 2, 4]))
    eventually(lambda: all(len(experts[at].expert_balancer.stats()) == 2 for at in (0, 2, 4)))
    assert_alike(results(experts, choices), results(locally, choices))

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, LoadBalancer, NoReplicaError, RemoteExpertError, local_swarm
from tests.helpers import assert_same, eventually, remote
from tests.modules import DIM, Ffn, Paced, seeded

RATES = (100, 200, 400)
LOCAL = seeded(Ffn)
STRANGERS = [seeded(Ffn, seed=1), seeded(Ffn, activation=nn.ReLU)]


@pytest.fixture(scope="module")
def swarm():
    with local_swarm({}, replicas=0) as swarm:
        for position, rate in enumerate(RATES):
            experts = {"ffn.0": Paced(LOCAL, rate)}
            experts |= {f"mixed.{i}": LOCAL if position else other for i, other in enumerate(STRANGERS)}
            swarm.add_server(experts, wait=False)
        for server in swarm.servers:
            server.wait_ready()
        yield swarm


@pytest.fixture
def balancer(swarm):
    with LoadBalancer(swarm.dht, key="ffn.0.") as balancer:
        eventually(lambda: len(balancer.stats()) == 3)
        yield balancer


def shares(swarm, counts):
    return [counts[server.id] / sum(counts.values()) for server in swarm.servers]


def test_paced_replicas_publish_their_rates(swarm, balancer):
    published = {stats.id: stats.capacity for stats in balancer.stats()}
    assert [published[server.id] for server in swarm.servers] == pytest.approx(RATES, rel=0.1)


def test_picks_follow_capacity(swarm, balancer):
    def pick(_):
        with balancer.use_another_expert(8) as replica:
            return replica.id

    with ThreadPoolExecutor(4) as threads:
        counts = Counter(threads.map(pick, range(1400)))
    assert shares(swarm, counts) == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.05)


def test_shares_follow_capacity_under_load(swarm):
    ffn = remote(swarm, replicas=3)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ffn, [torch.zeros(8, DIM)] * 280))
    counts = {stats.id: stats.rows for stats in ffn.expert_balancer.stats()}
    assert shares(swarm, counts) == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.05)


def test_a_replica_that_fails_rests_and_comes_back(balancer):
    with pytest.raises(OSError, match="broke"), balancer.use_another_expert(1) as failed:
        raise OSError("broke")
    assert {stats.id for stats in balancer.stats() if stats.state == "resting"} == {failed.id}

    def picks_it():
        with balancer.use_another_expert(100) as replica:
            return replica.id == failed.id

    assert not any(picks_it() for _ in range(20))
    eventually(picks_it)


@pytest.mark.parametrize("error", [RemoteExpertError("bad shape"), KeyboardInterrupt()])
def test_bad_inputs_and_interrupts_rest_nobody(balancer, error):
    with pytest.raises(type(error)), balancer.use_another_expert(1):
        raise error
    assert {stats.state for stats in balancer.stats()} == {"serving"}


@pytest.mark.parametrize("index", [0, 1], ids=["other weights", "another activation"])
def test_replicas_of_different_identity_are_never_mixed(swarm, caplog, index):
    x = torch.randn(3, DIM)
    with caplog.at_level(logging.WARNING):
        mixed = remote(swarm, "mixed.", replicas=2, index=index)
        with ThreadPoolExecutor(8) as threads:
            assert_same(list(threads.map(mixed, [x] * 100)), [LOCAL(x)] * 100)
    assert f"not using replica {swarm.servers[0].id} of mixed.{index}: its identity" in caplog.text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dht": "address"}, "'address'"),
        ({"uid_prefix": ""}, "uid_prefix"),
        ({"grid_size": (2, 4), "index": 2}, r"index 2 .* \(2, 4\)"),
        ({"forward_timeout": -1}, "forward_timeout .* -1"),
        ({"wait_timeout": float("nan")}, "wait_timeout .* nan"),
    ],
)
def test_a_wrong_argument_is_named_with_its_value(swarm, options, named):
    with pytest.raises(ValueError, match=named):
        BalancedRemoteExpert(**{"dht": swarm.dht, "uid_prefix": "ffn.", **options})


def test_a_client_stays_with_the_identity_that_it_first_used(swarm):
    """Last in this file: it ends two of the servers."""
    mixed, x = remote(swarm, "mixed.", replicas=2, wait_timeout=1), torch.randn(3, DIM)
    mixed(x)
    for server in swarm.servers[1:]:
        server.kill()
    with pytest.raises(NoReplicaError, match=f"{swarm.servers[0].id}: its identity"):
        mixed(x)
    assert_same(remote(swarm, "mixed.")(x), STRANGERS[0](x))

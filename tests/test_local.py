import threading

import pytest
import torch
from torch import nn

from experts import ExpertsError, RemoteOptimizer, local_swarm
from tests.helpers import assert_same, remote


def test_it_serves_a_class_that_no_child_can_import_and_ignores_the_environment(monkeypatch):
    class Double(nn.Module):
        def forward(self, x):
            return 2 * x

    monkeypatch.setenv("EXPERTS_PEERS", "not an address")
    with local_swarm({"ffn.0": Double()}) as swarm:
        assert_same(remote(swarm)(torch.ones(2)), torch.full((2,), 2.0))
    assert not swarm.servers[0].alive
    assert not swarm.dht.is_alive()


def test_names_that_share_a_module_or_its_weights_train_apart():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    experts = {"a.0": layer, "a.1": layer, "a.2": nn.Sequential(layer)}
    with local_swarm(experts, train="sync", optimizer="sgd", lr=0.5) as swarm:
        trained, *others = (remote(swarm, "a.", index=index) for index in range(3))
        optimizer = RemoteOptimizer(trained)
        trained(x).sum().backward()
        optimizer.step()
        optimizer.close()
        torch.testing.assert_close(trained(x), layer(x) - 1.5)
        for other in others:
            assert_same(other(x), layer(x))


def test_a_server_that_cannot_start_gives_its_reason():
    with pytest.raises(ExpertsError, match="did not start: --device abacus"):
        local_swarm({"ffn.0": nn.Tanh()}, device="abacus")


@pytest.mark.parametrize(
    ("experts", "options", "named"),
    [
        ({"ffn": nn.Tanh()}, {}, "'ffn' is not an expert's name"),
        ({"ffn.0": torch.tanh}, {}, "nn.Module"),
        ({"ffn.0": nn.Tanh()}, {"trian": "sync"}, "unknown server option 'trian'"),
        ({"ffn.0": nn.Tanh()}, {"train": "often"}, "'often'"),
        ({"ffn.0": nn.Tanh()}, {"replicas": -1}, "-1"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(experts, options, named):
    with pytest.raises(ValueError, match=named):
        local_swarm(experts, **options)


def test_a_module_that_cannot_be_copied_is_named():
    module = nn.Tanh()
    module.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied.*lock"):
        local_swarm({"ffn.0": module})

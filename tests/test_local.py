import threading

import pytest
import torch
from torch import nn

from experts import ExpertsError, local_swarm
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

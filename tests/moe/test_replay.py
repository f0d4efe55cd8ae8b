"""An expert's tokens may be spread over its replicas, and their backwards replayed on one."""

import copy

import torch
from torch import nn

from experts.moe.experts import RemoteExperts
from tests.helpers import eventually, serving, swarm_in_this_process
from tests.modules import seeded
from tests.training.jobs import assert_alike


def test_pieces_of_one_expert_that_meet_on_one_server_each_count_once():
    local = seeded(nn.Linear, 8, 8).double()
    x = torch.randn(64, 8, dtype=torch.float64)
    with swarm_in_this_process({"e.0": copy.deepcopy(local)}, train="sync") as swarm:
        leaving = swarm.add_server({"e.0": local})
        experts = RemoteExperts(dht=swarm.dht, uid_prefix="e.", num_experts=1)
        eventually(lambda: len(serving(experts[0])) == 2)
        y = experts(x, torch.zeros(64, 1, dtype=torch.long), torch.ones(64, 1, dtype=torch.float64))
        eventually(lambda: all(replica.calls for replica in serving(experts[0])))
        leaving.close()
        for output in (y, local(x)):
            output.square().sum().backward()
        assert_alike(experts[0].weight.grad.clone(), local.weight.grad)
        experts.close()

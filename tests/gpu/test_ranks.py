"""Tensor parallelism where NCCL and GPUs differ from gloo and the CPU."""

import threading

import pytest
import torch
import torch.distributed as dist

from experts import ExpertsError, NoReplicaError
from experts.server.parallel import leader
from tests.gpu.cramped import serve
from tests.helpers import eventually
from tests.modules import DIM, Ffn


def test_the_whole_module_is_tried_on_the_device_where_its_factory_left_it(device):
    class Strict(Ffn):
        def forward(self, x):
            assert x.device == self[0].weight.device
            return torch.ones(len(x))

    assert len(leader._try_whole("ffn.0", Strict().to("meta" if device == "cpu" else device))[1]) == 3


def test_a_sum_that_waits_for_a_lost_rank_is_aborted_and_its_result_is_not_sent(dht, device, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    entered, aborted, all_reduce = threading.Event(), threading.Event(), dist.all_reduce

    def lose_a_rank(total):
        server._ranks._others[0][0].kill()
        entered.set()
        # NCCL does not notice, and returns whatever is there once it is aborted.
        return all_reduce(total) if device == "cuda" else aborted.wait(60)

    with serve(dht, Ffn(), device=device, tensor_parallel=2, wait_timeout=0) as (server, expert):
        monkeypatch.setattr(dist, "all_reduce", lose_a_rank)
        if device == "cpu":
            monkeypatch.setattr(dist.ProcessGroup, "abort", lambda _: aborted.set())
        future = expert.submit(torch.ones(2, DIM))
        assert entered.wait(30)
        with pytest.raises(ExpertsError, match="its rank 1 has ended"):
            eventually(server.check)
        assert isinstance(future.exception(10), NoReplicaError)

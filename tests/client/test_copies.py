"""Work that is sent to a second replica as well does no harm when the first is healthy."""

import time
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert
from experts.errors import InputsChanged
from experts.server.options import ServerOptions
from experts.server.server import Server
from tests.helpers import eventually, serving


class Pausing(nn.Module):
    """Takes its next pause, if there is one, in each pass."""

    identity_ignores, recheck = ("pauses",), False

    def __init__(self, pauses):
        super().__init__()
        self.weight, self.pauses = nn.Parameter(torch.ones(())), pauses

    def forward(self, x):
        self._pause("forward")
        y = x * self.weight
        if y.requires_grad:
            y.register_hook(lambda _: self._pause("backward"))
        return y

    def _pause(self, stage):
        time.sleep(self.pauses[stage].pop(0) if self.pauses.get(stage) else 0)


@contextmanager
def pool(dht, prefix, pauses, **options):
    modules = [Pausing(pauses), Pausing(pauses)]
    with ExitStack() as stack:
        for module in modules:
            own = ServerOptions(device="cpu", threads=1, **options)
            stack.enter_context(Server(dht, lambda module=module: ({f"{prefix}0": module}, ""), own))
        expert = stack.enter_context(BalancedRemoteExpert(dht=dht, uid_prefix=prefix))
        eventually(lambda: len(serving(expert)) == 2)
        expert(torch.zeros(1, requires_grad=True)).sum().backward()
        yield expert, modules


def test_a_slow_async_backward_that_was_overtaken_is_applied_once(dht):
    options = {"train": "async", "optimizer": "sgd", "lr": 1.0, "average_every_s": 1000}
    with pool(dht, "async.", pauses := {}, **options) as (expert, modules):
        pauses["backward"] = [4.0]
        expert(torch.full([1], 7.0)).sum().backward()
        assert any(stats.failures for stats in expert.expert_balancer.stats())
        eventually(lambda: {stats.state for stats in expert.expert_balancer.stats()} == {"serving"})
        time.sleep(4)
        assert sorted(module.weight.item() for module in modules) == [-6.0, 1.0]


def test_a_slow_backward_that_cannot_be_replayed_is_waited_for(dht):
    with pool(dht, "residual.", pauses := {}) as (expert, _):
        hidden = (x := torch.ones(1, requires_grad=True)).clone()
        hidden += expert(hidden)
        pauses["backward"] = [2.0]
        hidden.sum().backward()
        assert x.grad == 2


def test_a_lost_graph_whose_inputs_were_changed_in_place_is_an_error_that_says_so(dht):
    with pool(dht, "changed.", {}, graph_bytes=0) as (expert, _):
        hidden = torch.ones(1, requires_grad=True).clone()
        hidden += expert(hidden)
        with pytest.raises(InputsChanged, match=r"cannot be replayed.*inplace"):
            hidden.sum().backward()


def test_an_infinite_result_does_not_wait_for_a_hung_replicas_opinion(dht):
    with pool(dht, "masked.", pauses := {}) as (expert, _):
        pauses["forward"] = [0.0, 6.0, 0.0]
        assert expert(torch.full([1], -torch.inf, requires_grad=True)).isinf()
        assert pauses["forward"] == [0.0]  # the opinion was asked for
        assert sum(stats.calls for stats in expert.expert_balancer.stats()) == 2  # and has not come

"""Work that is sent to a second replica as well does no harm when the first is healthy."""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, RemoteSequential
from experts.errors import Busy, ConnectionLost, InputsChanged, ReplicaFault
from experts.server.compute import execution
from experts.server.net import connection
from experts.server.net.handler import RequestHandler
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.wire.frames import Op
from experts.wire.link import Link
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


ASYNC = {"train": "async", "optimizer": "sgd", "lr": 1.0, "average_every_s": 1000}


@pytest.fixture(scope="module")
def async_pool(dht):
    with (
        pool(dht, "retried.", {}, **ASYNC) as (expert, modules),
        RemoteSequential(SimpleNamespace(num_hidden_layers=1), dht, "retried") as chain,
    ):
        yield expert, chain, modules


def fail_once(monkeypatch, owner, name, error, applies=lambda *args: True, refuse_when=lambda: True):
    original, left = getattr(owner, name), [error]

    def failing(*args, **kwargs):
        if left and applies(*args):
            left.clear()
            eventually(refuse_when)
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    return left


def is_backward(link, op, *rest):
    return op is Op.BACKWARD


def has_gradients(reply, request):
    return "present" in reply.header


@pytest.mark.parametrize(
    "fault",
    [
        (Link, "send", ConnectionLost("never sent"), is_backward),
        (execution, "differentiate", Busy("refused")),
        (RequestHandler, "program_of", ReplicaFault("left out")),
        (connection, "_encode", ConnectionLost("the reply is lost"), has_gradients),
        (connection, "_encode", Busy("out of memory after the step"), has_gradients),
    ],
    ids=lambda fault: str(fault[2]),
)
@pytest.mark.parametrize("chained", [False, True])
def test_a_retried_async_backward_trains_once(async_pool, monkeypatch, fault, chained):
    expert, chain, modules = async_pool
    eventually(lambda: len(serving(expert)) == 2 and not chain.missing())
    before = sum(module.weight.item() for module in modules)
    y = (chain if chained else expert)(x := torch.full([1, 1], 7.0, requires_grad=True))
    left = fail_once(monkeypatch, *fault)
    y.sum().backward()
    assert not left
    assert x.grad is not None
    assert sum(module.weight.item() for module in modules) == before - 7


def test_an_async_backward_that_is_refused_while_its_copy_runs_still_trains(dht, monkeypatch):
    with pool(dht, "refused.", pauses := {}, **ASYNC) as (expert, modules):
        y, copied = expert(torch.full([1], 7.0, requires_grad=True)), [1.5]
        pauses["forward"] = copied
        fail_once(monkeypatch, execution, "differentiate", Busy("late"), refuse_when=lambda: not copied)
        y.sum().backward()
        assert not copied
        eventually(lambda: any(module.weight != 1 for module in modules))
        assert sorted(module.weight.item() for module in modules) == [-6.0, 1.0]


def test_a_slow_async_backward_that_was_overtaken_is_applied_once(dht):
    with pool(dht, "async.", pauses := {}, **ASYNC) as (expert, modules):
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

"""On a slow link a backward replies before it has the weights' gradients, and trains just the same."""

import copy
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert
from experts.server.execution import Backward
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.wire.frames import Encoded
from experts.wire.tcp import Channel
from tests.modules import DIM, seeded
from tests.training.jobs import EXPERT, LR, assert_alike, local_job, loss_of, remote_job, train


class Thrifty(nn.Module):
    """Its backward overwrites what its forward saved, as fused kernels do."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(DIM, DIM)

    def forward(self, x):
        return self.Square.apply(self.linear(x))


class Reversing(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda grad: grad.neg_())
        return y


class Residual(nn.Linear):
    """The sum hands one gradient to the layer and to the hook."""

    def forward(self, x):
        skip = x * 2
        skip.register_hook(lambda grad: grad.neg_())
        return (skip + super().forward(x)).tanh()


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x))


@pytest.fixture(autouse=True)
def slow_link(monkeypatch):
    send = Channel.send

    def dawdle(channel, encoded, *deadline):
        send(channel, Encoded(encoded.buffers[:1], []), *deadline)
        if encoded.payload_bytes:
            time.sleep(0.1)
            send(channel, encoded._replace(buffers=encoded.buffers[1:]), *deadline)

    monkeypatch.setattr(Channel, "send", dawdle)


@pytest.fixture
def second_passes(monkeypatch):
    """Each takes one step from this list first, if there is one. `count` is how many have begun."""

    class Steps(list):
        count = 0

    steps, run = Steps(), Backward.run_for_weights

    def watched(backward):
        steps.count += 1
        if steps:
            steps.pop(0)()
        return run(backward)

    monkeypatch.setattr(Backward, "run_for_weights", watched)
    return steps


@contextmanager
def jobs(dht, name, module):
    options = ServerOptions(device="cpu", train="sync", lr=LR)
    with (
        Server(dht, lambda: ({f"{name}.0": copy.deepcopy(module)}, ""), options),
        BalancedRemoteExpert(dht=dht, uid_prefix=f"{name}.", backward_timeout=20) as expert,
    ):
        remote, local = remote_job(expert), local_job(module)
        yield remote, local
        assert_alike(remote[0], local[0])
        remote[1].close()


def test_the_reply_leaves_first_and_the_commit_waits_for_the_rest(dht, second_passes):
    replied, waited = threading.Event(), []
    second_passes.append(lambda: (waited.append(replied.wait(30)), time.sleep(0.3)))
    with jobs(dht, "early", EXPERT) as both:
        for model, optimizer in both:
            loss_of(model, 0).backward()
            replied.set()
            optimizer.step()
        assert_alike(*(train(*job, range(1, 4)) for job in both))
    assert waited == [True]


def test_a_backward_that_fails_after_its_reply_is_replayed_and_counts_once(dht, second_passes):
    def run_out():
        raise torch.OutOfMemoryError

    second_passes += [lambda: None, run_out]
    with jobs(dht, "failing", EXPERT) as both:
        for model, optimizer in both:
            for step in range(4):
                loss_of(model, step).backward()
            optimizer.step()
    assert not second_passes


def test_a_custom_function_is_never_run_twice(dht, second_passes):
    with jobs(dht, "thrifty", seeded(Thrifty).double()) as both:
        assert_alike(*(train(*job, range(3)) for job in both))
    assert second_passes.count == 0


@pytest.mark.parametrize("kind", [Reversing, Residual, Twice])
def test_hooks_that_work_in_place_and_shared_weights_train_as_in_one_pass(dht, second_passes, kind):
    with jobs(dht, kind.__name__.lower(), seeded(lambda: kind(DIM, DIM)).double()) as both:
        assert_alike(*(train(*job, range(3)) for job in both))
    assert second_passes.count

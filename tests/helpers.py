import time
from contextlib import suppress

import torch

from experts import BalancedRemoteExpert
from experts.errors import ConnectionFault
from experts.wire.frames import Op


def eventually(condition, timeout_s=15.0):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def start(swarm, *servers, **options):
    """Starts a server for each dict of experts, side by side."""
    started = [swarm.add_server(experts, wait=False, **options) for experts in servers]
    for server in started:
        server.wait_ready()
    return started


def remote(swarm, prefix="ffn.", replicas=0, **options):
    """A client that has seen at least `replicas` replicas."""
    expert = BalancedRemoteExpert(dht=swarm.dht, uid_prefix=prefix, **options)
    eventually(lambda: len(serving(expert)) >= replicas)
    return expert


def serving(expert):
    return [stats for stats in expert.expert_balancer.stats() if stats.state == "serving"]


def held_graphs(expert):
    """How many graphs each of the pool's live servers holds, by its id."""
    counts = {}
    for replica in expert.expert_balancer._pool.membership.members.values():
        with suppress(ConnectionFault):
            counts[replica.id] = replica.link.request(Op.PING, {}, (), time.monotonic() + 10).header["graphs"]
    assert counts
    return counts


def output_and_grad(module, x, seed=1, between=lambda: None):
    """Forward and backward with a fixed seed and a dense output gradient."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    y = module(x)
    between()
    y.backward(torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view_as(y))
    return y.detach(), x.grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

"""Memory, descriptors and threads stay bounded, and go when their owner does."""

import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from experts import local_swarm
from tests.helpers import assert_same, eventually, output_and_grad, remote
from tests.modules import DIM, Ffn, Paced, seeded

LOCAL = seeded(Ffn, dropout=0.2)
X = torch.linspace(-1, 1, 256 * DIM).view(256, DIM)
GRAPH_BYTES = 8 << 20


def threads_and_sockets():
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("experts-")}
    return threads | {(one.fd, one.laddr) for one in psutil.Process().net_connections("tcp")}


@pytest.fixture(scope="module")
def swarm():
    experts = {"ffn.0": LOCAL, "tanh.0": nn.Tanh(), "slow.0": Paced(seeded(Ffn), 200)}
    with local_swarm(experts, graph_bytes=GRAPH_BYTES, max_queue=2) as swarm:
        yield swarm


def test_forwards_without_backward_leave_memory_flat(swarm):
    tanh, x = remote(swarm, "tanh."), X.clone().requires_grad_()
    processes = [psutil.Process(), psutil.Process(swarm.servers[0].pid)]

    def resident_after(calls):
        for _ in range(calls):
            tanh(x)
        return [process.memory_info().rss for process in processes]

    before, after = resident_after(500), resident_after(10_000)
    assert all(new - old < GRAPH_BYTES / 2 for old, new in zip(before, after, strict=True))


def test_a_graph_larger_than_the_budget_still_has_a_backward(swarm):
    x = X.repeat(64, 1)
    assert_same(output_and_grad(remote(swarm), x), output_and_grad(LOCAL, x))


def test_a_full_queue_makes_callers_wait_and_blames_nobody(swarm):
    slow = remote(swarm, "slow.")

    def step(_):
        x = X[:2].clone().requires_grad_()
        return torch.autograd.grad(slow(x).sum(), x)

    with ThreadPoolExecutor(12) as threads:
        grads = list(threads.map(step, range(36)))
    assert_same(grads, [grads[0]] * 36)
    assert [stats.failures for stats in slow.expert_balancer.stats()] == [0]


def test_thousands_of_calls_fit_in_few_descriptors(swarm):
    ffn, limits = remote(swarm), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        for _ in range(2000):
            result = output_and_grad(ffn, X[:1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(result, output_and_grad(LOCAL, X[:1]))


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
def test_a_client_leaves_no_thread_or_socket(swarm, closed):
    gc.collect()
    ffn = remote(swarm)
    output_and_grad(ffn, X)
    assert threads_and_sockets()
    if closed:
        ffn.close()
    else:
        del ffn
    eventually(lambda: not threads_and_sockets())

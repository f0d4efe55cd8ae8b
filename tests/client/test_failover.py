"""Servers thaw, stall, stop and appear. tests/conformance has the kills and freezes at each stage."""

import os
import signal
import threading
import time

import pytest
import torch

from experts import NoReplicaError, local_swarm
from experts.wire.tcp import SILENCE_S
from tests.helpers import assert_same, eventually, held_graphs, output_and_grad, remote, serving
from tests.modules import DIM, Ffn, Trapped, seeded

LOCAL = seeded(Ffn, dropout=0.3)
X = torch.linspace(-2, 2, 5 * DIM).view(5, DIM)
EXPECTED = output_and_grad(LOCAL, X)


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    return Trapped(LOCAL, tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def swarm(trap):
    with local_swarm({"ffn.0": trap}, replicas=0) as swarm:
        yield swarm


@pytest.fixture
def pool_of(swarm, trap):
    """A client of exactly that many live replicas, which has called each kind of request once."""

    def make(count, **options):
        for server in living(swarm)[count:]:
            server.kill()
        for server in [swarm.add_server(wait=False) for _ in range(count - len(living(swarm)))]:
            server.wait_ready()
        ffn = remote(swarm, **options)
        eventually(lambda: {server.id for server in living(swarm)} <= {stats.id for stats in serving(ffn)})
        if count:
            output_and_grad(ffn, X)
        return ffn

    yield make
    assert not trap.armed()
    for server in living(swarm):
        os.kill(server.pid, signal.SIGCONT)


def living(swarm):
    return [server for server in swarm.servers if server.alive]


def once_sprung(trap, action):
    """Acts from another thread, as soon as a server is inside the trapped call."""
    thread = threading.Thread(target=lambda: eventually(lambda: not trap.armed()) and action())
    thread.start()
    return thread


def test_a_frozen_server_is_left_and_is_let_back_when_it_thaws(swarm, pool_of, trap):
    ffn = pool_of(2)
    trap.arm("backward", signal.SIGSTOP)
    assert_same(output_and_grad(ffn, X), EXPECTED)
    for _ in range(20):
        assert_same(output_and_grad(ffn, X), EXPECTED)
    ours = {server.id for server in living(swarm)}
    assert sum(stats.failures for stats in ffn.expert_balancer.stats() if stats.id in ours) <= 1
    for server in living(swarm):
        os.kill(server.pid, signal.SIGCONT)
    eventually(lambda: {server.id for server in living(swarm)} <= {stats.id for stats in serving(ffn)})


def test_a_long_computation_is_not_taken_for_a_frozen_server(swarm, pool_of, trap):
    ffn = pool_of(1)
    trap.arm("forward", SILENCE_S + 2)
    assert_same(output_and_grad(ffn, X), EXPECTED)
    assert [s.failures for s in ffn.expert_balancer.stats() if s.id == living(swarm)[0].id] == [0]


def test_ctrl_c_cancels_the_call_and_blames_no_replica(swarm, pool_of, trap):
    ffn = pool_of(1)
    trap.arm("forward", 3)
    once_sprung(trap, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ffn(X.clone().requires_grad_())
    assert_same(output_and_grad(ffn, X), EXPECTED)
    (stats,) = [stats for stats in serving(ffn) if stats.id == living(swarm)[0].id]
    assert stats.failures == 0
    eventually(lambda: not any(held_graphs(ffn).values()))


def test_a_stopping_server_finishes_the_call_that_it_took(swarm, pool_of, trap):
    ffn = pool_of(1, wait_timeout=1)
    trap.arm("forward", 1.5)
    stopper = once_sprung(trap, living(swarm)[0].stop)
    assert_same(output_and_grad(ffn, X), EXPECTED)
    stopper.join()


def test_a_call_waits_for_a_replica_to_appear(swarm, pool_of):
    ffn = pool_of(0)
    swarm.add_server(wait=False)
    assert_same(output_and_grad(ffn, X), EXPECTED)


def test_a_missing_pool_is_named_with_those_that_exist(swarm, pool_of):
    pool_of(1)
    started = time.monotonic()
    with pytest.raises(NoReplicaError, match=r"no replica of fnn\.0.*within 1 s.*: ffn\.0"):
        remote(swarm, "fnn.", wait_timeout=1)(X)
    assert time.monotonic() - started >= 1


def test_the_error_says_what_each_replica_did(swarm, pool_of):
    ffn = pool_of(1, wait_timeout=0.5)
    (server,) = living(swarm)
    server.kill()
    with pytest.raises(NoReplicaError, match=f"{server.id}: cannot connect"):
        ffn(X)


def test_an_input_that_kills_servers_is_not_sent_to_them_all(swarm, pool_of, trap):
    ffn = pool_of(3, max_crashes=2)
    trap.arm("forward", signal.SIGKILL, times=2)
    with pytest.raises(NoReplicaError, match="2 servers died on this call"):
        ffn(X)
    assert_same(output_and_grad(ffn, X), EXPECTED)

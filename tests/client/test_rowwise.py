"""Splitting, batching, hedging and `submit`, on real servers."""

import operator
import signal
import time
from concurrent.futures import wait
from unittest.mock import patch

import pytest
import torch

from experts import RemoteExpertError, local_swarm
from tests.helpers import assert_same, eventually, output_and_grad, remote
from tests.modules import DIM, Counting, Ffn, Paced, Table, Trapped, seeded

RATES = (1000, 2000, 4000)
LOCAL, DROPOUT = seeded(Ffn), seeded(Ffn, dropout=0.5)
X = torch.randn(700, DIM, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    return Trapped(None, tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def swarm(trap):
    with local_swarm({}, replicas=0, rowwise=True) as swarm:
        for rate in RATES:
            experts = {
                "ffn.0": Trapped(Paced(LOCAL, rate), trap.folder),
                "dropout.0": Paced(DROPOUT, rate),
                "table.0": Table(),
            }
            swarm.add_server(experts | ({"counting.0": Counting()} if rate == RATES[0] else {}), wait=False)
        for server in swarm.servers:
            server.wait_ready()
        yield swarm


def rows_by_server(swarm, expert):
    rows = {stats.id: stats.rows for stats in expert.expert_balancer.stats()}
    return [rows.get(server.id, 0) for server in swarm.servers]


def test_one_callers_rows_are_spread_by_capacity_with_the_local_numbers(swarm):
    ffn = remote(swarm, replicas=3)
    for _ in range(8):
        torch.testing.assert_close(output_and_grad(ffn, X), output_and_grad(LOCAL, X))
    shares = [rows / (8 * len(X)) for rows in rows_by_server(swarm, ffn)]
    assert shares == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.05)


def test_the_parts_of_nested_and_integer_outputs_are_joined(swarm):
    def run(module):
        x, table = X[:300].double().requires_grad_(), X[:DIM].double().requires_grad_()
        out = module(x, table)
        return out, torch.autograd.grad(out["y"].square().sum(), [x, table])

    table = remote(swarm, "table.", replicas=3)
    torch.testing.assert_close(run(table), run(Table()))
    assert all(rows_by_server(swarm, table))


def test_submitted_calls_have_gradients_and_keep_the_callers_mode(swarm):
    ffn, leaves = remote(swarm), [X[:rows].clone().requires_grad_() for rows in (1, 50, 300)]
    futures = [ffn.submit(leaf) for leaf in leaves]
    with torch.no_grad():
        plain = ffn.submit(leaves[0])
    grads = torch.autograd.grad([future.result(30).sum() for future in futures], leaves)
    torch.testing.assert_close(grads, torch.autograd.grad([LOCAL(leaf).sum() for leaf in leaves], leaves))
    assert not plain.result(30).requires_grad


def test_submitted_calls_follow_manual_seed_and_draw_only_if_the_expert_does(swarm):
    def run(prefix):
        expert = remote(swarm, prefix)
        torch.manual_seed(0)
        return [future.result(30) for future in [expert.submit(X[:4]) for _ in range(6)]], torch.rand(1)

    first, again = run("dropout."), run("dropout.")
    assert_same(first, again)
    assert not torch.equal(*first[0][:2])
    assert_same(run("ffn.")[1], torch.rand(1, generator=torch.Generator().manual_seed(0)))


def test_small_waiting_calls_run_as_one_and_a_lone_one_runs_alone(swarm):
    counting = remote(swarm, "counting.")
    results = [future.result(30) for future in [counting.submit(row) for row in X[:60].split(1)]]
    assert_same(torch.cat([doubled for doubled, _ in results]), X[:60] * 2)
    assert max(int(together) for _, together in results) > 8
    assert int(counting(X[:1])[1]) == 0


def test_one_bad_call_does_not_fail_its_batch_mates(swarm):
    counting, x = remote(swarm, "counting."), X[:20].clone()
    x[12] = torch.nan
    futures = [counting.submit(row) for row in x.split(1)]
    with pytest.raises(RemoteExpertError, match="not a number"):
        futures.pop(12).result(30)
    assert_same(torch.cat([future.result(30)[0] for future in futures]), torch.cat([x[:12], x[13:]]) * 2)


def test_a_stalled_call_without_gradient_is_answered_by_a_second_replica(swarm, trap):
    ffn = remote(swarm, replicas=3)
    # A crowded machine would spend the only hedge here, or make the stalled call overdue.
    with patch("experts.client.pool.pool.Booking.hedge_after_s", return_value=60):
        for _ in range(100):
            ffn(X[:1])
    trap.arm("forward", 6)
    stalled_until = time.monotonic() + 6
    with patch("experts.client.pool.pool.Booking.overdue_after_s", return_value=60):
        future = ffn.submit(X[:1])
        assert wait([future], 5).done
    assert not trap.armed()
    torch.testing.assert_close(future.result(), LOCAL(X[:1]))
    assert not any(stats.failures for stats in ffn.expert_balancer.stats())
    time.sleep(max(0, stalled_until - time.monotonic()))


def test_a_split_backward_that_fails_at_its_first_piece_leaves_nothing_booked(swarm):
    ffn = remote(swarm, replicas=3)

    def split_forward():
        before = rows_by_server(swarm, ffn)
        y = ffn(X.clone().requires_grad_())
        return [y] * (sum(map(operator.gt, rows_by_server(swarm, ffn), before)) > 1)

    (y,) = eventually(split_forward)
    with (
        patch("experts.wire.link.Link.send", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        y.sum().backward()
    assert not ffn._pool.membership.in_flight


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_only_the_part_on_a_killed_server_is_done_again(swarm, trap, stage):
    """Last in this file: each case ends a server."""
    alive = sum(server.alive for server in swarm.servers)
    ffn = remote(swarm, replicas=alive)
    output_and_grad(ffn, X)
    trap.arm(stage, signal.SIGKILL)
    torch.testing.assert_close(output_and_grad(ffn, X), output_and_grad(LOCAL, X))
    eventually(lambda: sum(server.alive for server in swarm.servers) == alive - 1)
    assert sum(rows_by_server(swarm, ffn)) == 2 * len(X)

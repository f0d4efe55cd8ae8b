"""What a server does when memory runs out. The modules raise the error themselves, so no GPU is needed."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experts import NoReplicaError
from experts.errors import Busy
from experts.server.compute.out_of_memory import in_pieces
from tests.gpu.cramped import Cramped, CrampedBlock, serve
from tests.helpers import assert_same, output_and_grad
from tests.modules import DIM, Ffn, Table, seeded
from tests.pipeline.links import links, locally, sample
from tests.training.jobs import EXPERT, LR, assert_alike, batch, local_job, remote_job, train

X = batch(0, rows=21)[0]


def test_pieces_shrink_until_they_fit_and_cover_each_row_once():
    def run(rows):
        if rows.stop - rows.start > (6 if rows.start < 6 else 2):
            raise torch.OutOfMemoryError
        return list(range(rows.start, rows.stop))

    found = [result for _, result in in_pieces(11, run)]
    assert found == [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9], [10]]
    with pytest.raises(Busy):
        list(in_pieces(1, run))


def test_held_graphs_and_the_failed_attempt_are_freed_before_the_retry(dht):
    module, attempts = Cramped(EXPERT), []
    with serve(dht, module) as (server, expert):
        x = X.clone().requires_grad_()
        held = expert(x)

        def hog(_, args):
            assert not any(earlier() is not None for earlier in attempts)
            scratch = torch.ones(1)
            attempts.append(weakref.ref(scratch))
            if server.graphs:
                raise torch.OutOfMemoryError

        module.register_forward_pre_hook(hog)
        assert_same(expert(X), EXPERT(X))
        assert (len(attempts), server.graphs.evicted) == (2, 1)
        assert not expert._pool.tally.retries
        held.sum().backward()
        assert_same(x.grad, torch.autograd.grad(EXPERT(x).sum(), x)[0])


@pytest.mark.parametrize("most", [{"forward": 4}, {"backward": 4}])
def test_a_rowwise_call_runs_in_pieces(dht, most):
    module = Cramped(EXPERT)
    with serve(dht, module, rowwise=True) as (_, expert):
        module.limit(**most)
        assert_close(output_and_grad(expert, X), output_and_grad(copy.deepcopy(EXPERT), X))
        assert module.rows("backward") == [3] * 7


def test_a_shared_input_gets_the_sum_of_the_pieces_gradients(dht):
    class Small(Table):
        def forward(self, x, table):
            if len(x) > 8:
                raise torch.OutOfMemoryError
            return super().forward(x, table)

    def behaviour(module):
        x, table = X.float().requires_grad_(), X[:DIM].float().requires_grad_()
        outputs = module(x, table)
        return outputs, torch.autograd.grad(outputs["y"].square().sum(), [x, table])

    with serve(dht, Small(), rowwise=True) as (_, expert):
        assert_close(behaviour(expert), behaviour(Table()))


@pytest.mark.parametrize("most", [{"forward": 5}, {"backward": 5}])
def test_a_sync_backward_in_pieces_counts_once(dht, most):
    module, local = Cramped(EXPERT), local_job()
    with serve(dht, module, rowwise=True, train="sync", lr=LR) as (_, expert):
        module.limit(**most)
        model, optimizer = remote_job(expert)
        assert_alike(train(model, optimizer, range(2)), train(*local, range(2)))
        assert_alike(module.inner, local[0][1])
        assert sum(module.rows("backward")) == 2 * 24


def test_a_backward_that_runs_out_for_good_leaves_nothing_in_the_sum(dht):
    module, local = Cramped(EXPERT), local_job()
    with serve(dht, module, rowwise=True, train="sync", lr=LR) as (_, expert):
        sizes = iter([0, 0, 12, 0, 0, 0, 0, 0])  # the held graph, its replay, one half, and no more
        module.room = lambda stage: next(sizes, 24) if stage == "backward" else math.inf
        module.passed.clear()
        assert_alike(train(*remote_job(expert), range(1)), train(*local, range(1)))
        assert module.rows("backward") == [12, 24]
        assert_alike(module.inner, local[0][1])


@pytest.mark.parametrize(
    ("inner", "rowwise", "most"),
    [(EXPERT, False, 8), (seeded(Ffn, dropout=0.5).double(), True, 8), (EXPERT, True, 0)],
    ids=["not row-wise", "random", "not even one row"],
)
def test_a_call_that_cannot_be_split_finds_it_busy_and_it_serves_on(dht, inner, rowwise, most):
    module = Cramped(inner)
    with serve(dht, module, rowwise=rowwise, wait_timeout=0.3) as (_, expert):
        module.limit(forward=most)
        with pytest.raises(NoReplicaError, match="out of memory"):
            expert(X)
        assert not module.passed
        module.limit()
        assert_same(output_and_grad(expert, X), output_and_grad(copy.deepcopy(inner), X))


def test_inputs_that_a_failed_attempt_changed_are_not_used_again(dht):
    module = Cramped(EXPERT)
    with serve(dht, module, rowwise=True) as (_, expert):
        module.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        sizes = iter([0])
        module.room = lambda stage: next(sizes, math.inf)
        assert_close(expert(X), EXPERT(2 * X))


def test_a_chain_and_its_session_run_in_pieces(dht):
    local, x = links(2), sample(5, 6)
    blocks = [CrampedBlock(block) for block in local]
    with serve(dht, *blocks, rowwise=True) as (_, chain):
        blocks[1].limit(forward=2, step=2)
        chain.micro_batches = 1
        assert_close(output_and_grad(chain, x), output_and_grad(nn.Sequential(*local), x))
        with chain.inference_session() as session:
            steps = [session.step(x[:, :4], tail=1), session.step(x[:, 4:])]
        assert_close(torch.cat(steps, 1), locally(local, x)[:, 3:])
        assert blocks[1].rows("step") == [2, 2, 1] * 2


def test_a_step_sheds_graphs_and_keeps_its_session(dht):
    local, x = links(2), sample(3, 6)
    blocks = [CrampedBlock(block) for block in local]
    with serve(dht, *blocks) as (server, chain), chain.inference_session() as session:
        blocks[1].limit()
        blocks[1].room = lambda stage: 0 if stage == "step" and server.graphs else math.inf
        session.step(x[:, :4])
        (before,) = server.sessions._sessions.values()
        held = chain(x.clone().requires_grad_())
        assert_close(session.step(x[:, 4:]), held[:, 4:])
        assert server.graphs.evicted
        assert list(server.sessions._sessions.values()) == [before]

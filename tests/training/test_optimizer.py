"""`RemoteOptimizer` does what the local optimizer would."""

import copy
import gc
import io
import itertools
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from experts import ExpertsError, NonFiniteGradientError, RemoteOptimizer, local_swarm
from experts.client.pool import pool
from tests.helpers import assert_same, eventually, remote
from tests.modules import DIM, Ffn, seeded
from tests.training.jobs import EXPERT, LR, around, assert_alike, batch, local_job, loss_of, remote_job, train


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = nn.Embedding(4, DIM), nn.Linear(DIM, DIM)

    def forward(self, ids):
        return self.used(ids)


OTHERS = {
    "dropout.0": seeded(Ffn, dropout=0.3).double(),
    "norm.0": seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM, bias=False), nn.BatchNorm1d(DIM))).double(),
    "branches.0": seeded(Branches).double(),
}
INDICES = itertools.count()


@pytest.fixture(scope="module")
def swarm():
    experts = {f"ffn.{index}": copy.deepcopy(EXPERT) for index in range(40)} | OTHERS
    with local_swarm(experts, replicas=2, train="sync", lr=LR) as swarm:
        yield swarm


@pytest.fixture
def fresh(swarm):
    """Makes a client of an expert that nobody has trained."""
    return lambda: remote(swarm, replicas=2, index=next(INDICES))


@pytest.fixture
def jobs(fresh):
    return remote_job(fresh()), local_job()


def both(jobs, run):
    results = [run(*job) for job in jobs]
    assert_alike(*results)
    assert_alike(jobs[0][0], jobs[1][0])


def test_losses_and_weights_are_the_local_runs(jobs):
    assert isinstance(jobs[0][1], torch.optim.Optimizer)
    both(jobs, lambda *job: train(*job, range(20)))


def test_dropout_trains_as_it_does_locally(swarm):
    def run(*job):
        torch.manual_seed(0)
        return train(*job, range(5))

    both([remote_job(remote(swarm, "dropout.")), local_job(OTHERS["dropout.0"])], run)


def test_gradients_accumulate_across_threads_and_zero_grad_drops_them(jobs):
    def run(model, optimizer):
        for step in range(3):
            loss_of(model, 99).backward()
            optimizer.zero_grad()
            threads = [
                threading.Thread(target=lambda i=step + i: loss_of(model, i).backward()) for i in range(6)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            optimizer.step()
        return []

    both(jobs, run)


def test_each_run_of_backward_counts_but_autograd_grad_does_not(jobs):
    def run(model, optimizer):
        x = batch(0)[0].requires_grad_()
        y = model(x)
        found = torch.autograd.grad(y.exp().sum(), x, retain_graph=True)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        optimizer.step()
        return found, x.grad

    both(jobs, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_counts_once(jobs, reentrant):
    def run(model, optimizer):
        x = batch(0)[0].requires_grad_()
        (checkpoint(model, x, use_reentrant=reentrant).square().sum() + model(x).sum()).backward()
        optimizer.step()
        return x.grad

    both(jobs, run)


def test_it_trains_when_no_input_needs_a_gradient_and_skips_what_was_not_reached(swarm, fresh):
    ours = nn.ModuleList([remote(swarm, "branches."), fresh()])
    theirs = copy.deepcopy(nn.ModuleList([OTHERS["branches.0"], EXPERT]))

    def run(model, optimizer):
        model[0](torch.tensor([1, 3])).square().sum().backward()
        optimizer.step()
        return []

    both([(ours, RemoteOptimizer(ours)), (theirs, torch.optim.AdamW(theirs.parameters(), LR))], run)
    assert_same(ours[1].state_dict(), EXPERT.state_dict())


def test_running_statistics_follow_the_local_ones(swarm):
    def run(model, optimizer):
        return train(model, optimizer, range(6)), [model.eval()(batch(7)[0]) for _ in range(4)]

    both([remote_job(remote(swarm, "norm.")), local_job(OTHERS["norm.0"])], run)


def test_groups_by_pattern_and_a_scheduler_reach_the_servers(fresh):
    ours = remote_job(
        fresh(), groups=[{"params": "*.bias", "weight_decay": 0.0, "lr": 0.05}], weight_decay=0.3
    )
    model = around(copy.deepcopy(EXPERT))
    groups = [
        {"params": [model[1][0].bias, model[1][3].bias], "weight_decay": 0.0},
        {"params": [model[1][0].weight, model[1][3].weight], "weight_decay": 0.3},
        {"params": [*model[0].parameters(), *model[2].parameters()]},
    ]

    def run(model, optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02, 0.01], total_steps=10)
        return [(train(model, optimizer, [step]), schedule.step())[0] for step in range(8)]

    both([ours, (model, torch.optim.AdamW(groups, LR))], run)


def clip(model, optimizer, max_norm):
    if isinstance(optimizer, RemoteOptimizer):
        return optimizer.clip_grad_norm_(max_norm)
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def test_clipping_uses_the_norm_over_local_and_remote_weights(jobs):
    def run(model, optimizer):
        norms = []
        for step, max_norm in enumerate([0.01, 100, 0.05]):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            norms.append(clip(model, optimizer, max_norm))
            optimizer.step()
        return norms

    both(jobs, run)


@pytest.mark.parametrize("clipped", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(jobs, clipped):
    def run(model, optimizer):
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for step in range(6):
            model.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step == 2 else 1)).backward()
            if step == 4:  # an overflow in the local gradients alone
                model[0].bias.grad.fill_(torch.inf)
            if clipped:
                scaler.unscale_(optimizer)
                clip(model, optimizer, 0.05)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    both(jobs, run)


def test_a_gradient_that_is_not_finite_is_never_committed_and_its_replica_is_named(swarm, jobs):
    model, optimizer = jobs[0]
    (loss_of(model, 0) * torch.nan).backward()
    ids = "|".join(server.id for server in swarm.servers)
    with pytest.raises(NonFiniteGradientError, match=rf"ffn\.\d+ on replica ({ids}) is not"):
        optimizer.step()
    both(jobs, lambda *job: train(*job, range(3)))


def test_clipping_does_not_spread_a_local_nan_to_the_remote_weights(jobs):
    model, optimizer = jobs[0]
    loss_of(model, 0).backward()
    model[0].bias.grad[0] = torch.nan
    optimizer.clip_grad_norm_(1.0)
    with pytest.raises(NonFiniteGradientError, match="local weights"):
        optimizer.step()
    both(jobs, lambda *job: train(*job, range(2)))


def test_an_optimizer_may_be_collected_by_a_thread_that_holds_the_balancers_lock(fresh):
    expert = fresh()
    cycle = [RemoteOptimizer(expert)]
    cycle.append(cycle)
    started = time.monotonic()
    with pool._shared.lock:
        del cycle
        gc.collect()
    assert time.monotonic() - started < 20  # a finalizer would swallow the test's own timeout
    eventually(lambda: not expert._pool.ledger.hold)


def test_a_deep_copy_has_the_same_weights_and_trains_nothing_of_the_original(jobs):
    model = jobs[0][0]
    both(jobs, lambda *job: train(*job, range(2)))
    for _, optimizer in jobs:
        optimizer.zero_grad()
    twin = copy.deepcopy(model)
    assert twin[1]._pool.membership._seen == model[1]._pool.membership.floor
    assert_alike(loss := loss_of(twin, 0), loss_of(model, 0))
    loss.backward()
    both(jobs, lambda *job: job[1].step() or [])


def test_backward_across_a_commit_raises(fresh):
    expert = fresh()
    optimizer = RemoteOptimizer(expert)
    late = expert(batch(0)[0]).sum()
    train(expert, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        late.backward()


def test_another_client_reads_the_trained_weights(swarm, jobs):
    both(jobs, lambda *job: train(*job, range(3)))
    reader = remote(swarm, index=int(jobs[0][0][1].uid.removeprefix("ffn.")))
    x = batch(0)[0]
    assert_alike([reader(x) for _ in range(4)], [jobs[1][0][1](x)] * 4)


def test_a_second_trainer_is_refused_by_name_until_the_first_lets_go(swarm):
    index = next(INDICES)
    model, first = remote_job(remote(swarm, index=index), job="the night run")
    with pytest.raises(ExpertsError, match="being trained by the night run"):
        RemoteOptimizer(remote(swarm, index=index))
    train(model, first, [0])
    first.close()
    second = remote(swarm, index=index)
    second.load_state_dict(second.state_dict())
    RemoteOptimizer(second).step()


def test_a_trainer_of_the_same_job_fences_the_old_one_and_drops_its_backwards(swarm):
    index = next(INDICES)
    old_model, old = remote_job(remote(swarm, index=index), job="run")
    loss_of(old_model, 9).backward()
    new = remote_job(remote(swarm, index=index), job="run")
    with pytest.raises(ExpertsError, match="taken over by run"):
        old.step()
    both([new, local_job()], lambda *job: train(*job, range(2)))


def saved(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("order", [["model", "optimizer"], ["optimizer", "model"]])
def test_loading_saved_state_takes_the_whole_job_back(jobs, order):
    def run(model, optimizer):
        train(model, optimizer, range(3))
        state = saved(model, optimizer)
        train(model, optimizer, range(50, 54))
        for name in order:
            {"model": model, "optimizer": optimizer}[name].load_state_dict(state[name])
        return train(model, optimizer, range(3, 6))

    both(jobs, run)
    assert [one["step"] for one in jobs[0][1].state_dict()["state"].values()] == [6]


def test_weights_load_before_there_is_an_optimizer_and_into_the_local_module(fresh):
    other = seeded(Ffn, seed=3).double()
    expert = fresh()
    expert.load_state_dict(other.state_dict())
    jobs = remote_job(expert), local_job(other)
    both(jobs, lambda *job: train(*job, range(2)))
    other.load_state_dict(expert.state_dict())


def test_an_optimizer_state_without_its_weights_is_an_error_that_says_what_to_do(jobs):
    model, optimizer = jobs[0]
    train(model, optimizer, range(2))
    state = saved(model, optimizer)
    train(model, optimizer, range(3))
    optimizer.load_state_dict(state["optimizer"])
    with pytest.raises(ExpertsError, match=r"step 2.*step 5: load the model's state_dict"):
        train(model, optimizer, [0])


def test_weights_that_do_not_fit_are_refused_with_nothing_changed(fresh):
    expert = fresh()
    with pytest.raises(ExpertsError, match=r"0\.weight has shape \[64, 16\] in the expert, but \[32, 8\]"):
        expert.load_state_dict(Ffn(8).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        expert.load_state_dict({})
    assert_same(expert.state_dict(), EXPERT.state_dict())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda expert: RemoteOptimizer(nn.Linear(2, 2).parameters()), "not parameters"),
        (lambda expert: RemoteOptimizer(nn.Linear(2, 2)), "there is no remote expert"),
        (lambda expert: RemoteOptimizer(expert, groups=[{"params": "*.gain"}]), r"\*\.gain.*0\.weight"),
        (lambda expert: RemoteOptimizer(expert, learning_rate=1), "no setting 'learning_rate'"),
    ],
)
def test_a_wrong_argument_is_named(fresh, make, said):
    with pytest.raises(ValueError, match=said):
        make(fresh())

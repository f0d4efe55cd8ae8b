"""`RemoteOptimizer` does to the experts what its `local` optimizer would, unless the servers were told."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, RMSprop, lr_scheduler

from experts import RemoteOptimizer
from tests.helpers import remote, swarm_in_this_process
from tests.modules import DIM, seeded
from tests.training.jobs import around, assert_alike, loss_of, train

EXPERT = seeded(lambda: nn.Linear(DIM, DIM)).double()
INDICES = itertools.count()


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process({f"ffn.{n}": EXPERT for n in range(20)}, train="sync") as swarm:
        swarm.add_server({"rate.0": EXPERT}, lr=0.03)
        swarm.add_server({"kind.0": EXPERT}, optimizer="rmsprop")
        yield swarm


@pytest.fixture
def both(swarm):
    """Runs a script on a local model, and on a remote one whose optimizer it wraps."""

    def both(script):
        ours, theirs = around(remote(swarm, index=next(INDICES))), around(copy.deepcopy(EXPERT))
        assert_alike(script(ours, lambda one: RemoteOptimizer(ours, one)), script(theirs, lambda one: one))
        assert_alike(ours, theirs)

    return both


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def test_it_takes_the_class_and_each_groups_settings(both):
    def script(model, wrap):
        weights, biases = ([one for one in model.parameters() if one.dim() == n] for n in (2, 1))
        groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.3}]
        return train(model, wrap(SGD(groups, 0.1, momentum=0.9, nesterov=True)), range(3))

    both(script)


@pytest.mark.parametrize(("prefix", "kind", "lr"), [("rate.", SGD, 0.03), ("kind.", RMSprop, 0.002)])
def test_what_the_servers_were_given_wins(swarm, prefix, kind, lr):
    ours, theirs = remote(swarm, prefix), copy.deepcopy(EXPERT)
    train(ours, RemoteOptimizer(ours, SGD(ours.parameters(), 0.002)), range(3))
    train(theirs, kind(theirs.parameters(), lr), range(3))
    assert_alike(ours, theirs)


@pytest.mark.parametrize("on", ["local, before", "local, after", "both"])
def test_a_scheduler_on_either_drives_the_experts_also_after_resuming(both, on):
    def script(model, wrap):
        def make():
            local = AdamW(model.parameters())
            optimizer = None if on == "local, before" else wrap(local)
            schedule = lr_scheduler.OneCycleLR(optimizer if on == "both" else local, 0.05, total_steps=9)
            return optimizer or wrap(local), schedule

        saved, rates = [], []
        for steps in (range(3), range(3, 7)):
            optimizer, schedule = parts = make()
            for part, state in zip(parts, saved, strict=False):
                part.load_state_dict(state)
            for step in steps:
                train(model, optimizer, [step])
                schedule.step()
            saved = copy.deepcopy([part.state_dict() for part in parts])
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    both(script)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_through_its_param_groups_clips_the_experts(both, clip):
    def script(model, wrap):
        optimizer, norms = wrap(SGD(model.parameters(), 0.5)), []
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            norms.append(clip(weights_of(optimizer), 0.003))
            optimizer.step()
        return norms

    both(script)


def test_a_backward_after_scaling_or_clipping_adds_to_what_they_left(both):
    def script(model, wrap):
        optimizer = wrap(SGD(model.parameters(), 0.5))
        loss_of(model, 0).backward()
        for weight in weights_of(optimizer):
            weight.grad.mul_(0.25)
        loss_of(model, 1).backward()
        norm = nn.utils.clip_grad_norm_(weights_of(optimizer), 0.01)
        loss_of(model, 2).backward()
        optimizer.step()
        return norm

    both(script)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(both, fused):
    def script(model, wrap):
        optimizer, scaler = wrap(SGD(model.parameters(), 0.5, fused=fused)), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    both(script)


def test_two_clients_of_one_expert_train_it_as_a_shared_module(swarm):
    index, shared = next(INDICES), copy.deepcopy(EXPERT)
    ours = around(nn.Sequential(remote(swarm, index=index), remote(swarm, index=index)))
    theirs = around(nn.Sequential(shared, shared))
    norms = {ours: [], theirs: []}
    for model, optimizer in [
        (ours, RemoteOptimizer(ours, SGD(ours.parameters(), 0.5))),
        (theirs, SGD(theirs.parameters(), 0.5)),
    ]:
        for step in range(3):
            model.zero_grad()
            loss_of(model, step).backward()
            norms[model].append(nn.utils.clip_grad_norm_(model.parameters(), 0.01))
            optimizer.step()
    assert_alike(*norms.values())
    assert_alike(ours, theirs)

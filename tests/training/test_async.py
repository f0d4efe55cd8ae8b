"""`async` replicas step by themselves, count a backward once, and stay together."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

from experts import local_swarm
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.state import TrainState
from experts.wire.messages import Version
from experts_cli.demo.model import char_transformer, feed_forward
from experts_cli.demo.text import python_documentation
from experts_cli.demo.training import BETAS, LEARNING_RATE, Corpus
from tests.cli.processes import LEAK_S, _runs
from tests.helpers import assert_same, eventually, remote
from tests.modules import seeded
from tests.training.jobs import EXPERT, assert_alike, batch, state_on

CORPUS = Corpus(python_documentation())
MODEL = seeded(lambda: char_transformer(len(CORPUS.alphabet), feed_forward()))
STEPS = 200


def lone(target_rows=1):
    """One weight, which starts at 0 and moves by minus its gradient."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    module.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
    train_state = TrainState(module, partial(torch.optim.SGD, lr=1.0))
    return AsyncReplica("ffn.0", train_state, lambda: None, target_rows), module.weight


def backward(training, name, gradient, rows=1):
    if training.counts({"id": name}):
        training.add({"id": name}, {0: torch.tensor([[gradient]])}, rows)


def test_it_steps_at_the_target_on_the_mean_and_a_retry_counts_once():
    training, weight = lone(target_rows=8)
    backward(training, "a", 1.0, rows=5)
    backward(training, "a", 1.0, rows=5)
    assert weight.item() == 0
    backward(training, "b", 3.0, rows=3)
    backward(training, "b", 3.0, rows=8)
    assert (weight.item(), training.version.step) == (-2, 1)


def test_a_gradient_that_is_not_finite_is_dropped_and_logged(caplog):
    training, weight = lone(target_rows=2)
    for name, gradient in enumerate([1.0, torch.nan, 3.0]):
        backward(training, str(name), gradient)
    assert weight.item() == -2
    assert "ffn.0 dropped a gradient" in caplog.text


def test_an_average_keeps_the_steps_made_during_its_round_and_leaves_a_mask_alone():
    training, weight = lone()
    backward(training, "before", 1.0)
    contribution = training.contribute(training.version)
    backward(training, "during", 0.5)
    training.apply_average(
        contribution, contribution.values + torch.tensor([-2, 1e-8, 0]), Version(0, 7, 0, 7)
    )
    assert (weight.item(), training.version.step, training.contribute(training.version).fresh_rows) == (
        -3.5,
        8,
        1,
    )
    assert_same(training.train_state.module.mask, torch.tensor([0.1, -torch.inf]))


def test_an_average_gives_a_new_version_also_to_the_replica_that_was_ahead():
    training, _ = lone()
    contribution = training.contribute(training.version)
    backward(training, "during", 1.0)
    outdated = training.version
    training.apply_average(contribution, contribution.values + 1, contribution.version)
    assert training.version > outdated


@pytest.fixture(scope="module")
def swarm():
    settings = {"lr": LEARNING_RATE, "optimizer_args": {"betas": BETAS}, "average_every_s": 0.2}
    with local_swarm({}, replicas=0, train="async", **settings) as swarm:
        shared = {"text.0": MODEL} | {f"ffn.{index}": copy.deepcopy(EXPERT) for index in range(8)}
        for server in [swarm.add_server(shared | more, wait=False) for more in ({"solo.0": EXPERT}, {})]:
            server.wait_ready()
        yield swarm


def weights_on(swarm, server, uid):
    return flat(state_on(swarm, server, uid)[0])


def flat(weights):
    return torch.cat([weight.flatten() for weight in weights.values()])


def together(swarm, uid):
    first, *others = (weights_on(swarm, server, uid) for server in swarm.servers)
    return all(torch.allclose(first, other, atol=1e-5) for other in others)


def test_a_graph_that_a_step_has_outdated_is_replayed_on_the_new_weights(swarm):
    expert, local = remote(swarm, "solo."), copy.deepcopy(EXPERT)
    optimizer = torch.optim.AdamW(local.parameters(), LEARNING_RATE, BETAS)
    x, twin = (batch(0)[0].requires_grad_() for _ in range(2))
    late = expert(x).sum()
    for module in (expert, local):
        module(batch(1)[0]).square().sum().backward()
    optimizer.step()
    late.backward()
    local(twin).sum().backward()
    assert_alike(x.grad, twin.grad)


def test_an_idle_replica_follows_a_busy_one_without_holding_it_back(swarm):
    expert, local = remote(swarm, replicas=2), copy.deepcopy(EXPERT)
    for module in (expert, local):
        module(batch(0)[0]).square().sum().backward()
    torch.optim.AdamW(local.parameters(), LEARNING_RATE, BETAS).step()
    eventually(lambda: together(swarm, "ffn.0"), 90, 0.25)
    assert torch.allclose(weights_on(swarm, swarm.servers[0], "ffn.0"), flat(local.state_dict()), atol=1e-5)


def test_two_trainers_that_share_nothing_come_within_5_percent_of_the_sync_loss(swarm):
    """The whole model is the expert. The local run on the joint batch stands for the sync one."""
    training, held_out, cut = copy.copy(CORPUS), copy.copy(CORPUS), len(CORPUS.codes) * 9 // 10
    training.codes, held_out.codes = CORPUS.codes[:cut], CORPUS.codes[cut:]

    def streams(seeds):
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def loss_of(model, text, generators):
        inputs, targets = map(torch.cat, zip(*map(text.batch, generators), strict=True))
        return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    def learn(expert, generator):
        for _ in range(STEPS):
            loss_of(expert, training, [generator]).backward()

    local, both = copy.deepcopy(MODEL), streams([0, 1])
    optimizer = torch.optim.AdamW(local.parameters(), LEARNING_RATE, BETAS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(local, training, both).backward()
        optimizer.step()

    experts = [remote(swarm, "text.", replicas=2) for _ in range(2)]
    with ThreadPoolExecutor(2) as trainers:
        list(trainers.map(learn, experts, streams([0, 1])))
    eventually(lambda: together(swarm, "text.0"), 60, 0.25)
    with torch.no_grad():
        expected, loss = (loss_of(model, held_out, streams(range(2, 18))) for model in (local, experts[0]))
    print(f"held-out loss: sync {expected:.3f}, async {loss:.3f}")
    assert loss < 1.05 * expected


def test_a_newcomer_with_other_experts_starts_from_a_peers_weights_and_joins_the_rounds(swarm):
    expert = remote(swarm, replicas=2, index=1)
    expert(batch(0)[0]).square().sum().backward()
    eventually(lambda: together(swarm, "ffn.1"), 90, 0.25)
    trained = weights_on(swarm, swarm.servers[0], "ffn.1")
    newcomer = swarm.add_server({"ffn.1": EXPERT})
    assert torch.allclose(weights_on(swarm, newcomer, "ffn.1"), trained, atol=1e-5)
    expert(batch(1)[0]).square().sum().backward()
    eventually(lambda: together(swarm, "ffn.1"), 90, 0.25)
    assert not torch.allclose(weights_on(swarm, newcomer, "ffn.1"), trained, atol=1e-3)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_many_experts_share_one_averager_and_it_ends_with_its_server(swarm, ending):
    server = next(server for server in swarm.servers if server.alive)
    process = psutil.Process(server.pid)
    # Two DHTs with a p2pd each, the helper and its averager.
    eventually(lambda: len(process.children(recursive=True)) == 6, 60)
    children = process.children(recursive=True)
    getattr(server, ending)()
    eventually(lambda: not any(map(_runs, children)), LEAK_S)

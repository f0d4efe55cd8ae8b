"""Runs stay apart: a job starts from the first weights, from a state that it loaded, or from its own."""

import copy
import gc
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from experts import ExpertsError, RemoteMoE, RemoteOptimizer, RemoteSequential
from experts.client.training.transport import Transport
from experts.errors import TrainerConflict
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.wire.frames import Op
from experts_cli.sources import FactoryFlags, from_factory
from tests.helpers import assert_same, eventually, remote, reused_node, swarm_in_this_process
from tests.modules import DIM, seeded
from tests.training.jobs import LR, assert_alike, state_on, train

FIRST = seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh())).double()
INDICES = itertools.count()
ANOTHER_JOB = "trained by another job.*reset_parameters"


@pytest.fixture(scope="module")
def swarm():
    """`a.N` has two replicas, and `b.N` one."""
    both = {
        f"{prefix}.{n}": FIRST
        for prefix, count in {"a": 30, "moe": 2, "chain": 2}.items()
        for n in range(count)
    }
    with swarm_in_this_process(both, both | {f"b.{n}": FIRST for n in range(30)}, train="sync") as swarm:
        yield swarm


@pytest.fixture
def build(swarm):
    """Makes another model of the same two experts, which nobody has trained before this test."""
    index = next(INDICES)

    def build(**options):
        options = {"index": index, "wait_timeout": 3, **options}
        return nn.Sequential(remote(swarm, "a.", 2, **options), remote(swarm, "b.", 1, **options))

    build.index = index
    return build


def stock(model):
    return torch.optim.AdamW(model.parameters(), LR)


def wrapped(model):
    return RemoteOptimizer(model, local=stock(model))


def local(*runs, count=2):
    """Each run has a new optimizer."""
    model = nn.Sequential(*(copy.deepcopy(FIRST) for _ in range(count)))
    for steps in runs:
        train(model, stock(model), steps)
    return model


def run(model, steps, make=stock):
    train(model, optimizer := make(model), steps)
    if make is wrapped:
        optimizer.close()
    return model


def reset(model):
    for expert in model:
        expert.reset_parameters()
    return model


@pytest.mark.parametrize("alive", [False, True], ids=["first gone", "first alive"])
@pytest.mark.parametrize(("earlier", "later"), [*itertools.product([stock, wrapped], repeat=2)])
def test_a_sweeps_second_run_raises_with_nothing_changed_until_it_resets(build, earlier, later, alive):
    first = run(build(), [0, 1], earlier)
    if not alive:
        del first
    second = build()
    optimizer = later(second)
    with pytest.raises(TrainerConflict, match=ANOTHER_JOB):
        train(second, optimizer, [5])
    assert_alike(first if alive else second, local([0, 1]))
    train(reset(second), optimizer, [2, 3])
    assert_alike(second, local([2, 3]))
    if alive and earlier is stock:
        with pytest.raises(ExpertsError, match="another model has taken over"):
            first.state_dict()


def test_another_process_is_kept_out_while_it_lives_and_its_work_is_refused_afterwards(swarm, build):
    command = [
        sys.executable,
        "-m",
        "tests.training.script",
        swarm.peers[0],
        "b.",
        str(build.index),
        "linger",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as other:
        assert other.stdout.readline() == b"trained\n"
        model = build()[1:]
        for act in (reset, lambda model: run(model, [5])):
            with pytest.raises(TrainerConflict, match=f"being trained by process {other.pid}"):
                act(model)
        other.kill()
    with pytest.raises(TrainerConflict, match=f"another job, 'process {other.pid}"):
        run(model, [5])
    assert_alike([*model.state_dict().values()], [*local([0], count=1).state_dict().values()])
    assert_alike(run(nn.Sequential(*reset(model)), [1]), local([1], count=1))


def test_a_refused_job_does_not_keep_the_pools_own_job_out(build):
    run(build(job="ours"), [0])
    theirs = build(job="theirs")
    with pytest.raises(TrainerConflict, match="another job, 'ours'"):
        run(theirs, [5])
    assert not theirs[0]._pool.ledger.hold
    assert_alike(run(build(job="ours"), [1]), local([0], [1]))


@pytest.mark.parametrize("make", [stock, wrapped])
def test_a_loaded_state_makes_the_pool_the_loaders(build, make):
    first = run(build(job="first"), [0])
    second = build()
    second.load_state_dict(local([7]).state_dict())
    assert_alike(first, local([0]))
    assert_alike(run(second, [1], make), local([7], [1]))
    del first, second
    with pytest.raises(TrainerConflict, match=ANOTHER_JOB):
        run(build(job="first"), [2])


@pytest.mark.parametrize("make", [stock, wrapped])
def test_another_jobs_expert_is_refused_before_a_gradient_reaches_it_unless_it_is_frozen(build, make):
    run(build()[1], [0])
    model = build()
    optimizer = make(model)
    with pytest.raises(TrainerConflict, match=ANOTHER_JOB):
        train(model[0], optimizer, [5])
    assert_alike(model[0], FIRST)
    model[1].requires_grad_(False)
    train(model[0], optimizer, [0])
    assert_alike([*model.state_dict().values()], [*local([0], count=1).state_dict().values()] * 2)


@pytest.mark.parametrize(
    "train_it",
    [lambda model: stock(model).step(), lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1)],
)
def test_a_loaded_state_reaches_all_of_its_pools_together_whichever_has_a_gradient(build, train_it):
    model = build()
    model.load_state_dict(local([7]).state_dict())
    model[0](torch.ones(1, DIM).double()).sum().backward()
    train_it(model)
    assert_alike(build()[1], local([7])[1])


def test_an_expert_that_a_job_never_changed_is_not_its_own(build):
    model = build()
    with wrapped(model) as optimizer:
        train(model[0], optimizer, [0])
    assert_alike(run(build()[1], [1]), local([1], count=1)[0])


def test_a_reset_frees_the_pool_at_once_and_a_model_that_trained_it_may_start_again(build):
    first = run(build(), [0, 1])
    optimizer = stock(first)
    train(first, optimizer, [2])
    assert_alike(reset(first), local())
    with pytest.raises(ExpertsError, match="make a new optimizer"):
        train(first, optimizer, [3])
    assert_alike(run(first, [3]), local([3]))
    reset(first)
    assert_alike(run(build(job="next"), [4]), local([4]))


def test_a_reset_under_a_remote_optimizer_drops_its_moments_gradients_and_what_was_loaded(build):
    model = build()
    with wrapped(model) as optimizer:
        train(model, optimizer, [0, 1])
        model(torch.ones(1, DIM).double()).sum().backward()
        model[0].load_state_dict(local([7])[0].state_dict())
        reset(model)
        optimizer.step()
        train(model, optimizer, [2, 3])
    assert_alike(model, local([2, 3]))


def test_resetting_a_snapshot_leaves_the_pool_alone(build):
    model = run(build(), [0])
    assert_alike(snapshot := reset(copy.deepcopy(model)), local())
    assert_alike(run(snapshot, [1]), local([1]))
    assert_alike(model, local([0]))


def test_resetting_every_layer_with_apply_draws_the_local_modules_weights(build):
    models = build(), local()
    for model in models:
        torch.manual_seed(3)
        run(model.apply(lambda part: hasattr(part, "reset_parameters") and part.reset_parameters()), [0])
    assert_alike(*models)


@pytest.mark.parametrize("kind", ["moe", "chain"])
def test_a_layer_or_a_chain_resets_all_of_its_experts(swarm, kind):
    def make():
        if kind == "chain":
            return RemoteSequential(2, swarm.dht, "chain")
        return seeded(RemoteMoE, dht=swarm.dht, uid_prefix="moe.", in_features=DIM, num_experts=2).double()

    expected = copy.deepcopy(run(make(), [0, 1]).state_dict())
    (second := make()).reset_parameters()
    assert_alike(dict(run(second, [0, 1]).state_dict()), dict(expected))


def test_the_job_and_the_first_weights_outlast_restarts_and_copies(tmp_path):
    def restarted():
        return swarm_in_this_process(
            {"ffn.0": FIRST}, node=reused_node, train="sync", checkpoint_dir=tmp_path
        )

    def client(swarm, **options):
        return nn.Sequential(remote(swarm, **options))

    with restarted() as swarm:
        run(client(swarm, job="ours"), [0])
    with restarted() as swarm:
        with pytest.raises(TrainerConflict, match="another job, 'ours'"):
            run(client(swarm), [5])
        assert_alike(run(client(swarm, job="ours"), [1]), local([0], [1], count=1))
        gc.collect()
        heir = swarm.add_server({"ffn.0": FIRST}, checkpoint_dir=None)
        reset(client(swarm, replicas=2))
        assert_same(state_on(swarm, heir.options, "ffn.0"), (dict(FIRST.state_dict()), {}))
    with restarted() as swarm:
        assert_alike(run(client(swarm), [2]), local([2], count=1))


def test_a_server_that_cannot_make_the_first_weights_again_copies_them_or_else_says_so(swarm):
    made = iter([copy.deepcopy(FIRST)])
    options = ServerOptions(device="cpu", train="sync")
    with Server(swarm.dht, lambda: ({"once.0": next(made, local([9])[0])}, ""), options) as server:
        model = run(nn.Sequential(remote(swarm, "once.")), [0])
        with pytest.raises(ExpertsError, match=r"once\.0 cannot be reset.*other weights.*load a saved state"):
            reset(model)
        with pytest.raises(ExpertsError, match="other weights"):
            reset(copy.deepcopy(model))
        assert_alike(run(model, [1]), local([0], [1], count=1))
        with swarm.add_server({"once.0": FIRST}) as newcomer:
            eventually(lambda: len(model[0]._pool.membership.published) == 2)
            # A reset goes to the replicas that are up to date, and it may still be copying.
            old, new = (one.replicas["once.0"].training for one in (server, newcomer))
            eventually(lambda: new.version == old.version, 60)
            reset(model)
            eventually(lambda: server.replicas["once.0"].training.version.is_first)
        assert_alike(model, local(count=1))


def test_a_factorys_weights_and_running_statistics_are_made_again(swarm):
    flags = FactoryFlags(names=["norm.0"], arg=[f"num_features={DIM}"])
    source = from_factory("torch.nn:BatchNorm1d", flags, lazy=False)
    with Server(swarm.dht, lambda: source(swarm.dht), ServerOptions(device="cpu", train="sync")):
        expert, x = remote(swarm, "norm."), torch.randn(4, DIM)
        expert(x).exp().sum().backward()
        stock(expert).step()
        expert(x)
        assert expert.state_dict()["num_batches_tracked"] == 2
        expert.reset_parameters()
        assert_same(expert.state_dict(), nn.BatchNorm1d(DIM).state_dict())


def test_a_frozen_expert_has_nothing_to_reset_and_an_async_one_raises(swarm):
    with (
        swarm.add_server({"still.0": FIRST}, train="frozen"),
        swarm.add_server({"own.0": FIRST}, train="async"),
    ):
        assert remote(swarm, "still.").reset_parameters() is None
        with pytest.raises(ExpertsError, match="--train async"):
            remote(swarm, "own.").reset_parameters()


class Died(BaseException):
    pass


@pytest.mark.parametrize("batched", [False, True], ids=["between servers", "between batches"])
def test_a_load_that_was_cut_short_makes_the_next_trainer_raise_until_it_loads(build, monkeypatch, batched):
    run(build(job="run"), [0])
    model, saved, ask = build(job="run"), local([7]).state_dict(), Transport.ask

    def die_in_load(self, op, common, orders, *rest):
        if op is not Op.LOAD:
            return ask(self, op, common, orders, *rest)
        spared = {server for uid, server in orders if uid[0] == "b"}
        assert bool(spared) != batched
        ask(self, op, common, {key: one for key, one in orders.items() if key[1] not in spared})
        raise Died

    model.load_state_dict(saved)
    with monkeypatch.context() as patch, pytest.raises(Died):
        patch.setattr(Transport, "ask", die_in_load)
        patch.setattr("experts.client.training.takeover._LOAD_TENSORS", 1 if batched else 100)
        run(model, [1])
    for expert in model:
        expert.close()
    model = build(job="run", wait_timeout=1)
    with pytest.raises(ExpertsError, match=r"b\.\d+ is behind.*load_state_dict"):
        run(model, [1])
    model.load_state_dict(saved)
    assert_alike(run(model, [1]), local([7], [1]))


@pytest.mark.parametrize("make", [stock, wrapped])
def test_a_crash_while_a_state_is_being_loaded_into_the_model_changes_no_pool(build, make):
    def die(*given):
        raise Died

    model = build()
    train(model, optimizer := make(model), [0])
    model[1].register_load_state_dict_pre_hook(die)
    with pytest.raises(Died):
        model.load_state_dict(local([7]).state_dict())
    assert_alike(build(), local([0]))
    del optimizer

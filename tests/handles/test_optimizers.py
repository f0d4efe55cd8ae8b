"""The optimizers of torch.optim treat handles as they treat local weights."""

import copy
import io
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from experts import ExpertsError
from experts.client.training.transport import Transport
from experts.wire.frames import Op
from tests.handles.network import BLOCK, WIDTH
from tests.helpers import remote, swarm_in_this_process
from tests.modules import seeded
from tests.training.jobs import assert_alike

BATCHES = 2 * torch.randn(3, 4, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
TABLE = seeded(lambda: nn.Embedding(10, WIDTH, sparse=True)).double()
POOLS = 50

KINDS = {
    **{
        name: partial(kind, lr=1e-2)
        for name, kind in vars(optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "Muon", "SparseAdam")
    },
    "nesterov": partial(optim.SGD, lr=1e-2, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=torch.tensor(1e-2, dtype=torch.float64), amsgrad=True, maximize=True),
    "foreach": partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
    "fused AdamW": partial(optim.AdamW, lr=1e-2, fused=True),
    "fused SGD": partial(optim.SGD, lr=1e-2, momentum=0.9, fused=True),
    "fused Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5, fused=True),
}


@pytest.fixture(scope="module")
def new_expert():
    experts = {f"block.{index}": BLOCK for index in range(POOLS)} | {"table.0": TABLE}
    indices = itertools.count()
    with swarm_in_this_process(experts, experts, train="sync") as swarm:
        yield lambda name="block": remote(swarm, f"{name}.", 2, index=next(indices) if name == "block" else 0)


def around(expert):
    return seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH).double(), expert))


@pytest.fixture
def model(new_expert):
    with new_expert() as expert:
        yield around(expert)


@pytest.fixture
def local():
    return around(copy.deepcopy(BLOCK))


@pytest.fixture
def compare(model, local):
    """Runs a script on both models, and compares what it returns and the weights that it leaves."""
    return lambda script: assert_alike(
        *[(script(one) or (), dict(one.state_dict())) for one in (model, local)]
    )


def loss_of(model, x=BATCHES[0]):
    return (model(x) - x.sin()).square().mean()


def train(model, *optimizers):
    for x in BATCHES:
        model.zero_grad()
        loss_of(model, x).backward()
        for optimizer in optimizers:
            optimizer.step()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_steps_as_locally_and_their_states_are_interchangeable(model, local, kind):
    saved = []
    for one in (model, local):
        train(one, optimizer := KINDS[kind](one.parameters()))
        saved.append(through_a_file(optimizer.state_dict()))
    assert_alike(model, local)
    assert_alike(saved[0]["state"], saved[1]["state"])
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    for one, other in zip((local, model), saved, strict=True):
        train(one, KINDS[kind](one.parameters()))  # with fresh moments, which the loaded ones then replace
        optimizer = KINDS[kind](one.parameters())
        optimizer.load_state_dict(other)
        train(one, optimizer)
    assert_alike(model, local)


def test_muon_and_adamw_share_an_expert(compare):
    def script(model):
        def make():
            matrices, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
            return optim.Muon(matrices, 1e-2), optim.AdamW(others, 1e-2)

        train(model, *(first := make()))
        for old, new in zip(first, second := make(), strict=True):
            new.load_state_dict(old.state_dict())
        train(model, *second)
        return [one.state_dict()["state"] for one in second]

    compare(script)


def test_sparse_adam_steps_only_the_rows_that_were_used(new_expert):
    with new_expert("table") as table:
        for one in (tables := [table, copy.deepcopy(TABLE)]):
            optimizer = optim.SparseAdam(one.parameters(), 1e-2)
            for ids in ([1, 2, 2], [2, 7], [0]):
                optimizer.zero_grad()
                one(torch.tensor(ids)).square().sum().backward()
                optimizer.step()
        assert_alike(*tables)


def test_groups_follow_their_own_settings_and_schedulers(compare):
    def script(model):
        groups = [
            {"params": [model[1].up.weight, model[0].bias], "weight_decay": 0.5, "name": "decayed"},
            {"params": model[1].norm.parameters(), "betas": (0.5, 0.9), "eps": 1e-3},
        ]
        optimizer = optim.AdamW(groups)
        scheduler = lr_scheduler.OneCycleLR(optimizer, [1e-1, 1e-2], total_steps=5)
        for _ in range(3):
            train(model, optimizer)
            scheduler.step()
        optimizer.add_param_group({"params": model[1].down.parameters(), "lr": 0.03})
        train(model, optimizer)
        return optimizer.state_dict()["state"]

    compare(script)


def test_a_closure_runs_once_and_its_loss_is_returned(compare):
    def script(model):
        optimizer, losses = optim.Adam(model.named_parameters(), 1e-2), []

        def closure():
            losses.append(loss_of(model))
            optimizer.zero_grad()
            losses[-1].backward()
            return losses[-1]

        return optimizer.step(closure), optimizer.step(closure=closure), losses

    compare(script)


def test_a_compiled_step_is_the_local_one(compare):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        train(model, SimpleNamespace(step=torch.compile(lambda: optimizer.step(), backend="eager")))

    compare(script)


def test_a_step_hook_can_zero_the_gradients(compare):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: model.zero_grad())
        for x in BATCHES:
            loss_of(model, x).backward()
            optimizer.step()

    compare(script)


def test_a_model_that_is_copied_with_its_optimizer_trains_on_apart(compare):
    def script(model):
        train(model, optimizer := optim.Adam(model.parameters(), 1e-2))
        twin, its_optimizer = copy.deepcopy((model, optimizer))
        for pair in [(twin, its_optimizer), (model, optimizer), (twin, its_optimizer)]:
            train(*pair)
        return dict(twin.state_dict())

    compare(script)


def test_an_optimizer_goes_back_to_its_own_earlier_states(compare):
    def script(model):
        optimizer = optim.Adam(model.parameters(), 1e-2)
        states = [copy.deepcopy(optimizer.state_dict())]
        train(model, optimizer)
        states.append(copy.deepcopy(optimizer.state_dict()))
        for state in states:
            train(model, optimizer)
            optimizer.load_state_dict(state)
        train(model, optimizer)

    compare(script)


def test_an_optimizers_state_is_read_and_changed_in_place(compare):
    def script(model):
        optimizer, block = optim.Adam(model.parameters(), 1e-2), model[1]
        train(model, optimizer)
        state = optimizer.state
        seen = [
            {key: value.clone() for key, value in one.items()} for one in map(state.get, model.parameters())
        ]
        state[block.up.weight]["exp_avg"][:2].zero_()
        state[block.up.bias]["exp_avg_sq"] = 2 * state[block.up.bias]["exp_avg_sq"]
        state[block.down.weight].clear()
        del state[block.down.bias]
        for value in state[block.norm.weight].values():
            value.mul_(2)
        seen.append(copy.deepcopy(optimizer.state_dict()["state"]))
        train(model, optimizer)
        return seen, int(state[block.norm.weight]["step"])

    compare(script)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_a_grad_scaler_unscales_and_skips_the_steps_that_overflow(compare, fused, clip):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 1e-2, momentum=0.9, fused=fused)
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            if step == 3:  # in the expert alone
                scaler.scale(torch.inf * loss_of(model[1])).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales[3] < scales[2]
        return scales

    compare(script)


@pytest.mark.parametrize(
    "options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True}]
)
def test_an_averaged_model_is_the_local_one(compare, options):
    def script(model):
        optimizer, averaged = optim.AdamW(model.parameters(), 1e-2), swa_utils.AveragedModel(model, **options)
        outputs = []
        for _ in range(3):
            train(model, optimizer)
            averaged.update_parameters(model)
            outputs.append(averaged(BATCHES[0]))
        return outputs, dict(averaged.state_dict())

    compare(script)


def test_a_gan_steps_each_network_with_its_own_optimizer(new_expert):
    def script(generator, critic):
        of_generator, of_critic = (optim.Adam(one.parameters(), 1e-2) for one in (generator, critic))
        for x in BATCHES:
            critic.zero_grad()
            fake = generator(x)
            (critic(fake.detach()).mean() - critic(x.sin()).mean()).backward()
            of_critic.step()
            generator.zero_grad()
            critic(fake).mean().neg().backward()
            of_generator.step()
        return dict(generator.state_dict()), dict(critic.state_dict())

    with new_expert() as generator, new_expert() as critic:
        assert_alike(
            script(around(generator), critic), script(around(copy.deepcopy(BLOCK)), copy.deepcopy(BLOCK))
        )


def interrupt_once(monkeypatch, during):
    """As Ctrl-C would, once the servers have carried out that request."""
    ask = Transport.ask

    def ask_and_interrupt(self, op, *others):
        answers = ask(self, op, *others)
        if op is during:
            monkeypatch.setattr(Transport, "ask", ask)
            raise KeyboardInterrupt
        return answers

    monkeypatch.setattr(Transport, "ask", ask_and_interrupt)


@pytest.mark.parametrize("during", [Op.SEAL, Op.APPLY])
@pytest.mark.parametrize("with_closure", [False, True])
def test_an_interrupted_step_that_is_called_again_counts_once(
    model, compare, monkeypatch, during, with_closure
):
    def script(one):
        def backward():
            optimizer.zero_grad()
            (loss := loss_of(one)).backward()
            return loss

        train(one, optim.Adam(one.parameters(), 1e-2))
        optimizer, closure = optim.Adam(one.parameters(), 1e-2), backward if with_closure else None
        backward()
        if one is model:
            interrupt_once(monkeypatch, during)
            with pytest.raises(KeyboardInterrupt):
                optimizer.step(closure)
        loss = optimizer.step(closure)
        train(one, optimizer)
        return [loss]

    compare(script)


def test_an_interrupted_step_is_finished_only_by_its_own_optimizer(model, compare, monkeypatch):
    def script(one):
        first, second = optim.Adam(one[1].up.parameters(), 1e-2), optim.SGD(one[1].down.parameters(), 0.1)
        loss_of(one).backward()
        if one is model:
            interrupt_once(monkeypatch, Op.APPLY)
            with pytest.raises(KeyboardInterrupt):
                first.step()
            with pytest.raises(ExpertsError, match="cut short"):
                second.step()
        first.step()
        second.step()

    compare(script)


class SignDescent(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad.sign())


class Doubled(optim.SGD):
    def step(self, closure=None):
        super().step()
        super().step()


class Renamed(optim.Adam):
    pass


@pytest.mark.parametrize("kind", [optim.LBFGS, SignDescent, Doubled])
def test_an_optimizer_that_no_server_can_run_raises_with_nothing_changed(model, local, kind):
    loss_of(model).backward()
    with pytest.raises(ExpertsError, match=f"{kind.__name__} cannot step .*servers run the optimizers of"):
        kind(model.parameters()).step(lambda: loss_of(model))
    assert_alike(model, local)


def test_a_subclass_that_steps_as_its_base_does_is_run_as_that(compare):
    compare(lambda model: train(model, Renamed(model.parameters(), 1e-2)))

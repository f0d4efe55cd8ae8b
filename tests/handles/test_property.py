"""Whatever a script does to a model, it gets the local module's numbers or an ExpertsError."""

import copy
import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

from experts import ExpertsError, RemoteSequential
from experts.moe.experts import RemoteExperts
from tests.helpers import remote, swarm_in_this_process
from tests.modules import Mixture, seeded

SEEDS, DRAWS, WIDTH = range(18), 25, 4
# A large eps, or rounding in a gradient that should be zero would be blown up to a whole step.
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05),
    partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    partial(torch.optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1),
    partial(torch.optim.Adam, lr=0.02, eps=1e-3, amsgrad=True, foreach=True),
    partial(torch.optim.RMSprop, lr=0.01, eps=1e-3),
    partial(torch.optim.Adagrad, lr=0.02, eps=1e-3),
]


class Gated(nn.Module):
    """It has tied weights, and one that only some calls use."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down.weight = self.up.weight
        self.gate = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, gated=False):
        y = self.down(self.up(x).tanh())
        return y * self.gate if gated else y


class Routed(nn.Module):
    """Some calls give its last expert no token."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, gated):
        chosen = torch.tensor([[0, 1]] * 6 if gated else [[0, 1], [1, 2], [2, 0]] * 2)
        return self.experts(x, chosen, x[:, :2].softmax(1))


class Model(nn.Module):
    def __init__(self, normed, gated):
        super().__init__()
        self.first, self.normed, self.gated = seeded(lambda: nn.Linear(WIDTH, WIDTH)).double(), normed, gated

    def forward(self, x, path):
        x = self.first(x).tanh()
        x = x if path == "gated alone" else self.normed(x)
        return x if path == "normed alone" else self.gated(x, gated=path != "no gate")


NORMED = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.BatchNorm1d(WIDTH))).double()
GATED = seeded(Gated).double()


class Script:
    """Each operation draws from `self.random`, and returns what the script would see."""

    def __init__(self, build):
        self.build, self.model = build, build()
        self.snapshot, self.saved, self.optimizers = None, None, []
        self.random = random.Random()

    def run(self, operation, seed):
        self.random.seed(seed)
        torch.manual_seed(seed)
        return getattr(self, operation)()

    def flip(self):
        return self.random.random() < 0.5

    def parameter(self):
        return self.random.choice(list(self.model.parameters()))

    def gradients(self):
        return [one.grad for one in self.model.parameters() if one.grad is not None]

    def loss(self, model):
        x = torch.randn(6, WIDTH, dtype=torch.float64, requires_grad=True)
        path = self.random.choice(["both", "both", "no gate", "no gate", "normed alone", "gated alone"])
        return (model(x, path) - x).square().mean()

    def backward(self):
        (loss := self.loss(self.model)).backward()
        return loss.detach()

    def backward_of_two_calls(self):
        (self.loss(self.model) + self.loss(self.model)).backward()

    def backward_twice(self):
        (loss := self.loss(self.model)).backward(retain_graph=True)
        loss.backward()

    def backward_to_some(self):
        if chosen := [one for one in self.model.parameters() if one.requires_grad and self.flip()]:
            self.loss(self.model).backward(inputs=chosen)

    def zero_before_backward(self):
        loss = self.loss(self.model)
        self.zero_model()
        loss.backward()

    def freeze_before_backward(self):
        loss = self.loss(self.model)
        self.parameter().requires_grad_(False)
        loss.backward()

    def penalty(self):
        (self.loss(self.model) + self.parameter().square().sum()).backward()

    def zero_model(self):
        self.model.zero_grad(set_to_none=self.flip())

    def zero_optimizer(self):
        if self.optimizers:
            self.random.choice(self.optimizers).zero_grad(set_to_none=self.flip())

    def drop_one_gradient(self):
        self.parameter().grad = None

    def freeze(self):
        self.random.choice([self.parameter(), self.model.normed, self.model.gated]).requires_grad_(False)

    def unfreeze(self):
        self.model.requires_grad_(True)

    def clip_norm(self):
        kind, foreach = self.random.choice([2, 2, 2, 1, "inf"]), self.random.choice([None, False])
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.3, kind, foreach=foreach)

    def clip_value(self):
        if self.gradients():
            nn.utils.clip_grad_value_(self.model.parameters(), 0.05)

    def norms(self):
        return [None if one.grad is None else one.grad.norm() for one in self.model.parameters()]

    def read_gradient(self):
        return None if (grad := self.parameter().grad) is None else grad.clone()

    def scale(self):
        factor = self.random.choice([0.5, 0.5, 3.0, -1.0, 0.0])
        for grad in self.random.choice([self.gradients(), self.gradients()[-1:]]):
            grad.mul_(factor)

    def new_optimizers(self):
        parameters = list(self.model.parameters())
        self.random.shuffle(parameters)
        shares = self.random.choice([[parameters], [parameters], [parameters[:4], parameters[4:]]])
        self.optimizers = [
            self.random.choice(OPTIMIZERS)([{"params": own[:2], "lr": 0.01}, {"params": own[2:]}])
            for own in shares
        ]

    def step(self):
        if not self.optimizers:
            self.new_optimizers()
        self.optimizers[0].step()

    def step_other(self):
        for optimizer in self.optimizers[1:]:
            optimizer.step()

    def step_once_with_another(self):
        self.random.choice(OPTIMIZERS)([self.parameter()]).step()

    def change_rate(self):
        for optimizer in self.optimizers:
            optimizer.param_groups[-1]["lr"] *= 0.5

    def switch_mode(self):
        self.model.train(self.flip())

    def call_without_gradients(self):
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            return self.loss(self.model)

    def take_snapshot(self):
        self.snapshot = copy.deepcopy(self.model)

    def train_snapshot(self):
        if self.snapshot:
            self.loss(self.snapshot).backward()
            self.random.choice(OPTIMIZERS)(self.snapshot.parameters()).step()
            self.snapshot.zero_grad()

    def average_into_snapshot(self):
        if self.snapshot and self.flip():
            with torch.no_grad():
                torch._foreach_lerp_(list(self.snapshot.parameters()), list(self.model.parameters()), 0.3)
        elif self.snapshot:
            for own, new in zip(*(m.state_dict().values() for m in (self.snapshot, self.model)), strict=True):
                own.copy_(new)

    def go_back_to_snapshot(self):
        if self.snapshot:
            self.model.load_state_dict(self.snapshot.state_dict())

    def save(self):
        states = [(one, copy.deepcopy(one.state_dict())) for one in self.optimizers]
        self.saved = copy.deepcopy(self.model.state_dict()), states
        return self.saved[0]

    def load(self):
        if self.saved:
            self.model.load_state_dict({k: v for k, v in self.saved[0].items() if self.flip()}, strict=False)

    def resume(self):
        if self.saved:
            self.model.load_state_dict(self.saved[0])
            self.optimizers = [optimizer for optimizer, _ in self.saved[1]]
            for optimizer, state in self.saved[1]:
                optimizer.load_state_dict(copy.deepcopy(state))

    def evaluate_saved(self):
        if not self.saved:
            return None
        (second := self.build()).load_state_dict(self.saved[0])
        return self.loss(second.train(self.flip())).detach()

    def write(self):
        one = self.random.choice([self.parameter(), self.parameter(), next(self.model.buffers())])
        with torch.no_grad():
            self.random.choice(
                [
                    lambda: one.data.mul_(0.9),
                    lambda: one.view(-1)[1:3].add_(0.1),
                    lambda: one.detach().t()[0].zero_(),
                    lambda: setattr(one, "data", one.data.flip(0)),
                    lambda: one.clamp_(-0.3, 0.3),
                ]
            )()

    def swap_weights_to_evaluate(self):
        one = self.parameter()
        kept, one.data = one.data, torch.ones_like(one)
        loss = self.call_without_gradients()
        one.data = kept
        return loss

    def initialise(self):
        self.model.apply(lambda part: isinstance(part, nn.Linear) and nn.init.xavier_uniform_(part.weight))

    def move(self):
        self.model.to("cpu", torch.float64)

    def weights(self):
        return [copy.deepcopy(model.state_dict()) for model in (self.model, self.snapshot) if model]


BACKWARDS = ["backward"] * 5 + ["backward_of_two_calls", "backward_twice", "backward_to_some"]
BACKWARDS += ["zero_before_backward", "freeze_before_backward"]
ON_GRADIENTS = ["clip_norm", "clip_norm", "norms", "read_gradient", "scale", "drop_one_gradient"]
OTHERS = ["penalty", "zero_model", "zero_optimizer", "freeze", "clip_value", "new_optimizers", "step", "move"]
OTHERS += ["step_other", "step_once_with_another", "change_rate", "switch_mode", "call_without_gradients"]
OTHERS += ["average_into_snapshot", "go_back_to_snapshot", "load", "resume", "evaluate_saved", "initialise"]
OTHERS += ["swap_weights_to_evaluate", "weights"]
OTHERS += 2 * ["unfreeze", "take_snapshot", "train_snapshot", "save", "write"]


def draw(rng):
    """Mostly whole training steps, since anything else between a backward and its step is rare in scripts."""
    for _ in range(DRAWS):
        if rng.random() < 0.65:
            yield rng.choice(rng.choice([OTHERS, OTHERS, OTHERS, BACKWARDS + ON_GRADIENTS]))
            continue
        yield from rng.choice([["zero_model"], ["zero_model"], ["zero_optimizer"], []])
        for _ in range(rng.choice([1, 1, 2, 3])):
            yield rng.choice(BACKWARDS)
            yield from rng.sample(ON_GRADIENTS, rng.choice([0, 0, 1, 2]))
        yield from rng.choice([[], [], [], [], [], ["clip_value"], [rng.choice(OTHERS)]])
        yield from ("step", "step_other")
    yield "weights"


def is_joined(seed):
    """Whether its model has a chain and a mixture, or two lone experts."""
    return seed % 3 == 0


def local_model(seed):
    normed, gated = ([copy.deepcopy(one) for _ in range(count)] for one, count in [(NORMED, 2), (GATED, 3)])
    if is_joined(seed):
        return Model(nn.Sequential(*normed), Routed(Mixture(gated)))
    return Model(normed[0], gated[0])


def remote_model(swarm, seed):
    normed, gated = f"normed{seed}.", f"gated{seed}."
    if is_joined(seed):
        chain = RemoteSequential({"n_layer": 2}, swarm.dht, normed, micro_batches=1)
        return Model(chain, Routed(RemoteExperts(dht=swarm.dht, uid_prefix=gated, num_experts=3)))
    return Model(remote(swarm, normed, 2), remote(swarm, gated, 2))


def compare(swarm, seed):
    """How often each operation was done, and how often it was refused."""
    local, served = Script(partial(local_model, seed)), Script(partial(remote_model, swarm, seed))
    rng, history, done, refused = random.Random(seed), [], Counter(), Counter()
    for operation in draw(rng):
        history.append(operation)
        own_seed = rng.getrandbits(32)
        try:
            seen = served.run(operation, own_seed)
        except ExpertsError as error:
            history.append(f"({error})")
            refused[operation] += 1
            if operation in (*BACKWARDS, "penalty"):  # its forward has moved the statistics
                local.run(operation, own_seed)
            for script in (local, served):  # which is all that an error may ask for
                script.model.zero_grad()
                script.optimizers = []
            continue
        done[operation] += 1
        torch.testing.assert_close(
            seen,
            local.run(operation, own_seed),
            atol=1e-9,
            rtol=1e-9,
            msg=lambda text: f"seed {seed}, after {' '.join(history)}: {text}",
        )
    assert history[-1] == "weights"
    return done, refused


def swarm_for(seeds):
    experts = {
        f"{name}{seed}.{index}": module
        for seed in seeds
        for name, module, count in [("normed", NORMED, 2), ("gated", GATED, 3)]
        for index in range(count if is_joined(seed) else 1)
    }
    return swarm_in_this_process(experts, experts, train="sync")


@pytest.fixture(scope="module")
def swarm():
    with swarm_for(SEEDS) as swarm:
        yield swarm


def test_any_script_gets_the_local_numbers_or_now_and_then_an_error(swarm):
    done, refused = (
        sum(counts, Counter()) for counts in zip(*(compare(swarm, s) for s in SEEDS), strict=True)
    )
    assert done.keys() == {*BACKWARDS, *ON_GRADIENTS, *OTHERS}
    assert refused.total() < 0.03 * done.total()
    assert refused["step"] < 0.1 * done["step"]

"""A `sync` expert's parameters and buffers behave as the local module's, or refuse."""

import copy
import io
import itertools
import pickle
import threading
import time

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from experts import ExpertsError
from experts.moe.experts import RemoteExperts
from tests.helpers import eventually, remote, serving, swarm_in_this_process
from tests.modules import seeded

DIM, POOLS = 4, 32
X = torch.randn(3, 6, DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
INDICES = itertools.count()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM), nn.Linear(DIM, DIM)
        self.down.weight = self.up.weight
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(DIM, DIM))
        self.unused = nn.Parameter(torch.ones(2, 3))
        self.frozen = nn.Parameter(torch.rand(DIM), requires_grad=False)

    def forward(self, x):
        return self.spectral(self.down(self.norm(self.up(x).tanh()))) * self.frozen


BLOCK = seeded(Block).double()


@pytest.fixture(scope="module")
def swarm():
    experts = {f"ffn.{index}": BLOCK for index in range(POOLS)}
    with swarm_in_this_process(experts, experts, train="sync") as swarm:
        yield swarm


@pytest.fixture
def served(swarm):
    return remote(swarm, replicas=2, index=next(INDICES))


def loss_of(model, at=0):
    return model(X[at].clone().requires_grad_()).sin().sum()


def step(model):
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1).step()


def gradients(model):
    return [None if one.grad is None else one.grad.clone() for one in model.parameters()]


def names_shapes_and_counts(model):
    for named in ("named_parameters", "named_buffers"):
        for remove_duplicate in (True, False):
            found = getattr(model, named)(remove_duplicate=remove_duplicate)
            yield {f"{name} {one.dtype} {one.requires_grad}": one.shape for name, one in found}
    yield {f"{at} {key}": 0 for at, key in enumerate(model.state_dict())}
    yield sum(one.numel() for one in model.parameters() if one.requires_grad)
    yield [isinstance(one, nn.Parameter) for one in (*model.parameters(), *model.buffers())]


def tied_weights_are_one(model):
    yield model.up.weight is model.down.weight
    model.down.weight.data.mul_(2)
    loss_of(model).backward()
    step(model)


def backward_to_named_parameters(model):
    loss_of(model).backward(inputs=[model.up.bias])
    yield gradients(model)
    loss_of(model, 1).backward(inputs=[one for one in model.parameters() if one.requires_grad])
    yield gradients(model)
    step(model)


def an_unused_weight_has_no_gradient_and_does_not_decay(model):
    for at in range(3):
        model.zero_grad(set_to_none=False)
        loss_of(model, at).backward()
        yield model.unused.grad
        step(model)


def buffers_move_with_each_call_of_a_step(model):
    for _ in range(2):
        for at in range(3):
            loss_of(model, at).backward()
        step(model)
        model.zero_grad()
    yield loss_of(model.eval())


def buffers_move_in_a_frozen_expert(model):
    loss_of(model.requires_grad_(False)).backward()
    yield model.norm.running_mean.clone()
    yield loss_of(model.eval())


def buffers_move_without_gradients(model):
    for at, mode in enumerate([torch.no_grad, torch.inference_mode]):
        with mode():
            yield model(X[at])
    model.norm.running_var.mul_(2)
    yield loss_of(model.eval())


def an_average_is_kept_in_a_copy(model):
    average = AveragedModel(model, use_buffers=True)
    for at in range(3):
        loss_of(model, at).backward()
        step(model)
        average.update_parameters(model)
    yield loss_of(average)
    yield dict(average.state_dict())


def data_that_was_kept_has_the_old_values(model):
    kept = [one.data for one in model.parameters()]
    for one in model.parameters():
        one.data = one.data / 2
    yield loss_of(model)
    for one, old in zip(model.parameters(), kept, strict=True):
        one.data = old


def weights_go_through_a_vector(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) + 1, model.parameters())
    yield loss_of(model)


def writes_to_a_state_dict_reach_the_model(model):
    model.state_dict()["up.bias"].data[:2] = 3
    yield loss_of(model)
    earlier = model.state_dict()
    loss_of(model).backward()
    step(model)
    with torch.inference_mode():
        earlier["up.weight"].view(-1).mul_(0.5)
    torch._foreach_add_([earlier["norm.running_var"], earlier["norm.bias"]], 1)
    yield loss_of(model.eval())


def an_average_is_written_through_a_copys_state_dict(model):
    average = copy.deepcopy(model).eval()
    for at in range(2):
        loss_of(model, at).backward()
        step(model)
        for kept, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            kept.data.copy_(0.9 * kept + 0.1 * new)
        yield loss_of(average)


def a_state_dict_serves_as_ordinary_tensors(model):
    state, twin = model.state_dict(), copy.deepcopy(BLOCK)
    torch.save(state, file := io.BytesIO())
    yield dict(torch.load(io.BytesIO(file.getvalue())))
    yield state["up.bias"].tolist(), state["up.bias"].numpy(), model.eval()(state["up.weight"])
    twin.load_state_dict(state, assign=True)
    twin.up.bias.data = state["down.bias"]
    step(twin := twin.float())
    yield [type(one) is nn.Parameter for one in copy.deepcopy(twin).parameters()], dict(twin.state_dict())


def apply_meets_each_weight_once(model):
    model.apply(lambda module: [one.data.mul_(0.5) for one in module.parameters(recurse=False)])
    yield loss_of(model)


@pytest.mark.parametrize(
    "script",
    [
        names_shapes_and_counts,
        tied_weights_are_one,
        backward_to_named_parameters,
        an_unused_weight_has_no_gradient_and_does_not_decay,
        buffers_move_with_each_call_of_a_step,
        buffers_move_in_a_frozen_expert,
        buffers_move_without_gradients,
        an_average_is_kept_in_a_copy,
        data_that_was_kept_has_the_old_values,
        weights_go_through_a_vector,
        writes_to_a_state_dict_reach_the_model,
        an_average_is_written_through_a_copys_state_dict,
        a_state_dict_serves_as_ordinary_tensors,
        apply_meets_each_weight_once,
    ],
)
def test_as_locally(served, script):
    local = copy.deepcopy(BLOCK)
    assert_close(list(script(served)), list(script(local)), atol=1e-9, rtol=1e-9)
    assert_close(served.state_dict(), local.state_dict(), atol=1e-9, rtol=1e-9)


def test_a_caller_gives_up_its_own_statistics_once_another_client_has_trained_the_pool(swarm, served):
    caller, local = remote(swarm, index=int(served.uid.split(".")[1])), copy.deepcopy(BLOCK)
    with torch.no_grad():
        caller(X[2])
    for model in (served, local):
        loss_of(model).backward()
        step(model)
    assert_close(caller.state_dict(), local.state_dict())
    assert_close(loss_of(caller.eval()), loss_of(local.eval()))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight.clone())
        return weight.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


REFUSED = {
    "weight_decay": lambda model: model.up.weight.square().sum().backward(),
    "outside its expert": lambda model: Square.apply(model.up.bias).backward(),
    "serve the module in that dtype": lambda model: model.float(),
    "read its .grad": lambda model: torch.autograd.grad(loss_of(model), model.up.weight),
    "cannot change it": lambda model: model.up.weight.grad.add_(1),
    "only to None": lambda model: setattr(model.up.bias, "grad", X[0, 0]),
    "no hook": lambda model: model.up.weight.register_hook(print),
    "call the expert": lambda model: model.up(X[0]),
    "change the module that is served": lambda model: setattr(model.norm, "momentum", None),
    "down cannot be replaced": lambda model: setattr(model, "down", nn.Identity()),
    "weight cannot be replaced": lambda model: nn.utils.parametrizations.weight_norm(model.up),
    "bias cannot be replaced": lambda model: torch.func.functional_call(model, {"up.bias": X[0, 0]}, X[0]),
}


@pytest.mark.parametrize("advice", REFUSED)
def test_what_cannot_reach_the_servers_says_what_to_do(served, advice):
    loss_of(served.eval()).backward()
    with pytest.raises(ExpertsError, match=advice):
        REFUSED[advice](served)
    assert_close(served.state_dict(), BLOCK.state_dict())


def test_pickling_a_model_says_what_to_save(served):
    assert list(served.parameters())
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(served)


def test_an_expert_whose_server_starts_late_shows_its_modules_beside_those_that_it_was_given(swarm):
    late, replaced = remote(swarm, "late."), remote(swarm, "late.")
    late.extra = replaced.down = nn.Linear(1, 1)
    late.double()
    starting = threading.Timer(0.5, swarm.add_server, [{"late.0": BLOCK}])
    starting.start()
    names = [name for name, _ in late.named_modules()]
    starting.join()
    assert names == [*(name for name, _ in BLOCK.named_modules()), "extra"]
    assert late.extra.weight.dtype == torch.float64
    with pytest.raises(ExpertsError, match="down cannot be replaced"):
        list(replaced.parameters())


def test_a_refused_model_does_not_stop_another_from_reading_its_gradient(swarm, served):
    loss_of(first := remote(swarm, index=(index := next(INDICES)))).backward()
    step(first)
    first.close()
    refused = remote(swarm, index=index)
    refused.up.bias.data.zero_()
    loss_of(refused).backward()
    with pytest.raises(ExpertsError, match="another job"):
        step(refused)
    for model in (served, local := copy.deepcopy(BLOCK)):
        loss_of(model).backward()
    assert_close(gradients(served), gradients(local))


class Slow(nn.Sequential):
    """So that dividing its rows would pay."""

    def forward(self, x):
        time.sleep(len(x) * 1e-5)
        return super().forward(x)


def test_a_mixture_does_not_divide_the_tokens_of_an_expert_with_batch_norm():
    module, x = (
        seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM))),
        torch.randn(4096, DIM),
    )
    with swarm_in_this_process(*[{"mixed.0": Slow(module)}] * 2) as swarm:
        experts = RemoteExperts(dht=swarm.dht, uid_prefix="mixed.", num_experts=1)
        eventually(lambda: len(serving(experts[0])) == 2)
        for rows in (4096, 1024) * 4:
            found = experts(x[:rows], torch.zeros(rows, 1, dtype=torch.long), torch.ones(rows, 1))
            assert_close(found, module(x[:rows]))

"""A backward in two passes gives the bits of one, and repeats no arithmetic where it need not."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from experts.server import branches

DIM = 8


class Pair(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM), run

    def forward(self, x):
        return self.run(self, x)


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


SEPARATE = {
    "feed-forward": lambda: nn.Sequential(nn.Linear(DIM, 32), nn.GELU(), nn.Linear(32, DIM)),
    "transformer": lambda: nn.TransformerEncoderLayer(DIM, 2, 16, dropout=0.1),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(True)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(DIM, DIM)),
    "an unused layer": lambda: Pair(lambda m, x: m.first(x)),
    "a hook": lambda: Pair(lambda m, x: m.second(hooked(m.first(x[0]), lambda g: g * 3))),
    "a hook in place": lambda: Pair(lambda m, x: m.second(hooked(m.first(x[0]), torch.Tensor.neg_))),
}
ENTANGLED = {
    "a layer used twice": lambda: Pair(lambda m, x: m.first(m.first(x))),
    "an output of weights alone": lambda: Pair(lambda m, x: (m.first(x), m.first.weight.square())),
    "a checkpoint": lambda: Pair(lambda m, x: checkpoint(m.first, x, use_reentrant=False)),
}


def graph_of(make):
    torch.manual_seed(0)
    module, x = make(), torch.randn(3, 4, DIM, requires_grad=True)
    outputs = y if isinstance(y := module(x), tuple) else (y,)
    return outputs, [torch.randn_like(output) for output in outputs], x, list(module.parameters())


@pytest.mark.parametrize("kind", SEPARATE)
def test_two_passes_give_the_gradients_of_one_for_the_same_arithmetic(kind):
    outputs, grads, x, weights = graph_of(SEPARATE[kind])
    with FlopCounterMode(display=False) as once:
        expected = torch.autograd.grad(outputs, [x, *weights], grads, allow_unused=True)

    outputs, grads, x, weights = graph_of(SEPARATE[kind])
    found, slots = branches.find(outputs, [x], weights), {}
    with FlopCounterMode(display=False) as twice:
        (grad_x,) = torch.autograd.grad(outputs, [x], grads, retain_graph=True)
        for branch in found:
            assert branch.intact
            slots |= branch.gradients(weights)
    torch.testing.assert_close((grad_x, *map(slots.get, range(len(weights)))), expected, rtol=0, atol=0)
    assert twice.get_total_flops() == once.get_total_flops() > 0


@pytest.mark.parametrize("kind", ENTANGLED)
def test_no_branch_is_offered_where_it_would_be_wrong_or_slow(kind):
    outputs, _, x, weights = graph_of(ENTANGLED[kind])
    assert branches.find(outputs, [x], weights) == []


def test_a_branch_knows_when_a_later_hook_has_changed_its_gradient():
    residual = Pair(lambda m, x: (h := hooked(x[0] * 2, torch.Tensor.neg_)) + m.second(h.detach() + x[1]))
    outputs, grads, x, weights = graph_of(lambda: residual)
    (branch,) = branches.find(outputs, [x], weights)
    torch.autograd.grad(outputs, [x], grads, retain_graph=True)
    assert not branch.intact


def test_branches_keep_no_graph_alive():
    outputs, grads, x, weights = graph_of(SEPARATE["feed-forward"])
    gc.disable()
    try:
        found, leaf = branches.find(outputs, [x], weights), weakref.ref(x)
        torch.autograd.grad(outputs, [x], grads, retain_graph=True)
        del outputs, x, found
        assert leaf() is None
    finally:
        gc.enable()

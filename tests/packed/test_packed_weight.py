"""A packed weight acts as its unpacked values do, and stays packed."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from experts.errors import UsageError
from experts.packed import PackedWeight, quantize, stored

KINDS = pytest.mark.parametrize("kind", ["int8", "int4"])
MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def packed(kind, *shape, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return quantize(torch.randn(shape, dtype=dtype) / 8, kind).for_kernel()


@pytest.mark.parametrize(("kind", "error", "bits"), [("int8", 0.01, 8.1), ("int4", 0.09, 5)])
def test_quantizing_keeps_a_weight_close_and_makes_it_small(kind, error, bits):
    weight = torch.randn(2, 1100, 512)
    weight[0, 0] = 0
    small = quantize(weight, kind)
    assert (small.unpack() - weight).norm() < error * weight.norm()
    assert small.nbytes * 8 <= bits * weight.numel()


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [0, 1, 7, 100])
def test_products_and_input_gradients_are_those_of_the_unpacked_weight(kind, dtype, rows):
    weight, bias = packed(kind, 1152, 512, dtype=dtype), torch.randn(1152, dtype=dtype)
    x = torch.randn(rows * 512 + 1, dtype=dtype)[1:].view(1, rows, 512).requires_grad_()  # not aligned
    close = {"atol": 0.15, "rtol": 0.02} if dtype is torch.bfloat16 else {"atol": 1e-4, "rtol": 1e-4}
    ours, theirs = F.linear(x, weight, bias), F.linear(x, weight.unpack(), bias)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, **close)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, theirs)), **close)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(F.linear(x, weight, bias), theirs, **close)
            torch.testing.assert_close(x @ weight.T + bias, theirs, **close)


@KINDS
@MODES
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[1],
        lambda w: w[torch.tensor(2)].T,
        lambda w: w[[2, -3]],
        lambda w: w[:, 3:70:2],
        lambda w: w[0][:, 32:],
        lambda w: w[0][:, 5:40],
        lambda w: w[0][:, torch.arange(63, -1, -1)],
        lambda w: w.mT.contiguous()[1:, :, 64:],
        lambda w: torch.cat(w.chunk(2, 1)[::-1], 1),
        lambda w: torch.stack(list(w.mT)),
        lambda w: w[0].view(2, 32, 2, 64).transpose(1, 2).reshape(128, 64),
        lambda w: w.to(torch.float32).to(torch.bfloat16).clone(),
        lambda w: pickle.loads(pickle.dumps(w)),
    ],
)
def test_picking_and_joining_leave_a_weight_packed(kind, mode, change):
    weight = packed(kind, 3, 128, 64)
    with mode():
        result = change(weight)
        assert isinstance(result, PackedWeight)
        assert torch.equal(result.unpack(), change(weight.unpack()))


@KINDS
@MODES
@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: F.embedding(torch.tensor([[5, 0], [127, 5]]), w[0]),
        lambda w, x: x @ w.mT,
        lambda w, x: torch.bmm(w, x.mT),
        lambda w, x: F.grouped_mm(x.flatten(0, 1), w.mT, offs=torch.tensor([5, 5, 12], dtype=torch.int32)),
        lambda w, x: w[0, 1] * 2 + w.sum(),
    ],
)
def test_other_operations_give_the_unpacked_numbers(kind, mode, use):
    weight, x = packed(kind, 3, 128, 64, dtype=torch.float32), torch.randn(3, 4, 64)
    with mode():
        torch.testing.assert_close(use(weight, x), use(weight.unpack(), x))


@KINDS
def test_a_graph_keeps_no_unpacked_weight(kind):
    weight, saved = packed(kind, 3, 128, 64), []
    x = torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        F.linear(x, weight[0]) @ weight[1]
        with torch.autocast("cpu", torch.float16):
            F.linear(x, weight[2])
    assert [type(one) for one in saved if one.numel() > 4 * 128] == [PackedWeight] * 3


@KINDS
def test_a_module_with_a_packed_weight_is_copied_cast_and_moved(kind):
    layer = nn.Linear(64, 128, bias=False)
    layer.weight = nn.Parameter(packed(kind, 128, 64), requires_grad=False)
    twin = copy.deepcopy(layer).to("cpu").float()
    assert isinstance(twin.weight, PackedWeight) and isinstance(twin.weight, nn.Parameter)
    assert (twin.weight.dtype, layer.weight.dtype) == (torch.float32, torch.bfloat16)
    assert all(map(torch.equal, stored(twin.weight), stored(layer.weight)))
    assert all(part.is_meta for part in twin.to("meta").weight.parts)


def test_what_a_weight_holds_does_not_depend_on_the_processor():
    weight = quantize(torch.randn(2, 128, 64, dtype=torch.bfloat16), "int4")
    assert all(map(torch.equal, stored(weight), stored(weight.for_kernel())))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: w.add_(1),
        lambda w: w.data.copy_(torch.zeros(64, 64)),
        lambda w: setattr(w, "data", torch.zeros(64, 64)),
    ],
)
def test_training_or_changing_a_packed_weight_raises(change):
    with pytest.raises(UsageError, match="packed as int4, and cannot be trained"):
        change(packed("int4", 64, 64))

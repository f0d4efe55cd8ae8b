"""A remote expert takes what the local module takes. tests/conformance has what holds for every call."""

import copy
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from experts import RemoteExpertError, local_swarm
from experts.wire.link import new_id
from tests.helpers import assert_same, output_and_grad, remote
from tests.modules import DIM, Apply, Ffn, Masked, Pair, seeded

LOCAL = {
    "ffn.0": seeded(Ffn),
    "dropout.0": seeded(Ffn, dropout=0.5),
    "masked.0": seeded(Masked),
    "echo.0": Apply(lambda *args, **kwargs: (args, kwargs)),
    "product.0": Apply(lambda x, weight, unused=None: x @ weight),
    "inplace.0": seeded(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(DIM, DIM))),
    "spoiler.0": Apply(lambda x: x.exp().add_(1)),
    "norm.0": nn.BatchNorm1d(DIM),
    "attention.0": seeded(nn.MultiheadAttention, DIM, 2, batch_first=True),
    "conv.0": seeded(nn.Conv2d, 3, 4, 3),
    "grow.0": Apply(lambda x: x.repeat(5 << 20)),
    "sometimes.0": Apply(lambda x, noisy: x * torch.rand_like(x) if noisy else x * 2),
    "noise.0": Apply(lambda x: time.sleep(0.5) or torch.rand_like(x)),
    "square.0": Apply(lambda x: x.square()),
    "object.0": Apply(lambda x: object()),
    "exit.0": Apply(lambda x: __import__("sys").exit(3)),
}


@pytest.fixture(scope="module")
def swarm():
    with local_swarm(LOCAL, replicas=2) as swarm:
        yield swarm


@pytest.fixture
def pair(swarm):
    """The remote expert of a prefix, and a copy of its local module."""
    return lambda name: (remote(swarm, f"{name}."), copy.deepcopy(LOCAL[f"{name}.0"]))


@pytest.fixture
def x():
    return torch.randn(6, DIM, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "shape", [lambda x: x, lambda x: x[:0], lambda x: x[0], lambda x: x.view(2, 3, DIM).transpose(0, 1)]
)
def test_outputs_and_gradients_are_the_local_ones(pair, x, shape):
    ffn, local = pair("ffn")
    assert_same(output_and_grad(ffn, shape(x)), output_and_grad(local, shape(x)))


def test_channels_last_stays_channels_last(pair):
    conv, local = pair("conv")
    images = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    assert_same(conv(images), local(images))
    assert conv(images).stride() == local(images).stride()


def test_a_module_that_draws_only_sometimes_matches_each_time(pair, x):
    def run(module):
        torch.manual_seed(3)
        return [module(x, noisy) for noisy in (False, True, False, True)], torch.rand(2)

    assert_same(*map(run, pair("sometimes")))


def test_threads_never_share_a_dropout_mask(pair, x):
    ffn, _ = pair("dropout")
    with ThreadPoolExecutor(8) as threads:
        sums = list(threads.map(lambda _: tuple(ffn(x).flatten().tolist()), range(64)))
    assert len(set(sums)) == 64


def test_a_call_during_which_another_thread_drew_is_not_followed_by_the_same_numbers(pair):
    noise, _ = pair("noise")
    noise(zeros := torch.zeros(1000))
    (other := threading.Timer(0.1, torch.rand, [2])).start()
    first = noise(zeros)
    other.join()
    assert len(set(first.tolist()) & set(noise(zeros).tolist())) < 10


def test_a_forked_child_never_takes_one_of_its_own_graphs_for_its_parents(pair, x):
    square, _ = pair("square")
    first = new_id()
    y = square(leaf := x.clone().requires_grad_())

    def collate(_):
        while new_id() < first:  # if ids began again, this skips those of all the tests before
            pass
        own = [square(torch.full_like(x, 5.0).requires_grad_()) for _ in range(count)]
        return torch.autograd.grad(y.sum(), leaf)[0], len(own)

    count = new_id() - first  # enough to reach the id of its graph, if ids began again
    ((grad, _),) = DataLoader([0], num_workers=1, collate_fn=collate, timeout=120)
    assert_same(grad, 2 * x)


def test_nested_values_with_integer_inputs_and_unused_outputs(pair, x):
    def run(module):
        leaf = x.clone().requires_grad_()
        out = module(leaf, torch.arange(6), mask=x > 0, scale=0.5)
        out["pair"].left.sum().backward()
        assert type(out["pair"]) is Pair
        assert out["pair"].right[1:] == [None, "text"]
        assert not out["pair"].right[0].requires_grad
        return out["y"], out["pair"].right[0], leaf.grad

    assert_same(*map(run, pair("masked")))


def test_a_parameter_passed_as_an_argument_gets_its_gradient(pair, x):
    def run(module):
        first, second, unused = (nn.Parameter(torch.full((DIM, 2), value)) for value in (1.0, 2.0, 3.0))
        (module(x, first) * module(x, weight=second, unused=unused)).sum().backward()
        assert unused.grad is None
        return first.grad, second.grad

    assert_same(*map(run, pair("product")))


def test_one_tensor_passed_three_times_stays_one(pair, x):
    batch = x.view(2, 3, DIM)
    assert_same(*(output_and_grad(lambda t, m=m: m(t, t, t)[0], batch) for m in pair("attention")))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn, torch.int16]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_tensors_come_back_as_they_went(pair, dtype, shape):
    sent = torch.randn(shape).to(dtype)
    (got,), _ = pair("echo")[0](sent)
    assert got.dtype == dtype
    assert_same(got.to(torch.complex128), sent.to(torch.complex128))


def test_a_tiny_input_may_have_a_large_output(pair):
    grow, local = pair("grow")
    assert_same(output_and_grad(grow, torch.ones(1)), output_and_grad(local, torch.ones(1)))


def test_inputs_and_outputs_may_be_changed_in_place(pair, x):
    assert_same(*(output_and_grad(lambda t, m=m: m(t * 2).mul_(3), x) for m in pair("inplace")))


def test_a_module_that_spoils_what_it_saved_fails_as_it_does_locally(pair, x):
    with pytest.raises(RemoteExpertError, match="modified by an inplace operation"):
        output_and_grad(pair("spoiler")[0], x)


def test_frozen_running_statistics_never_change(pair, x):
    norm, local = pair("norm")
    for _ in range(4):
        assert_same(output_and_grad(norm, x), output_and_grad(copy.deepcopy(local), x))
    assert_same(norm.eval()(x), local.eval()(x))


def test_state_dict_round_trips_and_pickling_says_to_use_it(pair):
    model = nn.Sequential(nn.Linear(2, DIM), pair("ffn")[0])
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    model.load_state_dict(model.state_dict())
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(model, io.BytesIO())


def test_a_parent_may_be_compiled(pair, x):
    def run(module):
        parent = seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM), module, nn.Tanh()))
        compiled = torch.compile(parent, backend="aot_eager")
        return [output_and_grad(compiled, x[:rows]) for rows in (6, 6, 3)]

    torch.testing.assert_close(*map(run, pair("ffn")))


def test_many_threads_each_get_their_own_numbers(pair, x):
    ffn, local = pair("ffn")

    def run(module, scale):
        leaf = (x * scale).requires_grad_()
        return torch.autograd.grad(module(leaf).square().sum(), leaf)

    with ThreadPoolExecutor(80) as threads:
        assert_same(
            list(threads.map(run, [ffn] * 400, range(400))), [run(local, scale) for scale in range(400)]
        )


def test_data_loader_workers_run_beside_it_and_may_call_it(pair, x):
    ffn, local = pair("ffn")
    ffn(x)

    def collate(rows):
        batch = ffn(torch.stack(rows))
        # Without this thread a server that was once unreachable would never be tried again.
        assert "experts-links" in [thread.name for thread in threading.enumerate()]
        return batch

    loader = DataLoader(list(x), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork")
    for _ in range(2):
        for batch, rows in zip(loader, x.split(2), strict=True):
            assert_same(ffn(batch), local(local(rows)))


def test_double_backward_is_refused_by_name(pair, x):
    ffn, local = pair("ffn")
    x.requires_grad_()
    (grad,) = torch.autograd.grad(ffn(x).sum(), x, create_graph=True)
    assert_same(grad, torch.autograd.grad(local(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        (x.sum() + grad.square().sum()).backward()


@pytest.mark.parametrize(
    ("name", "cause"), [("object", "builtins.object cannot be sent"), ("exit", "SystemExit")]
)
def test_a_misbehaving_module_does_not_take_its_server_down(swarm, pair, x, name, cause):
    with pytest.raises(RemoteExpertError, match=cause):
        pair(name)[0](x)
    assert all(server.alive for server in swarm.servers)


def test_an_argument_that_cannot_travel_is_named(pair, x):
    with pytest.raises(TypeError, match=r"builtins\.set"):
        pair("echo")[0](x, {1})


def test_info_comes_from_example_inputs_or_from_the_first_call(swarm, pair, x):
    info = pair("ffn")[0].info
    assert info.forward_schema == (((torch.float32, (None, DIM)),), {})
    assert info["outputs_schema"].per_row
    assert info.keyword_names == ()
    masked = pair("masked")[0]
    assert masked.info.keyword_names[-2:] == ("mask", "scale")

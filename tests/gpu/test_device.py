"""A server on a GPU against the local module on that GPU. Each test also runs on the CPU, as a rehearsal."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experts import local_swarm
from experts.server.compute.device import Clock
from tests.gpu.cramped import Cramped, CrampedBlock, serve
from tests.helpers import assert_same, eventually, output_and_grad, remote
from tests.modules import DIM, Apply, Ffn, seeded
from tests.pipeline.links import links, locally, sample
from tests.training.jobs import EXPERT, LR, assert_alike, batch, local_job, remote_job, train

X = batch(0, rows=1024)[0]  # large enough to be pinned


def on(device, module):
    """A copy that computes on the device, for a caller on the CPU."""
    module = copy.deepcopy(module).to(device)
    return lambda x: module(x.to(device)).cpu()


@contextmanager
def room_for(nbytes):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_many_callers_at_once_get_the_local_numbers_through_reused_buffers(dht, device):
    inputs = [batch(step, rows=1024)[0] for step in range(32)]
    expected = [output_and_grad(on(device, EXPERT), x) for x in inputs]
    with serve(dht, copy.deepcopy(EXPERT), device=device) as (server, expert), ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: output_and_grad(expert, x), inputs)), expected)
        assert 0 < server._transfer.pinned.nbytes <= 16 * X.nbytes
        assert server.records()[0].capacity > 0


def test_every_layout_goes_in_and_comes_out(dht, device):
    images = X.view(16, 4, 16, 16).contiguous(memory_format=torch.channels_last)
    tensors = [X, X.T, X[:1].expand(9000, DIM), images, X.bfloat16().repeat(4, 1), X > 0, X[:0], X[0, 0]]
    with serve(dht, Apply(lambda *all: [*all, X.to(device)[:, ::2]]), device=device) as (_, expert):
        assert_same(expert(*tensors), [*tensors, X[:, ::2]])


def test_an_output_keeps_its_conjugate_or_negative_bit(dht, device):
    z = torch.complex(X, X.flip(0))
    with serve(dht, Apply(lambda z, x: [z.conj(), torch._neg_view(x)]), device=device) as (_, expert):
        assert_same(expert(z, X), [z.conj().resolve_conj(), -X])


def test_inputs_are_copied_while_another_call_has_the_turn(dht, device):
    go, entered = threading.Event(), threading.Event()

    def slow(x):
        entered.set()
        go.wait(30)
        return -x

    with serve(dht, Apply(slow), device=device) as (server, expert):
        first = expert.submit(X)
        assert entered.wait(30)
        second = expert.submit(2 * X)
        try:
            (waiting,) = eventually(lambda: [one for one in list(server._transfer._waiting) if one.tensors])
            assert waiting.tensors[0].device.type == device
            assert server._transfer.pinned.nbytes >= 2 * X.nbytes
        finally:
            go.set()
        assert_same([first.result(), second.result()], [-X, -2 * X])


def test_the_clock_waits_for_the_kernels(device):
    clock, size = Clock(torch.device(device)), 8192 if device == "cuda" else 256
    x = torch.ones(size, size, device=device)
    started = clock.start()
    x @ x
    assert 2 * size**3 / 2e15 < clock.stop(started) < 10  # no device does 2 PFLOP/s in float32


def test_dropout_follows_the_callers_seed_and_a_replay_draws_the_same(dht, device):
    module = seeded(Ffn, dropout=0.5).double()
    local = on(device, module)

    def seeded_like_a_server(x):
        if device == "cuda":
            torch.cuda.manual_seed(int(torch.randint(2**62, ())))
        return local(x)

    with serve(dht, module, device=device) as (server, expert):
        expected = output_and_grad(seeded_like_a_server, X)
        assert_close(output_and_grad(expert, X), expected)
        assert_close(output_and_grad(expert, X, between=server.graphs.shed), expected)
        assert server.graphs.evicted == 1
        assert not torch.equal(expert(X), expert(X))


def test_sync_training_follows_the_local_run(dht, device):
    with serve(dht, copy.deepcopy(EXPERT), device=device, train="sync", lr=LR) as (_, expert):
        assert_alike(train(*remote_job(expert), range(3), 1024), train(*local_job(), range(3), 1024))


def test_a_call_larger_than_the_device_runs_in_pieces(dht, device):
    width = 65_536 if device == "cuda" else DIM  # 512 MiB for each activation
    wide = seeded(lambda: nn.Sequential(nn.Linear(DIM, width), nn.Tanh(), nn.Linear(width, DIM))).double()
    expected, module = output_and_grad(on(device, wide), X), Cramped(wide)
    module.example_inputs = lambda rows: (X[:rows],)
    with serve(dht, module, device=device, rowwise=True) as (_, expert):
        if device == "cuda":
            module.limit()
            with room_for(400 << 20):
                assert_close(output_and_grad(expert, X), expected)
        else:
            module.limit(forward=300)
            assert_close(output_and_grad(expert, X), expected)
        assert max(module.rows("backward")) < len(X)


def test_a_chains_session_gives_the_whole_texts_outputs(dht, device):
    local, x = links(2), sample(4, 300)
    with serve(dht, *map(CrampedBlock, local), device=device) as (_, chain):
        expected = locally(local, x)
        assert_close(output_and_grad(chain, x), output_and_grad(nn.Sequential(*local), x))
        with chain.inference_session() as session:
            assert_close(session.step(x[:, :299]), expected[:, :299])
            session.reorder([3, 0])
            assert_close(session.step(x[[3, 0], 299:]), expected[[3, 0], 299:])


def test_a_client_gets_outputs_and_gradients_on_its_own_device(dht, device):
    def behaviour(module):
        x = X.to(device, copy=True).requires_grad_()
        y = module(x)
        return y, torch.autograd.grad(y.square().sum(), x)

    # The server is on the CPU: in one process, both sides' backwards would need autograd's one CUDA thread.
    with serve(dht, copy.deepcopy(EXPERT)) as (_, expert):
        assert_close(behaviour(expert), behaviour(copy.deepcopy(EXPERT).to(device)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs; tests/server has it with gloo")
def test_an_expert_sharded_over_two_gpus_gives_the_whole_ones_numbers():
    with local_swarm({"ffn.0": EXPERT}, replicas=1, device="cuda", tensor_parallel=2) as swarm:
        assert_close(output_and_grad(remote(swarm), X), output_and_grad(on("cuda", EXPERT), X))

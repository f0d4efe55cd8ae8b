"""A client whose tensors are on a GPU, or on the stand-in for one. Its servers are on the CPU."""

import copy
import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from experts import RemoteModelForCausalLM, RemoteMoE, RemoteSequential, profile
from experts.client import transfer
from experts.client.pool.adapter import CarriedAdapter, LowRank
from experts.client.training.ranks import TrainerRanks
from experts.client.weights.weight import WeightHandle
from experts.gateway.adapter import ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.server.schedule import capacity
from experts.swarm.node.dht import start_node
from tests.gpu import stand_in
from tests.gpu.cramped import serve
from tests.gpu.stand_in import counting_waits
from tests.helpers import assert_same, output_and_grad, serve_here
from tests.models import tiny
from tests.modules import DIM, Apply, Ffn, Wrapper, seeded
from tests.pipeline.links import hosted, links, locally, sample
from tests.training.jobs import EXPERT, batch

X = batch(0, rows=1024)[0]  # large enough to be pinned
BUSY_CYCLES = 200_000_000  # a tenth of a second, by which a GPU falls behind its caller

_cases, _here = {}, SimpleNamespace()


def _start(kind):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    capacity._MAX_ROWS, capacity._FIXED_TRIALS = 16, 2
    _here.dht = start_node()
    if kind == stand_in.NAME:
        stand_in.install()
        transfer.pinned._pin = partial(torch.empty, dtype=torch.uint8, device="cpu")
    _here.device = torch.device(kind, 0)


def _run(name):
    try:
        _cases[name](_here.dht, _here.device, torch.get_device_module(_here.device))
    finally:
        torch.set_default_device(None)
        stand_in.backend.reset()


def _stop():
    _here.dht.shutdown()


@pytest.fixture(scope="module", params=[stand_in.NAME, "cuda"])
def client(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if request.param != "cuda" and torch.accelerator.is_available():
        pytest.skip("torch takes only one kind of accelerator")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (request.param,)) as process:
        yield process
        process.submit(_stop).result(60)


def in_client(case):
    """`case` gets a swarm, the device, and its module such as `torch.cuda`."""
    _cases[case.__name__] = case
    return lambda client: client.submit(_run, case.__name__).result(150)


def on_host(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


def gradient_like(y):
    return torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view(y.shape)


@in_client
def test_a_call_waits_once_each_way_and_reuses_pinned_memory(dht, device, gpu):
    z = torch.complex(X, X.flip(0))

    def layouts(x, z):
        return [
            x,
            x.T,
            x[:, ::2],
            x[:1].expand(900, DIM),
            x[0, 0],
            x[:0],
            z.conj(),
            z[0].conj(),
            z.conj().imag,
        ]

    with serve(dht, Apply(lambda *all: list(all))) as (_, expert):
        inputs, sizes = layouts(X.to(device), z.to(device)), []
        for _ in range(3):
            gpu._sleep(BUSY_CYCLES)
            with counting_waits(device) as waits:
                outputs = expert(*inputs)
            assert {one.device for one in outputs} == {device}
            assert_same(on_host(outputs), layouts(X, z))
            assert len(waits) <= 2, waits
            sizes.append(transfer.pinned.nbytes)
        assert sizes[-1] == sizes[0] >= 2 * (X.nbytes + z.nbytes), sizes
        with profile() as found:
            expert(*inputs)
        assert "copy" in str(found)


@in_client
def test_submit_and_backward_follow_the_callers_stream(dht, device, gpu):
    expected = output_and_grad(copy.deepcopy(EXPERT), 2 * X)
    for options in ({}, {"train": "sync"}):
        with serve(dht, copy.deepcopy(EXPERT), **options) as (_, expert):
            with gpu.stream(stream := gpu.Stream()):
                x, weights = X.to(device), gradient_like(expected[0]).to(device)
                gpu._sleep(BUSY_CYCLES)
                y = expert.submit((x := 2 * x).requires_grad_()).result(30)
                loss, seed = (y * weights).sum(), torch.ones((), dtype=y.dtype, device=device)
                stream.synchronize()
                gpu._sleep(BUSY_CYCLES)
            loss.backward(seed)
            gpu.synchronize()
            assert_close(on_host([y, x.grad]), list(expected))


@in_client
def test_a_backward_that_waits_for_its_server_holds_up_no_other(dht, device, gpu):
    go, entered = threading.Event(), threading.Event()

    class Slow(Wrapper):
        armed = False

        def before(self, stage, rows):
            if stage == "backward" and Slow.armed:
                entered.set()
                go.wait(30)

    with serve(dht, Slow(copy.deepcopy(EXPERT))) as (_, expert), ThreadPoolExecutor(2) as threads:
        x, other = (X.to(device).requires_grad_() for _ in range(2))
        Slow.armed = True
        waiting = threads.submit(expert(x).sum().backward)
        try:
            assert entered.wait(30)
            threads.submit((2 * other).sum().backward).result(10)
        finally:
            go.set()
        waiting.result(30)
        assert_close(x.grad.cpu(), torch.func.grad(lambda x: EXPERT(x).sum())(X))


@in_client
def test_a_mixture_waits_as_often_for_any_number_of_servers(dht, device, gpu):
    local = [seeded(Ffn, seed=at).double() for at in range(3)]
    gates, chosen = X[:, :3].softmax(1).topk(2)
    servers = [serve_here(dht, {f"mixed.{at}": one}) for at, one in enumerate(local)]
    with servers[0], servers[1], servers[2]:
        experts = RemoteMoE(dht=dht, uid_prefix="mixed.", in_features=DIM, num_experts=3).experts
        x, own = X.to(device).requires_grad_(), [chosen.to(device), gates.to(device)]
        with counting_waits(device) as waits:
            y = experts(x, *own)
        y.backward(gradient_like(y).to(device))
        experts.close()
    weights = torch.zeros(len(X), 3).double().scatter(1, chosen, gates)
    expected = output_and_grad(lambda x: sum(weights[:, [at]] * one(x) for at, one in enumerate(local)), X)
    assert_close(on_host([y, x.grad]), list(expected))
    assert len(waits) <= 3, waits


@in_client
def test_a_scaler_on_the_gpu_unscales_and_skips_for_handles_on_the_host(dht, device, gpu):
    def run(expert, device):
        optimizer, scaler = torch.optim.SGD(expert.parameters(), 0.1), torch.amp.GradScaler(device.type)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(expert(X[:8].float().to(device)).square().mean() * factor).backward()
            gpu._sleep(BUSY_CYCLES)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), dict(expert.state_dict())

    with serve(dht, seeded(Ffn), train="sync") as (_, expert):
        assert_close(run(expert, device), run(seeded(Ffn), torch.device("cpu")))


@in_client
def test_clipping_waits_no_more_for_many_weights_than_for_one(dht, device, gpu):
    def run(expert, device):
        optimizer = torch.optim.SGD(expert.parameters(), 0.1)
        expert(X[:8].to(device)).square().sum().backward()
        factor = torch.ones((), device=device)
        with counting_waits(_here.device) as waits:
            nn.utils.clip_grad_norm_(expert.parameters(), 0.01)
            for weight in expert.parameters():
                weight.grad.div_(factor)
                factor.data.mul_(1.5)
            nn.utils.clip_grad_value_(expert.parameters(), 1e-4)
            optimizer.step()
        assert len(waits) <= 2, waits
        return {name: one.cpu() for name, one in expert.state_dict().items()}

    deep = seeded(lambda: nn.Sequential(*(nn.Linear(DIM, DIM) for _ in range(6)))).double()
    with serve(dht, copy.deepcopy(deep), train="sync") as (_, expert):
        assert {(type(one), one.device) for one in expert.to(device).parameters()} == {(WeightHandle, device)}
        assert_close(run(expert, device), run(deep, torch.device("cpu")), rtol=0, atol=1e-11)


@in_client
def test_an_adapter_is_compared_with_one_wait_and_sent_from_the_host(dht, device, gpu):
    terms = [LowRank(f"{at}.weight", X[:2].to(device), X[:DIM, :2].to(device), 1.0) for at in range(6)]
    adapter = CarriedAdapter(lambda: terms)
    first = adapter.now()[0].version
    with counting_waits(device) as waits:
        assert adapter.now()[0].version is first
    assert len(waits) <= 1, waits
    terms[-1].b.data.neg_()
    assert_same([first.tensors[-1], adapter.now()[0].version.tensors[-1]], [X[:DIM, :2], -X[:DIM, :2]])


@in_client
def test_a_session_outlives_its_server_with_the_gpu_as_the_default_device(dht, device, gpu):
    local, x = links(2), sample(3, 60)
    expected = locally(local, x)
    servers = [serve_here(dht, hosted("far", local, [0, 1]), drain_timeout_s=0.01) for _ in range(2)]
    torch.set_default_device(device)
    chain, x = RemoteSequential({"n_layer": 2}, dht, "far"), x.to(device)
    with servers[0], servers[1], chain, chain.inference_session() as session:
        session.step(x[:, :2])
        session.step(x[:, 2:58])  # the rows outgrow their room
        session.reorder([2, 0, 0])
        x, mask, positions = x[[2, 0, 0]], torch.ones(3, 1), torch.full((3, 1), 58)
        with counting_waits(device) as waits:
            first = session.step(x[:, 58:59], mask, positions)
        next(one for one in servers if one.options.id == session.route[0][0]).close()
        second = session.step(x[:, 59:])
    torch.set_default_device(None)
    assert_close(torch.cat([first, second], 1).cpu(), expected[[2, 0, 0], 58:])
    assert len(waits) <= 2, waits


@in_client
def test_a_model_loads_and_decodes_with_the_gpu_as_the_default_device(dht, device, gpu):
    local, texts = tiny.model("qwen3_moe", num_hidden_layers=1), [[5, 6, 7, 8, 9], [10, 11, 12]]
    expected = torch.cat([local(torch.tensor([text])).logits[:, -1] for text in texts])
    with tempfile.TemporaryDirectory() as folder:
        local.save_pretrained(folder)
        checkpoint = Checkpoint(folder)
        splits = {
            "blocks": CheckpointBlocks(BlockLoader(checkpoint), None),
            "experts": CheckpointExperts(checkpoint, None),
        }
        for split, parts in splits.items():
            with serve_here(dht, dict(parts)), torch.no_grad(), device:
                model = RemoteModelForCausalLM.from_pretrained(folder, dht=dht, split=split)
                assert model.device == device
                decoder = decoder_for(model, ServedAdapters(model, {}))
                decoder.arrange([-1, -1])
                decoder.step(0, [text[:-1] for text in texts])
                logits = decoder.step(0, [text[-1:] for text in texts])
                decoder.close()
                generated = model.generate(torch.tensor(texts[:1]), max_new_tokens=2).tolist()
            assert_close(logits, expected, rtol=0, atol=1e-4)
            assert generated[0][-2] == expected[0].argmax()


@in_client
def test_ranks_gather_on_a_device_that_their_group_has_a_backend_for(dht, device, gpu):
    def two_ranks(parts, tensor, group):
        assert tensor.device == device, tensor.device
        for part in parts:
            part.copy_(tensor)

    # On a GPU host, a plain call gives the group a backend for the GPU alone.
    backend = None if device.type == "cuda" else f"{device.type}:gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        ranks = TrainerRanks(None, lambda question: None)
        if device.type == "cuda":
            assert ranks._share("alone") == ["alone"]
        ranks.size, z = 2, torch.complex(X, X)
        with (
            mock.patch.object(dist, "all_gather", two_ranks)
            if backend
            else mock.patch.object(ranks, "size", 1)
        ):
            assert ranks.gather("both")[-1] == "both"
        assert ranks.digest(z.to(device).conj()) == ranks.digest(z.conj()) != ranks.digest(z)
    finally:
        dist.destroy_process_group()

"""What a device allows only one thread: CUDA graphs, and all of MPS."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experts import BalancedRemoteExpert
from experts.client.pool.adapter import CarriedAdapter, LowRank
from experts.errors import UsageError
from experts.server.compute.device import TRAITS
from experts.server.schedule.worker import Worker
from tests.gpu.cramped import serve
from tests.helpers import eventually, output_and_grad, serve_here, serving
from tests.modules import DIM, Apply, Ffn, seeded
from tests.training.jobs import EXPERT, LR, assert_alike, batch, local_job, remote_job, train


def test_no_thread_of_a_server_would_capture_a_cuda_graph(dht, monkeypatch):
    from torch._inductor import config

    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cuda"])
    threads, together = set(), threading.Barrier(3)

    def would_capture(x):
        threads.add(threading.current_thread())
        return torch.tensor(config.cudagraph_policy is None or config.cudagraph_policy.should_wrap(None))

    def call(_):
        together.wait(30)
        return expert(torch.ones(1))

    with (
        config.patch(cudagraph_policy=None),
        serve(dht, Apply(would_capture)) as (server, expert),
        ThreadPoolExecutor(3) as pool,
    ):
        assert not any([*pool.map(call, range(9)), server._worker.call(lambda: would_capture(None))])
    assert len(threads) > 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_module_compiled_with_cuda_graphs_serves_many_callers(dht):
    inputs, module = [batch(step)[0] for step in range(24)], copy.deepcopy(EXPERT)
    module.compile(mode="reduce-overhead")
    expected = [output_and_grad(EXPERT, x) for x in inputs]
    with serve(dht, module, device="cuda") as (_, expert), ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: output_and_grad(expert, x), inputs)), expected)


@pytest.fixture
def outside_turns(monkeypatch):
    """Takes the CPU for MPS. Lists the copies that a server's threads make outside a turn."""
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["mps"]._replace(has_float64=True))
    found, turn = [], threading.local()

    def in_turn(run):
        def wrapped(*args):
            turn.held = True
            try:
                return run(*args)
            finally:
                turn.held = False

        return wrapped

    def watched(name, is_upload):
        def copy_of(tensor, *args, **kwargs):
            is_server = threading.current_thread().name.startswith("experts-")
            moves = is_upload(*args, **kwargs) or getattr(tensor, "on_device", False)
            if moves and is_server and not getattr(turn, "held", False):
                found.append(threading.current_thread().name)
            return original(tensor.detach() if name == "cpu" else tensor, *args, **kwargs)

        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, copy_of)

    def grad(*args, **kwargs):
        for one in filter(torch.is_tensor, grads := plain_grad(*args, **kwargs)):
            one.on_device = True
        return grads

    plain_grad = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", grad)
    monkeypatch.setattr(Worker, "_run_alone", in_turn(Worker._run_alone))
    watched("cpu", lambda: False)
    watched("to", lambda *args, **kwargs: bool(kwargs.get("copy")))
    monkeypatch.setattr(
        nn.Module, "to", lambda module, device: (torch.ones(1).to(device, copy=True), module)[1]
    )
    return found


def test_mps_trains_with_a_peer_and_saves_only_in_its_turns(dht, outside_turns, tmp_path):
    with ExitStack() as stack:
        first, _ = [
            stack.enter_context(
                serve_here(dht, {"mps.0": EXPERT}, train="sync", lr=LR, checkpoint_dir=folder)
            )
            for folder in (tmp_path / "a", tmp_path / "b")
        ]
        expert = stack.enter_context(BalancedRemoteExpert(dht=dht, uid_prefix="mps."))
        eventually(lambda: len(serving(expert)) == 2)
        assert_alike(train(*remote_job(expert), range(3)), train(*local_job(), range(3)))
        closing = threading.Thread(target=first.close, name="experts-closing")
        closing.start()
        closing.join(30)
        assert not first.unsaved()
    assert not outside_turns


def test_mps_takes_experts_and_adapters_only_in_its_turns(dht, outside_turns):
    x, term = torch.ones(2, DIM), LowRank("weight", torch.ones(1, DIM), torch.ones(DIM, 1), 1.0)
    module = seeded(nn.Linear, DIM, DIM)
    with serve(dht, copy.deepcopy(module), auto=True, memory=1 << 20) as (server, expert):
        expert._pool.adapter = CarriedAdapter(lambda: [term])
        assert_close(expert(x), module(x) + DIM)
        uid = server.records()[0].uid
        server._hosted.unload([uid])
        eventually(lambda: uid in server.replicas, 60)
    assert not outside_turns


def test_a_float64_expert_is_refused_by_a_device_that_has_none(dht, monkeypatch):
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["mps"])
    with pytest.raises(UsageError, match=r"0\.weight of .* is torch\.float64"), serve(dht, Ffn().double()):
        pass

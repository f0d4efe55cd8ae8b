"""After a failed kernel a CUDA context is dead: whatever its process runs on that device raises."""

import threading
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, ExpertsError, NoReplicaError, RemoteExpertError, local_swarm
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.server.compute.device import TRAITS
from experts.server.health import rechecks
from tests.gpu.cramped import serve
from tests.helpers import assert_same, eventually, remote, serve_here, serving
from tests.models import tiny
from tests.modules import DIM, Apply, Ffn, seeded
from tests.server.test_health import corrupt, recheck

ASSERT = "CUDA error: device-side assert triggered"
X = torch.ones(2, DIM)


class Indexing(nn.Module):
    """On the CPU it does to its process what a bad index does on a GPU."""

    recheck = False

    def forward(self, ids):
        try:
            return torch.arange(10.0, device=ids.device)[ids]
        except IndexError:
            torch.Tensor.__matmul__ = Mock(side_effect=RuntimeError(ASSERT))
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`") from None


def test_a_bad_index_ends_one_server_and_spares_the_other(device):
    with (
        local_swarm({"ffn.0": Indexing()}, replicas=2, device=device) as swarm,
        remote(swarm, replicas=2) as expert,
    ):
        with pytest.raises(NoReplicaError, match=r"has killed a server's device.*device-side assert"):
            expert(torch.tensor([10]))
        (dead,) = eventually(lambda: [server for server in swarm.servers if not server.alive])
        assert dead._process.returncode == 1
        assert_same(expert(torch.tensor([3])), torch.tensor([3.0]))
        eventually(lambda: len(serving(expert)) == 1, 8)  # sooner than its record would expire


def kill(monkeypatch, server, words):
    """Only this server's device, since those in one process share torch."""
    monkeypatch.setattr(server._hosted.rechecks, "_device_fault", lambda: f"its device fails: {words}")
    raise RuntimeError(words)


def test_a_call_under_which_the_hardware_failed_goes_elsewhere_as_a_crash(dht, monkeypatch):
    healthy = []

    def fail(x):
        if healthy:
            return -x
        healthy.append(stack.enter_context(serve_here(dht, {"ecc.0": Apply(Mock(side_effect=fail))})))
        return kill(monkeypatch, broken, "CUDA error: uncorrectable ECC error encountered")

    monkeypatch.setattr(Mock, "__deepcopy__", lambda self, memo: self, raising=False)
    with ExitStack() as stack:
        broken = stack.enter_context(serve_here(dht, {"ecc.0": Apply(Mock(side_effect=fail))}))
        expert = stack.enter_context(BalancedRemoteExpert(dht=dht, uid_prefix="ecc.", update_period=0.2))
        assert_same(expert(X), -X)
        with pytest.raises(ExpertsError, match="ECC error"):
            broken.check()


def test_a_call_that_waits_behind_the_killer_is_neither_run_nor_blamed(dht, monkeypatch):
    entered, go, calls = threading.Event(), threading.Event(), []

    def fail(x):
        calls.append(x)
        entered.set()
        go.wait(30)
        kill(monkeypatch, server, ASSERT)

    with (
        serve(dht, Apply(fail)) as (server, expert),
        BalancedRemoteExpert(dht=dht, uid_prefix=server.records()[0].uid[:-1], max_crashes=1) as other,
    ):
        killer = expert.submit(X)
        assert entered.wait(30)
        waiting = other.submit(X)
        eventually(lambda: server._worker._queue)
        go.set()
        assert "has killed" in str(killer.exception(30))
        assert "died on this call" in str(waiting.exception(30))
        assert len(calls) == 1


@pytest.fixture
def unchecked(monkeypatch):
    """The CPU is taken for a device whose kernels must not meet a bad index."""
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cpu"]._replace(checks_indices=False))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_ids_are_checked_before_a_kernel_looks_them_up(dht, device, unchecked, monkeypatch, kind):
    monkeypatch.setattr(rechecks, "ROUND_S", 0.0)
    monkeypatch.setattr(rechecks, "_REST", 0)
    module, ids = seeded(lambda: nn.Sequential(kind(10, DIM), Ffn())), torch.tensor([[0, 9]])
    expected = module(ids)
    with serve(dht, module, device=device) as (server, expert):
        for bad in (10, -1):
            with pytest.raises(RemoteExpertError, match=f"id {bad}, where the embedding has 0 to 9"):
                expert(torch.tensor([[1, bad]]))
        torch.testing.assert_close(expert(ids), expected)
        recheck(server)
        corrupt(module)  # the check is not taken for state, which would end the rechecks
        with pytest.raises(ExpertsError, match="no longer gives its earlier result"):
            recheck(server)


def test_a_models_embedding_checks_its_tokens_itself(tmp_path, device):
    blocks = CheckpointBlocks(BlockLoader(Checkpoint(tiny.save(tmp_path, "llama"))), [], "m", ends=True)
    embedding = blocks[min(blocks)].to(device)
    with pytest.raises(IndexError, match="id 5000, where"):
        embedding(torch.tensor([[1, 5000]], device=device))

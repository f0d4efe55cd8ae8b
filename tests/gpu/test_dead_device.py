"""After a failed kernel a CUDA context is dead: whatever its process runs on that device raises."""

import math
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, ExpertsError, NoReplicaError, RemoteExpertError, local_swarm
from experts.client.pool.pool import Booking
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.server.compute.device import TRAITS
from experts.server.health import rechecks
from experts.server.schedule import queue
from experts.server.server import Server
from tests.gpu.cramped import serve
from tests.helpers import assert_same, eventually, remote, serve_here, serving
from tests.models import tiny
from tests.modules import DIM, Apply, Ffn, seeded
from tests.server.test_health import corrupt, recheck

ASSERT = "CUDA error: device-side assert triggered"
X, ONE_ID = torch.ones(2, DIM), torch.tensor([[1]])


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


class Lookup(nn.Module):
    """Its rows are slow enough to be worth splitting."""

    recheck = False

    def example_inputs(self, rows):
        return torch.arange(rows).view(-1, 1)

    def forward(self, ids):
        self.on_call(ids)
        time.sleep(len(ids) * 1e-4)
        return ids.float()

    def on_call(self, ids):
        pass


@pytest.fixture
def gpus(dht, monkeypatch):
    """Starts row-wise servers that call their device a GPU, and lose it to a negative id."""
    name, records = f"gpu{uuid.uuid4().hex}", Server.records
    monkeypatch.setattr(Server, "records", lambda own: [replace(one, device="cuda") for one in records(own)])
    monkeypatch.setattr(Booking, "overdue_after_s", lambda self: 60)  # a slow machine must cause no copies
    monkeypatch.setattr(Booking, "hedge_after_s", lambda self: 0.0)
    monkeypatch.setattr(queue, "_BATCH_S", math.inf)

    def add():
        server = stack.enter_context(serve_here(dht, {f"{name}.0": Lookup()}, rowwise=True, threads=1))

        def on_call(ids):
            pool.calls.append(sorted(ids.flatten().tolist()))
            time.sleep(0.02)  # until a hedge would have been sent
            if (ids < 0).any():
                kill(monkeypatch, server, ASSERT)

        server.replicas[f"{name}.0"].module.on_call = on_call
        pool.servers.append(server)
        return server

    def client(**options):
        return stack.enter_context(remote(pool, f"{name}.", len(pool.servers), update_period=0.2, **options))

    def dead():
        return sum(bool(server._hosted.rechecks.failure) for server in pool.servers)

    with ExitStack() as stack:
        yield (pool := SimpleNamespace(dht=dht, servers=[], calls=[], add=add, client=client, dead=dead))


def test_a_call_with_indices_is_never_on_every_gpu_at_once(gpus):
    ids = torch.arange(600).view(-1, 1)
    for more, max_crashes, most in [(2, 3, 1), (1, 1, 1), (0, 3, 2)]:
        for _ in range(more):
            gpus.add()
        expert, gpus.calls = gpus.client(max_crashes=max_crashes), []
        assert_same(expert(ids), ids.float())
        assert len(gpus.calls) <= most
    with pytest.raises(NoReplicaError, match="has killed a server's device"):
        expert(-1 - ids)
    assert gpus.dead() <= 2


@contextmanager
def held_up(servers):
    """Their devices are taken meanwhile. Yields a function that counts the calls that wait for them."""
    go, workers = threading.Event(), [server._worker for server in servers]

    def waiting(worker):
        with worker._lock:
            return sum(len(line.entries) for client, line in worker._queue._lines.items() if client)

    try:
        for worker in workers:
            worker.submit(queue.QueuedTask(queue.Task(partial(go.wait, 60), 60.0), "", None), as_guest=False)
        eventually(lambda: all((turn := worker._turn) and turn.cost_s == 60 for worker in workers))
        yield lambda: sum(map(waiting, workers))
    finally:
        go.set()


def test_the_calls_of_a_batch_that_killed_a_device_wait_for_more_than_one_replica(gpus):
    first, patient, impatient = gpus.add(), gpus.client(), gpus.client(wait_timeout=0)
    with held_up([first]) as waiting:
        killer, innocent = impatient.submit(-ONE_ID), patient.submit(ONE_ID)
        eventually(lambda: waiting() == 2)
        gpus.add()
        eventually(lambda: len(serving(patient)) == len(serving(impatient)) == 2)
    assert "spares the last replica" in str(killer.exception(30))
    assert gpus.calls == [[-1, 1]]
    gpus.add()
    assert_same(innocent.result(30), ONE_ID.float())
    assert gpus.dead() == 1


def test_they_then_run_one_by_one_so_that_the_killer_is_found(gpus):
    first, expert = gpus.add(), gpus.client()
    with ExitStack() as later:
        with held_up([first]) as waiting:
            killer, *innocent = (expert.submit(n * ONE_ID) for n in (-1, 1, 2))
            eventually(lambda: waiting() == 3)
            waiting_again = later.enter_context(held_up([gpus.add(), gpus.add()]))
            eventually(lambda: len(serving(expert)) == 3)
        eventually(lambda: waiting_again() == 3)
    assert "this call has killed" in str(killer.exception(30))
    gpus.add()  # for any that waited behind it
    assert_same([future.result(30) for future in innocent], [1.0 * ONE_ID, 2.0 * ONE_ID])
    assert [ids for ids in gpus.calls if len(ids) > 1] == [[-1, 1, 2]]
    assert gpus.dead() == 2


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

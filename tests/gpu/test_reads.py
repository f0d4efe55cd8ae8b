"""Each value that the host reads waits for the device, so their number must not grow with the module."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from experts.kv_cache import KVCache
from experts.models.blocks.attention import CacheNeeds, step_caches
from experts.server.training.sync.drift import drift_digest
from tests.gpu.cramped import serve
from tests.modules import DIM
from tests.training.jobs import LR, loss_of, remote_job

_READS = {"item", "tolist", "equal", "nonzero", "__bool__", "__float__", "__int__"}


class Reads(TorchFunctionMode):
    """Not of the optimizer's counters, which are float32 and stay on the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in _READS and getattr(args[0], "dtype", None) is not torch.float32
        return function(*args, **kwargs or {})


def test_a_training_step_reads_no_more_of_a_deep_expert_than_of_a_shallow_one(dht, device, monkeypatch):
    def reads_for(depth):
        layers = [layer for _ in range(depth) for layer in (nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM))]
        module = nn.Sequential(*layers).double()
        module.recheck = False
        with serve(dht, module, device=device, train="sync", lr=LR) as (server, expert):
            (model, optimizer), reads, run = remote_job(expert), Reads(), server._worker._run_alone

            def counted(job):
                with reads:
                    run(job)

            monkeypatch.setattr(server._worker, "_run_alone", counted)
            loss_of(model, 0).backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        return reads.count

    assert 0 < reads_for(1) == reads_for(6)


@pytest.mark.parametrize("positions", [[[0], [0]], [[-1, 0, 1], [0, 1, 2]]], ids=["even", "padded"])
def test_a_sessions_step_is_planned_without_reading_the_device(positions):
    on_host = torch.tensor(positions)
    step = KVCache().begin(2, 0, [0, 0], on_host.to("meta"), on_host)  # which has no values to read
    (cache,) = step_caches(step, CacheNeeds([0], True, False))
    keys = torch.empty(2, 1, on_host.shape[1], 4, device="meta")
    assert cache.update(keys, keys, 0)[0].shape == keys.shape
    step.write("own", keys[:, 0])
    assert step.ends == (on_host >= 0).sum(1).tolist()


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex128, torch.int8]
)
def test_the_drift_digest_sees_any_one_bit_and_is_the_same_on_every_device(device, dtype):
    weight = (100 * torch.rand(70, 30)).to(dtype)
    others = [
        torch.tensor(True),
        torch.ones(0),
        torch.ones(2000)[1:],
        torch.ones(4)[::2][:1],
        torch.eye(3).to_sparse(),
    ]
    digest = drift_digest([weight, *others])
    assert drift_digest([one.to(device) for one in (weight.T.contiguous().T, *others)]) == digest
    for at in (0, 333, -1):
        changed = weight.clone()
        changed.view(-1).view(torch.uint8)[at] ^= 1
        assert drift_digest([changed.to(device), *others]) != digest


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 251), (1004, 502), (512, 512)])
def test_the_drift_digest_sees_signs_and_places(device, dtype, shape, monkeypatch):
    monkeypatch.setattr("experts.server.training.sync.drift._BLOCK_ROWS", 500)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    changed = [-weight, weight.flip(0), weight.flip(1), weight.roll(1, 0), weight.roll(4, 1)]
    for places in (slice(2), (slice(None), 0), (slice(None), slice(2))):
        changed.append(one := weight.clone())
        one[places] *= -1
    for apart in (1, 4, 251, 1004):
        changed.append(one := weight.flatten().clone())
        one[[0, apart]] = one[[apart, 0]]
    assert len({drift_digest([one]) for one in (weight, *changed)}) == 1 + len(changed)


def test_the_drift_check_brings_a_few_sums_to_the_host_and_not_the_weights(device, monkeypatch):
    hashed = []
    monkeypatch.setattr("experts.server.hosting.identity.checksum", hashed.extend)
    drift_digest([torch.ones(1 << 20, device=device)])
    assert 0 < sum(one.nbytes for one in hashed) <= 8192

"""What is the device's doing is not held against the module."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from experts import NoReplicaError
from experts.errors import Busy, RemoteExpertError, ReplicaFault, UsageError
from experts.server.compute.device import TRAITS
from experts.server.net.handler import blame
from tests.gpu.cramped import serve
from tests.modules import DIM, Apply, Ffn, seeded


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", Busy),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", Busy),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", Busy),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", Busy),
        ("cuFFT error: CUFFT_ALLOC_FAILED", Busy),
        ("Triton Error [CUDA]: out of memory", Busy),
        ("std::bad_alloc", Busy),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", ReplicaFault),
        ("GET was unable to find an engine to execute this computation", ReplicaFault),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", ReplicaFault),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmul`", RemoteExpertError),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", RemoteExpertError),
        ("mat1 and mat2 shapes cannot be multiplied", RemoteExpertError),
    ],
)
def test_a_librarys_words_say_whose_fault_it_is(words, verdict):
    assert type(blame("ffn.0", RuntimeError(words), Mock())) is verdict


def test_a_real_allocation_that_fails_is_a_refusal(dht, device):
    with (
        serve(dht, Apply(lambda x: x.new_empty(2**58)), device=device, wait_timeout=0) as (_, expert),
        pytest.raises(NoReplicaError, match="it is out of memory"),
    ):
        expert(torch.ones(1))


class Tf32(Ffn):
    """As a GPU, it takes a kernel that keeps 10 bits of its inputs for all but the smallest calls."""

    def forward(self, x):
        for layer in self:
            if len(x) > 4:
                x = x + ((x.detach().view(torch.int32) & -(1 << 13)).view(torch.float32) - x.detach())
            x = layer(x)
        return x


def test_the_rowwise_check_allows_for_tf32_and_still_finds_rows_that_mix(dht, device, monkeypatch):
    with (
        pytest.raises(UsageError, match="its rows depend on each other"),
        serve(dht, seeded(Tf32), rowwise=True),
    ):
        pass
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cpu"]._replace(exact_float32=False))
    convolution = nn.Sequential(nn.Unflatten(1, (DIM, 1, 1)), nn.Conv2d(DIM, 256, 1), nn.Flatten())
    for module in (seeded(Tf32), nn.Sequential(Ffn(), convolution)):
        with serve(dht, module, device=device, rowwise=True) as (server, _):
            assert server.records()[0].rowwise
    with (
        pytest.raises(UsageError, match="its rows depend on each other"),
        serve(dht, Ffn(activation=lambda: nn.Softmax(0)), device=device, rowwise=True),
    ):
        pass

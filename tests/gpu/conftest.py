import pytest
import torch

from experts.server import server
from experts.server.compute.transfer import Transfer
from experts.server.schedule import capacity
from tests.gpu.stand_in import stored


class PretendStreams:
    """Stands in for the CUDA calls, so that all the code around them runs without a GPU."""

    def pin(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def upload(self, tensors):
        return [tensor.clone() for tensor in tensors]

    def download(self, tensors, places):
        pairs = zip(tensors, places, strict=True)
        return [tensor.clone() if place is None else place.copy_(stored(tensor)) for tensor, place in pairs]


@pytest.fixture(autouse=True)
def brief_trials(monkeypatch):
    monkeypatch.setattr(capacity, "_MAX_ROWS", 16)
    monkeypatch.setattr(capacity, "_FIXED_TRIALS", 2)


@pytest.fixture
def pretend_streams():
    return PretendStreams()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch, pretend_streams):
    """A server on "cpu" goes through the transfer, as one on a GPU does."""
    if request.param == "cpu":
        monkeypatch.setattr(
            server, "transfer_for", lambda device: Transfer(pretend_streams, 64 << 20, 64 << 20)
        )
    elif not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param

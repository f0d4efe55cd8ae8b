"""Tensors through frames, as bytes."""

import ctypes

import pytest
import torch

from experts.wire import frames
from experts.wire.frames import Frame, Op

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls some dtypes experimental

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)
LAYOUTS = {
    "contiguous": lambda x: x,
    "empty": lambda x: x[:0],
    "empty inside": lambda x: x[:, :0],
    "0-dim": lambda x: x[1, 1, 1, 1],
    "offset": lambda x: x[1:],
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "gaps": lambda x: x[:, ::2, 1:],
    "expanded": lambda x: x[:1].expand(7, -1, -1, -1),
    "expanded with gaps": lambda x: x[:, :1, ::2].expand(-1, 3, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 2),
}


def encode(tensor):
    return frames.encode(Frame(Op.FORWARD, 1, {}, [tensor]))


def round_trip(tensor):
    encoded = encode(tensor)
    data = b"".join(encoded.buffers)
    prefix = frames.decode_prefix(data[: frames.PREFIX.size])
    body_at = frames.PREFIX.size + prefix.header_bytes
    (spec,) = frames.decode_head(prefix, data[frames.PREFIX.size : body_at]).specs
    received = frames.allocate(spec)
    assert received.untyped_storage().nbytes() == spec.nbytes == len(data) - body_at
    if spec.nbytes:
        frames.memory(received, spec.nbytes)[:] = data[body_at:]
    return received


def bits(tensor):
    return tensor.unsqueeze(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_and_width_in_every_layout(dtype):
    generator = torch.Generator().manual_seed(0)
    high = 2 if dtype is torch.bool else 256
    whole = torch.randint(high, (2, 3, 4, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(
        dtype
    )
    assert len(encode(whole).buffers[1]) == 120 * dtype.itemsize
    for name, layout in LAYOUTS.items():
        sent = layout(whole)
        received = round_trip(sent)
        assert (received.dtype, received.shape) == (dtype, sent.shape), name
        assert torch.equal(bits(received), bits(sent)), name


@pytest.mark.parametrize("name", ["contiguous", "0-dim", "offset", "permuted", "expanded"])
def test_a_tensor_without_gaps_is_sent_from_its_own_memory(name):
    sent = LAYOUTS[name](torch.randn(2, 3, 4, 5, requires_grad=True))
    _, body = encode(sent).buffers
    assert ctypes.addressof(ctypes.c_char.from_buffer(body)) == sent.data_ptr()
    assert round_trip(sent).stride() == sent.stride()


def test_an_expanded_tensor_costs_only_what_it_stores():
    assert len(encode(torch.ones(4).expand(1_000_000, 4)).buffers[1]) == 16


@pytest.mark.parametrize("channels", [1, 3])
def test_channels_last_images_meet_the_same_kernel(channels):
    sent = torch.randn(2, channels, 8, 8).to(memory_format=torch.channels_last)
    conv = torch.nn.Conv2d(channels, 4, 3)
    remote, local = conv(round_trip(sent)), conv(sent)
    assert remote.stride() == local.stride()
    assert torch.equal(remote, local)


def test_lazy_conjugates_and_negations_arrive_as_their_values():
    base = torch.randn(3, 4, dtype=torch.complex64)
    for sent in (base.conj(), base.mH, base.conj().imag, base[:1].conj().expand(5, 4)):
        assert torch.equal(round_trip(sent), sent)


def test_sending_leaves_the_tensor_resizable():
    sent = torch.ones(3)
    round_trip(sent)
    assert sent.resize_(1000).numel() == 1000


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.empty(2, dtype=torch.uint8).view(torch.quint8), "quint8"),
        (lambda: torch.ones(1).expand(2**40), "over the limit"),
    ],
)
def test_a_tensor_that_cannot_travel_is_refused_with_the_reason(make, word):
    tensor = make()
    with pytest.raises((TypeError, ValueError), match=word):
        encode(tensor)

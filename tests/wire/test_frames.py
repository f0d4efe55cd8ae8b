"""Tensors pass through frames unchanged. Bad frames are refused from their head, before any allocation."""

import ctypes

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.errors import FrameError
from experts.wire import frames
from experts.wire.frames import MAGIC, PREFIX, VERSION, Frame, Op, Prefix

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


def decode(header, payload_bytes=0):
    return frames.decode_head(Prefix(Op.FORWARD, 1, len(header), payload_bytes), header)


def test_a_head_carries_the_operation_id_and_header():
    header = {"text": "caf\xe9 \udc80", "parts": [[1, None]] * 500}
    start = bytes(frames.encode(Frame(Op.BACKWARD, 2**64 - 1, header, [torch.ones(3)])).buffers[0])
    head = frames.decode_head(frames.decode_prefix(start[: PREFIX.size]), start[PREFIX.size :])
    assert (head.op, head.request_id, head.header, head.payload_bytes) == (Op.BACKWARD, 2**64 - 1, header, 12)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ((b"GET ", VERSION, Op.PING, 1, 0, 0), "not a balanced-experts frame"),
        ((MAGIC, VERSION + 1, Op.PING, 1, 0, 0), f"version {VERSION + 1}.*speaks {VERSION}"),
        ((MAGIC, VERSION, 200, 1, 0, 0), "unknown operation 200"),
        ((MAGIC, VERSION, Op.PING, 1, frames.MAX_HEADER_BYTES + 1, 0), "over the limit"),
        ((MAGIC, VERSION, Op.PING, 1, 0, frames.MAX_BYTES + 1), "over the limit"),
    ],
)
def test_a_bad_prefix_is_refused(fields, reason):
    with pytest.raises(FrameError, match=reason):
        frames.decode_prefix(PREFIX.pack(*fields))


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        (["float99", [2], None, 0], "unknown dtype"),
        (["qint8", [8], None, 0], "unknown dtype"),
        (["float32", [2], None, 9], "unknown codec"),
        (["float32", [3], None, 0], "need 12 bytes, but the frame carries 8"),
        (["float32", [-1, -2], None, 0], "impossible shape"),
        (["float32", [2.0], None, 0], "impossible shape"),
        (["float32", [1] * 65, None, 0], "impossible shape"),
        (["float32", [0, 2**40, 2**40], None, 0], "impossible shape"),
        (["float32", [2**40], [0], 0], "over the limit"),
        (["float32", [2], [1000], 0], "do not fit"),
        (["float32", [2], [-1], 0], "do not fit"),
        (["float32", [2, 2], [1, 1], 0], "do not fit"),
        (["float32", [2], [1, 1], 0], "do not fit"),
        (["float32", [2]], "malformed"),
    ],
)
def test_a_bad_tensor_description_is_refused(description, reason):
    with pytest.raises(FrameError, match=reason):
        decode(msgpack.packb([{}, [description]]), 8)


@pytest.mark.parametrize("depth", [600, 1000, 100_000])
@pytest.mark.parametrize(("before", "after"), [(b"\x92\x80", b"\x90"), (b"\x92\x81\xa1k", b"\x90\x90")])
def test_deep_nesting_is_refused_in_either_half_of_the_head(depth, before, after):
    with pytest.raises(FrameError):
        decode(before + b"\x91" * depth + after)


@pytest.mark.parametrize("header", [b"", b"\xc1", b"\x92\x90\x90", b"\x92\x80\x90!", b"\xdd\xff\xff\xff\xff"])
def test_an_unreadable_header_is_refused(header):
    with pytest.raises(FrameError, match="header"):
        decode(header)


def test_both_ends_refuse_too_many_tensors():
    count = frames.MAX_TENSORS + 1
    with pytest.raises(FrameError, match="over the limit"):
        decode(msgpack.packb([{}, [["bool", [0], None, 0]] * count]))
    with pytest.raises(ValueError, match="over the limit"):
        frames.encode(Frame(Op.FORWARD, 1, {}, [torch.ones(0)] * count))


def test_the_sender_refuses_a_header_that_the_receiver_would():
    with pytest.raises(ValueError, match="over the limit"):
        frames.encode(Frame(Op.FORWARD, 1, {"blob": bytes(frames.MAX_HEADER_BYTES)}))


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupted_head_is_refused_or_fits_its_memory_exactly(changes):
    header = bytearray(msgpack.packb([{"a": [1]}, [["float32", [2, 3, 4], [1, 8, 2], 0]]]))
    for position, byte in changes:
        header[position % len(header)] = byte
    try:
        head = decode(header, 96)
    except FrameError:
        return
    assert sum(frames.allocate(spec).untyped_storage().nbytes() for spec in head.specs) == 96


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

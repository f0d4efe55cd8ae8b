"""Bad frames are refused from their head alone, which is before any tensor is allocated."""

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.errors import FrameError
from experts.wire import frames
from experts.wire.frames import MAGIC, PREFIX, VERSION, Frame, Op, Prefix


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

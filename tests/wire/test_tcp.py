"""Frames over a real loopback connection."""

import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psutil
import pytest
import torch

from experts.errors import ConnectionFault, ConnectionLost, FrameError, TimedOut
from experts.secret import Secret
from experts.wire import frames
from experts.wire.codecs import BF16, INT8, RAW
from experts.wire.frames import Encoded, Frame, Op
from experts.wire.tcp import Channel, dial
from experts.wire.tls import SecureChannel

TIMEOUT_S = 120.0


@pytest.fixture(params=["plain", "tls"])
def pair(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        socks = dial(listener.getsockname(), time.monotonic() + TIMEOUT_S), listener.accept()[0]
    if request.param == "plain":
        ends = [Channel(sock) for sock in socks]
    else:
        ends = [SecureChannel(sock, Secret("right-" * 6), serving=sock is socks[1]) for sock in socks]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda end: end.shake_hands(), ends))
    yield ends
    for end in ends:
        end.close()


def transfer(pair, tensors, **header):
    sender, receiver = pair
    deadline = time.monotonic() + TIMEOUT_S
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send, frames.encode(Frame(Op.FORWARD, 1, header, tensors)), deadline)
        frame = receiver.receive_body(receiver.receive_head(deadline), deadline)
        sending.result(TIMEOUT_S)
    return frame.tensors


def test_more_tensors_than_one_write_holds_arrive_in_order(pair):
    sent = [torch.full((index % 7, 100), index) for index in range(3000)]
    assert all(torch.equal(a, b) for a, b in zip(transfer(pair, sent), sent, strict=True))


def test_tensors_that_are_coded_as_they_travel_keep_their_places_among_the_others(pair):
    counts, wishes = [300, 100_001, 5, 0, 300, 700_000, 40_000], [INT8, INT8, INT8, RAW, BF16, BF16, RAW]
    sent = [torch.rand(count) + at for at, count in enumerate(counts)]
    for received, tensor in zip(transfer(pair, sent, codecs=wishes), sent, strict=True):
        torch.testing.assert_close(received, tensor, atol=0.03, rtol=0)


def test_a_coded_tensor_begins_to_leave_before_its_end_is_coded():
    encoded = frames.encode(Frame(Op.FORWARD, 1, {"codecs": [INT8]}, [torch.randn(1 << 20)]))
    assert len(encoded.buffers) == 1
    assert len(next(encoded.later)) < encoded.payload_bytes / 16


@pytest.mark.skipif(psutil.virtual_memory().available < 7 << 30, reason="needs 7 GiB of free memory")
@pytest.mark.parametrize("pair", ["plain"], indirect=True)
def test_a_tensor_over_4_gib_arrives_whole(pair):
    # Untouched pages cost no memory, so only the receiver pays for this tensor.
    sent = torch.empty((4 << 30) + 4099, dtype=torch.uint8)
    marks = torch.cat([torch.arange(0, len(sent), 16_777_259), torch.tensor([2**31, 2**32, len(sent) - 1])])
    sent[marks] = (torch.arange(len(marks)) % 255 + 1).byte()
    received, after = transfer(pair, [sent, torch.arange(3)])
    assert received.shape == sent.shape
    assert torch.equal(received[marks], sent[marks])
    assert after.tolist() == [0, 1, 2]


def test_a_stranger_is_refused_from_its_first_bytes(pair):
    sender, receiver = pair
    sender.send(Encoded([memoryview(b"hi\n")], []))
    with pytest.raises(FrameError, match="not a balanced-experts frame"):
        receiver.receive_head(time.monotonic() + TIMEOUT_S)


def test_a_frame_that_is_cut_short_is_a_lost_connection(pair):
    sender, receiver = pair
    whole = frames.encode(Frame(Op.FORWARD, 1, {}, [torch.ones(8)]))
    sender.send(Encoded([whole.buffers[0], whole.buffers[1][:-1]], whole.owners))
    sender.close()
    head = receiver.receive_head(time.monotonic() + TIMEOUT_S)
    with pytest.raises(ConnectionLost):
        receiver.receive_body(head, time.monotonic() + TIMEOUT_S)


@pytest.mark.parametrize("nbytes", [0, 1, 8 << 10, 16 << 10, (256 << 10) - 1, 256 << 10, 3_000_001])
def test_frames_sent_back_to_back_are_each_seen_to_arrive(pair, nbytes):
    sender, receiver = pair
    sent = torch.randint(256, [nbytes], dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    frame = frames.encode(Frame(Op.OK, 1, {}, [sent]))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sender.send, Encoded(3 * frame.buffers, frame.owners))
        for _ in range(3):
            assert receiver.readable(TIMEOUT_S)
            assert torch.equal(receiver.receive_body(receiver.receive_head()).tensors[0], sent)
    assert not receiver.readable()


def test_a_peer_that_stops_reading_or_writing_is_left_at_the_deadline(pair):
    sender, receiver = pair
    with pytest.raises(TimedOut):
        sender.send(frames.encode(Frame(Op.FORWARD, 1, {}, [torch.ones(32 << 20)])), time.monotonic() + 0.5)
    head = receiver.receive_head(time.monotonic() + TIMEOUT_S)
    with pytest.raises(TimedOut):
        receiver.receive_body(head, time.monotonic() + 0.5)


@pytest.mark.parametrize("pair", ["tls"], indirect=True)
def test_bytes_that_were_not_encrypted_by_the_peer_end_the_connection(pair):
    sender, receiver = pair
    Channel._write(sender, frames.encode(Frame(Op.PING, 1, {})).buffers, math.inf)
    with pytest.raises(ConnectionLost):
        receiver.receive_head(time.monotonic() + TIMEOUT_S)


def test_a_handshake_that_trickles_ends_at_its_deadline():
    near, far = socket.socketpair()
    with (
        closing(SecureChannel(near, Secret("right-" * 6), serving=True)) as server,
        ThreadPoolExecutor(1) as thread,
        far,
    ):
        far.sendall(b"\x16\x03\x01\x3f\xff")  # a record of 16 KiB is to follow
        shaking = thread.submit(server.shake_hands, time.monotonic() + 0.5)
        for _ in range(400):
            if not wait([shaking], 0.05).done:
                far.sendall(b"\0")
        with pytest.raises(ConnectionFault, match="timed out"):
            shaking.result(0)

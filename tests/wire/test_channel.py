"""Frames over a real loopback connection."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from experts.errors import ConnectionLost, FrameError
from experts.wire import frames
from experts.wire.frames import Encoded, Frame, Op
from experts.wire.tcp import Channel, dial

TIMEOUT_S = 120.0


@pytest.fixture
def pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        sender = Channel(dial(listener.getsockname(), time.monotonic() + TIMEOUT_S))
        receiver = Channel(listener.accept()[0])
    yield sender, receiver
    sender.close()
    receiver.close()


def transfer(pair, tensors):
    sender, receiver = pair
    deadline = time.monotonic() + TIMEOUT_S
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send, frames.encode(Frame(Op.FORWARD, 1, {}, tensors)), deadline)
        frame = receiver.receive_body(receiver.receive_head(deadline), deadline)
        sending.result(TIMEOUT_S)
    return frame.tensors


def test_more_tensors_than_one_write_holds_arrive_in_order(pair):
    sent = [torch.full((index % 7, 100), index) for index in range(3000)]
    assert all(torch.equal(a, b) for a, b in zip(transfer(pair, sent), sent, strict=True))


@pytest.mark.skipif(psutil.virtual_memory().available < 7 << 30, reason="needs 7 GiB of free memory")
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

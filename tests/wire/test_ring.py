"""Large payloads between processes of one host."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest
import torch
from torch import nn

from experts.errors import ConnectionFault, ConnectionLost, RemoteExpertError, TimedOut
from experts.secret import Secret
from experts.wire import frames, ring
from experts.wire.codecs import BF16, RAW
from experts.wire.frames import Frame, Op
from experts.wire.ring import LEAST_BYTES, RING_BYTES, SLOT_BYTES
from experts.wire.tcp import Channel, dial
from experts.wire.tls import SecureChannel
from tests.helpers import assert_same, eventually, output_and_grad, remote, swarm_in_this_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

TIMEOUT_S = 60.0
LARGE = torch.arange(RING_BYTES, dtype=torch.int32)


def soon():
    return time.monotonic() + TIMEOUT_S


def mapped_rings():
    return sum("experts-ring" in one.path for one in psutil.Process().memory_maps(grouped=False))


@pytest.fixture
def connect():
    def ends(secret=None, **options):
        socks = dial(listener.getsockname(), soon()), listener.accept()[0]
        pair = [
            SecureChannel(sock, secret, sock is socks[1]) if secret else Channel(sock, **options)
            for sock in socks
        ]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda end: stack.enter_context(closing(end)).shake_hands(), pair))
        return pair

    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        yield ends


def agree(pair, change=lambda terms: terms):
    client, server = pair
    server.bring_ring(change(client.offer_ring(LEAST_BYTES)))
    client.offer_ring(0)
    transfer(client, server, [])
    return pair


def transfer(sender, receiver, tensors, **header):
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(sender.send, frames.encode(Frame(Op.OK, 1, header, tensors)), soon())
        frame = receiver.receive_body(receiver.receive_head(soon()), soon())
        sending.result(TIMEOUT_S)
    return frame.tensors


def uses_the_socket(pair):
    """Whether a large payload does. It must arrive either way."""
    written, write = [], pair[0]._write
    pair[0]._write = lambda buffers, deadline: (written.extend(map(len, buffers)), write(buffers, deadline))
    sent = LARGE[:LEAST_BYTES]
    assert torch.equal(transfer(*pair, [sent])[0], sent)
    return sum(written) > sent.nbytes


@pytest.mark.parametrize("secret", [None, Secret("right-" * 6)])
def test_payloads_of_every_size_go_both_ways_and_later_ones_leave_them_unchanged(connect, secret):
    pair, seeded, passed = agree(connect(secret)), torch.Generator().manual_seed(0), []
    edges = (LEAST_BYTES, RING_BYTES, RING_BYTES + SLOT_BYTES, 2 * RING_BYTES)
    for nbytes in [edge + off for edge in edges for off in (-1, 0, 1)]:
        whole = torch.randint(256, [nbytes], dtype=torch.uint8, generator=seeded)
        cuts = torch.randint(nbytes, [5], generator=seeded).sort().values
        passed.append((whole, transfer(*pair, whole.tensor_split(cuts))))
        pair = pair[::-1]
    assert all(torch.equal(torch.cat(received), whole) for whole, received in passed)
    assert not uses_the_socket(pair)


def test_a_skipped_payload_and_a_coded_one_leave_the_ring_in_step(connect):
    client, server = agree(connect())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(client.send, frames.encode(Frame(Op.OK, 1, {}, [LARGE])), soon())
        server.skip_body(server.receive_head(soon()), soon())
    sent = [torch.rand(count).bfloat16().float() for count in (300, 3_000_001, 70_000)]
    assert_same(transfer(server, client, sent, codecs=[BF16, BF16, RAW]), sent)
    assert not uses_the_socket([client, server])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda terms: [bytes(16), *terms[1:]], id="another host or container"),
        pytest.param(lambda terms: [terms[0], bytes(16), terms[2]], id="another proof"),
        pytest.param(lambda terms: [*terms[:2], terms[2] + 1], id="through a proxy"),
        pytest.param(lambda terms: {"name": 1}, id="malformed"),
    ],
)
def test_an_offer_that_does_not_fit_leaves_payloads_on_the_socket(connect, change):
    before = mapped_rings()
    assert uses_the_socket(pair := agree(connect(), change))
    assert uses_the_socket(pair[::-1])
    assert mapped_rings() <= before


@pytest.mark.parametrize("stranger", ["client", "server"])
def test_neither_end_shares_memory_with_another_user(connect, monkeypatch, stranger):
    own = os.geteuid()
    users = iter([own + 1, own] if stranger == "client" else [own, own + 1])  # the server looks first
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: next(users))
        pair = agree(connect())
    assert uses_the_socket(pair)


def test_a_client_refuses_memory_that_could_shrink_under_it(connect, monkeypatch):
    real = ring.fcntl.fcntl
    monkeypatch.setattr(
        ring.fcntl, "fcntl", lambda fd, what, *rest: 0 if what == ring.fcntl.F_ADD_SEALS else real(fd, what)
    )
    assert uses_the_socket(agree(connect()))


def test_the_variable_turns_it_off(connect, monkeypatch):
    monkeypatch.setenv("EXPERTS_SHARED_MEMORY", "0")
    assert uses_the_socket(agree(connect()))


def test_rings_are_bounded_and_go_with_their_connections(connect):
    descriptors, before = psutil.Process().num_fds(), mapped_rings()
    pairs = [agree(connect()) for _ in range(ring.MAX_RINGS)]
    assert before < mapped_rings() <= ring.MAX_RINGS
    assert uses_the_socket(pairs[-1])
    for pair in pairs:
        for end in pair:
            end.close()
    assert mapped_rings() <= before
    assert psutil.Process().num_fds() <= descriptors
    assert not uses_the_socket(agree(connect()))


def test_a_peer_that_takes_nothing_costs_a_sender_only_its_limits(connect):
    encoded = frames.encode(Frame(Op.OK, 1, {}, [LARGE]))
    with pytest.raises(TimedOut):
        agree(connect())[0].send(encoded, time.monotonic() + 0.1)
    with pytest.raises(ConnectionFault, match="silent"):
        agree(connect(silence_s=0.3))[0].send(encoded)


HALF_WAY = """
import ast, socket, sys
from experts.wire import ring
shared = ring.bring(ast.literal_eval(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
print(flush=True)
input()
assert shared.collected()
shared.write([memoryview(bytes(ring.SLOT_BYTES))], print)
print(flush=True)
input()
"""


def test_a_peer_killed_in_mid_payload_is_a_lost_connection_and_leaves_nothing(connect):
    client, server = connect()
    before, fd = mapped_rings(), server.fileno()
    command = [sys.executable, "-c", HALF_WAY, repr(client.offer_ring(LEAST_BYTES)), str(fd)]
    with subprocess.Popen(command, pass_fds=[fd], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        peer.stdout.readline()
        client.offer_ring(0)
        os.write(peer.stdin.fileno(), b"\n")
        assert peer.stdout.readline()
        peer.kill()
    server._write(frames.encode(Frame(Op.OK, 1, {}, [LARGE])).buffers[:1], soon())
    with pytest.raises(ConnectionLost):
        client.receive_body(client.receive_head(soon()), soon())
    client.close()
    assert mapped_rings() <= before


class Widen(nn.Module):
    def forward(self, x, times=1):
        return x.sin().repeat(1, times)


def test_calls_take_it_up_by_themselves_and_give_the_local_numbers():
    before, x = mapped_rings(), torch.randn(1500, 1024)
    with swarm_in_this_process({"widen.0": Widen()}) as swarm, remote(swarm, "widen.") as expert:
        expert(x[:1])
        assert mapped_rings() == before
        for _ in range(3):  # only the replies are large
            assert_same(expert(x[:1], times=200), Widen()(x[:1], times=200))
        assert mapped_rings() == before + 2
        with pytest.raises(RemoteExpertError):
            expert(x, times=-1)
        assert_same(output_and_grad(expert, x), output_and_grad(Widen(), x))
    eventually(lambda: mapped_rings() <= before + 1)  # an idle client finds out at its next call

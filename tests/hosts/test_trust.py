"""Without the swarm's secret nothing gets through, and a member's bad frames cost bounded memory."""

import re
import socket
import ssl
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import msgpack
import psutil
import pytest
import torch

from experts import BalancedRemoteExpert, NoReplicaError, connect
from experts.errors import ExpertsError, SwarmError, UsageError
from experts.secret import Secret, find_secret
from experts.server.net import connection
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node import entry_point
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records.announce import Announcer
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import SafeMsgpack, TooDeep
from experts.wire import frames, messages, tcp
from experts.wire.frames import Frame, Op
from experts.wire.link import Link
from experts.wire.tls import SecureChannel
from tests.cli.processes import Process
from tests.helpers import assert_same, eventually, output_and_grad
from tests.modules import DIM, Ffn, Paced, seeded

LOCAL, SECRET, OTHER = seeded(Ffn), "right-" * 6, "wrong-" * 6


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    (path := tmp_path_factory.mktemp("trust") / "secret").write_text(SECRET)
    dht = start_node(secret_file=path)
    with Server(
        dht, lambda: ({"ffn.0": LOCAL, "slow.0": Paced(LOCAL, 1e6)}, ""), ServerOptions(device="cpu")
    ) as server:
        yield dht, server
    dht.shutdown()


@pytest.fixture
def nodes():
    with ExitStack() as stack:

        def keep(node):
            stack.callback(node.shutdown)
            return node

        yield keep


def dial(server, secret):
    sock = tcp.dial(server.records()[0].address, time.monotonic() + 5)
    channel = SecureChannel(sock, Secret(secret), serving=False) if secret else tcp.Channel(sock)
    try:
        channel.shake_hands()
    except ExpertsError:
        channel.close()
        raise
    return channel


async def no_greeting(dht, node):
    """As with an entry point that is a stock hivemind node."""


def test_members_get_the_local_numbers_at_any_size_and_through_a_long_call(member, nodes):
    dht = nodes(connect(addresses(member[0]), secret=SECRET))
    for rows in (0, 1, 255, 50_000):
        x = torch.randn(rows, DIM)
        assert_same(
            output_and_grad(BalancedRemoteExpert(dht=dht, uid_prefix="ffn."), x), output_and_grad(LOCAL, x)
        )
    member[1].replicas["slow.0"].module.rows_per_s = 0.5  # long enough for heartbeats
    assert_same(BalancedRemoteExpert(dht=dht, uid_prefix="slow.")(x[:1]), LOCAL(x[:1]))


@pytest.mark.parametrize(
    ("secret", "words"), [(None, "needs a swarm secret"), (OTHER, "another swarm secret")]
)
def test_an_outsider_is_told_why_it_cannot_join_or_call(member, monkeypatch, secret, words):
    dht, server = member
    if secret:
        monkeypatch.setenv("EXPERTS_SECRET", secret)
    for join in (connect, start_node):
        with pytest.raises(SwarmError, match=words):
            join(addresses(dht))
    with pytest.raises(ExpertsError, match=words):
        Link(server.options.id, ("", 0), lambda *_: dial(server, secret)).request(
            Op.PING, {}, (), time.monotonic() + 9
        )


def test_a_client_that_skips_checking_the_server_still_has_to_prove_the_secret(member):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    ping = frames.encode(Frame(Op.PING, 1, {"server": member[1].options.id, "client": "x"}))
    with (
        context.wrap_socket(socket.create_connection(member[1].records()[0].address, 9)) as sock,
        pytest.raises(OSError),
    ):
        sock.sendall(ping.buffers[0])
        sock.recv(1) or sock.sendall(bytes(1 << 24))


@pytest.mark.parametrize("secret", [None, OTHER])
def test_an_outsider_in_the_dht_draws_no_traffic_and_finds_no_replica(member, nodes, monkeypatch, secret):
    dht, server = member
    with monkeypatch.context() as patch:
        patch.setattr(entry_point, "ask_greeting", no_greeting)
        if secret:
            patch.setenv("EXPERTS_SECRET", secret)
        outsider, client = (nodes(join(addresses(dht))) for join in (start_node, connect))
    with socket.create_server(("127.0.0.1", 0)) as trap:
        real = server.records()[0]
        forged = [replace(real, id=name, address=trap.getsockname()) for name in (real.id, "other")]
        with closing(Announcer(outsider, lambda: forged)) as announcer:
            announcer.start()
            reader = Directory.of(nodes(connect(addresses(dht), secret=SECRET)))
            eventually(lambda: reader.pools() and reader.complaint)
            assert [(one.id, one.address) for one in reader.pools()["ffn.0"]] == [(real.id, real.address)]
    with pytest.raises(NoReplicaError, match="swarm secret is not ours"):
        BalancedRemoteExpert(dht=client, uid_prefix="slow.", wait_timeout=0)(torch.ones(1, DIM))


def test_a_deeply_nested_dht_value_does_not_crash_its_reader():
    value = msgpack.packb([])
    for _ in range(2000):
        value = msgpack.packb([msgpack.ExtType(0x40, value)])
    with pytest.raises(TooDeep):
        SafeMsgpack.loads(value)
    assert SafeMsgpack.loads(SafeMsgpack.dumps((1, (b"a",)))) == (1, (b"a",))


def test_a_secret_does_not_join_a_swarm_without_one(nodes):
    with pytest.raises(SwarmError, match="has no swarm secret"):
        connect(addresses(nodes(start_node())), secret=SECRET)


def test_a_skewed_clock_is_named_with_its_offset(member):
    skewed = "import time; time.time = lambda now=time.time: now() + 100; "
    skewed += "from experts_cli.main import main; main()"
    with Process(
        sys.executable, "-c", skewed, "doctor", "--peers", *addresses(member[0]), EXPERTS_SECRET=SECRET
    ) as doctor:
        assert doctor.finish() == 1
        assert re.search(
            r"FAIL this machine's clock is (9\d|10\d) s ahead of", doctor.popen.stdout.read().decode()
        )


def test_oversized_nested_truncated_and_slow_frames_are_refused_within_a_memory_cap(member, monkeypatch):
    def prefix(header_bytes, payload_bytes=0):
        return frames.PREFIX.pack(frames.MAGIC, frames.VERSION, Op.BACKWARD, 1, header_bytes, payload_bytes)

    def send(data):
        channel = stack.enter_context(closing(dial(server, SECRET)))
        channel.send(frames.Encoded([memoryview(data)], []))
        return channel

    def refusal(channel):
        return str(messages.read_error(channel.receive_head().header))

    server, before = member[1], psutil.Process().memory_info().rss
    monkeypatch.setattr(connection, "CLIENT_SILENCE_S", 2.0)
    with ExitStack() as stack:
        assert "over the limit" in refusal(send(prefix(frames.MAX_HEADER_BYTES + 1)))
        assert "over the limit" in refusal(send(prefix(0, 1 << 50)))
        assert "nested" in refusal(send(prefix(906) + b"\x92\x81\xa1a" + b"\x91" * 900 + b"\x90\x90"))
        truncated = [send(prefix(frames.MAX_HEADER_BYTES)) for _ in range(60)]
        slow, peak = send(prefix(1000)), 0
        while not slow.readable(0.2):
            peak = max(peak, psutil.Process().memory_info().rss - before)
            with suppress(ExpertsError):
                slow.send(frames.Encoded([memoryview(b"\x91")], []))
        assert slow.ended()
        assert all(channel.readable(30) and channel.ended() for channel in truncated)
    assert 0 < peak < 60 * frames.MAX_HEADER_BYTES / 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n", " \t\n"])
def test_a_secret_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "secret").write_bytes((SECRET + ending).encode(encoding))
    assert find_secret(file=tmp_path / "secret").fingerprint == Secret(SECRET).fingerprint


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"hunter2", "7 characters"),
        (b"", "0 characters"),
        (SECRET.encode() + b"\nmore", "one line"),
        (bytes(range(128, 192)), "not UTF-8"),
        (f'"{SECRET}" \r\n'.encode(), "quotes around it"),
        (f"EXPERTS_SECRET={SECRET}".encode(), "a variable's name"),
        (f"{SECRET}\u200b".encode(), "an invisible character"),
    ],
    ids=["short", "empty", "two lines", "binary", "quoted", "env file", "zero-width space"],
)
def test_a_bad_secret_file_is_refused_without_showing_it(tmp_path, content, words):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(UsageError, match=words) as raised:
        find_secret(file=tmp_path / "secret")
    assert SECRET not in str(raised.value) and "hunter2" not in str(raised.value)

import concurrent.futures
import gc
import os
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest

from experts import connect
from experts.errors import SwarmError, UsageError
from experts.swarm.node import peers
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records.announce import Announcer
from experts.swarm.records.discover import Directory
from tests.swarm.helpers import Watcher, die_in_mid_reply, eventually, record

PEER_ID = "12D3KooWPVXy9RWnkkRFZZfXMGGu1NvQFW3u1v9Fb5NwGz1CcXSY"


def address_of(sock):
    return f"/ip4/127.0.0.1/tcp/{sock.getsockname()[1]}/p2p/{PEER_ID}"


def port_of(dht):
    return int(addresses(dht)[0].split("/")[4])


def socket_file(dht):
    (daemon,) = psutil.Process(dht.pid).children()
    return next(Path(arg.split("=/unix")[1]) for arg in daemon.cmdline() if arg.startswith("-listen="))


@pytest.fixture
def closed_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield address_of(sock)


@pytest.fixture
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield address_of(sock)


def test_no_peers_at_all_is_a_usage_error(monkeypatch):
    monkeypatch.delenv("EXPERTS_PEERS", raising=False)
    with pytest.raises(UsageError, match="EXPERTS_PEERS"):
        connect()


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1:80",
        "/ip4/127.0.0.1/tcp/80",
        "/ip4/127.0.0.1/tcp/80/p2p/0",
        f"/ip4/127.0.0.1/tcp/0/p2p/{PEER_ID}",
    ],
)
def test_a_malformed_address_shows_the_expected_form(address):
    with pytest.raises(UsageError, match="/tcp/PORT/p2p/PEER_ID"):
        peers.parse_peers(address)


@pytest.mark.parametrize("host", ["ip4/192.0.2.1", "ip6/2001:db8::1", "dns4/example.invalid"])
def test_a_full_node_dials_no_distant_peer_without_a_secret_or_consent(host, closed_port, monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("dialled"))
    with pytest.raises(UsageError, match="--open"):
        start_node([closed_port, f"/{host}/tcp/4000/p2p/{PEER_ID}"])


def test_dead_peers_among_live_ones_are_no_error(nodes, closed_port, silent_port, monkeypatch):
    monkeypatch.setenv("EXPERTS_PEERS", closed_port)
    entry = nodes.full()  # would fail if it read the environment
    monkeypatch.setenv("EXPERTS_PEERS", f"{closed_port}, {silent_port}\n{addresses(entry)[0]}")
    assert addresses(nodes.own(connect())) == addresses(entry)


def test_each_failure_to_start_is_one_quiet_line(
    nodes, closed_port, silent_port, tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(peers, "PROBE_TIMEOUT_S", 0.5)
    entry = nodes.full()
    stale = f"/ip4/127.0.0.1/tcp/{port_of(entry)}/p2p/{PEER_ID}"
    (tmp_path / "junk").write_text("not a key")
    for attempt, named in [
        (lambda: connect(closed_port), closed_port),
        (lambda: connect(silent_port), silent_port),
        (lambda: connect(stale), stale),
        (lambda: start_node(port=port_of(entry)), port_of(entry)),
        (lambda: start_node(identity=tmp_path / "junk"), tmp_path / "junk"),
        (lambda: start_node(identity=tmp_path / "no" / "key"), tmp_path / "no" / "key"),
        (lambda: start_node(identity=tmp_path), tmp_path),
    ]:
        with pytest.raises(SwarmError) as caught:
            attempt()
        assert str(named) in str(caught.value)
        assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_a_restarted_entry_point_has_its_address_and_its_swarm_back(nodes, tmp_path):
    entry = nodes.full(identity=tmp_path / "key")
    nodes.announce(nodes.full(entry), [record()])
    with pytest.raises(SwarmError, match="in use"):
        nodes.full(entry, identity=tmp_path / "key")
    entry.shutdown()
    again = nodes.full(port=port_of(entry), identity=tmp_path / "key")
    assert addresses(again) == addresses(entry)
    assert Watcher(again).sees("a", timeout_s=30)


def test_starts_and_stops_leave_no_process_thread_descriptor_or_file(nodes):
    def cycle():
        dht = start_node()
        try:
            path, watcher = socket_file(dht), Watcher(dht)
            Announcer(dht, lambda: [record()]).start()
            assert watcher.sees("a")
            assert path.exists()
        finally:
            dht.shutdown()
        dht.shutdown()
        assert not path.exists()

    cycle()  # hivemind keeps two threads and a pipe for the life of the process
    gc.collect()
    me = psutil.Process()
    threads, children, descriptors = (
        set(threading.enumerate()),
        set(me.children(recursive=True)),
        me.num_fds(),
    )
    for _ in range(4):
        cycle()
    assert eventually(lambda: set(threading.enumerate()) <= threads)
    assert set(me.children(recursive=True)) <= children
    gc.collect()
    assert me.num_fds() <= descriptors + 2  # the latest block of hivemind's shared memory


def test_a_dht_outlives_the_thread_that_made_it(nodes):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        dht = thread.submit(nodes.full).result()
    assert not eventually(lambda: not dht.is_alive(), 0.5)
    assert Directory.of(dht).pools() == {}


def test_the_dht_runs_none_of_the_owners_signal_handlers(nodes, tmp_path):
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGWINCH)
    previous = {number: signal.signal(number, lambda *_: (tmp_path / "ran").touch()) for number in numbers}
    try:
        dht = nodes.full()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for number in numbers:
        os.kill(dht.pid, number)
    assert Directory.of(dht).pools() == {}
    assert not (tmp_path / "ran").exists()


def test_the_dht_keeps_no_copy_of_the_owners_connections(nodes):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname(), 5)
        with listener.accept()[0]:
            nodes.full()
        with near:
            assert near.recv(1) == b""


def test_a_frozen_dht_costs_a_deadline_and_can_still_be_shut_down(nodes, monkeypatch):
    monkeypatch.setattr("experts.swarm.node.process.STOP_TIMEOUT_S", 0.5)
    dht = nodes.full()
    path = socket_file(dht)
    with nodes.frozen(dht):
        with pytest.raises(SwarmError, match=r"0\.3 s"):
            Directory.of(dht).pools(timeout_s=0.3)
        dht.shutdown()
        assert eventually(lambda: not dht.is_alive())
    assert not path.exists()


def test_a_dht_that_dies_in_mid_reply_does_not_silence_later_ones(nodes):
    dht = nodes.full()
    with pytest.raises(SwarmError):
        DhtChannel.of(dht).call(die_in_mid_reply, 5)
    dht.shutdown()
    assert Directory.of(nodes.full()).pools() == {}

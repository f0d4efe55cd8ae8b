"""Each dial that fails makes p2pd shun its address for longer, so a lost peer must not be dialled."""

import contextlib
import socket
import time

import pytest

from experts.errors import ConnectionFault
from experts.swarm.node import rejoin, streams
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses
from experts.swarm.node.entry_point import _GREETING_PROTOCOL
from tests.swarm.helpers import Watcher, eventually, record


async def neighbours(dht, node):
    return [str(peer) for peer in node.protocol.routing_table.peer_id_to_uid]


def knows(dht, other):
    return other.own_id in DhtChannel.of(dht).call(neighbours, 10)


def opening_words(listener):
    """Of its next visitor: p2pd speaks first, and a probe says nothing."""
    visitor, _ = listener.accept()
    with visitor:
        visitor.settimeout(0.2)
        with contextlib.suppress(TimeoutError):
            return visitor.recv(64)
    return b""


@pytest.mark.parametrize("is_entry_point", [True, False])
def test_a_lost_peer_is_probed_but_not_dialled_until_it_is_back(nodes, tmp_path, monkeypatch, is_entry_point):
    monkeypatch.setattr(rejoin, "PING_PERIOD_S", 0.2)
    first = None if is_entry_point else nodes.full()
    lost = nodes.full(*filter(None, [first]), identity=tmp_path / "key")
    (address,) = addresses(lost)
    port = int(address.split("/")[4])
    member = nodes.full(first or lost)
    assert eventually(lambda: knows(member, lost))
    time.sleep(1.0)  # five rounds, of which one notes its address
    for dht in filter(None, [first, lost]):
        dht.shutdown()
    assert eventually(lambda: not knows(member, lost))
    nodes.announce(member, [record()])

    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(4)  # p2pd itself would stay away for 5 s
        assert [opening_words(listener) for _ in range(5)] == [b""] * 5
    assert Watcher(nodes.full(port=port, identity=tmp_path / "key")).sees("a", timeout_s=30)


def test_a_stream_to_a_lost_peer_is_not_dialled_until_it_is_back(nodes, tmp_path):
    daemon = DhtChannel.of(nodes.full()).daemon_socket()
    peer = nodes.full(identity=tmp_path / "key")
    (address,) = addresses(peer)
    peer.shutdown()

    def opens():
        with contextlib.suppress(ConnectionFault):
            streams.open_stream(daemon, address, time.monotonic() + 5, _GREETING_PROTOCOL).close()
            return True

    assert not opens()
    with pytest.raises(ConnectionFault, match="does not answer"):
        streams.open_stream(daemon, address, time.monotonic() + 5)
    nodes.full(port=int(address.split("/")[4]), identity=tmp_path / "key")
    assert eventually(opens, 30)

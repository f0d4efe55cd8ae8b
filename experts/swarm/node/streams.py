"""The libp2p carrier: p2pd turns a local socket into a stream to a peer.

hivemind's client of p2pd is asynchronous and lives in the DHT's process, and a call needs a plain socket.
"""

import math
import socket
import time
from contextlib import suppress
from typing import Any

from experts.errors import ConnectionFault, SwarmError
from experts.swarm.node.peers import PROBE_TIMEOUT_S, answering, as_peer
from experts.swarm.upstream import Multiaddr, PeerID, p2pd_pb2

PROTOCOL = "/balanced-experts/frames/1"
RELAY_PROTOCOL = "/balanced-experts/relay/1"  # a line with a peer's id, then RELAYED, then that peer's frames
RELAYED = b"+"
LOCAL_S = 5.0  # for what p2pd can answer by itself
_MAX_MESSAGE_BYTES = 1 << 16  # its answers hold an address or an error
_MAX_LOST = 4096  # four times the largest swarm that we plan for

_lost: set[tuple[str, str]] = set()  # each daemon's addresses whose last dial failed


def open_stream(daemon: str, address: str, deadline: float, protocol: str = PROTOCOL) -> socket.socket:
    """`address` ends in the peer's id. Raises ConnectionFault."""
    try:
        place, _, name = address.rpartition("/p2p/")
        peer, packed = PeerID.from_base58(name), Multiaddr(place).to_bytes()
    except Exception:  # each of the codecs has errors of its own
        raise ConnectionFault(f"its libp2p address is malformed: {address!r:.200}") from None
    if (daemon, address) in _lost and not _is_back(daemon, peer, address, deadline):
        raise ConnectionFault(f"libp2p cannot reach it: {place} does not answer")
    if len(_lost) >= _MAX_LOST:
        _lost.clear()
    connect = p2pd_pb2.ConnectRequest(peer=peer.to_bytes(), addrs=[packed], timeout=_left_s(deadline))
    try:
        _request(daemon, p2pd_pb2.Request(type=p2pd_pb2.Request.CONNECT, connect=connect), deadline).close()
    except ConnectionFault:
        _lost.add((daemon, address))
        raise
    _lost.discard((daemon, address))
    return open_to(daemon, peer, protocol, deadline)


def open_relayed(daemon: str, relay: str, address: str, deadline: float) -> socket.socket:
    """Raises ConnectionFault."""
    sock = open_stream(daemon, relay, deadline, RELAY_PROTOCOL)
    with suppress(OSError):
        sock.settimeout(max(0.001, deadline - time.monotonic()))
        sock.sendall(f"{address.rpartition('/')[2]}\n".encode())
        if sock.recv(1) == RELAYED:
            return sock
    sock.close()
    raise ConnectionFault(f"its relay, {relay.partition('/p2p/')[0]}, is full or cannot reach it")


def open_to(daemon: str, peer: PeerID, protocol: str, deadline: float) -> socket.socket:
    """p2pd looks for the peer if it has to. Raises ConnectionFault."""
    opening = p2pd_pb2.StreamOpenRequest(peer=peer.to_bytes(), proto=[protocol], timeout=_left_s(deadline))
    return _request(daemon, p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=opening), deadline)


def forward_streams(daemon: str, path: str, protocol: str = PROTOCOL) -> None:
    """Has p2pd connect to the socket at `path` for each stream that a peer opens. Raises ConnectionFault."""
    handler = p2pd_pb2.StreamHandlerRequest(
        addr=Multiaddr(f"/unix{path}").to_bytes(), proto=[protocol], balanced=False
    )
    request = p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_HANDLER, streamHandler=handler)
    _request(daemon, request, time.monotonic() + LOCAL_S).close()


def greet_stream(sock: socket.socket) -> str:
    """Reads what p2pd sends ahead of a stream's own bytes. Returns the peer's id. Raises OSError."""
    sock.settimeout(LOCAL_S)
    return str(PeerID(p2pd_pb2.StreamInfo.FromString(_read_message(sock)).peer))


def _is_back(daemon: str, peer: PeerID, address: str, deadline: float) -> bool:
    """Asked before another dial, since each failed one makes p2pd shun the address longer: see rejoin.py."""
    if (target := as_peer(address)) is None:
        return True
    try:
        sock, listed = _exchange(daemon, p2pd_pb2.Request(type=p2pd_pb2.Request.LIST_PEERS), deadline)
    except ConnectionFault:  # the list is too long, or p2pd is gone
        return True
    sock.close()
    if any(one.id == peer.to_bytes() for one in listed.peers):  # perhaps by another address
        return True
    with suppress(SwarmError):
        return bool(answering([target], min(PROBE_TIMEOUT_S, deadline - time.monotonic())))
    return False


def _left_s(deadline: float) -> int:
    return max(1, math.floor(deadline - time.monotonic()))


def _request(daemon: str, request: Any, deadline: float) -> socket.socket:
    return _exchange(daemon, request, deadline)[0]


def _exchange(daemon: str, request: Any, deadline: float) -> tuple[socket.socket, Any]:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(max(0.001, deadline - time.monotonic()))
        sock.connect(daemon)
        body, size = request.SerializeToString(), bytearray()
        length = len(body)
        while length > 127:
            size.append(length & 127 | 128)
            length >>= 7
        sock.sendall(bytes([*size, length]) + body)
        if (response := p2pd_pb2.Response.FromString(_read_message(sock))).type != response.OK:
            raise OSError(" ".join(response.error.msg.split())[:300])
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError):
            raise ConnectionFault(f"libp2p cannot reach it: {error}") from None
        raise
    return sock, response


def _read_message(sock: socket.socket) -> bytes:
    """A varint length and that many bytes, and not one more: the stream's own follow."""

    def read(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := sock.recv(count - len(data))):
                raise OSError("p2pd has closed the connection")
            data += more
        return data

    length = 0
    for shift in (0, 7, 14):
        length |= ((byte := read(1)[0]) & 127) << shift
        if byte < 128:
            break
    if byte >= 128 or length > _MAX_MESSAGE_BYTES:
        raise OSError("p2pd sent a message that is too long")
    return read(length)

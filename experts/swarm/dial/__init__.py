"""Opens connections to a server: directly or else through libp2p, and with TLS if there is a secret."""

import socket
import time
from collections.abc import Sequence

from experts.errors import ConnectionFault, SwarmError
from experts.swarm.node import streams
from experts.swarm.node.channel import DhtChannel
from experts.swarm.upstream import DHT
from experts.wire import tcp
from experts.wire.link import Link, link_to
from experts.wire.tcp import SILENCE_S, Address, Channel

_DIRECT_S = 2.5  # when there is another way: enough for one lost packet to be sent again
_UNRELAYED_S = 1.0  # for libp2p without a relay: what has blocked one port has usually blocked the other
_DETOUR_S = 60.0  # until the direct carrier is tried again


class Dialer:
    """`carrier` is the one that last worked: "direct" or "libp2p"."""

    def __init__(self, dht: DHT, address: Address, p2p: Sequence[str]) -> None:
        self._dht, self._address, self._p2p = DhtChannel.of(dht), address, p2p
        self.carrier = self._way = ""  # the second is the libp2p address that last worked
        self._detour_until = 0.0

    def __call__(self, deadline: float, probing: bool) -> Channel:
        """A call does not wait for libp2p when a direct server has just died: probes do."""
        faults = []
        if self._address[0] and (probing or time.monotonic() >= self._detour_until):
            try:
                return self.direct(deadline)
            except ConnectionFault as error:
                if not self._p2p or (self.carrier == "direct" and not probing):
                    raise
                faults.append(str(error))
        try:
            channel = self.through_libp2p(deadline)
        except ConnectionFault as error:
            raise ConnectionFault(", and ".join([*faults, str(error)])) from None
        if faults:
            self._detour_until = time.monotonic() + _DETOUR_S
        return channel

    def direct(self, deadline: float) -> Channel:
        hurried = self._p2p and self.carrier != "direct"
        sock = tcp.dial(self._address, min(deadline, time.monotonic() + _DIRECT_S) if hurried else deadline)
        channel, self.carrier, self._detour_until = self._open(sock, deadline), "direct", 0.0
        return channel

    def through_libp2p(self, deadline: float) -> Channel:
        if not self._p2p:
            raise ConnectionFault("it has no libp2p address")
        try:
            daemon = self._dht.daemon_socket()
        except SwarmError as error:
            raise ConnectionFault(f"libp2p cannot be used: {error}") from None
        (own, *relays), faults = self._p2p, []
        ways = [own] * (not own.startswith("/p2p/")) + relays
        for way in sorted(ways, key=lambda way: way != self._way):
            until = min(deadline, time.monotonic() + (_UNRELAYED_S if way == own and relays else SILENCE_S))
            try:
                sock = (
                    streams.open_stream(daemon, own, until)
                    if way == own
                    else streams.open_relayed(daemon, way, own, until)
                )
            except ConnectionFault as error:
                faults.append(str(error))
                continue
            channel, self.carrier, self._way = self._open(sock, deadline), "libp2p", way
            return channel
        raise ConnectionFault(", and ".join(faults) or "it has no relay")

    def _open(self, sock: socket.socket, deadline: float) -> Channel:
        channel = open_channel(self._dht, sock, serving=False)
        try:
            channel.shake_hands(deadline)
        except BaseException:
            channel.close()
            raise
        return channel


def open_channel(
    dht: DhtChannel, sock: socket.socket, serving: bool, silence_s: float = SILENCE_S
) -> Channel:
    if dht.secret is None:
        return Channel(sock, silence_s)
    from experts.wire.tls import SecureChannel  # x509 takes a while to import

    try:
        return SecureChannel(sock, dht.secret, serving, silence_s)
    except OSError as error:
        sock.close()
        raise ConnectionFault(f"TLS failed: {error}") from None


def reach(dht: DHT, server_id: str, address: Address, p2p: Sequence[str] = ()) -> Link:
    """The process's link to that server."""
    channel = DhtChannel.of(dht)
    # A link that may need p2pd is good only for as long as this DHT is.
    via = (channel.secret and channel.secret.text, channel if p2p else None)
    return link_to(server_id, address, Dialer(dht, address, p2p), via)

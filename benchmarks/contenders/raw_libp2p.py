"""The floor of libp2p: the socket's echo, through a p2pd at each end."""

import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from contenders.ours_libp2p import daemons
from contenders.processes import server_process
from contenders.raw_socket import EchoClient, serve_echoes
from contenders.workload import Client
from experts.swarm.node import streams
from experts.swarm.node.channel import DhtChannel

PROTOCOL = "/balanced-experts/echo/1"


def blocking(sock: socket.socket) -> socket.socket:
    sock.settimeout(None)
    return sock


def serve(daemon: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(f"{folder}/echo", family=socket.AF_UNIX)
        streams.forward_streams(daemon, f"{folder}/echo", PROTOCOL)
        serve_echoes(listener, "ready", lambda sock: streams.greet_stream(sock) and blocking(sock))


@contextmanager
def connect() -> Iterator[Client]:
    with daemons() as both, server_process("libp2p", both.far_socket), ExitStack() as connections:
        daemon = DhtChannel.of(both.near).daemon_socket()
        yield EchoClient(
            lambda: blocking(streams.open_stream(daemon, both.far_address, time.monotonic() + 10, PROTOCOL)),
            connections,
        )

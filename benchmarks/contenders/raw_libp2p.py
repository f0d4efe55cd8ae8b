"""The floor of libp2p: the socket's echo, through a p2pd at each end."""

import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import experts
from contenders.processes import server_process
from contenders.raw_socket import EchoClient, serve_echoes
from contenders.workload import Client
from experts.swarm import streams
from experts.swarm.channel import Channel
from experts.swarm.dht import addresses, start_node


def blocking(sock: socket.socket) -> socket.socket:
    sock.settimeout(None)
    return sock


def serve() -> None:
    dht = start_node()
    with tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(f"{folder}/echo", family=socket.AF_UNIX)
        streams.forward_streams(Channel.of(dht).daemon_socket(), f"{folder}/echo")
        serve_echoes(listener, addresses(dht)[0], lambda sock: streams.greet_stream(sock) and blocking(sock))


@contextmanager
def connect() -> Iterator[Client]:
    with server_process("libp2p") as address, ExitStack() as connections:
        daemon = Channel.of(dht := experts.connect(address)).daemon_socket()
        connections.callback(dht.shutdown)
        yield EchoClient(
            lambda: blocking(streams.open_stream(daemon, address, time.monotonic() + 10)), connections
        )

"""Accepts connections, on the data port and from libp2p, and gives each a thread."""

import logging
import select
import shutil
import socket
import sys
import threading
import time
from contextlib import ExitStack

from experts import scratch
from experts.errors import ConnectionFault
from experts.hosts import Location, listen, with_port
from experts.server.net.connection import CLIENT_SILENCE_S, Connection, ServerContext
from experts.swarm.dial import open_channel
from experts.swarm.node import streams
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import place_of
from experts.swarm.upstream import DHT
from experts.wire.tcp import Address, close_on_fork

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096  # an idle one costs a parked thread, about 50 KiB, and up to 1 MiB with TLS
_POLL_S = 0.1  # how soon the accepting thread notices `close`
# Each thread that waits for the GIL wakes once a switch interval. At Python's 5 ms, 1,000 fill a core.
_SWITCH_S = 5e-5  # for each connection


class Listener:
    def __init__(self, dht: DHT, port: int) -> None:
        """Takes the port at once, so that a taken one fails before any slow start-up work."""
        self._dht, place = DhtChannel.of(dht), place_of(dht)
        self._connections: dict[Connection, threading.Thread] = {}
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        with ExitStack() as stack:
            self._socks = [listen(place.ip, port)]
            stack.callback(lambda: self._socks[0].close())
            self._ip, self._port = place.ip, self._socks[0].getsockname()[1]
            self.move(place)
            if place.exposed:
                stack.callback(shutil.rmtree, folder := scratch.subfolder(), ignore_errors=True)
                path = f"{folder}/calls"
                self._socks.append(
                    stack.enter_context(socket.create_server(path, family=socket.AF_UNIX, backlog=1024))
                )
                streams.forward_streams(self._dht.daemon_socket(), path)
            self._stack = stack.pop_all()
        for sock in self._socks:
            close_on_fork(sock).setblocking(False)

    def start(self, server: ServerContext) -> None:
        self._thread = threading.Thread(target=self._run, args=[server], name="experts-accept", daemon=True)
        self._thread.start()

    def move(self, place: Location) -> None:
        """Keeps its port and its connections. Raises ExpertsError if it cannot listen there."""
        if place.ip != self._ip:
            sock = close_on_fork(listen(place.ip, self._port))
            sock.setblocking(False)
            old, self._socks, self._ip = self._socks[0], [sock, *self._socks[1:]], place.ip
            old.close()
        self.address: Address = (place.public, self._port) if place.public else ("", 0)

    def close(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._closed.set()
        if self._thread:
            self._thread.join(timeout_s)
        self._stack.close()
        connections = dict(self._connections)
        for connection in connections:
            connection.channel.interrupt()
        for thread in connections.values():
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, server: ServerContext) -> None:
        usual_s = sys.getswitchinterval()
        while not self._closed.is_set():
            sys.setswitchinterval(max(usual_s, _SWITCH_S * len(self._connections)))
            if len(self._connections) >= MAX_CONNECTIONS:
                self._closed.wait(_POLL_S)
                continue
            # Anew each time, since `move` may have closed one.
            poll, by_fd = select.poll(), {sock.fileno(): sock for sock in self._socks}
            for fd in by_fd.keys() - {-1}:
                poll.register(fd, select.POLLIN)
            for fd, _ in poll.poll(_POLL_S * 1000):
                try:
                    self._accept(by_fd[fd], server)
                except (BlockingIOError, ConnectionError, ConnectionFault):
                    continue
                except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                    if by_fd[fd] in self._socks:
                        logger.warning("cannot accept a connection: %s", error)
                        self._closed.wait(1.0)
        sys.setswitchinterval(usual_s)

    def _accept(self, listening: socket.socket, server: ServerContext) -> None:
        sock, origin = listening.accept()
        with ExitStack() as undo:
            undo.enter_context(sock)
            peer = streams.greet_stream(sock) if sock.family == socket.AF_UNIX else with_port(*origin[:2])
            connection = Connection(open_channel(self._dht, sock, True, CLIENT_SILENCE_S), peer, server)
            undo.callback(connection.channel.close)
            thread = threading.Thread(target=self._serve, args=[connection], name="experts-lane", daemon=True)
            self._connections[connection] = thread
            undo.callback(self._connections.pop, connection)
            thread.start()
            undo.pop_all()

    def _serve(self, connection: Connection) -> None:
        try:
            connection.serve()
        finally:
            del self._connections[connection]

"""The data port: accepts connections and gives each a thread."""

import logging
import select
import threading
import time
from collections.abc import Callable

from experts.hosts import listen
from experts.server.connection import CLIENT_SILENCE_S, Connection
from experts.wire.tcp import Address, Channel, close_on_fork

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096  # an idle one costs a parked thread, about 50 KiB
_POLL_S = 0.1  # how soon the accepting thread notices `close`


class Listener:
    def __init__(self, host: str, port: int) -> None:
        """Takes the port at once, so that a taken one fails before any slow start-up work."""
        self._sock = close_on_fork(listen(host, port))
        self._sock.setblocking(False)
        self.address: Address = self._sock.getsockname()[:2]
        self._connections: dict[Connection, threading.Thread] = {}
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, connect: Callable[[Channel, str], Connection]) -> None:
        self._thread = threading.Thread(target=self._run, args=[connect], name="experts-accept", daemon=True)
        self._thread.start()

    def close(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._closed.set()
        if self._thread:
            self._thread.join(timeout_s)
        self._sock.close()
        connections = dict(self._connections)
        for connection in connections:
            connection.channel.interrupt()
        for thread in connections.values():
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, connect: Callable[[Channel, str], Connection]) -> None:
        poll = select.poll()
        poll.register(self._sock, select.POLLIN)
        while not self._closed.is_set():
            if len(self._connections) >= MAX_CONNECTIONS:
                self._closed.wait(_POLL_S)
            elif poll.poll(_POLL_S * 1000):
                try:
                    self._accept(connect)
                except (BlockingIOError, ConnectionError):
                    continue
                except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                    logger.warning("cannot accept a connection: %s", error)
                    self._closed.wait(1.0)

    def _accept(self, connect: Callable[[Channel, str], Connection]) -> None:
        sock, peer = self._sock.accept()
        connection = connect(Channel(sock, CLIENT_SILENCE_S), f"{peer[0]}:{peer[1]}")
        thread = threading.Thread(target=self._serve, args=[connection], name="experts-lane", daemon=True)
        self._connections[connection] = thread
        try:
            thread.start()
        except RuntimeError:
            del self._connections[connection]
            sock.close()
            raise

    def _serve(self, connection: Connection) -> None:
        try:
            connection.serve()
        finally:
            del self._connections[connection]

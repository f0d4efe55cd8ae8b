"""The floor: a TCP echo into reused buffers, with no header and no expert. Backward is a second echo."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import Client

SIZE_BYTES = 8


def receive(connection: socket.socket, buffer: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while buffer:
        count = connection.recv_into(buffer, 0, flags)
        if count == 0:
            raise ConnectionError("the other side closed the connection")
        buffer = buffer[count:]


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.numpy().data.cast("B")


class Echo:
    """A connection for payloads of one size, which it states once. Its deadline is the whole run's."""

    def __init__(self, connection: socket.socket, like: Tensor) -> None:
        self.connection = connection
        self.reply = torch.empty_like(like)
        self.reply_bytes = bytes_of(self.reply)
        connection.sendall(like.nbytes.to_bytes(SIZE_BYTES, "big"))

    def __call__(self, payload: Tensor) -> Tensor:
        self.connection.sendall(bytes_of(payload))
        receive(self.connection, self.reply_bytes)
        return self.reply


class EchoClient:
    reference = nn.Identity()

    def __init__(self, open_one: Callable[[], socket.socket], connections: ExitStack) -> None:
        self.open_one = open_one
        self.connections = connections
        self.echoes: dict[tuple[str, int], Echo] = {}

    def forward(self, x: Tensor) -> Tensor:
        return self.echo("forward", x)

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        return self.echo("forward", x), self.echo("backward", grad_y)

    def echo(self, direction: str, payload: Tensor) -> Tensor:
        key = (direction, payload.nbytes)
        if key not in self.echoes:
            connection = self.connections.enter_context(self.open_one())
            self.echoes[key] = Echo(connection, payload)
        return self.echoes[key](payload)


def echo_until_closed(connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):
        size = bytearray(SIZE_BYTES)
        receive(connection, memoryview(size))
        buffer = memoryview(bytearray(int.from_bytes(size, "big")))
        while True:
            receive(connection, buffer)
            connection.sendall(buffer)


def serve_echoes(
    listener: socket.socket, address: object, prepare: Callable[[socket.socket], socket.socket]
) -> None:
    def accept_all() -> None:
        while True:
            threading.Thread(
                target=echo_until_closed, args=[prepare(listener.accept()[0])], daemon=True
            ).start()

    threading.Thread(target=accept_all, daemon=True).start()
    print(address, flush=True)
    wait_until_dismissed()


def prompt(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def dial(port: str) -> socket.socket:
    return prompt(socket.create_connection(("127.0.0.1", int(port))))


def serve() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    serve_echoes(listener, listener.getsockname()[1], prompt)


@contextmanager
def connect() -> Iterator[Client]:
    with server_process("socket") as port, ExitStack() as connections:
        yield EchoClient(lambda: dial(port), connections)

"""The floor: a TCP echo into reused buffers, with no header and no expert. Backward is a second echo."""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from contenders.processes import server_process, wait_until_dismissed
from contenders.workload import Client

SIZE_BYTES = 8


def receive(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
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
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(like.nbytes.to_bytes(SIZE_BYTES, "big"))

    def __call__(self, payload: Tensor) -> Tensor:
        self.connection.sendall(bytes_of(payload))
        receive(self.connection, self.reply_bytes)
        return self.reply


class EchoClient:
    reference = nn.Identity()

    def __init__(self, port: int, connections: ExitStack) -> None:
        self.port = port
        self.connections = connections
        self.echoes: dict[tuple[str, int], Echo] = {}

    def forward(self, x: Tensor) -> Tensor:
        return self.echo("forward", x)

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        return self.echo("forward", x), self.echo("backward", grad_y)

    def echo(self, direction: str, payload: Tensor) -> Tensor:
        key = (direction, payload.nbytes)
        if key not in self.echoes:
            connection = self.connections.enter_context(socket.create_connection(("127.0.0.1", self.port)))
            self.echoes[key] = Echo(connection, payload)
        return self.echoes[key](payload)


def echo_until_closed(connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        size = bytearray(SIZE_BYTES)
        receive(connection, memoryview(size))
        buffer = memoryview(bytearray(int.from_bytes(size, "big")))
        while True:
            receive(connection, buffer)
            connection.sendall(buffer)


def accept_all(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=echo_until_closed, args=(connection,), daemon=True).start()


def serve() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept_all, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    wait_until_dismissed()


@contextmanager
def connect() -> Iterator[Client]:
    with server_process("socket") as port, ExitStack() as connections:
        yield EchoClient(int(port), connections)

"""What a carrier for one host could reach: each side copies to and from a mapped file."""

import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from contenders.processes import server_process
from contenders.raw_socket import SIZE_BYTES, bytes_of, dial, prompt, receive
from contenders.workload import Client


class SharedEchoClient:
    reference = nn.Identity()

    def __init__(self, connection: socket.socket, fd: int) -> None:
        self.connection, self.fd = connection, fd
        self.shared, self.replies = memoryview(b""), torch.empty(2, 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.echo(0, x)

    def forward_backward(self, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
        return self.echo(0, x), self.echo(1, grad_y)

    def echo(self, direction: int, payload: Tensor) -> Tensor:
        if len(self.shared) != payload.nbytes:
            os.ftruncate(self.fd, payload.nbytes)
            self.shared, self.replies = memoryview(mmap.mmap(self.fd, 0)), torch.empty(2, *payload.shape)
        self.shared[:] = bytes_of(payload)
        self.connection.sendall(payload.nbytes.to_bytes(SIZE_BYTES, "big"))
        receive(self.connection, memoryview(bytearray(1)))
        bytes_of(reply := self.replies[direction])[:] = self.shared
        return reply


def serve(path: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    with prompt(listener.accept()[0]) as connection, open(path, "r+b") as file:
        shared = own = memoryview(b"")
        while size := int.from_bytes(connection.recv(SIZE_BYTES, socket.MSG_WAITALL), "big"):
            if len(shared) != size:
                shared, own = memoryview(mmap.mmap(file.fileno(), size)), memoryview(bytearray(size))
            own[:] = shared
            shared[:] = own
            connection.sendall(b"\0")


@contextmanager
def connect() -> Iterator[Client]:
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as file,
        server_process("shared-memory", file.name) as port,
        dial(port) as connection,
    ):
        yield SharedEchoClient(connection, file.fileno())

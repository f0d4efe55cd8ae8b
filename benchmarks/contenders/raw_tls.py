"""The floor of TLS: the socket's echo, through Python's ssl with the same cipher as ours."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from contenders.processes import server_process
from contenders.raw_socket import EchoClient, dial, prompt, serve_echoes
from contenders.workload import Client
from experts.secret import Secret, new_secret
from experts.wire.tls import context_for


def serve(secret: str) -> None:
    context, listener = context_for(Secret(secret), serving=True), socket.create_server(("127.0.0.1", 0))
    serve_echoes(listener, listener.getsockname()[1], lambda sock: context.wrap_socket(prompt(sock), True))


@contextmanager
def connect() -> Iterator[Client]:
    context = context_for(Secret(secret := new_secret()), serving=False)
    with server_process("tls", secret) as port, ExitStack() as connections:
        yield EchoClient(lambda: context.wrap_socket(dial(port)), connections)

"""A server that clients reach through a loopback proxy, which delays its replies."""

import asyncio
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import nn

from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire.tcp import Address


@contextmanager
def distant_server(dht: DHT, modules: Mapping[str, nn.Module], delay_s: float) -> Iterator[Server]:
    """In this process."""
    behind: list[Address] = []

    class Proxied(Server):
        def records(self) -> list[ReplicaRecord]:
            records = super().records()
            behind[:] = [records[0].address]
            return [replace(record, address=address, p2p=()) for record in records]

    with (
        _proxy(behind, delay_s) as address,
        Proxied(dht, lambda: (modules, ""), ServerOptions(device="cpu", rowwise=True)) as server,
    ):
        yield server


@contextmanager
def _proxy(behind: list[Address], delay_s: float) -> Iterator[Address]:
    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
        try:
            while piece := await reader.read(1 << 20):
                await asyncio.sleep(delay_s)
                writer.write(piece)
        finally:
            writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            replies, requests = await asyncio.open_connection(*behind[0])
            await asyncio.gather(forward(reader, requests, 0.0), forward(replies, writer, delay_s))

    async def serve() -> None:
        async with await asyncio.start_server(connect, sock=listener):
            while not stopped.is_set():
                await asyncio.sleep(0.1)

    stopped = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        thread.start()
        try:
            yield listener.getsockname()
        finally:
            stopped.set()
            thread.join(5.0)

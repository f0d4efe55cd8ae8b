"""Passes streams on to servers that take no inbound connection. Runs in an entry point's DHT process.

Such a server stays connected to its entry points by its pings. p2pd's own relay would not do: it cuts a
connection after 128 KiB, whatever its flags say.
"""

import asyncio
from contextlib import closing, suppress
from typing import Any

from experts.swarm import streams
from experts.swarm.upstream import DHT, DHTNode, PeerID

MAX_STREAMS = 400  # each takes two descriptors, of the usual 1,024
_OPEN_S = 5.0  # the target is already connected, so a healthy one needs a round trip
_IDLE_S = 7200.0  # beyond the hour after which a server closes an idle connection
_PIECE_BYTES = 1 << 18  # of one read: 100 MiB for all streams together, each way


async def offer(dht: DHT, node: DHTNode) -> None:
    places = asyncio.Semaphore(MAX_STREAMS)

    async def relay(_: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(Exception):  # the peer sees its stream end
            if not places.locked():
                async with places:
                    await _splice(node, reader, writer)

    await node.p2p.add_binary_stream_handler(streams.RELAY_PROTOCOL, relay)


async def _splice(node: DHTNode, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    target = PeerID.from_base58((await asyncio.wait_for(reader.readline(), _OPEN_S)).decode().strip())
    opening = node.p2p.call_binary_stream_handler(target, streams.PROTOCOL)
    _, far_reader, far_writer = await asyncio.wait_for(opening, _OPEN_S)
    with closing(far_writer):
        writer.write(streams.RELAYED)
        ways = [asyncio.create_task(_copy(*ends)) for ends in ((reader, far_writer), (far_reader, writer))]
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        for way in ways:
            way.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, asyncio.TimeoutError):
        while data := await asyncio.wait_for(reader.read(_PIECE_BYTES), _IDLE_S):
            writer.write(data)
            await asyncio.wait_for(writer.drain(), _IDLE_S)

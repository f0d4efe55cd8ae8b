"""What an entry point does for others: it greets newcomers and relays streams. Runs in the DHT's process."""

import asyncio
from contextlib import closing, suppress
from typing import Any

from experts.swarm.node import streams
from experts.swarm.upstream import DHT, DHTNode, Multiaddr, PeerID

ASK_S = 2.0  # the entry points have just answered, so a round trip will do
_GREETING_PROTOCOL = "/balanced-experts/greeting/1"

MAX_STREAMS = 400  # each takes two descriptors, of the usual 1,024
_OPEN_S = 5.0  # the target is already connected, so a healthy one needs a round trip
_IDLE_S = 7200.0  # beyond the hour after which a server closes an idle connection
_PIECE_BYTES = 1 << 18  # of one read: 100 MiB for all streams together, each way


async def offer_greeting(dht: DHT, node: DHTNode, *, fingerprint: str) -> None:
    """Tells newcomers our secret's fingerprint, so that a wrong secret fails at once."""

    async def answer(_: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(f"{fingerprint}\n".encode())
        writer.close()

    await node.p2p.add_binary_stream_handler(_GREETING_PROTOCOL, answer)


async def ask_greeting(dht: DHT, node: DHTNode) -> tuple[str, str] | None:
    """The first entry point that answers, and its secret's fingerprint. A stock hivemind node gives none."""

    async def one(address: str) -> tuple[str, str]:
        peer = PeerID.from_base58(Multiaddr(address)["p2p"])
        _, reader, writer = await node.p2p.call_binary_stream_handler(peer, _GREETING_PROTOCOL)
        try:
            return address, (await reader.readuntil()).decode().strip()
        finally:
            writer.close()

    tasks = [asyncio.create_task(one(str(address))) for address in dht.initial_peers]
    try:
        for answer in asyncio.as_completed(tasks, timeout=ASK_S):
            with suppress(Exception):
                return await answer
        return None
    finally:
        for task in tasks:
            task.cancel()


async def offer_relay(dht: DHT, node: DHTNode) -> None:
    """Passes streams on to servers that take no inbound connection, which their pings keep connected to us.

    p2pd's own relay would not do: it cuts a connection after 128 KiB, whatever its flags say.
    """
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

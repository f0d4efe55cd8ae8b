"""What an entry point tells a newcomer, so that a wrong secret fails at once. Runs in the DHT's process."""

import asyncio
from contextlib import suppress
from typing import Any

from experts.swarm.upstream import DHT, DHTNode, Multiaddr, PeerID

ASK_S = 2.0  # the entry points have just answered, so a round trip will do
_PROTOCOL = "/balanced-experts/greeting/1"


async def offer(dht: DHT, node: DHTNode, *, fingerprint: str) -> None:
    async def answer(_: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(f"{fingerprint}\n".encode())
        writer.close()

    await node.p2p.add_binary_stream_handler(_PROTOCOL, answer)


async def ask(dht: DHT, node: DHTNode) -> tuple[str, str] | None:
    """The first entry point that answers, and its secret's fingerprint. A stock hivemind node gives none."""

    async def one(address: str) -> tuple[str, str]:
        peer = PeerID.from_base58(Multiaddr(address)["p2p"])
        _, reader, writer = await node.p2p.call_binary_stream_handler(peer, _PROTOCOL)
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

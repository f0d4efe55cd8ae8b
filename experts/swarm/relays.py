"""Keeps a place at each entry point's relay, so that others can reach us. Runs in the DHT's process.

p2pd would do this itself, but only after three minutes unless it knows four relays.
"""

import asyncio
from contextlib import closing, suppress

from experts.swarm import greeting
from experts.swarm.upstream import DHT, DHTNode, Multiaddr, PeerID

_HOP = "/libp2p/circuit/relay/0.2.0/hop"
_RESERVE = b"\x02\x08\x00"  # a HopMessage of type RESERVE, after its length
_RENEW_S = 1500.0  # a place lasts an hour, and a relay allows a peer four requests in half an hour
_RETRY_S = 2.0
_ASK_S = 5.0

_tasks: list[asyncio.Task[None]] = []  # asyncio holds tasks weakly


async def keep_places(dht: DHT, node: DHTNode) -> None:
    """Returns once one relay has answered, or none has in time."""
    asked = asyncio.Event()
    for address in dht.initial_peers:
        _tasks.append(asyncio.create_task(_keep(node, PeerID.from_base58(Multiaddr(address)["p2p"]), asked)))
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asked.wait(), _ASK_S)


async def _keep(node: DHTNode, relay: PeerID, asked: asyncio.Event) -> None:
    call = node.p2p.call_binary_stream_handler
    while True:
        with suppress(Exception):  # it is down, or no relay
            # A relay forgets us when the connection breaks, and this stream ends with that.
            _, watched, writer = await asyncio.wait_for(call(relay, greeting.PROTOCOL), _ASK_S)
            with closing(writer):
                with suppress(Exception):
                    _, reader, asking = await asyncio.wait_for(call(relay, _HOP), _ASK_S)
                    with closing(asking):
                        asking.write(_RESERVE)
                        await asyncio.wait_for(reader.read(1), _ASK_S)
                asked.set()
                await asyncio.wait_for(watched.readuntil(b"\0"), _RENEW_S)
        asked.set()
        await asyncio.sleep(_RETRY_S)

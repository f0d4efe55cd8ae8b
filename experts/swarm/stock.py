"""Finds hivemind's own servers, and asks them what they host. Runs in the DHT's process."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from experts.errors import one_line
from experts.swarm.upstream import DHT, DHTNode, PeerID, runtime_pb2

MAX_REPLICAS = 256  # hivemind's usual grid has this many along a dimension
ANSWER_S = 3.0  # hivemind's own patience with a peer
_MAX_PEER_ID = 128  # characters: real ones have 46 or 52, and decoding is quadratic


class Listing(NamedTuple):
    uid: str  # such as "ffn.0.7"
    peer: str  # the server's libp2p id


async def find(dht: DHT, node: DHTNode, *, uid: str) -> tuple[dict[Listing, float], str]:
    """Who has declared `{uid}.N` and until when, and the socket of the p2pd through which to call them."""
    found = await node.get(f"{uid}.", latest=True)
    listings: dict[Listing, float] = {}
    for number, (value, expires) in found.value.items() if found and isinstance(found.value, dict) else ():
        match value:
            case (str(name), str(peer)) if name == f"{uid}.{number}" and len(peer) <= _MAX_PEER_ID:
                with contextlib.suppress(ValueError):
                    if type(number) is int and len(listings) < MAX_REPLICAS:
                        listings[Listing(name, PeerID.from_base58(peer).to_base58())] = expires
    return listings, node.p2p.daemon_listen_maddr["unix"]


async def question(dht: DHT, node: DHTNode, *, listings: Sequence[Listing]) -> list[bytes | str]:
    """Each one's answer to `rpc_info`, unread, or why it gave none."""

    async def ask(listing: Listing) -> bytes | str:
        call = node.p2p.call_protobuf_handler(
            PeerID.from_base58(listing.peer),
            "ConnectionHandler.rpc_info",
            runtime_pb2.ExpertUID(uid=listing.uid),
            runtime_pb2.ExpertInfo,
        )
        try:
            return bytes((await asyncio.wait_for(call, ANSWER_S)).serialized_info)
        except asyncio.TimeoutError:
            return "it does not answer"
        except Exception as error:  # from p2pd, the server or protobuf
            return f"it does not answer ({one_line(error):.200})"

    return await asyncio.gather(*map(ask, listings))

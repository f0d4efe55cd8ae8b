"""Keeps a node in its swarm through pauses and outages. Runs in the DHT's process.

hivemind drops a peer after one missed reply and never rejoins, so we ping a few peers for ever. That also
keeps a node from handing out the names of dead ones.

But after its nth failed dial of an address, p2pd refuses to dial it for about n * n seconds, up to 5 minutes.
So a lost peer is watched over plain TCP, and p2pd hears of it only once its port greets us again.
"""

import asyncio
import random
from contextlib import closing, suppress

from experts.swarm.node.peers import GREETING, PROBE_TIMEOUT_S, Peer, as_peer
from experts.swarm.upstream import DHT, DHTNode, Multiaddr, PeerID, dial, spawn

PING_PERIOD_S = 2.0  # the period of announcements, so that a node that returns misses at most one
PINGS_PER_ROUND = 3  # pings a round beyond the entry points: a bucket of 20 is covered in about a minute
REMEMBERED_PEERS = 20  # one of hivemind's buckets

_task: asyncio.Task[None] | None = None


def start(dht: DHT, node: DHTNode) -> None:
    """Only the first call does anything."""
    global _task
    _task = _task or spawn(_keep_in_touch(dht, node))


async def _keep_in_touch(dht: DHT, node: DHTNode) -> None:
    entry_points = [(PeerID.from_base58(Multiaddr(one)["p2p"]), str(one)) for one in dht.initial_peers or ()]
    # Each peer's end of our last connection. Of any two nodes, the one that dialled has the other's port.
    remembered: dict[PeerID, str] = {}
    while node.is_alive:
        connected = {}
        with suppress(Exception):
            listed = await asyncio.wait_for(node.p2p.list_peers(), PROBE_TIMEOUT_S)
            connected = {one.peer_id: one.addrs[0] for one in listed}
        current = list(node.protocol.routing_table.peer_id_to_uid)
        remembered = {
            peer: f"{connected[peer]}/p2p/{peer}" if peer in connected else remembered.get(peer, "")
            for peer in list(dict.fromkeys([*current, *remembered]))[:REMEMBERED_PEERS]
        }
        everyone = list({*current, *remembered})
        called = random.sample(everyone, min(len(everyone), PINGS_PER_ROUND)) if current else everyone
        for peer, address in {*entry_points, *((peer, remembered.get(peer, "")) for peer in called)}:
            lost = None if peer in connected else as_peer(address)
            spawn(_call(node, peer, lost, in_table=peer in current))
        await asyncio.sleep(PING_PERIOD_S)


async def _call(node: DHTNode, peer: PeerID, lost: Peer | None, in_table: bool) -> None:
    """One that is still in the routing table is pinged in any case: a failure takes it out."""
    if lost and not in_table:
        try:
            if not await asyncio.wait_for(_greets(lost), PROBE_TIMEOUT_S):
                return
            await asyncio.wait_for(dial(node, lost.address), PROBE_TIMEOUT_S)  # p2pd forgets addresses
        except Exception:
            return
    if await node.protocol.call_ping(peer) is not None:
        node.blacklist.register_success(peer)  # hivemind's own lookups shun it for a doubling time


async def _greets(peer: Peer) -> bool:
    reader, writer = await asyncio.open_connection(peer.host, peer.port)
    with closing(writer):
        return GREETING in await reader.read(64)

"""Reads and writes that do not wait for a frozen node. Runs in the DHT's process.

The requests and the stored form are hivemind's. Its own `get_many` and `store_many` give nothing until
every node has answered or used up 3 s, and then shun even a recovered node for 5 s or more.
"""

import asyncio
import contextlib
import heapq
import hmac
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgpack

from experts.secret import Secret
from experts.swarm.upstream import (
    DHT,
    DHTID,
    DHTNode,
    DHTRecord,
    DictionaryDHTValue,
    PeerID,
    RecordValidatorBase,
    spawn,
)

BEAM = 8  # nodes asked per key: the five that hold it, and three that may have held it before
PATIENCE_S = 0.4  # how long a node is waited for once another has answered; a reply takes a few ms
WALK_TIMEOUT_S = 4.0  # one of hivemind's 3 s waits, and time to go on after it
KEYS_PER_REQUEST = 16  # hivemind's own chunk size
ROUTE_LIFETIME_S = 10.0  # a record's lifetime: readers look three nodes further, which covers the drift
MAX_ROUTES = 256  # batches of keys: 4,096 prefixes on one server
MAX_LIFETIME_S = 3600.0  # far beyond our own; a record that never expired could never be replaced
FOREIGN = b"foreign"  # stands for a value whose signature, or lack of one, does not fit our secret

_MARK = b"[experts-hmac-1]"
_TAG_BYTES = len(_MARK) + 32


class StoredValue(NamedTuple):
    value: bytes
    expires: float  # wall-clock time


class Write(NamedTuple):
    key: bytes
    subkey: str
    value: bytes
    expires: float


@dataclass
class _Walk:
    """What a walk towards one key found. Nodes are named by their DHT ids."""

    peers: dict[DHTID, PeerID]  # once the walk is over, without those that failed
    asked: set[DHTID] = field(default_factory=set)
    answered: set[DHTID] = field(default_factory=set)
    copies: list[Any] = field(default_factory=list)  # each node's value


@dataclass
class _Route:
    """Where a batch of keys is stored."""

    neighbours: frozenset[DHTID]  # our routing table when it was found
    stale_at: float
    shares: dict[PeerID, list[DHTID]] = field(default_factory=dict)
    holders: set[PeerID] = field(default_factory=set)  # the peers in `shares` that answered


_routes: dict[tuple[DHTID, ...], _Route] = {}


def _is_signed(value: bytes) -> bool:
    return value[-_TAG_BYTES:].startswith(_MARK)


class Signer(RecordValidatorBase):  # type: ignore[misc]
    """Signs with the swarm secret. A full node stores nothing unsigned, so outsiders overwrite nothing."""

    def __init__(self, secret: Secret) -> None:
        self._key = secret.derive("records")

    def validate(self, record: DHTRecord) -> bool:
        return _is_signed(record.value) and hmac.compare_digest(record.value[-_TAG_BYTES:], self._tag(record))

    def sign_value(self, record: DHTRecord) -> bytes:
        """Signing twice changes nothing."""
        return self.strip_value(record) + self._tag(record)

    def strip_value(self, record: DHTRecord) -> bytes:
        value: bytes = record.value
        return value[:-_TAG_BYTES] if _is_signed(value) else value

    def _tag(self, record: DHTRecord) -> bytes:
        """Over the key and the expiry too, so that a record can be neither moved nor kept alive."""
        signed = [record.key, record.subkey, self.strip_value(record), float(record.expiration_time)]
        return _MARK + hmac.digest(self._key, msgpack.packb(signed), "sha256")


async def read(
    dht: DHT,
    node: DHTNode,
    *,
    keys: Sequence[bytes],
    secret: Secret | None = None,
    patience_s: float = PATIENCE_S,
) -> dict[bytes, dict[str, StoredValue]]:
    """The latest entry under each subkey, over all copies. A key that no node answered for is left out."""
    ids = {DHTID.generate(source=key): key for key in keys}
    found: dict[bytes, dict[str, StoredValue]] = {}
    signer = Signer(secret) if secret else None
    for walks in await asyncio.gather(*(_walk(node, batch, patience_s) for batch in _batches(list(ids)))):
        for key_id, walk in walks.items():
            if walk.answered or not node.protocol.client_mode:
                entries = found[ids[key_id]] = {}
                for copy in walk.copies:
                    _merge(node, signer, key_id, copy, entries)
    return found


async def write(
    dht: DHT, node: DHTNode, *, writes: Sequence[Write], secret: Secret | None = None
) -> set[tuple[bytes, str]]:
    """Store each entry on the nodes nearest to its key. Returns the keys and subkeys that some node took."""
    by_id: dict[DHTID, list[Write]] = {}
    signer = Signer(secret) if secret else None
    for item in writes:
        key_id = DHTID.generate(source=item.key)
        by_id.setdefault(key_id, []).append(item._replace(value=_seal(node, signer, key_id, item)))
    taken: set[tuple[bytes, str]] = set()

    async def send(peer: PeerID, key_ids: list[DHTID]) -> bool:
        ids = [key_id for key_id in key_ids for _ in by_id[key_id]]
        items = [item for key_id in key_ids for item in by_id[key_id]]
        _, subkeys, values, expiries = zip(*items, strict=True)
        results = await node.protocol.call_store(peer, ids, values, expiries, subkeys)
        taken.update((item.key, item.subkey) for item, ok in zip(items, results or (), strict=False) if ok)
        return results is not None

    async def spread(batch: list[DHTID]) -> None:
        # A walk costs several times what a store does, so it is repeated only when something has changed.
        neighbours = frozenset(node.protocol.routing_table.uid_to_peer_id)
        route = _routes.pop(tuple(batch), None)
        if route is None or route.neighbours != neighbours or route.stale_at < time.monotonic():
            route = await _find_route(node, batch)
        sends = {peer: spawn(send(peer, share)) for peer, share in route.shares.items()}
        if awaited := [sends[peer] for peer in route.holders]:
            await asyncio.wait(awaited, timeout=WALK_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(awaited, timeout=PATIENCE_S)
            if all(task.done() and task.result() for task in awaited):
                if len(_routes) >= MAX_ROUTES:
                    _routes.clear()
                _routes[tuple(batch)] = route

    if not node.protocol.client_mode:
        for key_id, items in by_id.items():
            for item in items:
                if node.protocol.storage.store(key_id, item.value, item.expires, subkey=item.subkey):
                    taken.add((item.key, item.subkey))
    await asyncio.gather(*map(spread, _batches(sorted(by_id))))
    return set(taken)


async def _find_route(node: DHTNode, key_ids: list[DHTID]) -> _Route:
    # The id next to a key has the same holders and no value. A walk to the key itself would fetch the records
    # of every server, for every server.
    beside = [DHTID(key_id ^ 1) for key_id in key_ids]
    walks = await _walk(node, beside, PATIENCE_S)
    route = _Route(frozenset(node.protocol.routing_table.uid_to_peer_id), time.monotonic() + ROUTE_LIFETIME_S)
    for key_id, walk in zip(key_ids, walks.values(), strict=True):
        holders = _nearest(key_id, walk.answered & walk.peers.keys(), node.num_replicas)
        route.holders.update(walk.peers[holder] for holder in holders)
        # A node that is merely late gets a copy too, but nobody waits for it.
        for node_id in {*holders, *_nearest(key_id, walk.peers, node.num_replicas)}:
            route.shares.setdefault(walk.peers[node_id], []).append(key_id)
    return route


async def _walk(node: DHTNode, key_ids: list[DHTID], patience_s: float) -> dict[DHTID, _Walk]:
    """Kademlia's walk to each key, asking the whole beam at once and stepping around nodes that are late."""
    protocol, walks = node.protocol, {}
    for key_id in key_ids:
        peers = dict(protocol.routing_table.get_nearest_neighbors(key_id, protocol.bucket_size))
        local = protocol.storage.get(key_id)
        walks[key_id] = _Walk(peers, copies=[local.value] if local else [])
    asked: dict[asyncio.Task[Any], tuple[DHTID, float]] = {}  # open requests: to whom, and when it is late
    useless = {node.node_id}  # ourselves, and those that failed
    deadline = time.monotonic() + WALK_TIMEOUT_S
    while (now := time.monotonic()) < deadline:
        late = {node_id for node_id, late_at in asked.values() if late_at <= now}
        for (node_id, peer), wanted in _next_questions(walks, useless | late).items():
            asked[spawn(protocol.call_find(peer, wanted))] = node_id, now + patience_s
        due = [late_at for _, late_at in asked.values() if late_at > now]
        if not asked or (not due and any(walk.answered for walk in walks.values())):
            break
        timeout_s = min(due, default=deadline) - now
        done, _ = await asyncio.wait(asked, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            node_id, _ = asked.pop(task)
            if not (reply := task.result() or {}):
                useless.add(node_id)
            for key_id, (stored, neighbours) in reply.items():
                walk = walks[key_id]
                walk.answered.add(node_id)
                walk.peers.update(neighbours)
                if stored is not None:
                    walk.copies.append(stored.value)
    for walk in walks.values():
        walk.peers = {node_id: peer for node_id, peer in walk.peers.items() if node_id not in useless}
    return walks


def _next_questions(
    walks: dict[DHTID, _Walk], shunned: set[DHTID]
) -> dict[tuple[DHTID, PeerID], list[DHTID]]:
    """Whom to ask about which keys. A node gets only those that it is near: it names 20 peers for each."""
    questions: dict[tuple[DHTID, PeerID], list[DHTID]] = {}
    for key_id, walk in walks.items():
        for node_id in _nearest(key_id, walk.peers.keys() - shunned, BEAM):
            if node_id not in walk.asked:
                walk.asked.add(node_id)
                questions.setdefault((node_id, walk.peers[node_id]), []).append(key_id)
    return questions


def _merge(
    node: DHTNode, signer: Signer | None, key_id: DHTID, copy: Any, entries: dict[str, StoredValue]
) -> None:
    if not isinstance(copy, DictionaryDHTValue):
        return
    horizon = time.time() + MAX_LIFETIME_S
    for subkey, (sealed, expires) in copy.items():
        newest = entries[subkey].expires if subkey in entries else -math.inf
        if isinstance(subkey, str) and newest < expires < horizon:
            if (value := _unseal(node, signer, key_id, subkey, sealed, expires)) is None:
                entries.setdefault(subkey, StoredValue(FOREIGN, 0.0))  # to be reported, and to hide nothing
            else:
                entries[subkey] = StoredValue(value, expires)


def _seal(node: DHTNode, signer: Signer | None, key_id: DHTID, item: Write) -> bytes:
    """Serialize and sign a value as `DHT.store` does."""
    dumps = node.protocol.serializer.dumps
    record = DHTRecord(key_id.to_bytes(), dumps(item.subkey), dumps(item.value), item.expires)
    if signer:  # a DHT of the user's own does not know our secret
        record = replace(record, value=signer.sign_value(record))
    return bytes(node.protocol.record_validator.sign_value(record))


def _unseal(
    node: DHTNode, signer: Signer | None, key_id: DHTID, subkey: str, sealed: bytes, expires: float
) -> bytes | None:
    """The bytes that were sealed, or none if something else was. None if its secret is not ours."""
    serializer = node.protocol.serializer
    with contextlib.suppress(Exception):  # anyone may have written anything
        record = DHTRecord(key_id.to_bytes(), serializer.dumps(subkey), sealed, expires)
        inner = replace(record, value=node.protocol.record_validator.strip_value(record))
        if not (signer.validate(record) or signer.validate(inner) if signer else not _is_signed(inner.value)):
            return None
        if isinstance(value := serializer.loads(signer.strip_value(inner) if signer else inner.value), bytes):
            return value
    return None if signer else b""


def _nearest(key_id: DHTID, nodes: Iterable[DHTID], count: int) -> list[DHTID]:
    return heapq.nsmallest(count, nodes, key=key_id.__xor__)  # xor_distance, without its Python


def _batches(key_ids: list[DHTID]) -> list[list[DHTID]]:
    return [key_ids[start : start + KEYS_PER_REQUEST] for start in range(0, len(key_ids), KEYS_PER_REQUEST)]

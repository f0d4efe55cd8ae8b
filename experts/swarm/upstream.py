"""The only module that imports hivemind, and the workarounds for its faults.

`node/lookup.py` also replaces its reads and writes, which wait for frozen nodes.
"""

# Other modules use the imported names.
# ruff: noqa: F401

import asyncio
import multiprocessing
import os
import random
import sys
from collections.abc import Coroutine
from contextlib import suppress
from types import ModuleType
from typing import Any

import msgpack
import torch.multiprocessing

_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)
# hivemind imports this for its averager alone, and it is an eighth of a start. scipy loads it on first use.
sys.modules.setdefault("scipy.optimize", _stand_in := ModuleType("scipy.optimize"))
try:
    from hivemind.averaging import DecentralizedAverager
    from hivemind.averaging.control import AveragingStage
    from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
    from hivemind.dht import DHT, DHTID, DHTNode
    from hivemind.dht.storage import DictionaryDHTValue
    from hivemind.dht.validation import DHTRecord, RecordValidatorBase
    from hivemind.p2p import P2P, PeerID
    from hivemind.proto import p2pd_pb2, runtime_pb2
    from hivemind.utils import MPFuture, MSGPackSerializer
    from hivemind.utils.multiaddr import Multiaddr
    from hivemind.utils.streaming import combine_from_streaming, split_for_streaming
finally:
    if sys.modules["scipy.optimize"] is _stand_in:
        del sys.modules["scipy.optimize"]

# The import switches torch to `file_system`, which starts a torch_shm_manager and can leak files.
if "HIVEMIND_MEMORY_SHARING_STRATEGY" not in os.environ:
    torch.multiprocessing.set_sharing_strategy(_sharing_strategy)
# It also makes locks, which fixes the start method: the user's own set_start_method would raise.
multiprocessing.set_start_method(_start_method, force=True)

_REPLY_S = 2.0  # a live DHT holds the lock for one write to a pipe
_MAX_DEPTH = 16  # a record has two levels
PING_PERIOD_S = 2.0  # the period of announcements, so that a node that returns misses at most one
PINGS_PER_ROUND = 3  # pings a round beyond the entry points: a bucket of 20 is covered in about a minute
REMEMBERED_PEERS = 20  # one of hivemind's buckets

_background: set[asyncio.Task[Any]] = set()  # asyncio holds tasks weakly; hivemind's 3 s bounds these
_patched = False


class TooDeep(Exception):
    pass


class SafeMsgpack(MSGPackSerializer):  # type: ignore[misc]
    """hivemind's serializer recurses in C for each nested tuple, and 10 KB of them from a peer crash it."""

    @classmethod
    def loads(cls, buf: bytes) -> Any:
        _check_depth(buf, 0)
        return MSGPackSerializer.loads(buf)


def _check_depth(data: bytes, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise TooDeep(f"a value is nested more than {_MAX_DEPTH} deep")
    with suppress(ValueError, TypeError, msgpack.UnpackException):  # hivemind will say what is wrong with it
        msgpack.unpackb(data, strict_map_key=False, ext_hook=lambda _, inner: _check_depth(inner, depth + 1))


def free_reply_lock() -> None:
    """A process's DHTs reply under one lock. One that died holding it would silence all later ones."""
    if (lock := getattr(MPFuture, "_update_lock", None)) is not None:
        lock.acquire(timeout=_REPLY_S)
        with suppress(ValueError):  # its holder was only slow
            lock.release()


def make_reads_block(dht: DHT) -> None:
    """uvloop leaves the pipe non-blocking, so a request that arrives in pieces (over 16 KiB) kills the DHT.

    The flag is shared with our copy of the reading end. hivemind has no public way to that copy.
    """
    if (pipe := getattr(dht, "_inner_pipe", None)) is not None:
        os.set_blocking(pipe.fileno(), True)


def patch_node(dht: DHT, node: DHTNode) -> None:
    """Runs in the DHT's process. Only the first call does anything."""
    global _patched
    if not _patched:
        _patched = True
        node.protocol.serializer = SafeMsgpack
        spawn(_keep_in_touch(dht, node))


async def hang_up(dht: DHT, node: DHTNode) -> None:
    """p2pd would go on using connections from an address that is gone, until its keep-alive fails in 40 s."""
    for peer in await node.p2p.list_peers():
        await node.p2p._client.disconnect(peer.peer_id)


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def _keep_in_touch(dht: DHT, node: DHTNode) -> None:
    """Ping a few peers for ever.

    hivemind drops a peer after one missed reply and never rejoins, so a pause would cut us off for good.
    And a node that asks nothing of anyone would hand out the names of dead peers for ever.
    """
    entry_points = [PeerID.from_base58(Multiaddr(peer)["p2p"]) for peer in dht.initial_peers or ()]
    remembered: list[PeerID] = []
    while node.is_alive:
        current = list(node.protocol.routing_table.peer_id_to_uid)
        remembered = list(dict.fromkeys(current + remembered))[:REMEMBERED_PEERS]
        everyone = list({*current, *remembered})
        called = random.sample(everyone, min(len(everyone), PINGS_PER_ROUND)) if current else everyone
        for peer in {*entry_points, *called}:
            spawn(node.protocol.call_ping(peer))
        await asyncio.sleep(PING_PERIOD_S)

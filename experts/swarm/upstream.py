"""The only module that imports hivemind, and the workarounds for its faults.

`node/lookup.py` also replaces its reads and writes, which wait for frozen nodes.
"""

# Other modules use the imported names.
# ruff: noqa: F401

import asyncio
import multiprocessing
import os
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

_background: set[asyncio.Task[Any]] = set()  # asyncio holds tasks weakly; hivemind's 3 s bounds these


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


def put_sockets_in(folder: str) -> None:
    """For every p2pd, and client of one, that this process starts. hivemind has no setting for it."""
    P2P._UNIX_SOCKET_PREFIX = f"/unix{folder}/"


def patch_node(node: DHTNode) -> None:
    """Runs in the DHT's process."""
    node.protocol.serializer = SafeMsgpack


async def dial(node: DHTNode, address: str) -> None:
    place, _, name = address.rpartition("/p2p/")
    await node.p2p._client.connect(PeerID.from_base58(name), [Multiaddr(place)])


async def hang_up(dht: DHT, node: DHTNode) -> None:
    """p2pd would go on using connections from an address that is gone, until its keep-alive fails in 40 s."""
    for peer in await node.p2p.list_peers():
        await node.p2p._client.disconnect(peer.peer_id)


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task

"""The names that we use from hivemind, imported so that the process's settings stay as they were."""

import contextlib
import multiprocessing
import os

import torch.multiprocessing

_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)

from hivemind.averaging import DecentralizedAverager  # noqa: E402
from hivemind.averaging.control import AveragingStage  # noqa: E402
from hivemind.dht import DHT, DHTID, DHTNode  # noqa: E402
from hivemind.dht.storage import DictionaryDHTValue  # noqa: E402
from hivemind.dht.validation import DHTRecord  # noqa: E402
from hivemind.p2p import P2P, PeerID  # noqa: E402
from hivemind.utils import MPFuture  # noqa: E402
from hivemind.utils.multiaddr import Multiaddr  # noqa: E402

# The import switches torch to `file_system`, which starts a torch_shm_manager and can leak files.
if "HIVEMIND_MEMORY_SHARING_STRATEGY" not in os.environ:
    torch.multiprocessing.set_sharing_strategy(_sharing_strategy)
# It also makes locks, which fixes the start method: the user's own set_start_method would raise.
multiprocessing.set_start_method(_start_method, force=True)

__all__ = [
    "DHT",
    "DHTID",
    "P2P",
    "AveragingStage",
    "DHTNode",
    "DHTRecord",
    "DecentralizedAverager",
    "DictionaryDHTValue",
    "Multiaddr",
    "PeerID",
]

_REPLY_S = 2.0  # a live DHT holds the lock for one write to a pipe


def free_reply_lock() -> None:
    """A process's DHTs reply under one lock. One that died holding it would silence all later ones."""
    if (lock := getattr(MPFuture, "_update_lock", None)) is not None:
        lock.acquire(timeout=_REPLY_S)
        with contextlib.suppress(ValueError):  # its holder was only slow
            lock.release()

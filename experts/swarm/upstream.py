"""The names that we use from hivemind, imported so that the process's settings stay as they were."""

import contextlib
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.multiprocessing


@contextlib.contextmanager
def _postponed(name: str) -> Iterator[None]:
    """Within it, `import package.module` leaves the module for its package to load on first use."""

    class StandIn(ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            if attribute.startswith("__"):  # the import system's own questions
                raise AttributeError(attribute)
            withdraw()
            return getattr(importlib.import_module(name), attribute)

    def withdraw() -> None:
        if isinstance(sys.modules.get(name), StandIn):
            del sys.modules[name]

    if hasattr(importlib.import_module(name.rpartition(".")[0]), "__getattr__"):  # scipy since 1.9
        sys.modules.setdefault(name, StandIn(name))
    try:
        yield
    finally:
        withdraw()


_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)

# Over half of hivemind's import time, for a solver that only averagers with a stated bandwidth use.
with _postponed("scipy.optimize"):
    from hivemind.averaging import DecentralizedAverager
    from hivemind.averaging.control import AveragingStage
    from hivemind.dht import DHT, DHTID, DHTNode
    from hivemind.dht.storage import DictionaryDHTValue
    from hivemind.dht.validation import DHTRecord, RecordValidatorBase
    from hivemind.p2p import P2P, PeerID
    from hivemind.proto import p2pd_pb2
    from hivemind.utils import MPFuture, MSGPackSerializer
    from hivemind.utils.multiaddr import Multiaddr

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
    "MSGPackSerializer",
    "Multiaddr",
    "PeerID",
    "RecordValidatorBase",
    "p2pd_pb2",
]

_REPLY_S = 2.0  # a live DHT holds the lock for one write to a pipe


def free_reply_lock() -> None:
    """A process's DHTs reply under one lock. One that died holding it would silence all later ones."""
    if (lock := getattr(MPFuture, "_update_lock", None)) is not None:
        lock.acquire(timeout=_REPLY_S)
        with contextlib.suppress(ValueError):  # its holder was only slow
            lock.release()

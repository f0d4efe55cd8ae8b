"""The names that we use from hivemind, imported so that the process's settings stay as they were."""

import multiprocessing
import os

import torch.multiprocessing

_sharing_strategy = torch.multiprocessing.get_sharing_strategy()
_start_method = multiprocessing.get_start_method(allow_none=True)

from hivemind.averaging import DecentralizedAverager  # noqa: E402
from hivemind.dht import DHT, DHTID, DHTNode  # noqa: E402
from hivemind.dht.storage import DictionaryDHTValue  # noqa: E402
from hivemind.dht.validation import DHTRecord  # noqa: E402
from hivemind.p2p import P2P, PeerID  # noqa: E402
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
    "DHTNode",
    "DHTRecord",
    "DecentralizedAverager",
    "DictionaryDHTValue",
    "Multiaddr",
    "PeerID",
]

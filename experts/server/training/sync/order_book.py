"""The latest order that names each of a server's experts. From it, a new trainer learns of the others."""

import threading
from collections.abc import Iterable

from experts.wire.frames import Header
from experts.wire.manifest import as_of, read_manifest


class OrderBook:
    """An order replaces the last for all the experts in its manifest, so it holds one for each job."""

    def __init__(self, uids: Iterable[str]) -> None:
        self._orders: dict[str, Header | None] = dict.fromkeys(uids)
        self._last: Header | None = None
        self._lock = threading.Lock()

    def of(self, uid: str) -> Header | None:
        return self._orders[uid]

    def note(self, order: Header | None) -> None:
        """Call it before the weights that the order made can be seen. Noting it again costs nothing."""
        with self._lock:
            if order and order is not self._last:
                self._last, version = order, as_of(order)
                for uid in read_manifest(order):
                    if uid in self._orders and as_of(self._orders[uid]) < version:
                        self._orders[uid] = order

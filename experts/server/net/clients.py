"""Whose each open connection is."""

import threading
from collections import Counter
from collections.abc import Hashable


class Clients:
    """Contains the id of every client with an open connection. Its length is the number of connections."""

    def __init__(self) -> None:
        self._owners: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._owners)

    def __contains__(self, client: str) -> bool:
        return client in self._counts

    def add(self, connection: Hashable, client: str) -> None:
        """Only the connection's own thread may add or remove it."""
        if self._owners.get(connection) != client:
            self.remove(connection)
            with self._lock:
                self._owners[connection] = client
                self._counts[client] += 1

    def remove(self, connection: Hashable) -> str | None:
        """Returns whose it was."""
        with self._lock:
            if (client := self._owners.pop(connection, None)) is not None:
                self._counts[client] -= 1
                if not self._counts[client]:
                    del self._counts[client]
            return client

"""The rows a second that each replica has lately been asked for."""

import time
from collections.abc import Collection

from experts.server.replica import Replica

_WINDOW_S = 1.0  # as for the load, so that demand changes no record that would have stayed the same


class Demand:
    def __init__(self) -> None:
        self._marked_at = time.monotonic()
        self._rows: dict[str, int] = {}
        self._rates: dict[str, float] = {}

    def rates(self, replicas: Collection[Replica]) -> dict[str, float]:
        """A replica counts from when it is first seen here."""
        now, rows = time.monotonic(), {replica.uid: replica.rows for replica in replicas}
        marks = {uid: min(count, self._rows.get(uid, count)) for uid, count in rows.items()}
        if (seconds := now - self._marked_at) >= _WINDOW_S:
            self._rates = {uid: round((rows[uid] - marks[uid]) / seconds, 2) for uid in rows}
            self._marked_at, marks = now, rows
        self._rows = marks
        return self._rates

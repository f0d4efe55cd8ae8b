"""The other servers' replicas of this server's experts, as the DHT lists them."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import FIRST_LOOKUP_S, Directory, Watch

_RECORDS_S = 2.0  # how old our view of a peer's version may be


class Kin:
    """`on_news` is called, on the directory's thread, with the name of an expert whose pool was read."""

    def __init__(
        self, own_id: str, identities: Mapping[str, str], on_news: Callable[[str], None] = lambda uid: None
    ) -> None:
        self._own_id, self._identities, self._on_news = own_id, identities, on_news
        self._records: dict[str, list[ReplicaRecord]] = {}
        self._watches: list[Watch] = []

    def start(self, directory: Directory) -> None:
        """Returns when every pool has been read once, or the DHT has had its time."""
        deadline = time.monotonic() + FIRST_LOOKUP_S
        self._watches = [
            directory.watch(uid, partial(self._note, uid), _RECORDS_S) for uid in self._identities
        ]
        while len(self._records) < len(self._identities) and time.monotonic() < deadline:
            time.sleep(0.02)

    def of(self, uid: str) -> list[ReplicaRecord]:
        """Those of our identity, the newest weights first."""
        return self._records.get(uid, [])

    def among(self, uid: str, records: list[ReplicaRecord]) -> list[ReplicaRecord]:
        peers = [r for r in records if r.identity == self._identities[uid] and r.id != self._own_id]
        return sorted(peers, key=lambda record: record.version, reverse=True)

    def close(self) -> None:
        self._watches = []

    def _note(self, uid: str, records: list[ReplicaRecord]) -> None:
        self._records[uid] = self.among(uid, records)
        self._on_news(uid)

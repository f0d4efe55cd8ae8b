import os
import signal
import time

from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import MPFuture
from experts.wire.frames import VERSION


def record(uid="ffn.0", id="a", **fields):
    required = {"address": ("127.0.0.1", 4000), "identity": "f" * 64, "protocol": VERSION, "started": 1.0}
    return ReplicaRecord(uid=uid, id=id, **{**required, **fields})


def eventually(condition, timeout_s=10.0):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class Watcher:
    """Keeps every pool that a watch delivers."""

    def __init__(self, dht, uid="ffn.0", period_s=0.2):
        self.pools = []
        self.watch = Directory.of(dht).watch(uid, self.pools.append, period_s)

    def sees(self, *ids, timeout_s=10.0):
        return eventually(lambda: self.pools and [r.id for r in self.pools[-1]] == list(ids), timeout_s)


async def die_in_mid_reply(dht, node):
    MPFuture._update_lock.acquire()
    os.killpg(0, signal.SIGKILL)

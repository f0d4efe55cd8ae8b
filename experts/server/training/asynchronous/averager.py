"""The averaging helper's program: hivemind's averager, made to serve any experts in turn.

It reads a line of JSON and writes one, for each half of a round. Arguments: the server's pid, the descriptor
of the values, the server's host, and addresses in the swarm.
"""

import asyncio
import ctypes
import hashlib
import json
import mmap
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from experts import scratch
from experts.owner import watch_owner

if __name__ == "__main__":  # before the imports below, which take seconds

    def leave(*_: object) -> None:
        scratch.remove()
        os._exit(0)  # the DHT and the averager follow by themselves

    signal.signal(signal.SIGTERM, leave)
    watch_owner(int(sys.argv[1]), leave)
    multiprocessing.set_start_method("fork")  # hivemind's futures work across nothing else

import torch

from experts.swarm.node import lifetime
from experts.swarm.node.dht import start_node
from experts.swarm.node.process import START_TIMEOUT_S
from experts.swarm.upstream import DHT, AveragingStage, DecentralizedAverager

_MATCHMAKING_S = 1.0  # how long a group stays open; hivemind's 5 s is sized for the internet
_CHUNK_S = 10.0  # a peer that sends nothing for this long is left out of the round
_POLL_S = 0.005  # hivemind has no event for a group that has formed
_LOOK_S = 0.1  # between looks for the others: ten while a group is open
_SHARES = 1024  # hivemind divides the work among peers in proportion to a tensor of this size


class PacedDHT:
    """hivemind's search for a group reads the DHT with no pause, which takes a core across the swarm."""

    def __init__(self, dht: DHT) -> None:
        self._dht, self._due = dht, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dht, name)

    async def get(self, *args: Any, **kwargs: Any) -> Any:
        await asyncio.sleep(self._due - time.monotonic())
        self._due = time.monotonic() + _LOOK_S
        return await self._dht.get(*args, **kwargs)


class Averager(DecentralizedAverager):  # type: ignore[misc]
    """Averages, in place, whatever the file `values_fd` holds at the time."""

    def __init__(self, dht: DHT, values_fd: int) -> None:
        self._values_fd, self._owner_pid, self._sockets = values_fd, os.getpid(), scratch.folder()
        self._double = multiprocessing.RawValue(ctypes.c_bool)
        super().__init__(
            [torch.zeros(_SHARES)],
            PacedDHT(dht),
            start=False,
            prefix="experts_averaging",
            min_matchmaking_time=_MATCHMAKING_S,
            request_timeout=_MATCHMAKING_S * 0.75,
            next_chunk_timeout=_CHUNK_S,
            allow_state_sharing=False,
        )
        self.start()
        self.wait_until_ready(START_TIMEOUT_S)

    def run(self) -> None:
        os.setpgid(0, 0)
        try:
            lifetime.detach(self._owner_pid, self._sockets)
            super().run()
        finally:
            lifetime.end()

    @contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        dtype = torch.float64 if self._double.value else torch.float32
        yield [torch.frombuffer(mmap.mmap(self._values_fd, 0), dtype=dtype)]

    def find_group(self, group: str, versions: Any, wait_s: float) -> None:
        """Returns when the search for those who name the same `group` is over. `exchange` must follow."""
        self.set_group_bits("".join(f"{byte:08b}" for byte in hashlib.sha256(group.encode()).digest()[:16]))
        # No retries: they would come a second later, with values that are stale by then.
        self._round = self.step(
            versions, timeout=wait_s, allow_retries=False, require_trigger=True, wait=False
        )
        deadline = time.monotonic() + wait_s + _CHUNK_S
        while self._round.stage is not AveragingStage.AWAITING_TRIGGER and not self._round.done():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the search for a group did not end in {wait_s + _CHUNK_S:g} s")
            time.sleep(_POLL_S)

    def exchange(self, double: bool) -> list[Any]:
        """Averages with the group, and returns each member's `versions`. Raises if no group was found."""
        self._double.value = double
        self._round.allow_allreduce()
        return list(self._round.result().values())


def _serve(values_fd: int, host: str, peers: list[str]) -> None:
    dht = start_node(peers, host=host, open_to_all=True)  # the server has checked, and passed its secret on
    averager = Averager(dht, values_fd)
    print("{}", flush=True)
    for line in sys.stdin:
        if not (dht.is_alive() and averager.is_alive()):
            raise RuntimeError("hivemind's process has ended")
        averager.find_group(**json.loads(line))
        print("{}", flush=True)
        request = json.loads(sys.stdin.readline())
        try:
            reply: dict[str, object] = {"versions": averager.exchange(**request)}
        except Exception as error:
            reply = {"missed": repr(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except Exception as error:
        print(json.dumps({"fault": repr(error)}), flush=True)
    finally:
        leave()

"""hivemind's averager, made to serve any experts in turn. Only the averaging helper imports this."""

import ctypes
import hashlib
import mmap
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from experts.swarm import lifetime
from experts.swarm.dht import START_TIMEOUT_S
from experts.swarm.upstream import DHT, DecentralizedAverager

_MATCHMAKING_S = 1.0  # how long a group stays open; hivemind's 5 s is sized for the internet
_CHUNK_S = 10.0  # a peer that sends nothing for this long is left out of the round
_SHARES = 1024  # hivemind divides the work among peers in proportion to a tensor of this size


class Averager(DecentralizedAverager):  # type: ignore[misc]
    """Averages, in place, whatever the file `values_fd` holds at the time."""

    def __init__(self, dht: DHT, values_fd: int) -> None:
        self._values_fd, self._owner_pid = values_fd, os.getpid()
        self._double = multiprocessing.RawValue(ctypes.c_bool)
        super().__init__(
            [torch.zeros(_SHARES)],
            dht,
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
            lifetime.detach(self._owner_pid)
            super().run()
        finally:
            lifetime.end()

    @contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        dtype = torch.float64 if self._double.value else torch.float32
        yield [torch.frombuffer(mmap.mmap(self._values_fd, 0), dtype=dtype)]

    def average(self, group: str, double: bool, news: Any, wait_s: float) -> list[Any]:
        """One round with those who name the same `group`. Returns each member's `news`."""
        self._double.value = double
        self.set_group_bits("".join(f"{byte:08b}" for byte in hashlib.sha256(group.encode()).digest()[:16]))
        return list(self.step(gather=news, timeout=wait_s).values())

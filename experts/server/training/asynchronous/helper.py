"""The one averaging helper of a server, from the server's side.

hivemind's averager forks and shares its DHT's pipe. In a fresh program with a DHT of its own, it inherits
no CUDA context, thread or socket of the server's.
"""

import json
import mmap
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, Any

import torch

from experts.errors import Busy, SwarmError
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses, place_of
from experts.swarm.upstream import DHT

_START_S = 120.0  # importing torch takes seconds, and many times that on a crowded machine
_ROUND_S = 30.0  # beyond the wait for a group: three of the averager's timeouts for a silent peer
_SLOWEST_BYTES_PER_S = 1e6  # a round may take as long as such a link needs
_EXIT_S = 1.0  # it has only a folder to remove
_POLL_S = 0.1  # how soon a wait notices that the server is stopping


class AveragerHelper:
    """For one thread. Its methods raise SwarmError or OSError if it fails, and then it must be closed."""

    def __init__(self, dht: DHT, stopped: threading.Event) -> None:
        place, secret = place_of(dht), DhtChannel.of(dht).secret
        # The entry points too, since only they relay.
        peers = [dht.nearby_address, *dht.initial_peers] if place.exposed else addresses(dht)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("EXPERTS_SECRET")
        }
        inherited |= {"EXPERTS_SECRET": secret.text} if secret else {}
        self._stopped = stopped
        self._values = _nameless_file()
        fd, main = self._values.fileno(), f"{__package__}.averager_main"
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-m", main, str(fd), str(os.getpid()), place.ip, *peers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[fd],
            cwd="/",  # -m would import from the working folder first
            env={**inherited, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the server
        )

    def await_start(self) -> None:
        self._reply(_START_S)

    def find_group(self, group: str, news: Any, wait_s: float) -> None:
        """Returns when the search is over. `exchange` must follow."""
        self._ask({"group": group, "news": news, "wait_s": wait_s}, wait_s + _ROUND_S)

    def exchange(self, values: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        """The group's mean, and each member's `news`. Raises Busy if the round did not happen."""
        self._values.truncate(values.nbytes)
        shared = torch.frombuffer(mmap.mmap(self._values.fileno(), 0), dtype=values.dtype)
        shared.copy_(values)
        timeout_s = _ROUND_S + 2 * values.nbytes / _SLOWEST_BYTES_PER_S
        reply = self._ask({"double": values.dtype is torch.float64}, timeout_s)
        if "missed" in reply:
            raise Busy(reply["missed"])
        return shared.clone(), reply["news"]

    def close(self) -> None:
        with self._process, self._values:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_S)
            self._process.kill()

    def _ask(self, order: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        return self._reply(timeout_s)

    def _reply(self, timeout_s: float) -> dict[str, Any]:
        assert self._process.stdout
        deadline, line, poll = time.monotonic() + timeout_s, b"", select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if self._stopped.is_set() or time.monotonic() > deadline:
                raise SwarmError(f"its helper did not answer in {timeout_s:.0f} s")
            if poll.poll(_POLL_S * 1000):
                if not (more := self._process.stdout.read(1 << 16)):
                    raise SwarmError("its helper has ended")
                line += more
        reply: dict[str, Any] = json.loads(line)
        if "fault" in reply:
            raise SwarmError(reply["fault"])
        return reply


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        return open(os.memfd_create("experts-averaging"), "r+b")
    return tempfile.TemporaryFile()

"""One server process of a local swarm, from the owner's side."""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress

import cloudpickle

from experts.errors import ExpertsError
from experts.local import child
from experts.server import heap
from experts.server.options import ServerOptions

START_TIMEOUT_S = 120.0  # importing torch takes seconds, and many times that on a cold or crowded machine
_EXIT_S = 10.0  # beyond the drain timeout


class LocalServer:
    """`id` is its replicas' id in `LoadBalancer.stats()`."""

    def __init__(
        self, peers: Sequence[str], namespace: str, options: ServerOptions, pickled_modules: bytes
    ) -> None:
        self.id = options.id
        self._drain_timeout_s = options.drain_timeout_s
        self._ready = False
        news_fd, child_news_fd = os.pipe()
        self._news = open(news_fd, "rb", buffering=0)  # noqa: SIM115
        # A nameless file and not a pipe: writing never blocks, and nothing is left to clean up.
        with tempfile.TemporaryFile() as orders, open(child_news_fd, "wb"):
            pickle.dump([os.path.abspath(entry) for entry in sys.path], orders)
            cloudpickle.dump((list(peers), namespace, options, pickled_modules), orders)
            orders.seek(0)
            fds = (orders.fileno(), child_news_fd)
            start = f"import runpy; runpy.run_path({child.__file__!r}, run_name='__main__')"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, *map(str, fds), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                # Idle OpenMP threads spin by default, on cores that the other servers need.
                env={"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "0", **heap.environment(), **os.environ},
                # A notebook's interrupt goes to the whole group, and should not end the swarm.
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_ready(self, timeout: float = START_TIMEOUT_S) -> None:
        """Returns once it is published and takes calls. Raises ExpertsError with its reason if it cannot."""
        if self._ready:
            return
        news = b""
        if not self._news.closed:
            poll = select.poll()
            poll.register(self._news, select.POLLIN)
            if not poll.poll(timeout * 1000):
                raise ExpertsError(f"server {self.id} was not ready after {timeout:g} s")
            news = self._news.read(1 << 16)
        self._ready = news.startswith(b"\0")
        if not self._ready:
            self.stop()
            reason = news.decode(errors="replace") or f"it exited with status {self._process.returncode}"
            raise ExpertsError(f"server {self.id} did not start: {reason}")

    def kill(self) -> None:
        """`kill -9`: no draining and no goodbye. Returns once the process is gone."""
        self._process.kill()
        self._process.wait(_EXIT_S)
        self._news.close()

    def stop(self) -> None:
        """SIGTERM: it withdraws, finishes its calls and exits."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._drain_timeout_s + _EXIT_S)
        self.kill()

"""Starts the other ranks, gives them orders, and watches them."""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import cloudpickle
import torch
import torch.distributed as dist
from torch import nn

from experts.errors import RankLost, UsageError
from experts.server.parallel import collectives, follower
from experts.server.parallel.mirror import Failed, Order, Post
from experts.server.parallel.shards import device_of

_LOAD_S = 3600.0  # a rank may have to download its shards
_POLL_S = 0.1  # how soon a wait notices a rank that has died
_DYING_S = 1.0  # from the end of its connections to its exit status


class Ranks:
    """Once `failure` is set the ranks are out of step for good, and the server must end."""

    def __init__(
        self, modules: Mapping[str, nn.Module], size: int, device: torch.device, threads: int
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"--tensor-parallel needs CPU or CUDA devices, not {device.type}")
        if device.type == "cuda" and (device.index or 0) + size > torch.cuda.device_count():
            raise UsageError(
                f"{size} ranks from {device} on need more than this host's {torch.cuda.device_count()} GPUs"
            )
        self.size, self.device = size, device
        self._failure: str | None = None
        self._cause = ""
        self._handles, self._dropped = itertools.count(), deque[int]()
        self._lock = threading.Lock()  # of the pipes
        self._others: list[tuple[subprocess.Popen[bytes], Connection]] = []
        with ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="experts-ranks-"))
            for _ in range(1, size):
                self._others.append(_start(stack))
            try:
                for rank, (_, pipe) in enumerate(self._others, 1):
                    post = Post(modules, rank, size, device_of(device, rank), threads, self._folder)
                    pipe.send_bytes(cloudpickle.dumps(post))
            except OSError:
                raise self.fail("a rank ended as it started") from None
            self._stack = stack.pop_all()

    @property
    def failure(self) -> str | None:
        for rank, (process, _) in enumerate(self._others, 1):
            if process.poll() is not None:
                return f"its rank {rank} has ended, with status {process.returncode}{self._cause}"
        return self._failure and self._failure + self._cause

    def join(self) -> None:
        """Returns when every rank has loaded. Raises RankLost."""
        self._hear_all(_LOAD_S, f"a rank had not loaded after {_LOAD_S:g} s")
        self._tell(b"")
        collectives.join(self._folder, 0, self.size, self.device)
        self._stack.callback(dist.destroy_process_group)

    def handle_for(self, owner: object) -> int:
        """A name for something that the other ranks keep for as long as `owner` lives."""
        handle = next(self._handles)
        weakref.finalize(owner, self._dropped.append, handle)
        return handle

    def order(self, order: Order | None, tensors: Sequence[torch.Tensor] = ()) -> None:
        """Needs the device's turn, but for None, which only passes on what was dropped."""
        with self._lock:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            if order is not None or dropped:
                self._tell(pickle.dumps((dropped, order, [(one.shape, one.dtype) for one in tensors])))
        for tensor in tensors:
            collectives.broadcast(tensor.detach().contiguous())

    def agree_on(self, error: Exception) -> None:
        """Returns if the last order raised on every other rank too. If not, raises RankLost."""
        self._cause = f", after rank 0 met {error!r:.200}"
        self.order(Failed())
        self._hear_all(collectives.AGREE_S, "its ranks are out of step")
        self._cause = ""

    def fail(self, reason: str) -> RankLost:
        # A dying rank's sockets close first, and its exit is the better reason.
        deadline = time.monotonic() + _DYING_S
        while not self.failure and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._failure = self._failure or reason
        return RankLost(self.failure)

    def close(self) -> None:
        self._stack.close()

    def _hear_all(self, timeout_s: float, reason: str) -> None:
        deadline = time.monotonic() + timeout_s
        for _, pipe in self._others:
            while not pipe.poll(_POLL_S):
                if self.failure or time.monotonic() > deadline:
                    raise self.fail(reason)
            try:
                pipe.recv_bytes()
            except (EOFError, OSError):
                raise self.fail("a rank has closed its pipe") from None

    def _tell(self, message: bytes) -> None:
        try:
            if not self.failure:
                for _, pipe in self._others:
                    pipe.send_bytes(message)
                return
        except OSError:
            pass
        raise self.fail("a rank has closed its pipe")


def _start(stack: ExitStack) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        start = f"import runpy; runpy.run_path({follower.__file__!r}, run_name='__main__')"
        process = subprocess.Popen(
            [sys.executable, "-c", start, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the server
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    ours.send_bytes(pickle.dumps([os.path.abspath(entry) for entry in sys.path]))
    return process, ours

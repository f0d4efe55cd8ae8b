"""The parts of one of the hub's files that this machine has fetched. Any number of processes may share it.

It is one sparse file: the parts lie where they do in the original, and a list of them follows its end.
"""

import bisect
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from experts.models.storage.tensors import Span

_ENTRY = re.compile(rb"\[(\d+) (\d+)\]")  # one that a full disk cut short does not match
_CLAIM_S = 60.0  # after this, a part that another process is fetching is fetched here too

_lock = threading.Lock()  # not an attribute, since a checkpoint is copied with its model


class RangeCache:
    """Its methods raise OSError."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self._size = path, size
        self._edges: list[int] = []  # where the held spans start and stop, in turn
        self._listed = b""  # the mark of the file that `_edges` describes
        self._read_to = 0

    def missing(self, span: Span) -> list[Span]:
        with _lock, self._open() as descriptor:
            self._catch_up(descriptor)
            first, last = bisect.bisect_right(self._edges, span[0]), bisect.bisect_left(self._edges, span[1])
            edges = [span[0], *self._edges[first:last], span[1]][first % 2 :]
            return [gap for gap in zip(edges[::2], edges[1::2], strict=False) if gap[0] < gap[1]]

    def write(self, start: int, chunks: Iterable[bytes]) -> None:
        """What has come is kept, even if `chunks` raises."""
        with self._open() as descriptor, open(descriptor, "r+b", closefd=False) as file:
            stop = file.seek(start)
            try:
                for chunk in chunks:
                    stop += file.write(chunk)
            finally:
                if stop > start:
                    file.flush()
                    os.fsync(descriptor)  # or after a power cut, the list could name zeros
                    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
                    os.write(descriptor, b"[%d %d]" % (start, stop))

    def read_into(self, offset: int, target: memoryview) -> None:
        with open(self.path, "rb") as file:
            file.seek(offset)
            if os.pread(file.fileno(), 16, self._size) != self._listed or file.readinto(target) < len(target):
                raise OSError(f"{self.path} was removed while it was in use")

    @contextmanager
    def claim(self, span: Span) -> Iterator[None]:
        """Keeps processes that start together from all fetching the same part."""
        deadline = time.monotonic() + _CLAIM_S
        with open(lock := self.path.with_name(f"{span[0]}.lock"), "a") as file:
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.05)
                except OSError:  # a file system without locks
                    break
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)

    @contextmanager
    def _open(self) -> Iterator[int]:
        if not self.path.exists():
            self._create()
        descriptor = os.open(self.path, os.O_RDWR if os.access(self.path, os.W_OK) else os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _create(self) -> None:
        """With a random mark at the head of its list, which tells it from one that was removed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        mark = os.urandom(8).hex()
        with open(draft := self.path.with_name(f"{mark}.new"), "wb") as file:
            file.seek(self._size)
            file.write(mark.encode())
        try:
            os.link(draft, self.path)
        except OSError:  # another was first, or the file system has no links
            if not self.path.exists():
                draft.rename(self.path)
        draft.unlink(missing_ok=True)

    def _catch_up(self, descriptor: int) -> None:
        if (mark := os.pread(descriptor, 16, self._size)) != self._listed:
            self._listed, self._edges, self._read_to = mark, [], self._size
        fresh = os.pread(descriptor, max(os.fstat(descriptor).st_size - self._read_to, 0), self._read_to)
        self._read_to += fresh.rfind(b"]") + 1
        for entry in _ENTRY.findall(fresh):
            start, stop = map(int, entry)
            first, last = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)

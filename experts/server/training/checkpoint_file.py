"""One expert's file in a folder that several replicas may share. It only ever moves forward."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from experts.server.training import checkpoint_format
from experts.server.training.base import State
from experts.server.training.checkpoint_format import CheckpointError, Owner
from experts.wire.messages import Version

_LOCK_WAIT_S = 20.0  # for another replica's write: 2 GB on a slow disk


class CheckpointFile:
    def __init__(self, folder: Path, owner: Owner) -> None:
        """Raises CheckpointError if the folder cannot be written to."""
        name = quote(owner.uid, safe="")
        self.owner = owner
        self.path = folder / f"{name}.safetensors"
        # One name for every writer, so that crashes leave one draft at most.
        self._draft, self._lock = folder / f".{name}.unfinished", folder / f".{name}.write-lock"
        self._adopted: Owner | None = None
        self._known: tuple[tuple[int, ...], Owner, Version] | None = None  # saves reading our own write
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._lock.open("ab").close()
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints in {folder} ({error.strerror}): choose another --checkpoint-dir"
            ) from None

    def read(self) -> tuple[Owner, State] | None:
        try:
            stamp = self._stamp()
            owner, state = checkpoint_format.read(self.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(
                f"checkpoint {self.path} cannot be read ({error.strerror or error}): "
                "make it readable, or choose another --checkpoint-dir"
            ) from None
        self._known = stamp, owner, state["version"]
        return owner, state

    def adopt(self, owner: Owner) -> None:
        """Lets `write` replace a state of this other owner."""
        self._adopted = owner

    def write(self, state: State) -> None:
        """Does nothing if the file is as new. Raises CheckpointError or OSError, with the file untouched."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not self._is_older_than(state["version"]):
                return
            try:
                with self._draft.open("wb") as file:
                    file.write(checkpoint_format.encode(self.owner, state))
                    file.flush()
                    os.fsync(file.fileno())
                self._draft.replace(self.path)
            finally:
                self._draft.unlink(missing_ok=True)
            self._known = self._stamp(), self.owner, state["version"]
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _is_older_than(self, version: Version) -> bool:
        if not self.path.exists():
            return True
        if not (self._known and self._known[0] == self._stamp()) and not self.read():
            return True
        assert self._known
        _, owner, stored = self._known
        if owner == self.owner:
            return stored < version
        if owner == self._adopted and stored <= version:
            return True
        raise CheckpointError(
            f"checkpoint {self.path} now belongs to identity {owner.identity}, not {self.owner.identity}: "
            "move it away, and give each run its own --checkpoint-dir"
        )

    def _stamp(self) -> tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel releases it when its holder dies."""
        deadline = time.monotonic() + _LOCK_WAIT_S
        with self._lock.open("ab") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise CheckpointError(
                            f"another server has held {self._lock} for {_LOCK_WAIT_S:g} s: is it frozen?"
                        ) from None
                    time.sleep(0.02)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the module has forked

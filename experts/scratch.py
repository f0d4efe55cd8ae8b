"""One temporary folder for each process, which does not outlast it for good, however it ends.

The process holds a lock on its folder, and the system frees that lock even after `kill -9`. Whoever finds a
folder unlocked may remove it: a DHT's process does as it follows its owner, and so does the next to start.
"""

import fcntl
import multiprocessing
import multiprocessing.util
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

ROOT = Path("/tmp")  # not TMPDIR: a socket's path must be short, and a network's file system may lack locks
_PREFIX = "balanced-experts-scratch-"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_lock = threading.Lock()
_held: tuple[str, int] | None = None  # the folder, and the descriptor that locks it


def folder() -> str:
    """Made at the first call. Only this user can enter it."""
    global _held
    with _lock:
        if _held is None or not os.path.isdir(_held[0]):
            if _held:
                os.close(_held[1])
            _held = None
            sweep()
            _held = _make()
            # After multiprocessing has closed its sockets. Unlike atexit, this also runs in its children.
            multiprocessing.util.Finalize(None, remove, exitpriority=-100)
            # hivemind's futures pass descriptors through a socket in multiprocessing's own folder.
            # The only public way to choose that is `tempfile.tempdir`, which would move the user's files too.
            # One of ours that is named there is gone, or is a parent's, which may end first.
            config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
            if Path(config.get("tempdir") or _PREFIX).name.startswith(_PREFIX):
                config["tempdir"] = _held[0]
        return _held[0]


def subfolder() -> str:
    """A new one, which its user removes."""
    return tempfile.mkdtemp(prefix="", dir=folder())


def remove() -> None:
    """For a process that is about to exit."""
    if _held:
        shutil.rmtree(_held[0], ignore_errors=True)


def sweep() -> None:
    """Removes the folders of this user's processes that have ended."""
    for path in ROOT.glob(f"{_own_prefix()}*"):
        with suppress(OSError):
            fd = _open_locked(str(path))
            try:
                if os.fstat(fd).st_uid == os.geteuid():
                    shutil.rmtree(path)
            finally:
                os.close(fd)


def _own_prefix() -> str:
    """A folder's lock shows only under its own kernel: not on another host or sandbox that shares /tmp."""
    with suppress(OSError):
        return f"{_PREFIX}{_BOOT_ID.read_text('ascii')[:8]}-"
    return f"{_PREFIX}any-"


def _make() -> tuple[str, int]:
    while True:
        path = tempfile.mkdtemp(prefix=_own_prefix(), dir=ROOT)
        with suppress(BlockingIOError, FileNotFoundError):  # another's sweep came before our lock
            fd = _open_locked(path)
            if os.path.isdir(path):
                return path, fd
            os.close(fd)


def _open_locked(path: str) -> int:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _disown() -> None:
    """A fork's copy of the descriptor would keep the lock after its parent's death."""
    global _held, _lock
    if _held:
        os.close(_held[1])
    _held, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_disown)

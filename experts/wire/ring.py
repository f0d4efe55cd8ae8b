"""Moves large payloads between two processes of one user on one host, through a ring of shared memory.

The sender copies into one slot while the receiver copies out of another, so no tensor lies in memory that a
peer can reach. A byte on a Unix socket hands each slot over, and its end shows a peer's death. Neither the
memory nor that socket has a name in a file system: both go with the last process that holds them.
"""

import fcntl
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from typing import Any

from experts.errors import ConnectionLost

VARIABLE = "EXPERTS_SHARED_MEMORY"
LEAST_BYTES = 512 << 10  # of a payload: under two slots, the copies cannot overlap
SLOT_BYTES = 256 << 10
RING_BYTES = 16 * SLOT_BYTES  # what the kernel would buffer for a receiver that is busy
MAX_RINGS = 32  # in a process. Each takes two descriptors
_SPIN_S = 2e-4  # a few times the copy of a slot
_TICK_MS = 250
_PREFIX = b"\0balanced-experts/ring/"
_TOKEN_BYTES = 16
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

Check = Callable[[float], None]  # given the time of the last progress, raises if the transfer must end

_held: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()  # one for each ring or offer


class Ring:
    """Carries one payload at a time, either way: a reply begins only when its request has been read.

    Transfers raise ConnectionLost, or what their `check` does.
    """

    def __init__(self, sock: socket.socket, fd: int) -> None:
        self._sock, self._memory = sock, memoryview(mmap.mmap(fd, RING_BYTES))
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._slots = 0  # handed to us, and not yet used
        self._read_bytes = self._total_bytes = 0

    def collected(self) -> bool:
        """For the server that brought it, once the client's next request has come."""
        with suppress(OSError):
            return bool(self._sock.recv(1))
        return False

    def write(self, pieces: Iterable[memoryview], check: Check) -> None:
        done = 0
        for piece in pieces:
            while piece:
                if done >= RING_BYTES and not done % SLOT_BYTES:
                    self._await_slot(check)
                at, count = done % RING_BYTES, min(len(piece), SLOT_BYTES - done % SLOT_BYTES)
                self._memory[at : at + count] = piece[:count]
                piece, done = piece[count:], done + count
                if not done % SLOT_BYTES:
                    self._hand_over()
        if done % SLOT_BYTES:
            self._hand_over()

    def expect(self, nbytes: int) -> None:
        """Begins a payload, which calls of `fill` then take."""
        self._read_bytes, self._total_bytes = 0, nbytes

    def fill(self, view: memoryview, check: Check) -> None:
        done = self._read_bytes
        while view:
            if not done % SLOT_BYTES:
                self._await_slot(check)
            at, count = done % RING_BYTES, min(len(view), SLOT_BYTES - done % SLOT_BYTES)
            view[:count] = self._memory[at : at + count]
            view, done = view[count:], done + count
            if not done % SLOT_BYTES and done - SLOT_BYTES + RING_BYTES < self._total_bytes:
                self._hand_over()  # the sender needs it again
        self._read_bytes = done

    def interrupt(self) -> None:
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        _release(self._sock)
        self._memory = memoryview(b"")

    def _hand_over(self) -> None:
        try:
            self._sock.send(b"\0", socket.MSG_NOSIGNAL)
        except OSError as error:
            raise ConnectionLost(f"connection lost: {error}") from None

    def _await_slot(self, check: Check) -> None:
        if not self._slots:
            check(started := time.monotonic())
            while not self._poll.poll(0) and time.monotonic() < started + _SPIN_S:
                os.sched_yield()
            while not self._poll.poll(_TICK_MS):
                check(started)
            try:
                self._slots = len(self._sock.recv(RING_BYTES // SLOT_BYTES))
            except OSError as error:
                raise ConnectionLost(f"connection lost: {error}") from None
            if not self._slots:
                raise ConnectionLost("connection closed by the peer")
        self._slots -= 1


class RingOffer:
    """A client's socket, to which a server that can reach it brings a ring. Raises OSError.

    Other users can see its name, but only the connection that carries `terms` learns the proof.
    """

    def __init__(self, connection: socket.socket) -> None:
        name, self._proof = secrets.token_bytes(_TOKEN_BYTES), secrets.token_bytes(_TOKEN_BYTES)
        self.terms = [name, self._proof, connection.getsockname()[1]]
        with ExitStack() as undo:
            self._sock = _hold(socket.socket(socket.AF_UNIX))
            undo.callback(self.close)
            self._sock.bind(_PREFIX + name.hex().encode())
            self._sock.listen(1)
            undo.pop_all()

    def collect(self) -> Ring | None:
        """Once the server has replied. None if it has brought no ring, or an unfit one."""
        with suppress(OSError), ExitStack() as undo, ExitStack() as always:
            with closing(self):
                sock = self._sock.accept()[0]
            undo.callback(_release, _hold(sock))
            _check_user(sock)
            proof, fds, _, _ = socket.recv_fds(sock, _TOKEN_BYTES, 1)
            for fd in fds:
                always.callback(os.close, fd)
                os.set_inheritable(fd, False)
            if secrets.compare_digest(proof, self._proof) and fds and _cannot_shrink(fds[0]):
                ring = Ring(sock, fds[0])
                sock.send(b"\0", socket.MSG_NOSIGNAL)
                undo.pop_all()
                return ring
        return None

    def close(self) -> None:
        _release(self._sock)


def allowed() -> bool:
    return sys.platform == "linux" and hasattr(os, "memfd_create") and os.environ.get(VARIABLE) != "0"


def bring(terms: Any, connection: socket.socket) -> Ring | None:
    """Answers an offer, without waiting. None unless its maker is this user's, and on this host.

    A connection that passes through a proxy or a tunnel comes from another port, and is left to that.
    """
    with suppress(OSError), ExitStack() as undo:
        match terms:
            case [bytes(name), bytes(proof), port] if len(name) == len(proof) == _TOKEN_BYTES:
                if port != connection.getpeername()[1]:
                    return None
            case _:
                return None
        undo.callback(_release, sock := _hold(socket.socket(socket.AF_UNIX)))
        sock.connect(_PREFIX + name.hex().encode())
        _check_user(sock)
        with open(os.memfd_create("experts-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b", 0) as file:
            os.fchmod(fd := file.fileno(), 0o600)
            os.posix_fallocate(fd, 0, RING_BYTES)  # a lack of memory is an error now, and not SIGBUS later
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            ring = Ring(sock, fd)
            socket.send_fds(sock, [proof], [fd])
        undo.pop_all()
        return ring
    return None


def _cannot_shrink(fd: int) -> bool:
    """Touching a mapping beyond its file's end is SIGBUS."""
    sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    return bool(sealed) and os.fstat(fd).st_size == RING_BYTES


def _check_user(sock: socket.socket) -> None:
    _, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(f"the peer is user {uid}")


def _hold(sock: socket.socket) -> socket.socket:
    _held.add(sock)
    if len(_held) > MAX_RINGS:
        _release(sock)
        raise OSError(f"all {MAX_RINGS} rings are in use")
    sock.setblocking(False)
    return sock


def _release(sock: socket.socket) -> None:
    _held.discard(sock)
    sock.close()


def _release_inherited() -> None:
    """A forked child that kept them open would hide our death from the peer."""
    for sock in list(_held):
        _release(sock)


os.register_at_fork(after_in_child=_release_inherited)

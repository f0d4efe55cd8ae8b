"""Frames over one connection, written from and read into tensor memory, and the count of what has passed."""

import itertools
import math
import os
import select
import socket
import struct
import time
import weakref
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from experts import allocator
from experts.errors import (
    Busy,
    ConnectionFault,
    ConnectionLost,
    ExpertsError,
    Refusal,
    ReplicaFault,
    TimedOut,
)
from experts.hosts import is_loopback, with_port
from experts.wire import codecs, frames, ring
from experts.wire.frames import Encoded, Frame, Head, Op, Prefix

Address = tuple[str, int]
_Tick = Callable[[], None] | None  # called now and then while a payload arrives
_Fill = Callable[[memoryview, float, _Tick], None]

HEARTBEAT_S = 1.0  # how often a server says that it is still working
SILENCE_S = 8.0  # eight missed heartbeats: a frozen host then costs well under 15 s
TICK_S = 0.25  # how often a blocked transfer looks at its deadline
_TICK = struct.pack("ll", 0, int(TICK_S * 1e6))
# Waking a sleeping core doubles a small call's time, so a wait that was this short last time is spun.
_SPIN_S = 0.001
_CORES = os.cpu_count() or 1
_AHEAD_BYTES = 8 << 10  # a small frame takes one read: each read hands the GIL to another thread
_PIECE_BYTES = 64 << 10  # a header takes memory as it arrives, and not as it is promised
_MAX_BUFFERS = 512  # per sendmsg; IOV_MAX is 1024
_MAX_READ = 1 << 30  # macOS refuses a single transfer of 2 GiB

_NAMED = {Op.FORWARD: "forward", Op.BACKWARD: "backward", Op.STEP: "step"} | dict.fromkeys(
    [Op.SEAL, Op.REDUCE, Op.APPLY, Op.PULL], "commit"
)
OP_NAMES = {op: _NAMED.get(op, "other") for op in Op}
OUTCOMES = ("ok", "busy", "refused", "failed", "error", "cancelled")

# From the smallest call over loopback to a large step on a slow device.
_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """A forked child that kept our sockets open would hide our death from the peer."""
    _sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def dial(address: Address, deadline: float) -> socket.socket:
    timeout_s = max(0.001, min(SILENCE_S, deadline - time.monotonic()))
    try:
        return socket.create_connection(address, timeout_s)
    except (OSError, ValueError) as error:
        raise ConnectionFault(f"cannot connect to {with_port(*address)}: {error}") from None


def _ends_here(sock: socket.socket) -> bool:
    try:
        near, far = sock.getsockname(), sock.getpeername()
    except OSError:  # it is already broken
        return False
    return sock.family != socket.AF_UNIX and (near[0] == far[0] or is_loopback(far[0]))


def _no_core_to_spare() -> bool:
    """Whether more threads want to run than the host has cores. Only Linux says."""
    try:
        fd = os.open("/proc/loadavg", os.O_RDONLY)
    except OSError:
        return False
    try:
        return int(os.read(fd, 100).split()[3].partition(b"/")[0]) > _CORES
    finally:
        os.close(fd)


class Channel:
    """One connection, used by one thread at a time. Only `interrupt` may come from another.

    Transfers raise ConnectionLost if it breaks, ConnectionFault after `silence_s` without progress,
    TimedOut at their deadline (monotonic seconds), and FrameError for bad bytes.
    """

    def __init__(self, sock: socket.socket, silence_s: float = SILENCE_S) -> None:
        self._sock = close_on_fork(sock)
        self._silence_s = silence_s
        # Kernel timeouts let one call move a whole tensor. Python's would retake the GIL per packet burst.
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)
        if sock.family != socket.AF_UNIX:  # whose usual buffer is best: one of 2 MiB is 5 to 9% slower
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        allocator.warm_up()
        self.same_host = _ends_here(sock)
        self._spin_s = 0.0 if sock.family == socket.AF_UNIX else _SPIN_S  # p2pd needs the cores
        self._brisk = False
        self._buffer = memoryview(bytearray(_AHEAD_BYTES))
        self._ahead = self._buffer[:0]  # read, and not yet taken
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._may_share = self.same_host and ring.allowed()  # until it has been tried
        self._had_large = False
        self._offer: ring.RingOffer | None = None  # a client's, until its next request
        self._brought: ring.Ring | None = None  # a server's, until then
        self._ring: ring.Ring | None = None  # carries every large payload, once both ends have it

    def shake_hands(self, deadline: float = math.inf) -> None:
        """There is nothing to prove without a secret."""

    def fileno(self) -> int:
        return self._sock.fileno()

    def readable(self, timeout_s: float = 0.0) -> bool:
        """Whether bytes, or the end of the connection, arrive within `timeout_s`."""
        if self._ahead:
            return True
        if timeout_s <= 0:
            return bool(self._poll.poll(0))
        started = time.monotonic()
        while self._brisk and time.monotonic() < started + self._spin_s:
            if self._poll.poll(0):
                return True
            if _no_core_to_spare():
                break
            os.sched_yield()
        ready = bool(self._poll.poll(timeout_s * 1000))
        self._brisk = time.monotonic() < started + self._spin_s
        return ready

    def ended(self) -> bool:
        """Whether the peer has hung up with nothing left to read. Call it when `readable`."""
        try:
            self._read_ahead()
        except ConnectionLost:
            return True
        return False

    def offer_ring(self, payload_bytes: int) -> list[Any] | None:
        """A client calls it before each request. Returns the terms for its header, if it makes an offer."""
        if self._offer:
            self._ring, self._offer = self._offer.collect(), None
        elif self._may_share and (self._had_large or payload_bytes >= ring.LEAST_BYTES):
            self._may_share = False
            with suppress(OSError):
                self._offer = ring.RingOffer(self._sock)
                return self._offer.terms
        return None

    def bring_ring(self, terms: Any) -> None:
        """A server's answer to those terms. The ring is used from the next request on."""
        if self._may_share:
            self._may_share, self._brought = False, ring.bring(terms, self._sock)

    def send(self, encoded: Encoded, deadline: float = math.inf) -> None:
        if self._ring and encoded.payload_bytes >= ring.LEAST_BYTES:
            self._write(encoded.buffers[:1], deadline)
            pieces = itertools.chain(encoded.buffers[1:], encoded.later)
            self._ring.write(pieces, partial(self.check_time, deadline=deadline))
            return
        self._write(encoded.buffers, deadline)
        for piece in encoded.later:
            self.check_time(time.monotonic(), deadline)
            self._write([piece], deadline)

    def nudge(self, encoded: Encoded) -> None:
        """Sends a few bytes without blocking. A peer that has left no room for them is cut off."""
        with suppress(OSError):
            if self._sock.sendmsg(encoded.buffers, (), socket.MSG_DONTWAIT) == sum(map(len, encoded.buffers)):
                return
        self.interrupt()

    def receive_head(self, deadline: float = math.inf) -> Head:
        return self.receive_header(self.receive_prefix(deadline), deadline)

    def receive_prefix(self, deadline: float) -> Prefix:
        self._read_ahead()
        if len(self._ahead) < frames.PREFIX.size:
            frames.check_magic(bytes(self._ahead))
        return frames.decode_prefix(self._take(frames.PREFIX.size, deadline))

    def receive_header(self, prefix: Prefix, deadline: float) -> Head:
        if brought := self._brought:
            self._ring, self._brought = brought if brought.collected() else None, None
            if not self._ring:
                brought.close()
        return frames.decode_head(prefix, self._take(prefix.header_bytes, deadline))

    def receive_body(
        self, head: Head, deadline: float = math.inf, make: frames.Allocator | None = None
    ) -> Frame:
        self.fill_body(head, frame := frames.unfilled(head, make), deadline)
        return frame

    def fill_body(self, head: Head, frame: Frame, deadline: float, on_tick: _Tick = None) -> None:
        fill = self._begin_body(head)
        for spec, tensor in zip(head.specs, frame.tensors, strict=True):
            if spec.codec:
                codecs.decode(self._reader(fill, deadline, on_tick), spec.codec, tensor)
            elif spec.nbytes:
                fill(frames.memory(tensor, spec.nbytes), deadline, on_tick)

    def skip_body(self, head: Head, deadline: float = math.inf, on_tick: _Tick = None) -> None:
        fill, scratch = self._begin_body(head), memoryview(bytearray(min(head.payload_bytes, 1 << 18)))
        for done in range(0, head.payload_bytes, len(scratch) or 1):
            fill(scratch[: head.payload_bytes - done], deadline, on_tick)

    def check_time(self, progress: float, deadline: float) -> None:
        now = time.monotonic()
        if now - progress >= self._silence_s:
            raise ConnectionFault(f"silent for {self._silence_s:g} s")
        if now >= deadline:
            raise TimedOut("did not answer within the timeout")

    def interrupt(self) -> None:
        """Ends the connection, and wakes the thread that is using it."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        if shared := self._ring:
            shared.interrupt()

    def close(self) -> None:
        self._sock.close()
        for held in filter(None, [self._offer, self._brought, self._ring]):
            held.close()

    def _begin_body(self, head: Head) -> _Fill:
        """How to read this payload."""
        if head.payload_bytes >= ring.LEAST_BYTES:
            self._had_large = True
            if self._ring:
                self._ring.expect(head.payload_bytes)
                return self._fill_from_ring
        return self._fill

    def _fill_from_ring(self, view: memoryview, deadline: float, on_tick: _Tick) -> None:
        def check(progress: float) -> None:
            if on_tick:
                on_tick()
            self.check_time(progress, deadline)

        assert self._ring
        self._ring.fill(view, check)

    def _write(self, buffers: list[memoryview], deadline: float) -> None:
        pending = buffers[::-1]
        progress = time.monotonic()
        while True:
            try:
                if sent := self._sock.sendmsg(_next_write(pending)):
                    progress = time.monotonic()
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise ConnectionLost(f"connection lost while sending: {error}") from None
            while pending and sent >= len(pending[-1]):
                sent -= len(pending.pop())
            if not pending:
                return
            pending[-1] = pending[-1][sent:]
            self.check_time(progress, deadline)

    def _take(self, count: int, deadline: float) -> memoryview:
        """The next bytes, valid until the next read."""
        if count <= len(self._ahead):
            taken, self._ahead = self._ahead[:count], self._ahead[count:]
            return taken
        data = bytearray()
        while left := count - len(data):
            self._fill(memoryview(piece := bytearray(min(left, _PIECE_BYTES))), deadline)
            data += piece
        return memoryview(data)

    def _fill(self, view: memoryview, deadline: float, on_tick: _Tick = None) -> None:
        if taken := min(len(view), len(self._ahead)):
            view[:taken] = self._ahead[:taken]
            view, self._ahead = view[taken:], self._ahead[taken:]
        progress = time.monotonic()
        while view:
            if got := self._read(view[:_MAX_READ], socket.MSG_WAITALL):
                view, progress = view[got:], time.monotonic()
            if on_tick:
                on_tick()
            if view:
                self.check_time(progress, deadline)

    def _reader(self, fill: _Fill, deadline: float, on_tick: _Tick) -> Callable[[memoryview], None]:
        def read(piece: memoryview) -> None:
            self.check_time(time.monotonic(), deadline)  # which a piece that arrives whole never looks at
            fill(piece, deadline, on_tick)

        return read

    def _read_ahead(self) -> None:
        if not self._ahead:
            self._ahead = self._buffer[: self._read(self._buffer, 0)]

    def _read(self, view: memoryview, flags: int) -> int:
        try:
            got = self._sock.recv_into(view, 0, flags)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise ConnectionLost(f"connection lost: {error}") from None
        if not got:
            raise ConnectionLost("connection closed by the peer")
        return got


def _next_write(pending: list[memoryview]) -> list[memoryview]:
    """The next buffers to write, from a list kept in reverse."""
    batch, room = [], _MAX_READ
    for buffer in pending[: -_MAX_BUFFERS - 1 : -1]:
        batch.append(buffer[:room])
        room -= len(buffer)
        if room <= 0:
            break
    return batch


class Histogram:
    __slots__ = ("counts", "total")
    bounds: tuple[float, ...] = _BOUNDS_S

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS_S) + 1)  # not cumulative; the last is past every bound
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self.total += seconds


def histograms() -> dict[str, Histogram]:
    """One for each name of an operation."""
    return {name: Histogram() for name in OP_NAMES.values()}


class Traffic:
    """All the requests to one server, counted in the same words on both sides.

    It takes no lock: CPython does not switch threads within a `+=` of numbers, and a fork inherits none.
    """

    def __init__(self) -> None:
        self.served = histograms()
        self.unserved = {(name, outcome): 0 for name in self.served for outcome in OUTCOMES[1:]}
        self.sent_bytes = self.received_bytes = 0

    def count(self, op: Op, error: BaseException | None, seconds: float) -> None:
        if error is None:
            self.served[OP_NAMES[op]].observe(seconds)
        else:
            self.unserved[OP_NAMES[op], _outcome(error)] += 1

    def requests(self) -> dict[tuple[str, str], int]:
        """By operation and outcome."""
        return {(name, "ok"): sum(one.counts) for name, one in self.served.items()} | self.unserved

    def nbytes(self) -> dict[str, int]:
        return {"sent": self.sent_bytes, "received": self.received_bytes}


def _outcome(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return "busy" if isinstance(error, Busy) else "refused"
    if isinstance(error, ReplicaFault):
        return "failed"
    return "error" if isinstance(error, ExpertsError) else "cancelled"

"""One request to a stock server: hivemind's streaming RPC, over a libp2p stream that p2pd opens for us.

The calling thread does its own I/O, as on our own carrier, so the caller's process needs no event loop.
"""

import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from experts.errors import (
    ConnectionFault,
    ConnectionLost,
    FrameError,
    RemoteExpertError,
    ReplicaFault,
    TimedOut,
)
from experts.swarm import upstream as hivemind
from experts.swarm.node import streams
from experts.swarm.stock import Listing
from experts.swarm.upstream import PeerID, p2pd_pb2
from experts.wire.messages import MAX_ERROR_CHARS
from experts.wire.tcp import SILENCE_S, close_on_fork

_PREFIX = struct.Struct(">BQ")  # the kind of message, and its length
_MESSAGE, _ERROR = 0, 1  # an empty error ends a request
_CHUNK_BYTES = 1 << 20  # a quarter of what a message may hold
_MAX_MESSAGE_BYTES = 8 << 20  # twice the chunks that servers send
_TICK_S = 0.25  # a blocked transfer looks at its deadline this often


class Stream:
    """Raises ConnectionFault, TimedOut or FrameError, and RemoteExpertError for what the server raised."""

    def __init__(self, listing: Listing, deadline: float) -> None:
        self._listing = listing
        self._deadline = deadline
        self._sock = socket.socket(socket.AF_UNIX)  # stands in until `open`

    def open(self, daemon: str, method: str) -> None:
        self._sock.close()
        peer, deadline = PeerID.from_base58(self._listing.peer), time.monotonic() + SILENCE_S
        self._sock = close_on_fork(streams.open_to(daemon, peer, f"ConnectionHandler.{method}", deadline))
        self._sock.settimeout(_TICK_S)

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            whole = hivemind.serialize_torch_tensor(tensor.detach().resolve_conj().resolve_neg().cpu())
            for chunk in hivemind.split_for_streaming(whole, _CHUNK_BYTES):
                request = hivemind.runtime_pb2.ExpertRequest(uid=self._listing.uid, tensors=[chunk])
                self._write(_PREFIX.pack(_MESSAGE, request.ByteSize()) + request.SerializeToString())
        self._write(_PREFIX.pack(_ERROR, 0))

    def receive(self, count: int, max_bytes: int) -> list[torch.Tensor]:
        """The reply's `count` tensors, which may take `max_bytes` on the wire."""
        tensors: list[torch.Tensor] = []
        chunks: list[Any] = []
        while len(tensors) < count:
            kind, length = _PREFIX.unpack(self._read(_PREFIX.size))
            max_bytes -= _PREFIX.size + length
            if kind not in (_MESSAGE, _ERROR) or max_bytes < 0:
                raise FrameError("its reply is malformed, or far larger than its schema allows")
            if kind == _ERROR:
                raise self._blame(self._read_message(p2pd_pb2.RPCError, length).message)
            for chunk in self._read_message(hivemind.runtime_pb2.ExpertResponse, length).tensors:
                chunks.append(chunk)
                if len(chunks) >= chunks[0].chunks:
                    tensors.append(_tensor(chunks))
                    chunks = []
            self.check_time(time.monotonic())
        if len(tensors) > count:
            raise FrameError(f"{len(tensors)} tensors came in place of {count}")
        return tensors

    def fileno(self) -> int:
        return self._sock.fileno()

    def readable(self, timeout_s: float) -> bool:
        poll = select.poll()
        poll.register(self._sock, select.POLLIN)
        return bool(poll.poll(1000 * max(0.0, min(timeout_s, self._deadline - time.monotonic()))))

    def check_time(self, progress: float) -> None:
        now = time.monotonic()
        if now - progress >= SILENCE_S:
            raise ConnectionFault(f"silent for {SILENCE_S:g} s")
        if now >= self._deadline:
            raise TimedOut("did not answer within the timeout")

    def close(self) -> None:
        self._sock.close()

    def _blame(self, message: str) -> Exception:
        """hivemind sends an exception's text, and not its type."""
        uid = self._listing.uid
        if message == repr(uid):  # a KeyError: the server came back with other experts
            return ReplicaFault(f"it no longer hosts {uid}")
        return RemoteExpertError(f"{uid}, on a hivemind server, raised: {message[:MAX_ERROR_CHARS]}")

    def _read_message(self, kind: Any, length: int) -> Any:
        if length > _MAX_MESSAGE_BYTES:
            raise FrameError(f"a message of {length} bytes is over the limit of {_MAX_MESSAGE_BYTES}")
        data = bytes(self._read(length))
        try:
            return kind.FromString(data)
        except Exception as error:  # protobuf's own
            raise FrameError(f"unreadable message: {error!r:.100}") from None

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self._move(self._sock.recv_into, memoryview(data))
        return data

    def _write(self, data: bytes) -> None:
        self._move(self._sock.send, memoryview(data))

    def _move(self, transfer: Callable[[memoryview], int], view: memoryview) -> None:
        progress = time.monotonic()
        while view:
            try:
                if not (moved := transfer(view)):
                    raise ConnectionLost("connection closed by the peer")
                view, progress = view[moved:], time.monotonic()
            except TimeoutError:
                pass
            except OSError as error:
                raise ConnectionLost(f"connection lost: {error}") from None
            if view:
                self.check_time(progress)


def _tensor(chunks: list[Any]) -> torch.Tensor:
    try:
        tensor: torch.Tensor = hivemind.deserialize_torch_tensor(hivemind.combine_from_streaming(chunks))
    except Exception as error:  # from numpy, torch or a codec
        raise FrameError(f"unreadable tensor: {error!r:.100}") from None
    # Not a view: autograd forbids changing one in place once it has left a Function.
    return tensor.detach()

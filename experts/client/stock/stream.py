"""One request to a stock server: hivemind's streaming RPC, over a libp2p stream that p2pd opens for us.

The calling thread does its own I/O, as on our own carrier, so the caller's process needs no event loop.
"""

import struct
import time
from collections.abc import Sequence
from typing import Any

import torch

from experts.errors import (
    FrameError,
    RemoteExpertError,
    ReplicaFault,
)
from experts.swarm import upstream as hivemind
from experts.swarm.node import streams
from experts.swarm.stock import Listing
from experts.swarm.upstream import PeerID, p2pd_pb2
from experts.wire.messages import MAX_ERROR_CHARS
from experts.wire.tcp import SILENCE_S, Channel

_PREFIX = struct.Struct(">BQ")  # the kind of message, and its length
_MESSAGE, _ERROR = 0, 1  # an empty error ends a request
_CHUNK_BYTES = 1 << 20  # a quarter of what a message may hold
_MAX_MESSAGE_BYTES = 8 << 20  # twice the chunks that servers send


class Stream(Channel):
    """Raises ConnectionFault, TimedOut or FrameError, and RemoteExpertError for what the server raised."""

    def __init__(self, daemon: str, listing: Listing, method: str, deadline: float) -> None:
        self._listing, self.deadline = listing, deadline
        peer, opened_by = PeerID.from_base58(listing.peer), time.monotonic() + SILENCE_S
        super().__init__(streams.open_to(daemon, peer, f"ConnectionHandler.{method}", opened_by))

    def send_request(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            whole = hivemind.serialize_torch_tensor(tensor.detach().resolve_conj().resolve_neg().cpu())
            for chunk in hivemind.split_for_streaming(whole, _CHUNK_BYTES):
                request = hivemind.runtime_pb2.ExpertRequest(uid=self._listing.uid, tensors=[chunk])
                self._send_message(_MESSAGE, request.SerializeToString())
        self._send_message(_ERROR, b"")

    def receive_reply(self, count: int, max_bytes: int) -> list[torch.Tensor]:
        """The reply's `count` tensors, which may take `max_bytes` on the wire."""
        tensors: list[torch.Tensor] = []
        chunks: list[Any] = []
        while len(tensors) < count:
            kind, length = _PREFIX.unpack(self._take(_PREFIX.size, self.deadline))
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
            self.check_time(time.monotonic(), self.deadline)
        if len(tensors) > count:
            raise FrameError(f"{len(tensors)} tensors came in place of {count}")
        return tensors

    def _send_message(self, kind: int, data: bytes) -> None:
        self._write([memoryview(_PREFIX.pack(kind, len(data)) + data)], self.deadline)

    def _blame(self, message: str) -> Exception:
        """hivemind sends an exception's text, and not its type."""
        uid = self._listing.uid
        if message == repr(uid):  # a KeyError: the server came back with other experts
            return ReplicaFault(f"it no longer hosts {uid}")
        return RemoteExpertError(f"{uid}, on a hivemind server, raised: {message[:MAX_ERROR_CHARS]}")

    def _read_message(self, kind: Any, length: int) -> Any:
        if length > _MAX_MESSAGE_BYTES:
            raise FrameError(f"a message of {length} bytes is over the limit of {_MAX_MESSAGE_BYTES}")
        data = bytes(self._take(length, self.deadline))
        try:
            return kind.FromString(data)
        except Exception as error:  # protobuf's own
            raise FrameError(f"unreadable message: {error!r:.100}") from None


def _tensor(chunks: list[Any]) -> torch.Tensor:
    try:
        tensor: torch.Tensor = hivemind.deserialize_torch_tensor(hivemind.combine_from_streaming(chunks))
    except Exception as error:  # from numpy, torch or a codec
        raise FrameError(f"unreadable tensor: {error!r:.100}") from None
    # Not a view: autograd forbids changing one in place once it has left a Function.
    return tensor.detach()

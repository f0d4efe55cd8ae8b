"""Copies of hosted experts that have a client's own weights. A call names their version."""

import threading
from collections import OrderedDict
from functools import partial
from typing import Any

from experts.errors import FrameError, GraphLost
from experts.server.compute.execution import Part, Program
from experts.server.hosting import identity
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.worker import Worker
from experts.wire.frames import Frame
from experts.wire.messages import Version, field, optional, unflatten

_BASE_BYTES = 1 << 14  # counted for every copy, so that the number of small ones is bounded too


class CarriedWeights:
    """Keeps the latest used under a budget. One that does not fit serves just the call that brought it."""

    def __init__(self, budget_bytes: int, worker: Worker) -> None:
        self._budget_bytes, self._worker = budget_bytes, worker
        self.nbytes = 0
        self._kept: OrderedDict[tuple[str, str], tuple[HostedReplica, int]] = OrderedDict()
        self._lock = threading.Lock()

    def resolve(self, request: Frame, program: Program) -> tuple[Frame, Program]:
        """The request less the weights that it brought, and its program on the copies. Raises GraphLost."""
        header = request.header
        named, count = field(header, "carried", list), field(header, "carried_tensors", int)
        if len(named) != len(program.parts) or not 0 <= count <= len(request.tensors):
            raise FrameError(f"{len(named)} versions and {count} weights do not fit this request")
        own = len(request.tensors) - count
        brought = unflatten(header.get("carried_tree"), request.tensors[own:])
        if type(brought) is not tuple or list(map(type, brought)) != [dict, list]:
            raise FrameError("carried weights should be a dict by version, and a list of buffers")
        weights, buffers = brought
        versions = optional(header, "buffers_of", list) or [None] * len(named)
        if not len(buffers) == len(versions) == len(named):
            raise FrameError(f"{len(buffers)} sets of buffers do not fit this request")
        parts = [
            (self._on_copy(part, one, weights) if one else part)._replace(
                buffers=moved, buffers_of=version and Version.read(version)
            )
            for part, one, moved, version in zip(program.parts, named, buffers, versions, strict=True)
        ]
        return request._replace(tensors=request.tensors[:own]), program._replace(parts=parts)

    def _on_copy(self, part: Part, named: Any, brought: dict[str, Any]) -> Part:
        key = part.replica.uid, field(named, "version", str)
        with self._lock:
            if found := self._kept.get(key):
                self._kept.move_to_end(key)
        if found:
            twin = found[0]
        elif key[1] in brought:
            twin = self._worker.call(partial(part.replica.with_weights, brought[key[1]]))
            self._keep(key, twin)
        else:
            raise GraphLost(f"it no longer holds the client's weights of {key[0]}")
        returns = field(named, "returns", list)
        return Part(twin, part.rows, training=part.training, returns=returns, reached=part.reached)

    def _keep(self, key: tuple[str, str], twin: HostedReplica) -> None:
        nbytes = _BASE_BYTES + sum(weight.nbytes for weight in identity.weights(twin.module).values())
        with self._lock:
            if key not in self._kept and nbytes <= self._budget_bytes:
                self._kept[key], self.nbytes = (twin, nbytes), self.nbytes + nbytes
            while self.nbytes > self._budget_bytes:
                self.nbytes -= self._kept.popitem(last=False)[1][1]

"""Clients' own weights: copies of hosted experts that have them, and adapters. A call names their version."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError, GraphLost, UsageError
from experts.server.compute.adapters import HostedAdapter
from experts.server.compute.execution import Part, Program
from experts.server.compute.low_rank import Term
from experts.server.hosting import identity
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.worker import Worker
from experts.wire.frames import Frame
from experts.wire.messages import Version, field, indices, optional, unflatten

_BASE_BYTES = 1 << 14  # counted for every copy, so that the number of small ones is bounded too
_TENSOR_BYTES = 512  # and for each of its tensors, even an empty one


class _Kept(NamedTuple):
    version: str
    value: Any  # a copy of the replica, or an adapter's tensors
    nbytes: int


class CarriedWeights:
    """Keeps the latest used under a budget. One that does not fit serves just the call that brought it."""

    def __init__(self, budget_bytes: int, worker: Worker) -> None:
        self._budget_bytes, self._worker = budget_bytes, worker
        self.nbytes = 0
        self._kept: OrderedDict[tuple[str, ...], _Kept] = OrderedDict()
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
            (self._with(part, one, weights) if one else part)._replace(
                buffers=moved, buffers_of=version and Version.read(version)
            )
            for part, one, moved, version in zip(program.parts, named, buffers, versions, strict=True)
        ]
        return request._replace(tensors=request.tensors[:own]), program._replace(parts=parts)

    def _with(self, part: Part, named: Any, brought: dict[str, Any]) -> Part:
        return (self._adapted if optional(named, "adapters", list) else self._on_copy)(part, named, brought)

    def _on_copy(self, part: Part, named: Any, brought: dict[str, Any]) -> Part:
        key = part.replica.uid, (version := field(named, "version", str))
        if (twin := self._find(key, version, version in brought)) is None:
            twin = self._worker.call(partial(part.replica.with_weights, brought[version]))
            self._keep(key, version, twin, identity.weights(twin.module).values())
        returns = field(named, "returns", list)
        return Part(twin, part.rows, training=part.training, returns=returns, reached=part.reached)

    def _adapted(self, part: Part, named: Any, brought: dict[str, Any]) -> Part:
        replica, listed, choices = part.replica, named["adapters"], optional(named, "choices", list)
        if replica.training or hasattr(replica.module, "stands_for"):
            flag = "--train" if replica.training else "--tensor-parallel"
            raise UsageError(f"{replica.uid} is served with {flag}, so it takes no adapter")
        found = [list(self._tensors(replica, one, brought)) for one in listed]
        returns = indices(named, "returns", 0 if choices else len(found[0]))
        if not all(type(one) is int and -1 <= one < len(listed) for one in choices or ()):
            raise FrameError(f"{choices!r:.80} does not choose among {len(listed)} adapters")
        for at in returns:
            found[0][at] = found[0][at].detach().requires_grad_()
        adapters = [
            _read_terms(field(one, "terms", list), own) for one, own in zip(listed, found, strict=True)
        ]
        # Only a lone expert's calls are batched, and never those whose rows differ.
        key = object() if choices or part.rows else str(listed)
        leaves = [found[0][at] for at in returns]
        return part._replace(adapter=HostedAdapter(replica.module, adapters, choices, leaves, key))

    def _tensors(self, replica: HostedReplica, named: Any, brought: dict[str, Any]) -> list[torch.Tensor]:
        version = field(named, "version", str)
        key, name = (replica.uid, "adapter", field(named, "line", str)), f"{replica.uid} {version}"
        tensors: list[torch.Tensor] | None = self._find(key, version, name in brought)
        if tensors is None:
            given = field(brought, name, list)
            if not all(type(one) is torch.Tensor and one.is_floating_point() for one in given):
                raise FrameError("an adapter should be a list of floating-point tensors")
            # Copies, or they would keep the request.
            tensors = self._worker.call_beside(lambda: [one.to(replica.device, copy=True) for one in given])
            self._keep(key, version, tensors, tensors)
        return tensors

    def _find(self, key: tuple[str, ...], version: str, is_brought: bool) -> Any:
        with self._lock:
            if (found := self._kept.get(key)) and found.version == version:
                self._kept.move_to_end(key)
                return found.value
        if not is_brought:
            raise GraphLost(f"it no longer holds the client's weights of {key[0]}")
        return None

    def _keep(self, key: tuple[str, ...], version: str, value: Any, tensors: Iterable[torch.Tensor]) -> None:
        names = sum(map(sys.getsizeof, (*key, version)))  # the client chose them
        new = _Kept(version, value, _BASE_BYTES + names + sum(_TENSOR_BYTES + one.nbytes for one in tensors))
        with self._lock:
            if earlier := self._kept.pop(key, None):
                self.nbytes -= earlier.nbytes
            if new.nbytes <= self._budget_bytes:
                self._kept[key], self.nbytes = new, self.nbytes + new.nbytes
            while self.nbytes > self._budget_bytes:
                self.nbytes -= self._kept.popitem(last=False)[1].nbytes


def _read_terms(settings: list[Any], tensors: list[torch.Tensor]) -> dict[str, list[Term]]:
    terms, at = dict[str, list[Term]](), 0
    for one in settings:
        match one:
            case [str(weight), float(scale), float(dropout), bool(biased)] if at + 2 + biased <= len(tensors):
                bias = tensors[at + 2] if biased else None
                terms.setdefault(weight, []).append(Term(tensors[at], tensors[at + 1], scale, dropout, bias))
                at += 2 + biased
            case _:
                raise FrameError(f"the term {one!r:.80} does not fit an adapter of {len(tensors)} tensors")
    return terms

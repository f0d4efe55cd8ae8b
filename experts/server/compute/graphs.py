"""Autograd graphs that wait for their backward, under a byte budget."""

from __future__ import annotations  # or those of inner functions would be built on every call

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from experts.packed import PackedWeight
from experts.server.compute.adapters import HostedAdapter
from experts.server.compute.pauses import Pauses
from experts.wire.messages import TrainingMode, Version

Handle = tuple[str, int]  # the client's id, and its forward's request id

_NODE_BYTES = 4096  # counted for every graph, so that the number of empty ones is bounded too


@dataclass
class Graph:
    uids: list[str]
    versions: list[Version | int]  # of each one's weights if they train, or else its replica's serial
    modes: list[TrainingMode]  # in which each ran
    rows: int
    inputs: Sequence[torch.Tensor]  # the leaves whose gradients the client wants
    outputs: Sequence[torch.Tensor]
    nbytes: int
    buffer_changes: list[dict[int, torch.Tensor]]  # each one's, which count if its backward does
    adapters: Sequence[HostedAdapter] = ()  # that it ran with
    pauses: Pauses | None = None  # if it is a long call's
    owner: object = field(default=None)  # the connection that its forward came on


class Weigher(torch.autograd.graph.saved_tensors_hooks):
    """Adds up the memory that a forward saves for its backward, less the module's own weights."""

    def __init__(self, resident: Set[int]) -> None:
        # The hooks are kept by the graph, so they must not refer to anything that refers to it.
        sizes: dict[int, int] = {}

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
            _note(tensor, sizes)
            return tensor.detach(), tensor._version

        super().__init__(pack, _unpack)
        self._sizes, self._resident = sizes, resident

    def is_over(self, nbytes: float) -> bool:
        return self.total(()) > nbytes

    def total(self, also: Iterable[torch.Tensor]) -> int:
        for tensor in also:
            _note(tensor, self._sizes)
        return _NODE_BYTES + sum(size for at, size in self._sizes.items() if at not in self._resident)


def _note(tensor: torch.Tensor, sizes: dict[int, int]) -> None:
    if type(tensor) is not PackedWeight and tensor.layout is torch.strided and not tensor.is_nested:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()


def _unpack(packed: Any) -> torch.Tensor:
    # Hooks switch off torch's own check, and without it the gradient would be silently wrong.
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor  # type: ignore[no-any-return]


class HeldGraphs:
    """Evicts the oldest and never blocks: a client whose graph is gone replays its forward."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.nbytes = 0
        self.evicted = 0  # or turned away as too large
        self._graphs: OrderedDict[Handle, Graph] = OrderedDict()
        self._owned: dict[Hashable, set[Handle]] = {}  # so that a closing connection looks only at its own
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._graphs)

    def hold(self, handle: Handle, graph: Graph) -> bool:
        if graph.nbytes > self.budget_bytes:
            self.evicted += 1
            return False
        with self._lock:
            self._remove(handle)
            while self.nbytes + graph.nbytes > self.budget_bytes:
                self._remove(next(iter(self._graphs)))
                self.evicted += 1
            self._graphs[handle] = graph
            self._owned.setdefault(graph.owner, set()).add(handle)
            self.nbytes += graph.nbytes
        return True

    def take(self, handle: Handle) -> Graph | None:
        with self._lock:
            return self._remove(handle)

    def drop_owned_by(self, owner: Hashable) -> None:
        with self._lock:
            for handle in list(self._owned.get(owner, ())):
                self._remove(handle)

    def drop_of(self, uid: str) -> None:
        with self._lock:
            for handle in [handle for handle, graph in self._graphs.items() if uid in graph.uids]:
                self._remove(handle)

    def shed(self) -> bool:
        """Evicts them all. Whether there were any."""
        with self._lock:
            count = len(self._graphs)
            self._graphs.clear()
            self._owned.clear()
            self.nbytes, self.evicted = 0, self.evicted + count
        return count > 0

    def _remove(self, handle: Handle) -> Graph | None:
        graph = self._graphs.pop(handle, None)
        if graph:
            self.nbytes -= graph.nbytes
            self._owned[graph.owner].remove(handle)
            if not self._owned[graph.owner]:
                del self._owned[graph.owner]
        return graph

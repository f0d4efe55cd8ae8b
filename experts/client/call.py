"""One call, kept whole on one replica: a forward, and the backwards that may follow it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from balancer.values import Work
from experts.client.failover import Patience, Search
from experts.client.flight import Errand, Flight, fly_all
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.errors import FrameError
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import Mode, field, indices, optional
from experts.wire.nested import Tree, unflatten
from experts.wire.schema import count_rows

Tensors = Sequence[torch.Tensor]
Grads = Sequence[torch.Tensor | None]


class Request(NamedTuple):
    """A call's inputs, less its tensors."""

    tree: Tree  # of (args, kwargs)
    mode: Mode
    wanted: list[int]  # the tensors that need a gradient
    random_state: bytes | None = None


class Result(NamedTuple):
    tree: Tree
    tensors: Tensors
    differentiable: list[int]
    random_state: bytes | None = None  # where the expert left the generator, if it drew


class HeldGraph:
    """A graph on a server, which is released when this handle is freed."""

    def __init__(self, lease: Lease, request_id: int) -> None:
        self.lease = lease  # of the forward
        self.request_id: int | None = request_id

    def __del__(self) -> None:
        self.lease.forgive()
        if self.request_id is not None:
            self.lease.replica.link.release(self.request_id)


class Call:
    """Raises RemoteExpertError, NeedsRandomness or NoReplicaError. All else is retried on another replica."""

    def __init__(self, pool: Pool, patience: Patience, request: Request) -> None:
        self._pool = pool
        self._patience = patience
        self._request = request
        self._held: HeldGraph | None = None
        self._rows = 0

    def work(self, tensors: Tensors) -> Work:
        return Work(count_rows(tensors), _nbytes(tensors), owes_backward=bool(self._request.wanted))

    def forward_flight(self, lease: Lease, tensors: Tensors) -> Flight[Result]:
        self._rows = count_rows(tensors)
        errand = Errand(Op.FORWARD, self._header(), tensors, self._patience.forward_s)
        return Flight(lease, errand, self._read_forward)

    def forward(
        self, tensors: Tensors, lease: Lease | None = None, tried: Flight[Result] | None = None
    ) -> Result:
        """`lease` is for the first attempt; `tried` is one that has already been made."""
        if tried and not tried.setback:
            return tried.value
        return Search(self._pool, self._patience, tried).run(
            self.work(tensors),
            lambda lease: self.forward_flight(lease, tensors),
            lease,
            hedge=not self._request.wanted,
        )

    def backward_flight(self, grads: Grads) -> Flight[Grads] | None:
        """To the replica that holds the graph, if one does. Any later backward is a replay."""
        held, self._held = self._held, None
        if not held:
            return None
        given, sent = _present(grads)
        held.lease.forgive()
        lease = self._pool.book(
            held.lease.replica, Work(self._rows, _nbytes(sent), forward=False, backward=True)
        )

        def read(lease: Lease, reply: Frame) -> Grads:
            held.request_id = None  # the backward used it up
            return self._read_backward(lease, reply)

        header = {"graph": held.request_id, "given": given}
        return Flight(lease, Errand(Op.BACKWARD, header, sent, self._patience.backward_s), read)

    def backward(
        self, grads: Grads, inputs: Callable[[], Tensors], tried: Flight[Grads] | None = None
    ) -> Grads:
        """The gradient of each wanted input. `inputs` is called only if the forward must be replayed."""
        if not tried and (tried := self.backward_flight(grads)):
            fly_all([tried])
        if tried and not tried.setback:
            return tried.value
        given, sent = _present(grads)
        sent += inputs()
        errand = Errand(Op.BACKWARD, {**self._header(), "given": given}, sent, self._patience.backward_s)
        return Search(self._pool, self._patience, tried).run(
            Work(self._rows, _nbytes(sent), backward=True),
            lambda lease: Flight(lease, errand, self._read_backward),
        )

    def _read_forward(self, lease: Lease, reply: Frame) -> Result:
        header, tree = reply.header, reply.header.get("outputs")
        unflatten(tree, reply.tensors)  # a bad tree is the replica's fault only if it is found here
        differentiable = indices(header, "differentiable", len(reply.tensors))
        result = Result(tree, reply.tensors, differentiable, optional(header, "random_state", bytes))
        if field(header, "held", bool):
            lease.owes = True
            self._held = HeldGraph(lease, reply.request_id)
        return result

    def _read_backward(self, lease: Lease, reply: Frame) -> Grads:
        count = len(self._request.wanted)
        present = indices(reply.header, "present", count)
        if len(present) != len(reply.tensors):
            raise FrameError(f"{len(present)} gradients are named, but {len(reply.tensors)} came")
        found = dict(zip(present, reply.tensors, strict=True))
        return [found.get(index) for index in range(count)]

    def _header(self) -> Header:
        tree, mode, wanted, random_state = self._request
        return {"inputs": tree, "mode": mode, "wanted": wanted, "random_state": random_state}


def _present(grads: Grads) -> tuple[list[int], list[torch.Tensor]]:
    return [i for i, grad in enumerate(grads) if grad is not None], [
        grad for grad in grads if grad is not None
    ]


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

"""One call on one pool: a forward, and the backwards that may follow it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from balancer.values import Work
from experts.client.failover import Patience, Search
from experts.client.lease import Lease, Replica
from experts.client.pool import Pool
from experts.client.randomness import lend_stream
from experts.errors import Busy, FrameError, GraphLost, NeedsRandomness, ReplicaFault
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


class Result(NamedTuple):
    tree: Tree
    tensors: Tensors
    differentiable: list[int]


class HeldGraph:
    """A graph on a server, which is released when this handle is freed."""

    def __init__(self, replica: Replica, request_id: int) -> None:
        self.replica = replica
        self.request_id: int | None = request_id

    def __del__(self) -> None:
        if self.request_id is not None:
            self.replica.link.release(self.request_id)


class Call:
    def __init__(self, pool: Pool, patience: Patience, request: Request) -> None:
        self._pool = pool
        self._patience = patience
        self._request = request
        self._random_state: bytes | None = None
        self._held: HeldGraph | None = None
        self._rows = 0

    def forward(self, tensors: Tensors) -> Result:
        """Raises RemoteExpertError or NoReplicaError. Anything else is retried on another replica."""
        training = self._request.mode.training
        if training not in self._pool.random_modes:
            try:
                return self._forward(tensors)[0]
            except NeedsRandomness:
                self._pool.random_modes.add(training)
        with lend_stream() as loan:
            self._random_state = loan.state
            result, loan.returned = self._forward(tensors)
        return result

    def backward(self, grads: Grads, inputs: Callable[[], Tensors]) -> Grads:
        """The gradient of each wanted input. `inputs` is called only if the forward must be replayed."""
        given = [index for index, grad in enumerate(grads) if grad is not None]
        sent = [grad for grad in grads if grad is not None]
        search = Search(self._pool, self._patience)
        held, self._held = self._held, None
        if held:
            work = Work(self._rows, _nbytes(sent), forward=False, backward=True)
            try:
                with self._pool.book(held.replica, work) as lease:
                    found = self._backward_on(lease, {"graph": held.request_id, "given": given}, sent)
                    held.request_id = None  # the backward used it up
                    return found
            except (ReplicaFault, Busy) as error:
                search.note(held.replica, error)
            except GraphLost:
                pass
        sent += inputs()
        header = {**self._header(), "given": given}
        work = Work(self._rows, _nbytes(sent), backward=True)
        return search.run(work, lambda lease: self._backward_on(lease, header, sent))

    def _forward(self, tensors: Tensors) -> tuple[Result, bytes | None]:
        self._rows = count_rows(tensors)
        work = Work(self._rows, _nbytes(tensors), owes_backward=bool(self._request.wanted))

        def attempt(lease: Lease) -> tuple[Result, bytes | None]:
            reply = lease.request(Op.FORWARD, self._header(), tensors, self._patience.forward_s)
            if field(reply.header, "held", bool):
                self._held = HeldGraph(lease.replica, reply.request_id)
            return _read_result(reply), optional(reply.header, "random_state", bytes)

        return Search(self._pool, self._patience).run(work, attempt)

    def _backward_on(self, lease: Lease, header: Header, tensors: Tensors) -> Grads:
        reply = lease.request(Op.BACKWARD, header, tensors, self._patience.backward_s)
        count = len(self._request.wanted)
        present = indices(reply.header, "present", count)
        if len(present) != len(reply.tensors):
            raise FrameError(f"{len(present)} gradients are named, but {len(reply.tensors)} came")
        found = dict(zip(present, reply.tensors, strict=True))
        return [found.get(index) for index in range(count)]

    def _header(self) -> Header:
        tree, mode, wanted = self._request
        return {"inputs": tree, "mode": mode, "wanted": wanted, "random_state": self._random_state}


def _read_result(reply: Frame) -> Result:
    tree = reply.header.get("outputs")
    unflatten(tree, reply.tensors)  # a bad tree is the replica's fault only if it is found here
    return Result(tree, reply.tensors, indices(reply.header, "differentiable", len(reply.tensors)))


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

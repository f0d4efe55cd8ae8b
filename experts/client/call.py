"""One call, kept whole on one replica: a forward, and the backwards that may follow it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from balancer.calls.measure import Work
from experts.client.failover import Patience, Search
from experts.client.flight import Errand, Flight, fly
from experts.client.lease import Lease
from experts.client.ledger import Entry
from experts.client.pool import Pool
from experts.client.stopwatch import copies
from experts.errors import FrameError
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import (
    Mode,
    Tree,
    Version,
    count_rows,
    field,
    indices,
    optional,
    unflatten,
    versions,
)

Tensors = Sequence[torch.Tensor]
Grads = Sequence[torch.Tensor | None]


class Request(NamedTuple):
    """A call's inputs, less its tensors."""

    tree: Tree  # of (args, kwargs)
    mode: Mode
    wanted: list[int]  # the tensors that need a gradient
    random_state: bytes | None = None
    trains: bool = False  # a backward may follow for the remote weights' sake

    @property
    def differentiated(self) -> bool:
        return self.trains or bool(self.wanted)

    def header(self) -> Header:
        return {
            "inputs": self.tree,
            "mode": self.mode,
            "wanted": self.wanted,
            "random_state": self.random_state,
            "trains": self.trains,
        }


class Result(NamedTuple):
    tree: Tree
    tensors: Tensors
    differentiable: list[int]
    random_state: bytes | None = None  # where the expert left the generator, if it drew
    version: Version | None = None  # of a trained expert's weights


class HeldGraph:
    """A graph on a server, which is released when this handle is freed."""

    def __init__(self, lease: Lease, request_id: int) -> None:
        lease.expect_backward()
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
        self._version: Version | None = None
        self._credit: Header | None = None  # of the backward that is under way
        self._holder = ""  # the replica that ran it

    def work(self, tensors: Tensors) -> Work:
        return Work(count_rows(tensors), _nbytes(tensors), owes_backward=self._request.differentiated)

    def forward_flight(self, lease: Lease, tensors: Tensors) -> Flight[Result]:
        self._rows = count_rows(tensors)
        errand = Errand(Op.FORWARD, self._header(lease), tensors, self._patience.forward_s)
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
            hedge=not self._request.differentiated,
        )

    def open_credit(self, train: bool) -> None:
        """Begins a backward. Each that trains has an id of its own, under which it counts once."""
        self._credit = self._pool.credit() if train else None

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

        header = {
            "parts": [self._part(lease, self._credit)],
            "graph": held.request_id,
            "given": given,
            "wanted": self._request.wanted,
        }
        return Flight(lease, Errand(Op.BACKWARD, header, sent, self._patience.backward_s), read)

    def backward(
        self, grads: Grads, inputs: Callable[[], Tensors], train: bool, tried: Flight[Grads] | None = None
    ) -> Grads:
        """The gradient of each wanted input. `inputs` is called only for the sake of a replay."""
        if not tried:
            self.open_credit(train)
            if tried := self.backward_flight(grads):
                fly(tried)
        credit, ledger = self._credit, self._pool.ledger
        if tried and not tried.setback:
            found = tried.value
        else:
            given, sent = _present(grads)
            found = self._replay(given, [*sent, *inputs()], credit, tried)
        if credit and ledger:
            given, sent = _present(grads)
            kept = copies([*sent, *inputs()], (self._pool.uid, self._holder))

            def replay() -> str:
                self._replay(given, kept, credit, None)
                return self._holder

            ledger.keep(Entry(credit, self._holder, self._rows, replay), _nbytes(kept))
        return found

    def _replay(
        self, given: list[int], tensors: Tensors, credit: Header | None, tried: Flight[Grads] | None
    ) -> Grads:
        def attempt(lease: Lease) -> Flight[Grads]:
            header = {**self._header(lease, credit), "given": given}
            return Flight(
                lease, Errand(Op.BACKWARD, header, tensors, self._patience.backward_s), self._read_backward
            )

        work = Work(self._rows, _nbytes(tensors), backward=True)
        return Search(self._pool, self._patience, tried).run(work, attempt)

    def _read_forward(self, lease: Lease, reply: Frame) -> Result:
        header, tree = reply.header, reply.header.get("outputs")
        unflatten(tree, reply.tensors)  # a bad tree is the replica's fault only if it is found here
        differentiable = indices(header, "differentiable", len(reply.tensors))
        (self._version,) = versions(header, 1)
        self._pool.saw(self._version)
        result = Result(
            tree, reply.tensors, differentiable, optional(header, "random_state", bytes), self._version
        )
        if field(header, "held", bool):
            self._held = HeldGraph(lease, reply.request_id)
        return result

    def _read_backward(self, lease: Lease, reply: Frame) -> Grads:
        found = read_gradients(reply, len(self._request.wanted))
        self._holder = lease.replica.id
        return found

    def _header(self, lease: Lease, credit: Header | None = None) -> Header:
        return {**self._request.header(), "parts": [self._part(lease, credit)]}

    def _part(self, lease: Lease, credit: Header | None) -> Header:
        part = lease.replica.part
        if self._pool.train != "frozen":
            part.update(floor=self._pool.floor, version=self._version, credit=credit)
        return part


def read_gradients(reply: Frame, count: int) -> Grads:
    """Of `count` wanted inputs."""
    present = indices(reply.header, "present", count)
    if len(present) != len(reply.tensors):
        raise FrameError(f"{len(present)} gradients are named, but {len(reply.tensors)} came")
    found = dict(zip(present, reply.tensors, strict=True))
    return [found.get(index) for index in range(count)]


def _present(grads: Grads) -> tuple[list[int], list[torch.Tensor]]:
    given = {index: grad for index, grad in enumerate(grads) if grad is not None}
    return list(given), list(given.values())


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

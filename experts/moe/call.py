"""One routed batch on the swarm: its forward, and the backwards that may follow it.

Its tensors are x [T, D] and gates [T, K], and its result is each token's gated sum, [T, D'].
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from balancer.calls.measure import Work
from experts.client.call import Grads, HeldGraph, Request, Result, Tensors, read_gradients
from experts.client.convoy import Convoy
from experts.client.failover import Patience
from experts.client.flight import Errand, Flight
from experts.client.lease import Lease
from experts.client.ledger import Entry
from experts.client.pool import Pool
from experts.client.stopwatch import copies
from experts.errors import FrameError
from experts.moe.choices import Parcel, Piece
from experts.moe.dispatch import Dispatcher, Pass, PoolGone
from experts.wire import messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import field, flatten

_INPUTS = flatten(((torch.empty(0), torch.empty(0), torch.empty(0)), {}))[0]
_OUTPUT = flatten(torch.empty(0))[0]

Found = tuple[Parcel, str, Grads]  # what was sent, to whom, and the gradients that came back


class MixCall:
    """Experts draw from `seed`. With `on_skip`, a backward goes on without a pool that is gone."""

    def __init__(
        self,
        pools: Sequence[Pool],
        patience: Patience,
        request: Request,
        pieces: list[Piece],
        seed: int | None,
        on_skip: Callable[[Piece], None] | None,
    ) -> None:
        self._pools, self._patience, self._request = pools, patience, request
        self._pieces, self._seed, self._on_skip = pieces, seed, on_skip
        self._held: list[tuple[Parcel, HeldGraph]] = []
        self._tokens = self._top_k = self._row_bytes = 0

    def forward(self, tensors: Tensors) -> Result:
        """Raises RemoteExpertError, NeedsRandomness, NoReplicaError or PoolGone."""
        x, gates = (tensor.detach() for tensor in tensors)
        (self._tokens, self._top_k), self._row_bytes = gates.shape, x.nbytes // len(x)

        def make_flight(convoy: Convoy, pieces: list[Piece]) -> Flight[tuple[Parcel, Frame]]:
            parcel = self._parcel(pieces)
            errand = Errand(
                Op.FORWARD, self._header(convoy, pieces), parcel.inputs(x, gates), self._patience.forward_s
            )
            return Flight(convoy, errand, partial(self._read_forward, parcel))

        # An async replica steps on what it has seen, and a seeded expert must meet its tokens together.
        whole = self._seed is not None or (
            self._request.trains and any(self._pools[piece.expert].train == "async" for piece in self._pieces)
        )
        how = Pass(
            self._work(owes_backward=self._request.differentiated),
            not whole,
            _gone if self._on_skip else None,
        )
        served = Dispatcher(self._pools, self._patience, how).serve(self._pieces, make_flight)
        self._pieces = [piece for parcel, _ in served for piece in parcel.pieces]
        total = None
        for parcel, reply in served:
            total = parcel.add_rows(total, reply.tensors[0], self._tokens)
        assert total is not None  # there is at least one piece
        return Result(
            _OUTPUT, [total], [0] if any(reply.header["differentiable"] for _, reply in served) else []
        )

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads:
        (grad,) = grads
        assert grad is not None  # the only output's
        for piece in self._pieces:
            piece.credit = self._pools[piece.expert].credit() if train else None
        held, self._held = self._held, []
        replays = Dispatcher(
            self._pools, self._patience, Pass(self._work(backward=True), False, self._on_skip)
        )
        found, _ = replays.fly(
            [(self._use_graph(parcel, graph, grad), parcel.pieces) for parcel, graph in held]
        )
        done = {piece for parcel, _, _ in found for piece in parcel.pieces}
        found += replays.serve(
            [p for p in self._pieces if p not in done], partial(self._replay, grad, inputs)
        )
        if any(piece.credit and self._pools[piece.expert].ledger for piece in self._pieces):
            self._keep(found, grad, inputs())
        return [self._join(found, position, index) for position, index in enumerate(self._request.wanted)]

    def _use_graph(self, parcel: Parcel, graph: HeldGraph, grad: torch.Tensor) -> Flight[Found]:
        assert isinstance(graph.lease, Convoy)
        graph.lease.forgive()
        work = self._work(forward=False, backward=True)
        pairs = zip(parcel.pieces, graph.lease.leases, strict=True)
        convoy = Convoy([self._pools[p.expert].book(lease.replica, work(len(p.slots))) for p, lease in pairs])
        header = {**self._header(convoy, parcel.pieces), "graph": graph.request_id, "given": [0]}

        def read(lease: Lease, reply: Frame) -> Found:
            graph.request_id = None  # the backward used it up
            return self._read_backward(parcel, lease, reply)

        return Flight(
            convoy, Errand(Op.BACKWARD, header, [parcel.take_rows(grad)], self._patience.backward_s), read
        )

    def _replay(
        self, grad: torch.Tensor, inputs: Callable[[], Tensors], convoy: Convoy, pieces: list[Piece]
    ) -> Flight[Found]:
        parcel = self._parcel(pieces)
        tensors = [parcel.take_rows(grad), *parcel.inputs(*(tensor.detach() for tensor in inputs()))]
        errand = Errand(
            Op.BACKWARD, {**self._header(convoy, pieces), "given": [0]}, tensors, self._patience.backward_s
        )
        return Flight(convoy, errand, partial(self._read_backward, parcel))

    def _keep(self, found: Sequence[Found], grad: torch.Tensor, inputs: Tensors) -> None:
        """Files each piece in its expert's ledger. They share one copy of the tensors."""
        kept_grad, *kept = copies([grad, *inputs])
        nbytes = sum(tensor.nbytes for tensor in (kept_grad, *kept))

        def replay(piece: Piece) -> str:
            dispatcher = Dispatcher(self._pools, self._patience, Pass(self._work(backward=True), False, None))
            return dispatcher.serve([piece], partial(self._replay, kept_grad, lambda: kept))[0][1]

        for parcel, holder, _ in found:
            for piece in parcel.pieces:
                if piece.credit and (ledger := self._pools[piece.expert].ledger):
                    ledger.keep(
                        Entry(piece.credit, holder, len(piece.slots), partial(replay, replace(piece))), nbytes
                    )

    def _join(self, found: Sequence[Found], position: int, index: int) -> torch.Tensor | None:
        """The gradient of x (index 0) or of the gates."""
        total = None
        for parcel, _, grads in found:
            if (own := grads[position]) is None:
                continue
            if index == 0:
                total = parcel.add_rows(total, own.contiguous(), self._tokens)
            else:
                total = (own.new_zeros(self._tokens, self._top_k) if total is None else total).put_(
                    parcel.slots, own
                )
        return total

    def _read_forward(self, parcel: Parcel, lease: Lease, reply: Frame) -> tuple[Parcel, Frame]:
        rows = self._tokens if parcel.rows is None else len(parcel.rows)
        if [tensor.shape[:-1] for tensor in reply.tensors] != [(rows,)]:
            raise FrameError(f"the reply should be one tensor of {rows} rows")
        field(reply.header, "differentiable", list)
        for piece, version in zip(
            parcel.pieces, messages.versions(reply.header, len(parcel.pieces)), strict=True
        ):
            piece.version = version
            self._pools[piece.expert].saw(version)
        if field(reply.header, "held", bool):
            self._held.append((parcel, HeldGraph(lease, reply.request_id)))
        return parcel, reply

    def _read_backward(self, parcel: Parcel, lease: Lease, reply: Frame) -> Found:
        return parcel, lease.replica.id, read_gradients(reply, len(self._request.wanted))

    def _header(self, convoy: Convoy, pieces: Sequence[Piece]) -> Header:
        parts = []
        for lease, piece in zip(convoy.leases, pieces, strict=True):
            part = {**lease.replica.part, "rows": len(piece.slots)}
            if self._pools[piece.expert].train != "frozen":
                part.update(floor=self._pools[piece.expert].floor, version=piece.version, credit=piece.credit)
            if self._seed is not None:
                part["seed"] = self._seed + piece.expert
            parts.append(part)
        return {**self._request._replace(tree=_INPUTS).header(), "join": "mix", "parts": parts}

    def _parcel(self, pieces: Sequence[Piece]) -> Parcel:
        return Parcel(pieces, self._tokens, self._top_k)

    def _work(self, **kind: bool) -> Callable[[int], Work]:
        row_bytes = self._row_bytes
        return lambda rows: Work(rows, rows * row_bytes, **kind)


def _gone(piece: Piece) -> None:
    raise PoolGone(f"expert {piece.expert} has no replica")

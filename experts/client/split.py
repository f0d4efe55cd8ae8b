"""One call whose rows are spread over several replicas, forward and backward."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch

from experts.client.call import Call, Grads, Request, Result, Tensors
from experts.client.failover import Patience
from experts.client.flight import fly_all
from experts.client.lease import Lease
from experts.client.pool import Pool


class SplitCall:
    """Each part is a `Call`, so only a part that failed is done again."""

    def __init__(self, pool: Pool, patience: Patience, request: Request, per_row: Sequence[bool]) -> None:
        self._new_part = partial(Call, pool, patience, request)
        self._wanted = request.wanted
        self._per_row = per_row
        self._parts: list[tuple[Call, slice]] = []

    def forward(self, tensors: Tensors, leases: Sequence[Lease]) -> Result | None:
        """None if the parts' outputs do not join, as with arguments that the server's check never saw."""
        stops = list(itertools.accumulate(int(lease.rows) for lease in leases))
        self._parts = [(self._new_part(), slice(*ends)) for ends in itertools.pairwise([0, *stops])]
        pieces = [self._cut(tensors, rows) for _, rows in self._parts]
        calls = [call for call, _ in self._parts]
        flights = list(map(Call.forward_flight, calls, leases, pieces))
        fly_all(flights)
        results = [
            call.forward(piece, tried=f) for call, piece, f in zip(calls, pieces, flights, strict=True)
        ]

        first = results[0]
        for result, (_, rows) in zip(results, self._parts, strict=True):
            expected = [(rows.stop - rows.start, *tensor.shape[1:]) for tensor in first.tensors]
            if result.tree != first.tree or [tensor.shape for tensor in result.tensors] != expected:
                return None
            if (result.differentiable, result.version) != (first.differentiable, first.version):
                return None
        columns = zip(*(result.tensors for result in results), strict=True)
        return first._replace(tensors=[torch.cat(column) for column in columns])

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads:
        def inputs_of(rows: slice) -> Tensors:
            return self._cut(inputs(), rows)

        pieces = [[None if grad is None else grad[rows] for grad in grads] for _, rows in self._parts]
        for call, _ in self._parts:
            call.open_credit(train)
        flights = [call.backward_flight(piece) for (call, _), piece in zip(self._parts, pieces, strict=True)]
        fly_all([flight for flight in flights if flight])
        found = [
            call.backward(piece, partial(inputs_of, rows), train, flight)
            for (call, rows), piece, flight in zip(self._parts, pieces, flights, strict=True)
        ]
        return list(map(self._join, self._wanted, zip(*found, strict=True)))

    def _cut(self, tensors: Tensors, rows: slice) -> Tensors:
        return [t.detach()[rows] if rowed else t for t, rowed in zip(tensors, self._per_row, strict=True)]

    def _join(self, index: int, pieces: Grads) -> torch.Tensor | None:
        """Per-row gradients are laid end to end, and those of a shared input are summed."""
        present = [piece for piece in pieces if piece is not None]
        if not present:
            return None
        if not self._per_row[index]:
            return sum(present[1:], present[0])
        return torch.cat(
            [
                present[0].new_zeros(rows.stop - rows.start, *present[0].shape[1:])
                if piece is None
                else piece
                for piece, (_, rows) in zip(pieces, self._parts, strict=True)
            ]
        )

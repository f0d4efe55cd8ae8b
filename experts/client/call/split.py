"""Cutting a call by rows, to spread it over replicas or to send it along a chain in micro-batches."""

import itertools
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from balancer.calls.split import MAX_PARTS
from experts.client.call.call import Planner
from experts.client.call.info import describe
from experts.client.call.runner import Steps, together
from experts.client.call.share import BackwardPass, CallPart, Grads, Request, Result, Tensors
from experts.client.pool.pool import Booking, Pool
from experts.wire.messages import count_rows
from experts.wire.schema import per_row_inputs

_INDEX_DTYPES = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})


def may_cut(request: Request, pools: Sequence[Pool]) -> bool:
    """Masks would depend on the cuts. And an async replica would step on a piece as on a whole batch."""
    return not request.random_state and not (
        request.trains and any(pool.membership.train == "async" for pool in pools)
    )


def per_row_tensors(
    request: Request, pools: Sequence[Pool], tensors: Tensors, vouched: Container[int] = ()
) -> list[bool] | None:
    """Which tensors to cut. None if the call must stay whole, or it is not certain.

    The first expert's `example_inputs` tell. Of tensors that they lack, only the `vouched` ones are cut.
    """
    if count_rows(tensors) < 2 or not may_cut(request, pools):
        return None
    description = describe(pools[0], request.timeouts)
    schema = description["inputs"] if description.get("examples") else [None, []]
    return per_row_inputs(schema, request.tree, tensors, vouched)


def may_kill(pool: Pool, tensors: Tensors) -> bool:
    """Integers may be indices, and one out of range ends each GPU that gets it."""
    return pool.membership.accelerated and any(tensor.dtype in _INDEX_DTYPES for tensor in tensors)


def most_pieces(request: Request, pool: Pool, tensors: Tensors) -> int:
    """Pieces run at once, so the first death comes too late to stop the others. One replica gets none."""
    if not may_kill(pool, tensors):
        return MAX_PARTS
    return max(1, min(len(pool.membership.live()) - 1, request.timeouts.max_crashes, MAX_PARTS))


def even_sizes(rows: int, count: int) -> list[int]:
    """Of at most `count` pieces."""
    count = max(1, min(rows, count))
    return [(piece + 1) * rows // count - piece * rows // count for piece in range(count)]


def slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


class SplitCall:
    """Each piece is a call of its own, so only one that failed is done again.

    `whole` takes over if the pieces' outputs do not join, as with arguments that the server's check never
    saw. `bookings` are those that the pieces begin with, and `window` is how many are in flight at once.
    """

    def __init__(
        self,
        request: Request,
        per_row: Sequence[bool],
        pieces: Sequence[tuple[Planner, slice]],
        whole: Planner,
        bookings: Sequence[Booking] = (),
        window: int | None = None,
    ) -> None:
        self._wanted, self._per_row = request.wanted, per_row
        self._pieces, self._whole, self._bookings, self._window = pieces, whole, bookings, window
        self.parts: Sequence[CallPart] = ()

    def forward(self, tensors: Tensors) -> Steps[Result]:
        with ExitStack() as scope:
            for booking in self._bookings:
                scope.enter_context(booking)
            plans = [call.forward(self._cut(tensors, rows)) for call, rows in self._pieces]
            results = yield from together(plans, self._window)
        if self._agree(results):
            columns = zip(*(result.tensors for result in results), strict=True)
            joined = results[0]._replace(tensors=[torch.cat(column) for column in columns])
        else:
            self._pieces = [(self._whole, slice(None))]
            joined = yield from self._whole.forward(tensors)
        self.parts = [part for call, _ in self._pieces for part in call.parts]
        return joined

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass) -> Steps[Grads]:
        if self._pieces[0][0] is self._whole:
            return (yield from self._whole.backward(grads, inputs, backward))

        def inputs_of(rows: slice) -> Tensors:
            return self._cut(inputs(), rows)

        plans = [
            call.backward([None if g is None else g[rows] for g in grads], partial(inputs_of, rows), backward)
            for call, rows in self._pieces
            if any(map(backward.needs, call.parts))
        ]
        found = yield from together(plans, self._window)
        return [] if backward.for_commit else list(map(self._join, self._wanted, zip(*found, strict=True)))

    def _cut(self, tensors: Tensors, rows: slice) -> Tensors:
        return [t.detach()[rows] if rowed else t for t, rowed in zip(tensors, self._per_row, strict=True)]

    def _agree(self, results: Sequence[Result]) -> bool:
        """Whether they are the rows of one result, from the same weights."""
        first, versions = results[0], [part.version for part in self._pieces[0][0].parts]
        return all(
            (result.tree, result.differentiable) == (first.tree, first.differentiable)
            and [t.shape for t in result.tensors] == [(_length(rows), *t.shape[1:]) for t in first.tensors]
            and [part.version for part in call.parts] == versions
            for result, (call, rows) in zip(results, self._pieces, strict=True)
        )

    def _join(self, index: int, grads: Grads) -> torch.Tensor | None:
        """Per-row gradients are laid end to end, and those of a shared input are summed."""
        if not (present := [grad for grad in grads if grad is not None]):
            return None
        if not self._per_row[index]:
            return torch.stack(present).sum(0)
        zeros, features = present[0].new_zeros, present[0].shape[1:]
        pairs = zip(grads, self._pieces, strict=True)
        return torch.cat([zeros(_length(rows), *features) if g is None else g for g, (_, rows) in pairs])


def _length(rows: slice) -> int:
    return int(rows.stop - rows.start)

"""One call on a chain: cut into micro-batches that travel together, and joined again."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from balancer.calls.measure import Work
from experts.client.call import Grads, Request, Result, Tensors
from experts.client.failover import Patience
from experts.client.info import describe
from experts.client.ledger import Entry
from experts.client.pool import Pool
from experts.client.stopwatch import copies
from experts.pipeline.relay import travel
from experts.pipeline.routes import RouteSearch, cut, plan_micro_batches
from experts.pipeline.trip import Trip
from experts.wire.frames import Header
from experts.wire.messages import count_rows, count_tokens, flatten, unflatten
from experts.wire.schema import per_row_inputs

_OUTPUT = flatten(torch.empty(0))[0]
_PER_ROW_KEYWORDS = {"attention_mask", "position_ids"}


class ChainCall:
    """Raises RemoteExpertError, NeedsRandomness or NoReplicaError. All else is rerouted.

    `micro_batches` of None leaves their number to the plan. Blocks draw from `seed`.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        patience: Patience,
        request: Request,
        micro_batches: int | None,
        seed: int | None,
    ) -> None:
        self._pools, self._patience, self._request = pools, patience, request
        self._micro_batches, self._seed = micro_batches, seed
        self._trips: list[Trip] = []
        self._cuts: list[slice] = []
        self._per_row: Sequence[bool] = ()
        self._stages = 1

    def forward(self, tensors: Tensors) -> Result:
        tensors = [tensor.detach() for tensor in tensors]
        rows = count_rows(tensors)
        self._cuts = cut(rows, self._plan(tensors, rows))
        parts = [self._part(tensors, rows) for rows in self._cuts]
        for index, part in enumerate(parts):
            seed = None if self._seed is None else self._seed + index * len(self._pools)
            self._trips.append(Trip(self._pools, self._patience, self._request, self._size(part), seed))
        outputs = travel(list(map(Trip.forward, self._trips, parts)), self._stages)
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return Result(_OUTPUT, [y], [0] if any(trip.legs for trip in self._trips) else [])

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads:
        (grad,) = grads
        assert grad is not None  # the only output's
        trained = [
            (block, pool) for block, pool in enumerate(self._pools) if train and pool.train != "frozen"
        ]
        credits = [{block: c for block, pool in trained if (c := pool.credit())} for _ in self._trips]
        own_grads = [grad] if len(self._cuts) == 1 else [grad[rows] for rows in self._cuts]
        journeys = []
        for trip, rows, own, own_credits in zip(self._trips, self._cuts, own_grads, credits, strict=True):
            trip.holders.clear()
            journeys.append(trip.backward(own, partial(self._fetch, inputs, rows), own_credits))
        found = travel(journeys, self._stages)
        for trip, rows, own, own_credits in zip(self._trips, self._cuts, own_grads, credits, strict=True):
            if any(self._pools[block].ledger for block in own_credits):
                self._keep(trip, [own, *self._fetch(inputs, rows)], own_credits)
        return [self._join([own.get(index) for own in found], index) for index in self._request.wanted]

    def _plan(self, tensors: Tensors, rows: int) -> int:
        work = Work(count_tokens(tensors), tensors[0].nbytes)
        route = RouteSearch(self._pools, self._patience).route(0, len(self._pools), work)
        self._stages, count = len(route), self._micro_batches
        # An async replica steps on what it has seen, so a part would pass for a whole batch.
        if self._request.trains and any(pool.train == "async" for pool in self._pools):
            return 1
        if count is None:
            rowwise = all(replica.record.rowwise for stretch in route for replica in stretch.replicas)
            work = work._replace(rows=self._size(tensors))
            count = plan_micro_batches(self._pools, route, work, rows) if rowwise else 1
        self._per_row = self._find_rows(tensors) if count > 1 and rows > 1 else ()
        return count if self._per_row else 1

    def _find_rows(self, tensors: Tensors) -> Sequence[bool]:
        """Which tensors have one entry for each row. Nothing, unless that is certain."""
        args, kwargs = unflatten(self._request.tree, tensors)
        if len(args) == 1 and kwargs.keys() <= _PER_ROW_KEYWORDS:
            return [tensor.shape[:1] == tensors[0].shape[:1] for tensor in tensors]
        schema = describe(self._pools[0], self._patience)["inputs"]
        return per_row_inputs(schema, self._request.tree, tensors) or ()

    def _size(self, tensors: Tensors) -> int:
        return count_tokens(tensors) if self._pools[0].unit == "tokens" else count_rows(tensors)

    def _part(self, tensors: Tensors, rows: slice) -> Tensors:
        if len(self._cuts) == 1:
            return tensors
        return [
            tensor[rows] if rowed else tensor for tensor, rowed in zip(tensors, self._per_row, strict=True)
        ]

    def _fetch(self, inputs: Callable[[], Tensors], rows: slice) -> Tensors:
        return self._part([tensor.detach() for tensor in inputs()], rows)

    def _join(self, grads: Grads, index: int) -> torch.Tensor | None:
        present = [grad for grad in grads if grad is not None]
        if len(grads) == 1 or not present:
            return grads[0]
        if not self._per_row[index]:
            return torch.stack(present).sum(0)
        shapes = [(rows.stop - rows.start, *present[0].shape[1:]) for rows in self._cuts]
        pairs = zip(grads, shapes, strict=True)
        return torch.cat([present[0].new_zeros(shape) if grad is None else grad for grad, shape in pairs])

    def _keep(self, trip: Trip, tensors: Tensors, credits: dict[int, Header]) -> None:
        """Files each block's backward in its ledger. A replay passes them all, and counts on one."""
        grad, *kept = copies(tensors)
        between = [leg.x for leg in trip.legs if leg.x is not None]
        nbytes = sum(tensor.nbytes for tensor in (grad, *kept, *between))

        def replay(block: int) -> str:
            travel([trip.backward(grad, lambda: kept, {block: credits[block]})], 1)
            return trip.holders[block]

        for block, credit in credits.items():
            if block in trip.holders and (ledger := self._pools[block].ledger):
                ledger.keep(Entry(credit, trip.holders[block], trip.size, partial(replay, block)), nbytes)

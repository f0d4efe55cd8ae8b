"""A call on a pool: split if that is allowed and pays, whole and seeded if the expert draws."""

from collections.abc import Callable

from experts.client.call import Call, Grads, Request, Result, Tensors
from experts.client.failover import Patience
from experts.client.info import describe
from experts.client.pool import Pool
from experts.client.randomness import lend_stream
from experts.client.split import SplitCall
from experts.errors import NeedsRandomness
from experts.wire.messages import count_rows
from experts.wire.schema import per_row_inputs


class PoolCall:
    _call: Call | SplitCall

    def __init__(self, pool: Pool, patience: Patience, request: Request) -> None:
        self._pool = pool
        self._patience = patience
        self._request = request

    def forward(self, tensors: Tensors) -> Result:
        request, random_modes = self._request, self._pool.random_modes
        if request.random_state:
            return self._whole(request).forward(tensors)
        if request.mode.training not in random_modes:
            try:
                return self._spread(tensors)
            except NeedsRandomness:
                random_modes.add(request.mode.training)
        with lend_stream() as loan:
            result = self._whole(request._replace(random_state=loan.state)).forward(tensors)
            loan.returned = result.random_state
        return result

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads:
        return self._call.backward(grads, inputs, train)

    def _whole(self, request: Request) -> Call:
        call = self._call = Call(self._pool, self._patience, request)
        return call

    def _spread(self, tensors: Tensors) -> Result:
        pool, request = self._pool, self._request
        whole = self._whole(request)
        # An async replica steps on what it has seen, so a part would pass for a whole batch.
        if not pool.splittable or count_rows(tensors) < 2 or (request.trains and pool.train == "async"):
            return whole.forward(tensors)
        per_row = per_row_inputs(describe(pool, self._patience)["inputs"], request.tree, tensors)
        leases = pool.split(whole.work(tensors)) if per_row else []
        if not per_row or len(leases) < 2:
            return whole.forward(tensors, leases[0] if leases else None)
        split = SplitCall(pool, self._patience, request, per_row)
        if result := split.forward(tensors, leases):
            self._call = split
        return result or whole.forward(tensors)

"""Plans a call on a chain: its micro-batches, and each one's way forward and back.

The first tensor passes from block to block. Every block is also given the others.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from balancer.calls.measure import Work
from experts.client.call.call import Planner
from experts.client.call.runner import Steps, send
from experts.client.call.share import (
    BackwardPass,
    CallPart,
    Grads,
    Request,
    Result,
    Share,
    Tensors,
)
from experts.client.call.split import SplitCall, even_sizes, per_row_tensors, slices
from experts.client.pool.pool import Pool
from experts.pipeline.routes import RouteFinder, in_flight_window, plan_micro_batches, size_of
from experts.wire.messages import ONE_TENSOR, TrainingMode, count_rows, unflatten

_PER_TOKEN_KEYWORDS = ("attention_mask", "position_ids")


def plan_chain(
    pools: Sequence[Pool],
    modes: Sequence[TrainingMode],
    micro_batches: int | None,
    request: Request,
    tensors: Tensors,
) -> Planner:
    """`modes` has each block's `training`. `micro_batches` of None leaves their number to the route."""
    whole, rows = _MicroBatch(pools, modes, request), count_rows(tensors)
    if rows < 2 or micro_batches == 1:
        return whole
    work = Work(size_of(pools, tensors), tensors[0].nbytes)
    route = RouteFinder(pools, request.timeouts).route(0, len(pools), work)
    rowwise = all(replica.record.rowwise for span in route for replica in span.replicas)
    count = micro_batches or (
        plan_micro_batches(pools, route, work, rows, request.adapters) if rowwise else 1
    )
    if count == 1 or not (per_row := per_row_tensors(request, pools, tensors, _vouched(request, tensors))):
        return whole
    pieces = [(_MicroBatch(pools, modes, request), cut) for cut in slices(even_sizes(rows, count))]
    return SplitCall(request, per_row, pieces, whole, window=in_flight_window(len(route)))


class _Hop(NamedTuple):
    """Some neighbouring blocks, with all that it takes to run them."""

    start: int
    stop: int
    x: torch.Tensor | None  # their input; None for the caller's own, which autograd keeps
    share: Share

    def inputs(self, given: Callable[[], Tensors]) -> Tensors:
        first, *others = given()
        return [first if self.x is None else self.x, *others]


class _MicroBatch:
    """A span that fails is rerouted, onto servers with any boundaries."""

    def __init__(self, pools: Sequence[Pool], modes: Sequence[TrainingMode], request: Request) -> None:
        self._pools, self._modes, self._request = pools, modes, request
        self.parts: list[CallPart] = []
        self._hops: list[_Hop] = []  # those that a backward passes

    def forward(self, tensors: Tensors) -> Steps[Result]:
        request, size = self._request, size_of(self._pools, tensors)
        self.parts = [CallPart(pool, mode, size) for pool, mode in zip(self._pools, self._modes, strict=True)]
        everything = self._hop(0, len(self.parts), None, request)
        finder = RouteFinder(self._pools, request.timeouts)
        self._hops, end = yield from self._cross(everything, everything.stop, lambda: tensors, finder)
        for hop in self._hops:
            self.parts[hop.start].kept_bytes = 0 if hop.x is None else hop.x.nbytes
        assert end.x is not None  # a chain has at least one block
        return Result(ONE_TENSOR, [end.x], [0] if self._hops else [], end.share.request.random_state)

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass) -> Steps[Grads]:
        (grad,) = grads
        assert grad is not None  # the only output's
        finder = RouteFinder(self._pools, self._request.timeouts)
        found = yield from self._go_back(self._hops, grad, inputs, backward, finder)
        return [found.get(index) for index in self._request.wanted]

    def _cross(
        self, rest: _Hop, until: int, given: Callable[[], Tensors], finder: RouteFinder
    ) -> Steps[tuple[list[_Hop], _Hop]]:
        """Runs `rest` up to block `until`. Returns the hops that a backward passes, and what is left."""
        hops, shared = list[_Hop](), [index for index in self._request.wanted if index]
        while rest.start < until:
            tensors, request = rest.inputs(given), rest.share.request
            work = Work(self.parts[0].rows, tensors[0].nbytes, owes_backward=request.differentiated)
            span = finder.next_span(rest.start, until, work)
            hop = self._hop(span.start, span.stop, rest.x, request)
            elsewhere = finder.elsewhere(partial(self._cross, rest, span.stop, given))
            with span.book(self._pools, work) as booking:
                yield from hop.share.await_adapters(booking)
                attempt = hop.share.forward(booking, tensors)
                passed = yield from send(attempt, request.timeouts, elsewhere, finder.spare)
            if not passed:
                if attempt.failure:
                    finder.note_failure(attempt)
                    continue
                _, (y,), differentiable, random_state = attempt.value
                # The generator passes from block to block as well, so no mask depends on the route.
                request = request._replace(
                    wanted=[0, *shared] if differentiable else shared,
                    random_state=random_state or request.random_state,
                )
                passed = [hop] if differentiable else [], self._hop(span.stop, rest.stop, y, request)
            finder.note_progress()
            own, rest = passed
            hops = [*hops, *own] if own and own[0].start == span.start else own  # no gradient passes a gap
        return hops, rest

    def _go_back(
        self,
        hops: Sequence[_Hop],
        grad: torch.Tensor,
        inputs: Callable[[], Tensors],
        backward: BackwardPass,
        finder: RouteFinder,
    ) -> Steps[dict[int, torch.Tensor]]:
        """The gradients of the first hop's inputs, by their index. The shared ones are summed over all."""
        timeouts, stack, found = self._request.timeouts, list(hops), {0: grad}
        while stack and 0 in found and any(map(backward.needs, self.parts[: stack[-1].stop])):
            hop, grad = stack[-1], found[0]
            if not (booking := hop.share.book_holder()):
                work = Work(self.parts[0].rows, 2 * grad.nbytes, backward=True)
                *before, last = finder.route(hop.start, hop.stop, work)
                if before:  # no one server has the whole span any more
                    earlier, rest = yield from self._cross(hop, last.start, inputs, finder)
                    stack[-1:] = [*earlier, rest]
                    continue
                booking = last.book(self._pools, work)
            with booking:
                yield from hop.share.await_adapters(booking)
                attempt = hop.share.backward(booking, [grad], partial(hop.inputs, inputs), backward)
                elsewhere = finder.elsewhere(partial(self._go_back, [hop], grad, inputs, backward))
                own = yield from send(attempt, timeouts, elsewhere, finder.spare)
            if own is None:
                if attempt.failure:
                    finder.note_failure(attempt)
                    continue
                pairs = zip(hop.share.request.wanted, attempt.value, strict=True)
                own = {index: one for index, one in pairs if one is not None}
            finder.note_progress()
            del stack[-1], found[0]
            found |= {index: found[index] + one if index in found else one for index, one in own.items()}
        return found

    def _hop(self, start: int, stop: int, x: torch.Tensor | None, request: Request) -> _Hop:
        return _Hop(start, stop, x, Share(request, self.parts[start:stop], "chain"))


def _vouched(request: Request, tensors: Tensors) -> set[int]:
    """The first tensor, and a language model's [rows, tokens] arguments. A square one may be shared."""
    _, kwargs = unflatten(request.tree, tensors)
    shape = tensors[0].shape[:2]
    named = {id(kwargs.get(name)) for name in _PER_TOKEN_KEYWORDS} if len(set(shape)) == 2 else ()
    return {0, *(at for at, tensor in enumerate(tensors) if id(tensor) in named and tensor.shape == shape)}

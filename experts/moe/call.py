"""Plans one routed batch: which replica gets which of an expert's tokens, and one request for each server.

Its tensors are x [T, D] and gates [T, K], and its result is each token's gated sum, [T, D']. A *slot* is a
position in the [T, K] table of choices, flattened.
"""

from __future__ import annotations  # or those of inner functions would be built on every call

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TypeVar

import numpy
import torch
from numpy.typing import NDArray

from balancer.calls.measure import Work
from experts.client.call.retry import Retries
from experts.client.call.runner import Attempt, Steps, send, together
from experts.client.call.share import (
    BackwardPass,
    CallPart,
    Grads,
    Request,
    Result,
    Share,
    Tensors,
)
from experts.client.call.split import may_cut, slices
from experts.client.expert import BalancedRemoteExpert
from experts.client.pool.pool import Booking, Pool, Reservation
from experts.errors import ExpertsError, NoReplicaError, UsageError
from experts.wire.messages import ARGUMENTS, ONE_TENSOR, TrainingMode

T = TypeVar("T")

Slots = NDArray[numpy.int64]


class PoolGone(ExpertsError):
    """An expert that may be skipped has no replica left."""


def sort_choices(chosen: torch.Tensor, num_experts: int) -> dict[int, Slots]:
    """The slots of each expert that has a token. The choice -1 stands for none."""
    if chosen.shape[0] == 1:  # as in decoding, where numpy would cost a tenth of the call
        (row,) = chosen.tolist()
        if row and len(set(row)) == len(row) and min(row) >= 0 and max(row) < num_experts:
            return dict(sorted(zip(row, _lone_slots(len(row)), strict=True)))
    flat = chosen.cpu().numpy().reshape(-1)
    if flat.size and (flat.min() < -1 or flat.max() >= num_experts):
        wrong = flat.min() if flat.min() < -1 else flat.max()
        raise UsageError(f"the router chose expert {wrong}, but there are {num_experts}")
    order = numpy.argsort(flat, kind="stable")
    stops = numpy.cumsum(numpy.bincount(flat + 1, minlength=1)).tolist()
    return {
        expert: order[start:stop]
        for expert, (start, stop) in enumerate(itertools.pairwise(stops))
        if stop > start
    }


@cache
def _lone_slots(count: int) -> list[Slots]:
    return list(numpy.arange(count)[:, None])


class _Choices(CallPart):
    """Those of one expert that go to one replica. After their first booking they are never divided again."""

    def __init__(self, pool: Pool, training: TrainingMode, expert: int, slots: Slots) -> None:
        super().__init__(pool, training, len(slots))
        self.expert, self.slots = expert, slots


class _MixShare(Share):
    """What one server is sent for some choices: each of their tokens once."""

    parts: Sequence[_Choices]

    def __init__(self, request: Request, parts: Sequence[_Choices], tokens: int, top_k: int) -> None:
        super().__init__(request, parts, "mix")
        slots = numpy.concatenate([part.slots for part in parts])
        self._rows = self._positions = None
        if tokens > 1:
            rows, positions = numpy.unique(slots // top_k, return_inverse=True)
            self._rows = None if len(rows) == tokens else torch.from_numpy(rows)
            self._positions = torch.from_numpy(positions)
        self.slots = torch.from_numpy(slots)
        self._tokens, self._slot_count = tokens, tokens * top_k

    def _rows_of(self, part: _Choices, count: int) -> Iterable[int]:
        if self._tokens % count:
            raise UsageError(f"{self._tokens} tokens are not those of {count} rows, which differ in adapters")
        return map(int, part.slots // (self._slot_count // count))

    def take_rows(self, per_token: torch.Tensor) -> torch.Tensor:
        return per_token if self._rows is None else per_token.index_select(0, self._rows.to(per_token.device))

    def inputs(self, x: torch.Tensor, gates: torch.Tensor) -> list[torch.Tensor]:
        """The arguments of the server's mix."""
        own = gates.take(self.slots if gates.is_cpu else self.slots.to(gates.device))
        return [x, own] if self._positions is None else [self.take_rows(x), own, self._positions]

    def add_rows(self, total: torch.Tensor | None, own: torch.Tensor) -> torch.Tensor:
        """Adds the server's rows into a sum over all tokens, which it may start."""
        if self._rows is None:
            return own if total is None else total.add_(own)
        total = own.new_zeros(self._tokens, *own.shape[1:]) if total is None else total
        return total.index_add_(0, self._rows, own)


class MixCall:
    """With `on_skip`, a pool that is gone raises PoolGone in a forward, and is left out of a backward."""

    parts: Sequence[_Choices]

    def __init__(
        self,
        experts: Sequence[BalancedRemoteExpert],
        choices: Mapping[int, Slots],
        on_skip: Callable[[int, Slots], None] | None,
        request: Request,
        tensors: Tensors,
    ) -> None:
        self.parts = [_Choices(experts[i]._pool, experts[i]._mode, i, slots) for i, slots in choices.items()]
        x, gates = tensors
        (self._tokens, self._top_k), self._row_bytes = gates.shape, x.nbytes // x.shape[0]
        self._request = request if self._tokens == 1 else request._replace(tree=ARGUMENTS[3])
        self._on_skip = on_skip
        self._shares: list[_MixShare] = []

    def forward(self, tensors: Tensors) -> Steps[Result]:
        def attempt(share: _MixShare, booking: Booking) -> Attempt[Result]:
            inputs = share.inputs(*tensors)
            return share.forward(booking, inputs, inputs[0].shape[:1])

        served = yield from self._serve(self.parts, [], attempt, False, bool(self._on_skip))
        self._shares = [share for share, _ in served]
        self.parts = [part for share in self._shares for part in share.parts]
        total = random_state = None
        differentiable: list[int] = []
        for share, result in served:
            total = share.add_rows(total, result.tensors[0])
            differentiable = differentiable or result.differentiable
            random_state = random_state or result.random_state
        assert total is not None  # there is at least one part
        return Result(ONE_TENSOR, [total], differentiable, random_state)

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass) -> Steps[Grads]:
        (grad,) = grads
        assert grad is not None  # the only output's

        def attempt(share: _MixShare, booking: Booking) -> Attempt[Grads]:
            return share.backward(booking, [share.take_rows(grad)], lambda: share.inputs(*inputs()), backward)

        parts = list(filter(backward.needs, self.parts))
        held, self._shares = self._shares, []
        found = yield from self._serve(
            parts, held, attempt, True, bool(self._on_skip) and not backward.for_commit
        )
        return [self._join(found, position, index) for position, index in enumerate(self._request.wanted)]

    def _serve(
        self,
        parts: Sequence[_Choices],
        held: Sequence[_MixShare],
        attempt: Callable[[_MixShare, Booking], Attempt[T]],
        backward: bool,
        may_skip: bool,
        spare: Retries | None = None,
    ) -> Steps[list[tuple[_MixShare, T]]]:
        """Asks all servers at once, first those that hold graphs, and books anew what was not served."""
        served: list[tuple[_MixShare, T]] = []
        retries = dict.fromkeys(parts, spare) if spare else {}
        timeouts = self._request.timeouts

        def plan(share: _MixShare, booking: Booking) -> Steps[None]:
            elsewhere = partial(self._serve, share.parts, (), attempt, backward, False)
            instead = yield from send(made := attempt(share, booking), timeouts, elsewhere, spare)
            if instead or not made.failure:
                served.extend(instead or [(share, made.value)])
                return
            for part in share.parts:
                retries.setdefault(part, Retries(timeouts)).note(
                    [part.pool], made.replica.id, made.failure, made.crashed
                )
                failed.append(part)

        while parts:
            failed: list[_Choices] = []
            with ExitStack() as scope:
                booked = [(share, scope.enter_context(b)) for share in held if (b := share.book_holder())]
                if placed := {part for share, _ in booked for part in share.parts}:
                    parts = [part for part in parts if part not in placed]
                if parts:
                    booked += self._book(parts, retries, scope, backward, may_skip)
                # By name too: servers that take no inbound connection all have the same, empty address.
                records = [booking.replicas[0].record for _, booking in booked]
                hosts = [(record.hostname, record.address[0]) for record in records]
                for (share, _), host in zip(booked, hosts, strict=True):
                    share.servers = hosts.count(host)
                yield from together([plan(share, booking) for share, booking in booked])
            parts, held = failed, ()
        # In an order that does not depend on who answered first, since the sums are rounded.
        return sorted(served, key=lambda one: int(one[0].parts[0].slots[0]))

    def _book(
        self,
        parts: Sequence[_Choices],
        retries: dict[_Choices, Retries],
        scope: ExitStack,
        backward: bool,
        may_skip: bool,
    ) -> list[tuple[_MixShare, Booking]]:
        request, owes = self._request, self._request.differentiated and not backward
        works = {n: Work(n, n * self._row_bytes, True, backward, owes) for n in {part.rows for part in parts}}
        if not (retries or backward) and (
            found := Pool.book_by_server([(part.pool, works[part.rows]) for part in parts])
        ):
            for _, booking in found.values():
                scope.push(booking)
            return [
                (_MixShare(request, [parts[at] for at in positions], self._tokens, self._top_k), booking)
                for positions, booking in found.values()
            ]
        by_server: dict[tuple[str, int], tuple[list[_Choices], Booking]] = {}
        placed: dict[tuple[str, Pool], int] = {}

        def place(part: _Choices, reservation: Reservation) -> None:
            # Two pieces of one expert go in two requests: one graph has one gradient for their weights.
            where = reservation.replica.id, part.pool
            placed[where] = placed.get(where, 0) + 1
            if (server := (where[0], placed[where])) not in by_server:
                by_server[server] = ([], scope.enter_context(Booking([])))
            by_server[server][0].append(part)
            by_server[server][1].add(reservation)

        fresh = [part for part in parts if part not in retries]
        pools = [part.pool for part in parts]
        whole = backward or not may_cut(request, pools) or any(pool.membership.batch_norm for pool in pools)
        wanted = [(part.pool, works[part.rows]) for part in fresh]
        planned = dict(zip(fresh, Pool.split_jointly(wanted, whole), strict=True))
        for part, reservations in planned.items():
            for piece, reservation in zip(_divide(part, reservations), reservations, strict=False):
                place(piece, reservation)
        for part in [part for part in parts if not planned.get(part)]:
            own = retries.setdefault(part, Retries(request.timeouts))
            try:
                place(part, own.pick(part.pool, works[part.rows], wait_if_empty=not may_skip))
            except NoReplicaError:
                if not may_skip or part.pool.membership.alive:
                    raise
                if not (backward and self._on_skip):
                    raise PoolGone(f"{part.pool.uid} has no replica") from None
                self._on_skip(part.expert, part.slots)
        return [
            (_MixShare(request, own, self._tokens, self._top_k), booking)
            for _, (own, booking) in sorted(by_server.items())
        ]

    def _join(
        self, found: Sequence[tuple[_MixShare, Grads]], position: int, index: int
    ) -> torch.Tensor | None:
        """The gradient of x (index 0) or of the gates."""
        total = None
        for share, grads in found:
            if (own := grads[position]) is None:
                continue
            if index == 0:
                total = share.add_rows(total, own.contiguous())
            else:
                total = own.new_zeros(self._tokens, self._top_k) if total is None else total
                total.put_(share.slots, own)
        return total


def _divide(part: _Choices, reservations: Sequence[Reservation]) -> list[_Choices]:
    if len(reservations) < 2:
        return [part]
    cuts = slices([int(reservation.work.rows) for reservation in reservations])
    return [_Choices(part.pool, part.training, part.expert, part.slots[cut]) for cut in cuts]

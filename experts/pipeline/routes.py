"""Finds servers for the blocks of a chain."""

import shlex
import statistics
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeVar

import torch

from balancer.calls.measure import Quote, Work
from balancer.route import Plan, Span, count_micro_batches, fastest_route
from experts.client.call.adapters import CallAdapters
from experts.client.call.retry import Retries, Timeouts
from experts.client.call.runner import Attempt, Elsewhere, Steps
from experts.client.pool.pool import Booking, Pool
from experts.client.pool.replica import Replica
from experts.errors import NoReplicaError
from experts.wire.messages import count_rows, count_tokens

T = TypeVar("T")

Crowding = Counter[tuple[int, str]]  # how many other sessions use each block on each server

_WHOLE_HOST = 1.2  # of its cores: servers' shares are measured, and a little over is no crowding

_model_flags: "weakref.WeakKeyDictionary[Pool, Sequence[str]]" = weakref.WeakKeyDictionary()


class ServerSpan(NamedTuple):
    """The blocks from `start` up to `stop`, with their replicas on one server."""

    start: int
    stop: int
    replicas: Sequence[Replica]

    def book(self, pools: Sequence[Pool], work: Work, blocks: int | None = None) -> Booking:
        """Reserves the first `blocks`, or all."""
        pairs = zip(pools[self.start : self.stop], self.replicas[:blocks], strict=False)
        return Booking([pool.reserve(replica, work) for pool, replica in pairs], self.replicas)


class _Quotes(NamedTuple):
    """What the pools said, block by block from `start`."""

    start: int
    members: Sequence[Mapping[str, Replica]]
    quotes: Sequence[Mapping[str, Quote]]

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and self.start + len(self.quotes) == stop

    def resolve(self, span: Span) -> ServerSpan:
        replicas = [own[span.server] for own in self.members[span.start : span.stop]]
        return ServerSpan(self.start + span.start, self.start + span.stop, replicas)


class RouteFinder:
    """For one pass over a chain. It waits for blocks that have no server, and raises NoReplicaError."""

    def __init__(self, pools: Sequence[Pool], timeouts: Timeouts, spare: Retries | None = None) -> None:
        self._pools, self._timeouts = pools, timeouts
        self.spare = self._retries = spare  # if the pass is the second copy of some work
        self._planned: tuple[_Quotes, Plan] | None = None

    def elsewhere(self, plan: Callable[["RouteFinder"], Steps[T]]) -> Elsewhere[T]:
        """For `send`: the plan, with a finder of its own."""
        return lambda spare: plan(RouteFinder(self._pools, self._timeouts, spare))

    def route(self, start: int, stop: int, work: Work) -> list[ServerSpan]:
        """The fastest way over these blocks."""
        quoted = self._quote(start, stop, work)
        return list(map(quoted.resolve, fastest_route(quoted.quotes)))

    def next_span(self, start: int, stop: int, work: Work) -> ServerSpan:
        """The first span of that way. While a plan holds, it asks only the first block's pool."""
        if self._planned and self._planned[0].covers(start, stop):
            (quoted, plan), (_, fresh) = self._planned, self._pools[start].quotes(work, ())
            if span := plan.hop(start - quoted.start, fresh):
                return quoted.resolve(span)
        quoted = self._quote(start, stop, work)
        plan = Plan(quoted.quotes)
        # Later blocks may go back to the servers that this one avoids.
        self._planned = None if self._retries and (self.spare or self._retries.failures) else (quoted, plan)
        return quoted.resolve(plan.span(0))

    def least_crowded_span(self, start: int, stop: int, work: Work, crowding: Crowding) -> ServerSpan:
        """The first span of the fastest way over the servers that the fewest others use."""
        quoted, quotes = self._quote(start, stop, work), []
        for block, own in enumerate(quoted.quotes, start):
            fewest = min(crowding[block, server] for server in own)
            quotes.append({server: one for server, one in own.items() if crowding[block, server] == fewest})
        return quoted.resolve(Plan(quotes).span(0))

    def note_failure(self, attempt: Attempt[Any]) -> None:
        assert attempt.failure
        self._planned, self._retries = None, self._retries or Retries(self._timeouts)
        pools = [reservation.pool for reservation in attempt.booking.reservations]
        self._retries.note(pools, attempt.replica.id, attempt.failure, attempt.crashed)

    def note_progress(self) -> None:
        """The blocks that were in trouble have been passed, and the next ones start afresh."""
        self._retries = self.spare

    def _quote(self, start: int, stop: int, work: Work) -> _Quotes:
        def look(pool: Pool, avoid: set[str]) -> tuple[Mapping[str, Replica], Mapping[str, Quote]] | None:
            found = pool.quotes(work, avoid)
            return found if found[1] else None

        pools = self._pools[start:stop]
        found = [] if self._retries else [one for pool in pools if (one := look(pool, set()))]
        if len(found) < len(pools):
            self._retries = self._retries or Retries(self._timeouts)
            try:
                found = self._retries.search(pools, look)
            except NoReplicaError as error:
                error.args = (f"{error}{_serve_command(pools)}",)
                raise
        return _Quotes(start, *zip(*found, strict=True))


def plan_micro_batches(
    pools: Sequence[Pool],
    route: Sequence[ServerSpan],
    work: Work,
    rows: int,
    adapters: CallAdapters | None = None,
) -> int:
    """Into how many parts a batch of `rows` is best cut on this route."""
    if rows < 2 or len(route) < 2:
        return 1
    returned = [adapters.returned_bytes(pool) for pool in pools] if adapters else []
    if any(returned):  # they come with the backward, so they are weighed against both passes
        work = work._replace(backward=True)
    quotes = [pool.quotes(work, ())[1] for pool in pools]
    spans = [Span(one.replicas[0].id, one.start, one.stop) for one in route]
    listed = all(span.server in own for span in spans for own in quotes[span.start : span.stop])
    hosts: dict[str, dict[str, float]] = {}
    for record in (one.replicas[0].record for one in route):
        hosts.setdefault(record.hostname, {})[record.id] = record.cpu_share
    return count_micro_batches(spans, quotes, rows, list(hosts.values()), returned) if listed else 1


def count_routes(pools: Sequence[Pool]) -> int:
    """How many can work at once, over most blocks. Replicas that need the same cores count as one."""

    def count(pool: Pool) -> int:
        hosts: dict[str, list[float]] = {}
        for replica in pool.membership.members.values():
            if not replica.link.down:
                hosts.setdefault(replica.record.hostname, []).append(replica.record.cpu_share)
        return sum(used <= _WHOLE_HOST for shares in hosts.values() for used in accumulate(sorted(shares)))

    return max(1, statistics.median_high(map(count, pools)))


def time_of(pools: Sequence[Pool], route: Sequence[ServerSpan], work: Work) -> float | None:
    """In seconds, as predicted. None if the route has a gap, or a server that cannot be used now."""
    quotes = [
        pool.quotes(work, ())[1].get(span.replicas[0].id)
        for span in route
        for pool in pools[span.start : span.stop]
    ]
    if len(found := [quote for quote in quotes if quote]) < len(pools):
        return None
    return sum(one.fixed_s + one.rows_s for one in found) + sum(found[span.start].hop_s for span in route)


def size_of(pools: Sequence[Pool], tensors: Sequence[torch.Tensor]) -> int:
    """In the unit of the blocks' capacity."""
    return count_tokens(tensors) if pools and pools[0].membership.unit == "tokens" else count_rows(tensors)


def in_flight_window(spans: int) -> int:
    """Micro-batches on their way at once: one at work and one waiting at each server."""
    return 2 * spans + 1


def note_model(pools: Sequence[Pool], flags: Sequence[str]) -> None:
    """These are a checkpoint's blocks or ends, which `experts serve` hosts with these flags."""
    _model_flags.update(dict.fromkeys(pools, flags))


def _serve_command(pools: Sequence[Pool]) -> str:
    """A sentence for an error, or nothing if every block has a server."""
    if not (missing := [pool for pool in pools if not pool.membership.alive]):
        return ""
    flags = _model_flags.get(missing[0])
    ends = [pool for pool in missing if flags and pool.uid.endswith((".ends.0", ".ends.1"))]
    spans = _spans([int(pool.uid.rpartition(".")[2]) for pool in missing if pool not in ends])
    if flags:
        words = [*flags, *["--blocks", ",".join(spans)] * bool(spans), *["--ends"] * bool(ends)]
    else:
        prefix = missing[0].uid.rpartition(".")[0]
        words = [*(f"{prefix}.{span}" for span in spans), "--module", "FILE.py:CALLABLE"]
    return f" To serve what is missing: experts serve {shlex.join(words)} --peers ADDRESS"


def _spans(indices: Sequence[int]) -> list[str]:
    runs = groupby(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0])
    return [f"{run[0][1]}:{run[-1][1] + 1}" for run in (list(group) for _, group in runs)]

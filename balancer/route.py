"""Plans for a chain of blocks: the fastest route, how finely to cut a batch, and where to join."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from balancer.calls.measure import Quote, Work

HOP_S = 5e-4  # the Python on both ends of one more request
MAX_MICRO_BATCHES = 32  # three stages then idle 6% of the time
_GRADIENT_BYTE_S = 1e-9  # the least that a returned gradient costs: to make, copy and add up
_MOST_CORES = 0.6  # of a host's. Such a server's threads wait for each other when a neighbour takes a core
_SESSION_STEPS = 256  # that a session is expected to decode
_WORTH = 0.99  # a finer cut must save 1%: the estimates are no more exact


class Span(NamedTuple):
    """The blocks from `start` up to `stop`, on one server."""

    server: str
    start: int
    stop: int


class Plan:
    """The fastest way to the end from every block on every server, so that a hop need not plan again.

    `quotes` has each block's by server. Every block needs at least one.
    """

    def __init__(self, quotes: Sequence[Mapping[str, Quote]]) -> None:
        self._quotes = quotes
        # By block and server: the time left once there, and the block at which to leave that server.
        self._ways: list[dict[str, tuple[float, int]]] = [{} for _ in quotes]
        later: dict[str, tuple[float, int]] = {}
        leave_s = 0.0
        for block in reversed(range(len(quotes))):
            ways, leave = self._ways[block], (leave_s, block + 1)
            for server, quote in quotes[block].items():
                stay = later.get(server, leave)
                left_s, stop = stay if stay[0] <= leave_s else leave
                ways[server] = (quote.fixed_s + quote.rows_s + left_s, stop)
            leave_s = HOP_S + min(quote.hop_s + ways[server][0] for server, quote in quotes[block].items())
            later = ways

    def span(self, block: int) -> Span:
        """The one to take from `block`, if nothing has changed."""
        return self._best(block, self._quotes[block])

    def hop(self, block: int, fresh: Mapping[str, Quote]) -> Span | None:
        """The span to take from `block`, by the queues in that block's `fresh` quotes.

        None if it is time to plan again: its servers have gone, or have got busy while there are others.
        """
        planned = self._quotes[block]
        if not (known := {server: quote for server, quote in fresh.items() if server in planned}):
            return None
        span = self._best(block, known)
        busy = fresh[span.server].hop_s > planned[span.server].hop_s + HOP_S
        return None if busy and len(known) < len(fresh) else span

    def _best(self, block: int, quotes: Mapping[str, Quote]) -> Span:
        ways = self._ways[block]
        server = min(quotes, key=lambda server: quotes[server].hop_s + ways[server][0])
        return Span(server, block, ways[server][1])


def fastest_route(quotes: Sequence[Mapping[str, Quote]]) -> list[Span]:
    """`quotes` has each block's by server. Every block needs at least one."""
    plan, route = Plan(quotes), list[Span]()
    while (block := route[-1].stop if route else 0) < len(quotes):
        route.append(plan.span(block))
    return route


def mean_step(first: Work, tokens: int) -> Work:
    """Of a session whose first step has `tokens` in each row. It keeps its route for all that it decodes."""
    share = (1 + _SESSION_STEPS / max(1, tokens)) / (1 + _SESSION_STEPS)
    return Work(first.rows * share, int(first.nbytes * share))


def count_micro_batches(
    route: Sequence[Span],
    quotes: Sequence[Mapping[str, Quote]],
    rows: int,
    hosts: Sequence[Mapping[str, float]] = (),
    returned_bytes: Sequence[int] = (),
) -> int:
    """More of them keep more servers at work, and each pays every block's fixed cost again.

    Each of `hosts` has the share of its cores that each server needs, which limits their overlap.
    `returned_bytes` has, for each block, the gradients that every micro-batch brings back whole.
    """
    stages: dict[str, tuple[float, float]] = {}
    for server, start, stop in route:
        fixed_s, rows_s = stages.get(server, (0.0, 0.0))
        own = [offers[server] for offers in quotes[start:stop]]
        for quote, nbytes in zip(own, returned_bytes[start:stop], strict=False):
            fixed_s += nbytes * max(quote.byte_s, _GRADIENT_BYTE_S)
        stages[server] = (
            fixed_s + HOP_S + sum(quote.fixed_s for quote in own),
            rows_s + sum(quote.rows_s for quote in own),
        )

    hosts = [{key: 1.0 if share > _MOST_CORES else share for key, share in host.items()} for host in hosts]

    def total_s(count: int) -> float:
        largest = -(-rows // count) / max(1, rows)  # as a share of the batch
        times = {server: fixed_s + rows_s * largest for server, (fixed_s, rows_s) in stages.items()}
        cores_s = [count * sum(times[server] * share for server, share in host.items()) for host in hosts]
        return max([sum(times.values()) + (count - 1) * max(times.values(), default=0.0), *cores_s])

    counts = range(1, max(1, min(rows, MAX_MICRO_BATCHES)) + 1)
    least_s = min(map(total_s, counts))
    return next(count for count in counts if total_s(count) * _WORTH <= least_s)


def weakest_span(capacities: Sequence[float], sizes: Sequence[int], budget: int) -> range:
    """The neighbouring blocks that fit, and hold the weakest, then the next weakest, and so on.

    Gaps are filled from the front, so that servers that come one after another leave no slivers.
    """
    before = [0, *itertools.accumulate(sizes)]
    stops = [bisect.bisect_right(before, before[start] + budget) - 1 for start in range(len(sizes))]
    spans = [range(start, stop) for start, stop in enumerate(stops) if stop > start]
    gap = next((at for at, capacity in enumerate(capacities) if not capacity and sizes[at] <= budget), None)
    spans = [span for span in spans if gap is None or gap in span]
    return min(
        spans, key=lambda span: [*sorted(capacities[span.start : span.stop]), math.inf], default=range(0)
    )

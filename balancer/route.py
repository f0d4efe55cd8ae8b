"""Plans for a chain of blocks: the fastest route, how finely to cut a batch, and where to join."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from balancer.values import Quote

HOP_S = 5e-4  # the Python on both ends of one more request
MAX_MICRO_BATCHES = 32  # three stages then idle 6% of the time
_WORTH = 0.99  # a finer cut must save 1%: the estimates are no more exact


class Span(NamedTuple):
    """The blocks from `start` up to `stop`, on one server."""

    server: str
    start: int
    stop: int


_Path = tuple[str, int, "_Path | None"]  # the last span's server and start, and the spans before it


def fastest_route(quotes: Sequence[Mapping[str, Quote]]) -> list[Span]:
    """`quotes` has each block's by server. Every block needs at least one."""
    paths: dict[str, tuple[float, _Path]] = {}  # by server: the soonest that a block can be done there
    for block, offers in enumerate(quotes):
        best_s, best = min(paths.values(), key=lambda pair: pair[0]) if paths else (0.0, None)
        reached = {}
        for server, quote in offers.items():
            before_s, path = best_s + HOP_S + quote.hop_s, (server, block, best)
            if server in paths and paths[server][0] <= before_s:
                before_s, path = paths[server]
            reached[server] = (before_s + quote.fixed_s + quote.rows_s, path)
        paths = reached
    route: list[Span] = []
    link, stop = min(paths.values(), key=lambda pair: pair[0])[1] if paths else None, len(quotes)
    while link:
        server, start, link = link
        route.append(Span(server, start, stop))
        stop = start
    return route[::-1]


def count_micro_batches(
    route: Sequence[Span],
    quotes: Sequence[Mapping[str, Quote]],
    rows: int,
    hosts: Sequence[Mapping[str, float]] = (),
) -> int:
    """More of them keep more servers at work, and each pays every block's fixed cost again.

    Each of `hosts` has the share of its cores that each server needs, which limits their overlap.
    """
    stages: dict[str, tuple[float, float]] = {}
    for server, start, stop in route:
        fixed_s, rows_s = stages.get(server, (0.0, 0.0))
        own = [offers[server] for offers in quotes[start:stop]]
        stages[server] = (
            fixed_s + HOP_S + sum(quote.fixed_s for quote in own),
            rows_s + sum(quote.rows_s for quote in own),
        )

    def total_s(count: int) -> float:
        largest = -(-rows // count) / max(1, rows)  # as a share of the batch
        times = {server: fixed_s + rows_s * largest for server, (fixed_s, rows_s) in stages.items()}
        cores_s = [count * sum(times[server] * share for server, share in host.items()) for host in hosts]
        return max([sum(times.values()) + (count - 1) * max(times.values(), default=0.0), *cores_s])

    counts = range(1, max(1, min(rows, MAX_MICRO_BATCHES)) + 1)
    least_s = min(map(total_s, counts))
    return next(count for count in counts if total_s(count) * _WORTH <= least_s)


def weakest_span(capacities: Sequence[float], length: int) -> range:
    """The `length` neighbouring blocks that hold the weakest, then the next weakest, and so on."""
    length = min(length, len(capacities))
    starts = range(len(capacities) - length + 1)
    start = min(starts, key=lambda at: sorted(capacities[at : at + length]))
    return range(start, start + length)

"""Divides the rows of a call, or of several experts' calls, so that all the parts finish together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PART_S = 0.0005  # the client's CPU time for one more part in one pass, measured on loopback
MAX_PARTS = 32  # 16 ms of the client's time a pass

_SWEEPS = 3  # each levels one expert against all the others; a third leaves servers within a few percent


class Lane(NamedTuple):
    """A replica would finish `rows` after `start_s + rows * row_s`."""

    start_s: float
    row_s: float
    price_s: float  # what the call must gain for a part to be sent here
    fixed_s: float = 0.0  # of `start_s`, what the part itself costs the device


def divide(rows: int, lanes: Sequence[Lane], most: int = MAX_PARTS) -> dict[int, int]:
    """At most `most` positive row counts that sum to `rows`, by the lane's position."""
    chosen: list[int] = []
    speed = head_start = 0.0
    finish_s = float("inf")
    for at in sorted(range(len(lanes)), key=lambda at: lanes[at].start_s + rows * lanes[at].row_s):
        start_s, row_s, price_s, _ = lanes[at]
        level_s = (rows + head_start + start_s / row_s) / (speed + 1 / row_s)
        if not chosen or (finish_s - level_s > price_s and start_s + row_s < finish_s):
            chosen.append(at)
            speed, head_start, finish_s = speed + 1 / row_s, head_start + start_s / row_s, level_s
            if len(chosen) == most:
                break
    # An early choice may start after the level that later ones brought the finish down to.
    while len(chosen) > 1 and lanes[late := max(chosen, key=lambda at: lanes[at].start_s)].start_s > finish_s:
        chosen.remove(late)
        speed -= 1 / lanes[late].row_s
        head_start -= lanes[late].start_s / lanes[late].row_s
        finish_s = (rows + head_start) / speed
    counts = {at: int((finish_s - lanes[at].start_s) / lanes[at].row_s) for at in chosen}
    for _ in range(rows - sum(counts.values())):
        counts[min(chosen, key=lambda at: lanes[at].start_s + (counts[at] + 1) * lanes[at].row_s)] += 1
    return {at: count for at, count in counts.items() if count}


def divide_jointly(
    rows: Sequence[int], lanes: Sequence[Mapping[str, Lane]], whole: bool
) -> list[dict[str, int]]:
    """For each expert, its rows on each server, so that all servers finish together. Empty if it has no lane.

    `lanes` tell each expert's replicas by server, as they stand before any of these rows.
    """
    plans: list[dict[str, int]] = [{} for _ in rows]
    placed_s: defaultdict[str, float] = defaultdict(float)

    def account(expert: int, sign: int) -> None:
        for server, count in plans[expert].items():
            lane = lanes[expert][server]
            placed_s[server] += sign * (lane.fixed_s + count * lane.row_s)

    def place(expert: int) -> None:
        account(expert, -1)
        own, count = lanes[expert], rows[expert]

        def finish_s(server: str) -> float:
            lane = own[server]
            # The first rows on a server cost the client one more request.
            return lane.start_s + (placed_s[server] or PART_S) + count * lane.row_s

        if whole or count == 1 or len(own) == 1:
            plans[expert] = {min(own, key=finish_s): count}
        else:
            servers = list(own)
            now = [own[server]._replace(start_s=own[server].start_s + placed_s[server]) for server in servers]
            plans[expert] = {servers[at]: part for at, part in divide(count, now).items()}
        account(expert, 1)

    # Those with no choice first, and then the largest, so that the rest can fill the gaps.
    order = sorted((e for e in range(len(rows)) if lanes[e]), key=lambda e: (len(lanes[e]) > 1, -rows[e]))
    for sweep in range(_SWEEPS):
        for expert in order:
            if not sweep or (len(lanes[expert]) > 1 and rows[expert] > 1):
                place(expert)
    return plans

"""Divides the rows of several experts at once, over servers that they share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from balancer.split import PART_S, Lane, divide

_SWEEPS = 3  # each levels one expert against all the others; a third leaves servers within a few percent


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

"""Divides a call's rows so that all the parts finish together."""

from collections.abc import Sequence
from typing import NamedTuple

PART_S = 0.0005  # the client's CPU time for one more part in one pass, measured on loopback
MAX_PARTS = 32  # 16 ms of the client's time a pass


class Lane(NamedTuple):
    """A replica would finish `rows` after `start_s + rows * row_s`."""

    start_s: float
    row_s: float
    price_s: float  # what the call must gain for a part to be sent here
    fixed_s: float = 0.0  # of `start_s`, what the part itself costs the device


def divide(rows: int, lanes: Sequence[Lane]) -> dict[int, int]:
    """Positive row counts that sum to `rows`, by the lane's position."""
    chosen: list[int] = []
    speed = head_start = 0.0
    finish_s = float("inf")
    for at in sorted(range(len(lanes)), key=lambda at: lanes[at].start_s + rows * lanes[at].row_s):
        start_s, row_s, price_s, _ = lanes[at]
        level_s = (rows + head_start + start_s / row_s) / (speed + 1 / row_s)
        if not chosen or (finish_s - level_s > price_s and start_s + row_s < finish_s):
            chosen.append(at)
            speed, head_start, finish_s = speed + 1 / row_s, head_start + start_s / row_s, level_s
            if len(chosen) == MAX_PARTS:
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

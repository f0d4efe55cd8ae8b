"""Which row of a KV cache holds the most of a new prompt. A prefix is keyed by all that made its keys."""

import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from experts.models.blocks.rotary import frequencies_for

MIN_TOKENS = 16  # fewer are read again sooner than they are found and copied


@dataclass(eq=False)
class CachedPrefix:
    """The text of one row."""

    adapter: str
    lead: int  # the tokens of its tuned prompt, which come first in the row
    tokens: Sequence[int]  # its job's own list, which grows
    frequencies: int  # names the rotary embedding that its prompt is read with
    limit: int = sys.maxsize  # past so many tokens, its keys are not those that a prompt would get
    used_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, config: Any, adapter: str, lead: int, tokens: Sequence[int]) -> "CachedPrefix":
        frequencies, up_to = frequencies_for(config, lead + len(tokens))
        return cls(adapter, lead, tokens, frequencies, up_to or sys.maxsize)

    def shared_with(self, other: "CachedPrefix") -> int:
        """The tokens that it could take from the other's row. Its last is always read, for the logits."""
        if (self.adapter, self.frequencies) != (other.adapter, other.frequencies):
            return 0
        count = self.lead + _common(self.tokens, other.tokens, len(self.tokens) - 1)
        return min(count, other.limit)


def longest_match(
    wanted: CachedPrefix, rows: Iterable[tuple[CachedPrefix, int]], rewinds: bool
) -> tuple[int, int]:
    """The row, or -1, and the tokens to take from it. Each of `rows` comes with the tokens that it holds.

    A model that does not rewind can only go on from a whole row.
    """
    best = (-1, 0)
    for row, (prefix, held) in enumerate(rows):
        if held >= max(MIN_TOKENS, best[1]):
            count = min(held, wanted.shared_with(prefix))
            if count >= MIN_TOKENS and (rewinds or count == held):
                # Of equals, one that would be used up, and so need not be copied.
                best = (row, count) if count > best[1] or count == best[1] == held else best
    return best


def _common(one: Sequence[int], other: Sequence[int], most: int) -> int:
    """By halves, since slices compare far faster than tokens do."""
    low, high = 0, min(most, len(other))
    if one[: min(high, 4)] != other[: min(high, 4)]:
        high = min(high, 4)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low

"""What the placement planner knows of a server, and what it asks of one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Target = Mapping[str, frozenset[str]]  # the experts that each server is to host


class Host(NamedTuple):
    speed: float  # the demand that would keep its device busy
    experts: frozenset[str]
    sizes: Mapping[str, int] = {}  # of its candidates, in bytes; a server with none does not move
    budget: int = 0

    def free(self, experts: Iterable[str]) -> int:
        """The bytes that hosting `experts` would leave."""
        return self.budget - sum(self.sizes.get(expert, 0) for expert in experts)

    def make_room(self, expert: str, free: int, spares: Sequence[str]) -> tuple[int, int]:
        """How many of the first `spares` must go for `expert`, and the bytes left: negative if it fails."""
        count, free = 0, free - self.sizes[expert]
        while free < 0 and count < len(spares):
            count, free = count + 1, free + self.sizes.get(spares[count], 0)
        return count, free


class Move(NamedTuple):
    drop: list[str]
    add: list[str]  # the most needed first; they fit once all of `drop` have gone

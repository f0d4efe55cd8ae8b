"""What a session remembers of each token, in rows that grow, rewind and change places independently.

Shapes: a step brings T tokens for each of B rows; the store has room for L tokens in each of R rows.
Padding is never stored, so a row's tokens fill its first slots.

A state sums up a whole row, as in linear attention. It has two sides: a step reads one and writes the other,
so that the last step can be made again. No earlier one can.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch

MAX_ROWS = 65_536  # in one session: far above any batch of beams
_PAGE = 32  # tokens: room grows by at least this much, so that copying is rare
_FEW = 128  # positions that Python counts sooner than torch does
_SLACK = 4  # room is given back when it is this many times what is used
_NO_STATE = (-1, -1)

# What one module of a chain works out for those after it, in a call that is not a session's.
shared_in_call: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared_in_call", default=None)


class KVCache:
    """Buffers [R, L, ...] and states [R, 2, ...]. `grant` is told of each new R and L, and may raise."""

    def __init__(self, grant: Callable[[int, int], None] = lambda rows, length: None) -> None:
        self.lengths: list[int] = []
        self.buffers: dict[Hashable, torch.Tensor] = {}
        self.states: dict[Hashable, torch.Tensor] = {}
        self.summed: dict[int, tuple[int, int]] = {}  # by row: the tokens in each side of its states
        self.room = (0, 0)  # R and L
        self._grant = grant

    def arrange(self, order: Sequence[int]) -> None:
        """Row i becomes what row `order[i]` was. A row that did not exist, such as -1, is empty."""
        old = self.lengths
        lengths = [old[source] if 0 <= source < len(old) else 0 for source in order]
        used = max(old, default=0)
        self._fit(max(len(order), len(old)), used)
        moves = [(row, source) for row, source in enumerate(order) if source != row and lengths[row]]
        # A NaN that an earlier row left behind would pass through any attention mask.
        emptied = [row for row, length in enumerate(lengths) if not length]
        targets, sources = [row for row, _ in moves], [source for _, source in moves]
        for buffer in self.buffers.values():
            if moves:
                buffer[targets, :used] = buffer[sources, :used]
            if emptied:
                buffer[emptied] = 0
        for state in self.states.values():
            state[targets] = state[sources]
        self.summed = {row: self.summed[source] for row, source in enumerate(order) if source in self.summed}
        self.lengths = lengths

    def can_resume(self, first: int, starts: Sequence[int]) -> bool:
        """Whether the rows from `first` on can go on from these starts."""
        return not any(
            start > length or (start and self.states and start not in self.summed.get(row, _NO_STATE))
            for row, (start, length) in enumerate(
                zip(starts, self.lengths[first:] + [0] * len(starts), strict=False), first
            )
        )

    def begin(self, rows: int, first: int, starts: Sequence[int], positions: torch.Tensor) -> "Step":
        """A step on the rows from `first` on, out of `rows`. Each forgets what follows its start."""
        self.lengths = (self.lengths + [0] * rows)[:rows]
        self.lengths[first : first + len(starts)] = starts
        step = Step(self, first, starts, positions)
        self._fit(rows, max(step.length, *self.lengths))
        return step

    def buffer(self, name: Hashable, like: torch.Tensor) -> torch.Tensor:
        """Made on first use, for values like `like`, which is [B, T, ...]."""
        if (found := self.buffers.get(name)) is None:
            found = self.buffers[name] = _zeros(self.room, like)
        return found

    def state(self, name: Hashable, like: torch.Tensor) -> torch.Tensor:
        """Made on first use, for values like `like`, which is [B, ...]."""
        if (found := self.states.get(name)) is None:
            found = self.states[name] = _zeros((self.room[0], 2), like[:, None])
        return found

    def _fit(self, rows: int, length: int) -> None:
        had_rows, had_length = self.room
        fits = rows <= had_rows and length <= had_length
        if fits and had_rows * had_length <= _SLACK * rows * (length + _PAGE):
            return
        if not had_rows or 2 * rows < had_rows:
            had_rows = rows
        if not length <= had_length <= 2 * length + _PAGE:
            had_length = (length * 5 // 4 // _PAGE + 1) * _PAGE
        room = (had_rows if rows <= had_rows else max(rows, had_rows * 3 // 2), had_length)
        self._grant(*room)
        kept = (slice(min(room[0], self.room[0])), slice(min(room[1], self.room[1])))
        for name, old in self.buffers.items():
            self.buffers[name] = new = _zeros(room, old)
            new[kept] = old[kept]
        for name, old in self.states.items() if room[0] != self.room[0] else ():
            self.states[name] = new = _zeros((room[0], 2), old)
            new[kept[0]] = old[kept[0]]
        self.room = room


class Step:
    """New tokens for some neighbouring rows. It is what a hosted module's `forward_cached` is given."""

    def __init__(self, store: KVCache, first: int, starts: Sequence[int], positions: torch.Tensor) -> None:
        self.store, self.first, self.starts = store, first, list(starts)
        # Steps that were joined or cut give [B, T, 2]: each position, and the last one of its original step.
        self.given, self.reach = positions, None
        if positions.ndim == 3:
            positions, self.reach = positions.unbind(2)
        self.positions = positions  # [B, T]: each token's place in its text; negative for padding
        few = positions.numel() <= _FEW
        counts = (
            [sum(at >= 0 for at in row) for row in positions.tolist()] if few else self._real.sum(1).tolist()
        )
        self.ends = [start + count for start, count in zip(starts, counts, strict=True)]
        self.length = max(1, *self.ends)
        # No padding, and equal starts: a plain causal mask will do.
        self.even = min(counts) == positions.shape[1] and min(starts) == max(starts)
        self.tail: int | None = None  # only this many of the last outputs are wanted
        self.order: Sequence[int] | None = None  # by which the rows were arranged just before it
        self.shared: dict[Hashable, Any] = {}  # what one module works out for those after it
        self._summed: dict[int, tuple[int, int]] = {}

    @cached_property
    def slots(self) -> torch.Tensor:
        """[B, T]: where each token is stored. Padding has the slot of the token before it, or -1."""
        return self._real.cumsum(1) + self.positions.new_tensor(self.starts)[:, None] - 1

    def extend(self, name: Hashable, values: torch.Tensor) -> torch.Tensor:
        """Stores `values` [B, T, ...], and returns these rows' past with them: [B, length, ...]."""
        # One call where slicing takes two: this runs twice in each block for each token.
        buffer = self.store.buffer(name, values)
        strides, (rows, tokens), features = buffer.stride(), self.positions.shape, buffer.shape[2:]
        own = buffer.as_strided((rows, self.length, *features), strides, self.first * strides[0])
        if self.even:
            own.narrow(1, self.starts[0], tokens).copy_(values)
        else:
            at, columns, slots = self._places
            own[at, slots] = values[at, columns]
        return own

    def sides(self, rows: Sequence[int]) -> list[int]:
        """The side of its states that each of these rows of the store goes on from. It writes the other."""
        sides = []
        for row in rows:
            start, end = self.starts[row - self.first], self.ends[row - self.first]
            sides.append(side := self.store.summed[row].index(start) if start else 0)
            self.store.summed[row] = (-1, start) if side else (start, -1)
            self._summed[row] = (end, start) if side else (start, end)
        return sides

    def finish(self) -> None:
        """Until now the new tokens did not count, so a step that fails can be made again."""
        self.store.lengths[self.first : self.first + len(self.ends)] = self.ends
        self.store.summed.update(self._summed)

    @cached_property
    def _real(self) -> torch.Tensor:
        return self.positions >= 0

    @cached_property
    def _places(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rows, columns = self._real.nonzero(as_tuple=True)
        return rows, columns, self.slots[rows, columns]


def _zeros(room: tuple[int, int], like: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # or only inference mode could write to it
        return torch.zeros(*room, *like.shape[2:], dtype=like.dtype, device=like.device)

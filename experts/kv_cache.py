"""What a session remembers of each token, in rows that grow, rewind and change places independently.

Shapes: a step brings T tokens for each of B rows. A buffer has N slots, and each row has a run of them that
is a little longer than the row itself. Padding is never stored, so a row's tokens fill its first slots.

A state sums up a whole row, as in linear attention. It has two sides: a step reads one and writes the other,
so that the last step can be made again. No earlier one can.
"""

import heapq
import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from experts.errors import Busy

MAX_ROWS = 65_536  # in one session: far above any batch of beams
_PAGE = 32  # tokens: room grows by at least this much, so that copying is rare
_FEW = 128  # positions that Python counts sooner than torch does
_SLACK = 2  # room is given back when it is over this many times what would be taken anew
_NO_STATE = (-1, -1)

# What one module of a chain works out for those after it, in a call that is not a session's.
shared_in_call: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared_in_call", default=None)


class Extent(NamedTuple):
    """Where a row is kept."""

    offset: int = 0  # its first slot in each buffer
    room: int = 0  # in slots
    seat: int = -1  # its index in each state


_NOWHERE = Extent()


class KVCache:
    """Buffers [N, ...] and states [S, 2, ...], of which S rows have a seat.

    `grant` is told of each new S and N. If it raises Busy, nothing has changed.
    """

    def __init__(self, grant: Callable[[int, int], None] = lambda seats, slots: None) -> None:
        self.lengths: list[int] = []
        self.extents: list[Extent] = []
        self.buffers: dict[Hashable, torch.Tensor] = {}
        self.states: dict[Hashable, torch.Tensor] = {}
        self.summed: dict[int, tuple[int, int]] = {}  # by row: the tokens in each side of its states
        self.size = (0, 0)  # S and N
        self._grant = grant
        self._moves: list[Callable[[], None]] = []  # that a lack of memory or Ctrl-C has left undone

    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None) -> None:
        """Row i becomes what row `order[i]` was, up to `lengths[i]`. A row such as -1 is empty.

        Only a row that is named twice is copied.
        """
        kept = [self.lengths[source] if 0 <= source < len(self.lengths) else 0 for source in order]
        if lengths is not None:
            kept = list(map(min, kept, lengths))
        self._lay_out(order, kept, kept)

    def compact(self, forgotten: Container[int]) -> None:
        """Empties these rows, and gives back the room between the others."""
        kept = [0 if row in forgotten else length for row, length in enumerate(self.lengths)]
        self._lay_out(range(len(kept)), kept, kept, tight=True)

    def can_resume(self, first: int, starts: Sequence[int]) -> bool:
        """Whether the rows from `first` on can go on from these starts."""
        return not any(
            start > length or (start and self.states and start not in self.summed.get(row, _NO_STATE))
            for row, (start, length) in enumerate(
                zip(starts, self.lengths[first:] + [0] * len(starts), strict=False), first
            )
        )

    def begin(
        self,
        rows: int,
        first: int,
        starts: Sequence[int],
        positions: torch.Tensor,
        on_host: torch.Tensor | None = None,
    ) -> "Step":
        """A step on the rows from `first` on, out of `rows`. Each forgets what follows its start.

        Rows may move, so a step that was begun earlier can no longer be used.
        """
        step, own = Step(self, first, starts, positions, on_host), slice(first, first + len(starts))
        self._settle()
        if rows == len(self.lengths) and all(
            end <= room and 0 < room <= _SLACK * _room_for(end)
            for end, (_, room, _) in zip(step.ends, self.extents[own], strict=True)
        ):
            self.lengths[own] = starts
        else:
            lengths = (self.lengths + [0] * rows)[:rows]
            needs = list(lengths)
            lengths[own], needs[own] = starts, [max(1, end) for end in step.ends]
            self._lay_out(range(rows), lengths, needs)
        return step

    def read(self, name: Hashable, rows: slice, slots: slice) -> torch.Tensor:
        """[B, T, ...]. Past a row's end it holds zeros."""
        self._settle()
        return _padded(self.buffers[name], self.extents[rows], self.lengths[rows], slots)

    def buffer(self, name: Hashable, like: torch.Tensor) -> torch.Tensor:
        """Made on first use, for values like `like`, which is [B, T, ...]."""
        if (found := self.buffers.get(name)) is None:
            found = self.buffers[name] = _zeros((self.size[1], *like.shape[2:]), like)
        return found

    def state(self, name: Hashable, like: torch.Tensor) -> torch.Tensor:
        """Made on first use, for values like `like`, which is [B, ...]."""
        if (found := self.states.get(name)) is None:
            found = self.states[name] = _zeros((self.size[0], 2, *like.shape[1:]), like)
        return found

    def discard(self, name: Hashable) -> None:
        self._settle()
        self.buffers.pop(name, None)

    def unit_bytes(self) -> tuple[int, int]:
        """Of a row's states, and of one token."""
        return (
            sum(state[:1].nbytes for state in self.states.values()),
            sum(buffer[:1].nbytes for buffer in self.buffers.values()),
        )

    def _lay_out(
        self, sources: Sequence[int], lengths: list[int], needs: Sequence[int], tight: bool = False
    ) -> None:
        """Row i gets `lengths[i]` tokens of row `sources[i]`, and room for `needs[i]`."""
        self._settle()
        old = [self.extents[at] if 0 <= at < len(self.extents) else _NOWHERE for at in sources]
        rooms, staying, claimed = [0] * len(old), set[int](), set[Extent]()
        for row in sorted(range(len(old)), key=needs.__getitem__, reverse=True):
            if (need := needs[row]) and need <= old[row].room and old[row] not in claimed:
                rooms[row] = old[row].room if old[row].room <= _SLACK * _room_for(need) else _room_for(need)
                staying.add(row)
                claimed.add(old[row])
            elif need:
                rooms[row] = _room_for(need)
        least, size, extents = (len(rooms) - rooms.count(0), sum(rooms)), self.size, None
        if not tight and all(had <= _SLACK * wanted for had, wanted in zip(size, least, strict=True)):
            extents = _into_gaps(old, rooms, staying, size)
        anew = extents is None
        if extents is None:
            # Rows that grow at different times need gaps to move to, or each would move all the others.
            size = (least[0] + len(staying) // 2, least[1] + sum(rooms[row] for row in staying) // 2)
            try:
                self._grant(*(size := least if tight else size))
            except Busy:
                self._grant(*(size := least))
            offsets, seats, staying = itertools.accumulate(rooms, initial=0), itertools.count(), set()
            extents = [
                Extent(offset, room, next(seats)) if room else _NOWHERE
                for offset, room in zip(offsets, rooms, strict=False)
            ]
        moved = [
            (old[row], extents[row], min(length, old[row].room))
            for row, length in enumerate(lengths)
            if length and row not in staying
        ]
        moves = self._plan_moves(moved, size if anew else None) if moved or anew else []
        summed = {
            row: self.summed[at] for row, at in enumerate(sources) if lengths[row] and at in self.summed
        }
        self.lengths, self.extents, self.summed, self.size, self._moves = (
            lengths,
            extents,
            summed,
            size,
            moves,
        )
        self._settle()

    def _plan_moves(
        self, moved: Sequence[tuple[Extent, Extent, int]], size: tuple[int, int] | None
    ) -> list[Callable[[], None]]:
        """From where, to where, and how many tokens. With a `size`, they go to new tensors."""
        table = torch.tensor([[*old, *new, count] for old, new, count in moved], device="cpu").long()
        sources, _, old_seats, targets, _, new_seats, counts = table.view(-1, 7).unbind(1)
        within = torch.arange(int(counts.sum()), device="cpu")
        within -= (counts.cumsum(0) - counts).repeat_interleave(counts)
        slots = [offsets.repeat_interleave(counts) + within for offsets in (sources, targets)]
        return [
            partial(_move, tensors, name, tensor, size and size[axis], places[0], places[1])
            for axis, (tensors, places) in enumerate(
                [(self.states, [old_seats, new_seats]), (self.buffers, slots)]
            )
            for name, tensor in tensors.items()
        ]

    def _settle(self) -> None:
        """One tensor at a time, so that growing takes little more memory than having grown."""
        while self._moves:
            self._moves[-1]()  # which may be made twice
            self._moves.pop()


class Step:
    """New tokens for some neighbouring rows. It is what a hosted module's `forward_cached` is given."""

    def __init__(
        self,
        store: KVCache,
        first: int,
        starts: Sequence[int],
        positions: torch.Tensor,
        on_host: torch.Tensor | None = None,
    ) -> None:
        """`on_host` is a copy of `positions`, in which tokens are counted without waiting for a device."""
        self.store, self.first, self.starts = store, first, list(starts)
        # Steps that were joined or cut give [B, T, 2]: each position, and the last one of its original step.
        self.given, self.reach = positions, None
        if positions.ndim == 3:
            positions, self.reach = positions.unbind(2)
        self.positions = positions  # [B, T]: each token's place in its text; negative for padding
        known = positions if on_host is None else on_host[..., 0] if on_host.ndim == 3 else on_host
        self._known, few = known, known.numel() <= _FEW
        counts = (
            [sum(at >= 0 for at in row) for row in known.tolist()] if few else (known >= 0).sum(1).tolist()
        )
        self.ends = [start + count for start, count in zip(starts, counts, strict=True)]
        self.length = max(1, *self.ends)
        # No padding, and equal starts: a plain causal mask will do.
        self.even = min(counts) == positions.shape[1] and min(starts) == max(starts)
        self.tail: int | None = None  # only this many of the last outputs are wanted
        self.order: Sequence[int] | None = None  # by which the rows were arranged just before it
        self.mixes_adapters = False  # so a layer must get all of its rows at once, and in order
        self.shared: dict[Hashable, Any] = {}  # what one module works out for those after it
        self._summed: dict[int, tuple[int, int]] = {}

    @cached_property
    def slots(self) -> torch.Tensor:
        """[B, T]: where each token is stored. Padding has the slot of the token before it, or -1."""
        return self._real.cumsum(1) + self.positions.new_tensor(self.starts)[:, None] - 1

    @cached_property
    def extents(self) -> list[Extent]:
        return self.store.extents[self.first : self.first + len(self.starts)]

    @cached_property
    def spacing(self) -> int | None:
        """From each row's first slot to the next one's, if that makes the past of an even step one view."""
        gaps = {after.offset - one.offset for one, after in itertools.pairwise(self.extents)} or {self.length}
        return gaps.pop() if self.even and len(gaps) == 1 and min(gaps) > 0 else None

    def extend(self, name: Hashable, values: torch.Tensor) -> torch.Tensor:
        """Stores `values` [B, T, ...], and returns these rows' past with them: [B, length, ...]."""
        if (past := self.write(name, values)) is None:
            past = _padded(self.store.buffers[name], self.extents, self.ends, slice(0, self.length))
        return past

    def write(self, name: Hashable, values: torch.Tensor) -> torch.Tensor | None:
        """As `extend`, but it returns the past only if that takes no copy."""
        buffer = self.store.buffer(name, values)
        if self.spacing is None:
            at, columns, slots = self._places
            buffer[slots] = values[at, columns].to(buffer.dtype)
            return None
        # One call where slicing takes two: this runs twice in each block for each token.
        strides, (rows, tokens) = buffer.stride(), self.positions.shape
        shape, offset = (rows, self.length, *buffer.shape[1:]), self.extents[0].offset * strides[0]
        past = buffer.as_strided(shape, (self.spacing * strides[0], *strides), offset)
        past.narrow(1, self.starts[0], tokens).copy_(values)
        return past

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
        rows, columns = (self._known >= 0).nonzero().to(self.positions.device).unbind(1)
        offsets = self.positions.new_tensor([extent.offset for extent in self.extents])
        return rows, columns, self.slots[rows, columns] + offsets[rows]


def _room_for(tokens: int) -> int:
    return tokens + tokens // 4 + _PAGE


def _into_gaps(
    old: Sequence[Extent], rooms: Sequence[int], staying: Container[int], size: tuple[int, int]
) -> list[Extent] | None:
    """Each row's extent, if those that move fit between all that are still to be read."""
    taken = sorted({extent for extent, room in zip(old, rooms, strict=True) if room and extent.room})
    seats = sorted(set(range(size[0])) - {extent.seat for extent in taken}, reverse=True)
    starts = [0, *(extent.offset + extent.room for extent in taken)]
    stops = [*(extent.offset for extent in taken), size[1]]
    gaps = sorted((start - stop, start) for start, stop in zip(starts, stops, strict=True))  # widest first
    extents = []
    for row, room in enumerate(rooms):
        if row in staying:
            extents.append(old[row]._replace(room=room))
        elif not room:
            extents.append(_NOWHERE)
        elif seats and room <= -gaps[0][0]:
            _, start = heapq.heapreplace(gaps, (gaps[0][0] + room, gaps[0][1] + room))
            extents.append(Extent(start, room, seats.pop()))
        else:
            return None
    return extents


def _move(
    tensors: dict[Hashable, torch.Tensor],
    name: Hashable,
    old: torch.Tensor,
    size: int | None,
    sources: torch.Tensor,
    targets: torch.Tensor,
) -> None:
    new = old if size is None else _zeros((size, *old.shape[1:]), old)
    new[targets.to(old.device)] = old.index_select(0, sources.to(old.device))
    tensors[name] = new


def _padded(
    buffer: torch.Tensor, extents: Sequence[Extent], lengths: Sequence[int], slots: slice
) -> torch.Tensor:
    """[B, T, ...]. A NaN from beyond a row's end would pass through any attention mask."""
    columns = torch.arange(slots.start, slots.stop, device=buffer.device)
    beyond = columns >= columns.new_tensor(lengths)[:, None]
    places = columns + columns.new_tensor([extent.offset for extent in extents])[:, None]
    found = buffer[places.masked_fill_(beyond, 0)]
    found[beyond] = 0
    return found


def _zeros(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # or only inference mode could write to it
        return torch.zeros(shape, dtype=like.dtype, device=like.device)

"""Running out of memory: shed the held graphs, try again, go on in pieces, and only then say "busy"."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from experts.errors import Busy
from experts.server.device import is_out_of_memory
from experts.server.ferry import Cargo
from experts.server.graphs import HeldGraphs

T = TypeVar("T")
A = TypeVar("A")


def survive(
    graphs: HeldGraphs, cargo: Cargo, whole: Callable[[Sequence[torch.Tensor]], T], pieces: Callable[[], T]
) -> T:
    """What `whole` makes of the cargo, or else what `pieces` does. Raises Busy, or whatever they raise."""
    result = attempt(whole, cargo.take())
    if result is None and graphs.shed() and cargo.intact():
        result = attempt(whole, cargo.take())
    if result is not None:
        return result
    if not cargo.intact():
        raise out_of_memory()
    return pieces()


def in_pieces(rows: int, run: Callable[[slice], T]) -> Iterator[tuple[slice, T]]:
    """For rows that did not fit at once. Pieces are halved until they do. Raises Busy if one row does not."""
    start, failed = 0, rows
    while failed > 1:
        size = (failed + 1) // 2
        while (result := attempt(run, piece := slice(start, min(rows, start + size)))) is not None:
            yield piece, result
            del result  # or it would take room from the next piece
            if (start := piece.stop) == rows:
                return
        failed = piece.stop - start
    raise out_of_memory()


def attempt(run: Callable[[A], T], argument: A) -> T | None:
    """None if memory ran out. Its tensors are free by then, unlike in a handler, whose error holds them."""
    try:
        return run(argument)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def out_of_memory() -> Busy:
    return Busy("it is out of memory")

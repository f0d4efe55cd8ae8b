"""The bookkeeping of a routed batch: which choices belong to which expert, and what a server needs for some.

T tokens choose K experts each. A *slot* is a position in that [T, K] table, flattened.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray

from experts.errors import UsageError
from experts.wire.frames import Header
from experts.wire.messages import Version

Indices = NDArray[numpy.int64]


@dataclass(eq=False)
class Piece:
    """Choices of one expert that go to one replica. After its first booking it is never divided again."""

    expert: int
    slots: Indices
    version: Version | None = None  # of the weights that its forward ran on
    credit: Header | None = None  # of the backward that is under way


def sort_choices(chosen: torch.Tensor, num_experts: int) -> list[Piece]:
    """One piece for each expert that has a token. The choice -1 stands for none."""
    flat = chosen.cpu().numpy().reshape(-1)
    if flat.size and (flat.min() < -1 or flat.max() >= num_experts):
        wrong = flat.min() if flat.min() < -1 else flat.max()
        raise UsageError(f"the router chose expert {wrong}, but there are {num_experts}")
    order = numpy.argsort(flat, kind="stable")
    stops = numpy.cumsum(numpy.bincount(flat + 1, minlength=1)).tolist()
    return [
        Piece(expert, order[start:stop])
        for expert, (start, stop) in enumerate(itertools.pairwise(stops))
        if stop > start
    ]


class Parcel:
    """What one server is sent for some pieces: each of their tokens once."""

    def __init__(self, pieces: Sequence[Piece], tokens: int, top_k: int) -> None:
        self.pieces = pieces
        slots = numpy.concatenate([piece.slots for piece in pieces])
        self.rows, positions = None, slots // top_k
        if tokens > 1:  # decoding has one, and `unique` costs it more than all the rest of this
            rows, positions = numpy.unique(positions, return_inverse=True)
            self.rows = None if len(rows) == tokens else torch.from_numpy(rows)
        self.slots, self.positions = torch.from_numpy(slots), torch.from_numpy(positions)

    def take_rows(self, per_token: torch.Tensor) -> torch.Tensor:
        return per_token if self.rows is None else per_token.index_select(0, self.rows.to(per_token.device))

    def inputs(self, x: torch.Tensor, gates: torch.Tensor) -> list[torch.Tensor]:
        """The arguments of the server's mix."""
        return [self.take_rows(x), gates.take(self.slots.to(gates.device)), self.positions]

    def add_rows(self, total: torch.Tensor | None, own: torch.Tensor, tokens: int) -> torch.Tensor:
        """Adds the server's rows into a sum over all tokens, which it may start."""
        if self.rows is None:
            return own if total is None else total.add_(own)
        return (own.new_zeros(tokens, *own.shape[1:]) if total is None else total).index_add_(
            0, self.rows, own
        )

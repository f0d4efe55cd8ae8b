"""What a request computes: one expert, or several of this server's joined into one function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError, few
from experts.server.replica import Replica
from experts.wire import messages
from experts.wire.frames import Header
from experts.wire.messages import Version, field, optional

Functions = Sequence[Callable[..., Any]]  # what to call for each part


class Part(NamedTuple):
    """One expert's share of a request."""

    replica: Replica
    rows: int | None = None  # if not all of the call's
    floor: Version | None = None  # the oldest weights that will do
    version: Version | None = None  # the very weights that its forward ran on
    backward_id: Header | None = None  # under which its backward counts
    training: bool | None = None  # if not the call's mode
    seed: int | None = None


class Program(NamedTuple):
    parts: Sequence[Part]
    join: Callable[..., torch.Tensor] | None = None  # `chain` or `mix`

    @classmethod
    def of(cls, replica: Replica) -> "Program":
        return cls([Part(replica)])

    def size_of(self, tensors: Sequence[torch.Tensor]) -> int:
        return self.parts[0].replica.size_of(tensors)

    @property
    def name(self) -> str:
        uids = [part.replica.uid for part in self.parts]
        return uids[0] if len(uids) == 1 else f"one of {few(uids)}"


def read_program(header: Header, replicas: Sequence[Replica]) -> Program:
    """`replicas` are those that the header's parts name."""
    parts = list(map(_read_part, replicas, field(header, "parts", list)))
    join = optional(header, "join", str)
    if join is None and len(parts) == 1:
        return Program(parts)
    if join == "mix" and parts and all(part.rows and part.rows > 0 for part in parts):
        return Program(parts, mix)
    if join == "chain" and parts:
        return Program(parts, chain)
    raise FrameError(f"cannot join {len(parts)} experts by {join!r:.40}")


def _read_part(replica: Replica, part: Header) -> Part:
    if len(part) == 2:  # a frozen expert's has only its name and identity
        return Part(replica)
    floor, version = messages.version(part, "floor"), messages.version(part, "version")
    rows, backward_id, seed = (
        optional(part, "rows", int),
        optional(part, "credit", dict),
        optional(part, "seed", int),
    )
    return Part(replica, rows, floor, version, backward_id, optional(part, "training", bool), seed)


def chain(
    parts: Sequence[Part], functions: Functions, x: torch.Tensor, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Each expert takes the output of the one before it, and the other arguments."""
    for part, function in zip(parts, functions, strict=True):
        if part.seed is not None:  # its own, so that a replay within another span draws the same
            torch.manual_seed(part.seed)
        if not isinstance(x := function(x, *args, **kwargs), torch.Tensor):
            raise TypeError(
                f"{part.replica.uid} should return one tensor in a chain, not a {type(x).__name__}"
            )
    return x


def mix(
    parts: Sequence[Part], functions: Functions, x: torch.Tensor, gates: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    """Each token's gated sum over the experts that it chose.

    T tokens of D features make N choices, listed expert by expert: x [T, D], gates [N], tokens [N].
    """
    outputs = []
    # Clones, if a graph is recorded: slices share a version counter, and an expert may work in place.
    pieces = x.index_select(0, tokens).split([part.rows for part in parts])
    for part, function, piece in zip(parts, functions, pieces, strict=True):
        if part.seed is not None:  # its own, so that a replay among other experts draws the same
            torch.manual_seed(part.seed)
        y = function(piece.clone() if torch.is_grad_enabled() else piece)
        if not isinstance(y, torch.Tensor) or y.ndim != 2 or len(y) != len(piece):
            found = f"shape {list(y.shape)}" if isinstance(y, torch.Tensor) else f"a {type(y).__name__}"
            raise TypeError(f"{part.replica.uid} should return [{len(piece)}, features], not {found}")
        outputs.append(y)
    gated = (torch.cat(outputs) * gates[:, None]).to(x.dtype)
    return gated.new_zeros(len(x), gated.shape[1]).index_add(0, tokens, gated)

"""`InferenceSession`: a padded batch's conversation with a chain of blocks.

Shapes: B rows, T new tokens in each, D features.
"""

from collections.abc import Sequence

import torch

from experts.client import transfer
from experts.closing import Closing
from experts.errors import UsageError
from experts.pipeline.config import check_context
from experts.pipeline.stages import Stages


class InferenceSession(Closing):
    """Each server keeps a cache for its blocks. If one dies, only its span is rebuilt, on others.

    For one thread at a time. The caches are freed by `close`, or when the session is forgotten.
    """

    def __init__(self, stages: Stages, max_length: int | None = None, context: int | None = None) -> None:
        self._stages, self._max_length, self._context = stages, max_length, context
        self._real: torch.Tensor | None = None  # [B, position]: which tokens were not padding
        self._like: tuple[torch.dtype, torch.Size] | None = None
        self._closed = False

    @property
    def position(self) -> int:
        """The tokens that each row has had, with its padding."""
        return 0 if self._real is None else self._real.shape[1]

    @property
    def rows(self) -> int:
        return len(self._stages.lengths)

    @property
    def route(self) -> list[tuple[str, range]]:
        """The id of each server in use, and its blocks."""
        return [(one.replicas[0].id, range(one.start, one.stop)) for one in self._stages.route]

    def step(
        self,
        hidden: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        *,
        tail: int | None = None,
    ) -> torch.Tensor:
        """The chain's outputs for `hidden` [B, T, D], which follows all earlier steps. There is no gradient.

        `attention_mask` is 0 for padding. It covers these T tokens, or all so far; only its last T are read.
        `position_ids` default to counting the tokens that are not padding. With `tail`, only that many of the
        last outputs come back. Raises RemoteExpertError or NoReplicaError, with the session unchanged.
        """
        self._check(hidden, tail)
        rows, tokens = hidden.shape[:2]
        named = {"attention_mask": attention_mask, "position_ids": position_ids}
        given = {name: self._last(name, one, rows, tokens) for name, one in named.items() if one is not None}
        device, (hidden, *copies) = hidden.device, transfer.to_host([hidden, *given.values()])
        given = dict(zip(given, copies, strict=True))
        real = torch.ones(rows, tokens, dtype=torch.bool, device="cpu")
        if attention_mask is not None:
            real = given["attention_mask"] != 0
        if self._real is None:
            self._stages.arrange([-1] * rows)
        if position_ids is None:
            positions = real.cumsum(1) + torch.tensor(self._stages.lengths, device="cpu")[:, None] - 1
        elif ((positions := given["position_ids"].long()) < 0)[real].any():
            raise UsageError(f"position_ids should not be negative, but hold {int(positions.min())}")
        positions = positions.masked_fill(~real, -1)
        check_context(int(positions.max()) + 1, self._context)
        before, lengths = (self._real, self._like), list(self._stages.lengths)
        try:
            output = self._stages.step(hidden, positions, tail=tail, device=device)
            self._real = real if self._real is None else torch.cat([self._real, real], 1)
            self._like = (hidden.dtype, hidden.shape[2:])
            return output
        except BaseException:  # Ctrl-C may come after the stages have counted the step
            self._real, self._like = before
            self._stages.truncate(lengths)
            raise

    def rewind(self, position: int) -> None:
        """Forgets every token from `position` on."""
        if not isinstance(position, int) or not 0 <= position <= self.position:
            raise UsageError(f"cannot rewind to {position!r}: the session is at position {self.position}")
        if self._real is not None:
            self._real = self._real[:, :position]
            self._stages.truncate(self._real.sum(1).tolist())

    def reorder(self, index: torch.Tensor | Sequence[int]) -> None:
        """Row i continues from what row `index[i]` was. Rows may be repeated or left out."""
        order = index.tolist() if isinstance(index, torch.Tensor) else list(index)
        rows = 0 if self._real is None else len(self._real)
        if not order or not all(type(row) is int and 0 <= row < rows for row in order):
            raise UsageError(f"index should list some of the session's {rows} rows, not {order!r:.100}")
        assert self._real is not None
        self._stages.arrange(order)
        self._real = self._real[order]

    def reset(self) -> None:
        """Starts again, with any number of rows."""
        self._stages.clear()
        self._real = self._like = None

    def close(self) -> None:
        self.reset()
        self._closed = True

    def _check(self, hidden: torch.Tensor, tail: int | None) -> None:
        if self._closed:
            raise UsageError("this session has been closed")
        if not isinstance(hidden, torch.Tensor) or hidden.ndim < 2 or not hidden.numel():
            found = list(hidden.shape) if isinstance(hidden, torch.Tensor) else type(hidden).__name__
            raise UsageError(f"a step takes a tensor of [rows, tokens, ...] that is not empty, not {found}")
        if self._like and (len(hidden), hidden.dtype, hidden.shape[2:]) != (self.rows, *self._like):
            dtype, features = self._like
            raise UsageError(
                f"this session's steps are {dtype} {[self.rows, 'T', *features]}, "
                f"not {hidden.dtype} {list(hidden.shape)}: reorder or reset it first"
            )
        if self._max_length is not None and self.position + hidden.shape[1] > self._max_length:
            raise UsageError(
                f"{hidden.shape[1]} tokens after {self.position} are over max_length, {self._max_length}"
            )
        if tail is not None and tail < 1:
            raise UsageError(f"tail should be at least 1, not {tail}")

    def _last(self, name: str, given: torch.Tensor, rows: int, tokens: int) -> torch.Tensor:
        if (
            given.ndim != 2
            or len(given) not in (1, rows)
            or given.shape[1] not in (tokens, self.position + tokens)
        ):
            raise UsageError(
                f"{name} should be [{rows}, {tokens}] or [{rows}, {self.position + tokens}], "
                f"not {list(given.shape)}"
            )
        return given[:, -tokens:].expand(rows, tokens)

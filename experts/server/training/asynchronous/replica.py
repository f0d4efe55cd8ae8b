"""One `async` replica: it steps by itself, and is moved towards its pool's average now and then.

In its version, `commit` and `step` rise with each step, and `attempt` counts the averages since the last.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from experts.server.training.state import State, Sums, TrainedReplica, TrainState, add
from experts.wire.frames import Header
from experts.wire.messages import Version, field, not_finite

logger = logging.getLogger(__name__)

_MAX_IDS = 16_384  # a retry follows within seconds: this is 16 s at 1,000 backwards a second, in 2 MB
_MAX_ID_LENGTH = 128  # clients send far fewer characters
_ROUNDING = 1e-6  # a few float32 roundings: averaging must not nudge a buffer that is a constant


class Contribution(NamedTuple):
    """What a replica brings to a round of averaging."""

    version: Version
    values: torch.Tensor  # flat, on the CPU
    fresh_rows: int


class AsyncReplica(TrainedReplica):
    def __init__(
        self, uid: str, train_state: TrainState, on_change: Callable[[], None], target_rows: int
    ) -> None:
        super().__init__(train_state, on_change)
        self._uid, self._target_rows = uid, target_rows
        self._sums: Sums = {}
        self._backwards = self._rows = self._dropped = 0
        self._fresh_rows = 0  # stepped on since the last average
        self._ids: OrderedDict[str, None] = OrderedDict()

    def check_call(self, floor: Version | None, exactly: Version | None) -> None:
        """Any weights will do."""

    def counts(self, backward_id: Header) -> bool:
        return _id_of(backward_id) not in self._ids

    def add(self, backward_id: Header, sums: Sums, rows: int) -> None:
        self._ids[_id_of(backward_id)] = None
        if len(self._ids) > _MAX_IDS:
            self._ids.popitem(last=False)
        total = add(self._sums, sums)
        if not_finite(total.values()):
            self._dropped += 1
            if self._dropped.bit_count() == 1:  # a trainer that has diverged must not flood the log
                logger.warning(
                    "%s dropped a gradient that is not finite (%d so far)", self._uid, self._dropped
                )
            return
        self._sums, self._backwards, self._rows = total, self._backwards + 1, self._rows + rows
        if self._rows >= self._target_rows:
            self._step()

    def contribute(self, told: Version) -> Contribution:
        """`told` is the version that its group was told. Raises ValueError for non-finite weights."""
        weights = [weight.detach() for weight in self.train_state.parameters]
        if not_finite(weights):
            raise ValueError(f"the weights of {self._uid} are not finite")
        parts = weights + [buffer.nan_to_num(0, 0, 0) for buffer in self._buffers()]  # a mask holds -inf
        dtype = torch.float64 if any(part.dtype is torch.float64 for part in parts) else torch.float32
        values = torch.cat([_real(part).to("cpu", dtype).flatten() for part in parts])
        return Contribution(told, values, self._fresh_rows)

    def apply_average(self, contribution: Contribution, average: torch.Tensor, newest: Version) -> None:
        """Adds `average` minus the contribution, which keeps the steps made since that was taken."""
        targets = [_real(tensor.detach()) for tensor in (*self.train_state.parameters, *self._buffers())]
        sizes = [target.numel() for target in targets]
        pieces = zip(targets, contribution.values.split(sizes), average.split(sizes), strict=True)
        with self.changed:
            for slot, (target, before, after) in enumerate(pieces):
                constant = slot >= len(self.train_state.parameters) and after.allclose(before, _ROUNDING, 0)
                if not constant:
                    target.add_((after - before).view(target.shape).to(target.device))
            self._fresh_rows -= contribution.fresh_rows
            if since := self.version.step - contribution.version.step:
                # One commit more: if our contribution was the newest, older graphs would pass for current.
                self._moved_to(_after(newest._replace(commit=newest.commit + 1), since))
            else:
                self._moved_to(newest._replace(attempt=newest.attempt + 1))

    def restore(self, state: State) -> None:
        with self.changed:
            super().restore(state)
            self._sums, self._backwards, self._rows, self._fresh_rows = {}, 0, 0, 0

    def _step(self) -> None:
        sums, backwards, rows = self._sums, self._backwards, self._rows
        self._sums, self._backwards, self._rows = {}, 0, 0
        with self.changed:
            try:
                self.train_state.step(sums, 1 / backwards)
            finally:  # one that failed is not repeated, and may have changed weights under a held graph
                self._fresh_rows += rows
                self._moved_to(_after(self.version, 1))

    def _buffers(self) -> Sequence[torch.Tensor]:
        buffers = map(self.train_state.module.get_buffer, self.train_state.buffer_names)
        return [buffer for buffer in buffers if buffer.is_floating_point()]


def _after(version: Version, steps: int) -> Version:
    return Version(version.epoch, version.commit + steps, 0, version.step + steps)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _id_of(backward_id: Header) -> str:
    return field(backward_id, "id", str)[:_MAX_ID_LENGTH]

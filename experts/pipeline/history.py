"""Which adapters each token of a session was read with, so that a rebuilt cache is the one that was lost."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from experts.client.call.adapters import CallAdapters
from experts.client.pool.adapter import AdapterState
from experts.client.pool.pool import Pool
from experts.errors import UsageError
from experts.kv_cache import KVCache, Step

MARKS = "adapters"  # the store's buffer [R, L] of each token's key in the history
_MAX_STATES = 256  # among a session's tokens: each may be a copy of a whole adapter


class AdapterHistory:
    def __init__(self) -> None:
        self._states: dict[int, Mapping[Pool, AdapterState]] = {0: {}}
        self._keys = itertools.count(1)

    def key_of(self, states: Mapping[Pool, AdapterState], store: KVCache) -> int:
        """Forgets the states that no token has any more. Raises UsageError if too many are left."""
        if (key := next((key for key, one in self._states.items() if one == states), None)) is None:
            marks = store.buffers.get(MARKS)
            rows = [] if marks is None else [m[:n] for m, n in zip(marks, store.lengths, strict=False)]
            used = {0, *(key for row in rows for key in row.unique().tolist())}
            if len(used) > _MAX_STATES:
                raise UsageError(f"this session has had {_MAX_STATES} versions of adapters: reset it")
            key = next(self._keys)
            self._states = {**{at: self._states[at] for at in used}, key: states}
        return key

    def mark(self, step: Step, key: int) -> None:
        if key or MARKS in step.store.buffers:
            step.extend(MARKS, torch.full(step.positions.shape, key, device="cpu"))

    def pieces(self, store: KVCache, width: int) -> Iterator[tuple[slice, slice, CallAdapters | None]]:
        """Rows and up to `width` slots, in an order in which to read them again, and their adapters."""
        lengths, length = store.lengths, max(store.lengths)
        if (marks := store.buffers.get(MARKS)) is None:
            for at in range(0, length, width):
                yield slice(0, len(lengths)), slice(at, min(at + width, length)), None
            return
        runs = [_runs(own[:count].tolist()) for own, count in zip(marks, lengths, strict=False)]
        first = 0
        for own, same in itertools.groupby(runs):  # neighbours with one history are read together
            rows = slice(first, first := first + len(list(same)))
            end = max(lengths[rows])
            for (start, key), (stop, _) in itertools.pairwise([*own, (end, 0)]):
                for at in range(start, stop, width):
                    yield rows, slice(at, min(at + width, stop)), CallAdapters(self._states[key])


def _runs(keys: Sequence[int]) -> list[tuple[int, int]]:
    """Where each run of equal keys starts, and its key."""
    return [(at, key) for at, key in enumerate(keys) if not at or key != keys[at - 1]]

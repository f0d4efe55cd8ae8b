"""Which adapters each token of a session was read with, so that a rebuilt cache is the one that was lost."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from experts.client.call.adapters import CallAdapters, States
from experts.errors import UsageError
from experts.kv_cache import KVCache, Step
from experts.row_groups import runs_of

MARKS = "adapters"  # the store's buffer [R, L] of each token's key in the history
_MAX_STATES = 256  # among a session's tokens: each may be a copy of a whole adapter


class AdapterHistory:
    def __init__(self) -> None:
        self._states: dict[int, States] = {0: {}}
        self._keys = itertools.count(1)

    def keys_of(self, adapters: CallAdapters | None, store: KVCache) -> list[int]:
        """Of each row, or one for all. Raises UsageError if the tokens have had too many."""
        found: dict[int, int] = {}
        for states in adapters.by_row if adapters else ():
            if id(states) not in found:
                known = (key for key, one in self._states.items() if one is states or one == states)
                if (key := next(known, None)) is None:
                    self._forget(store, found.values())
                    self._states[key := next(self._keys)] = states
                found[id(states)] = key
        return [found[id(states)] for states in adapters.by_row] if adapters else [0]

    def mark(self, step: Step, keys: Sequence[int]) -> None:
        if any(keys) or MARKS in step.store.buffers:
            step.extend(MARKS, torch.tensor(keys, device="cpu")[:, None].expand(step.positions.shape))

    def pieces(
        self, store: KVCache, width: int, ends: Sequence[int]
    ) -> Iterator[tuple[slice, slice, CallAdapters | None]]:
        """Rows and up to `width` slots, in an order in which to read them again, and their adapters.

        No piece goes past one of the `ends`.
        """
        lengths, length = store.lengths, max(store.lengths)

        def cut(start: int, stop: int) -> Iterator[slice]:
            edges = {*range(start, stop, width), *(end for end in ends if start < end < stop), stop}
            return itertools.starmap(slice, itertools.pairwise(sorted(edges)))

        if (marks := store.buffers.get(MARKS)) is None:
            for slots in cut(0, length):
                yield slice(0, len(lengths)), slots, None
            return
        pasts = [
            tuple((run.start, key) for key, run in runs_of(own[:count].tolist()))
            for own, count in zip(marks, lengths, strict=False)
        ]
        for past, rows in runs_of(pasts):  # neighbours with one history are read together
            for (start, key), (stop, _) in itertools.pairwise([*past, (max(lengths[rows]), 0)]):
                for slots in cut(start, stop):
                    yield rows, slots, CallAdapters([self._states[key]])

    def _forget(self, store: KVCache, needed: Iterable[int]) -> None:
        """The states that no token has any more."""
        rows = zip(store.buffers.get(MARKS, ()), store.lengths, strict=False)
        used = {0, *needed, *(key for own, count in rows for key in own[:count].unique().tolist())}
        if len(used) > _MAX_STATES:
            raise UsageError(f"this session's tokens have had {_MAX_STATES} versions of adapters: reset it")
        self._states = {key: self._states[key] for key in used}

"""Which adapters each token of a session was read with, so that a rebuilt cache is the one that was lost."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from experts.client.call.adapters import CallAdapters, States
from experts.errors import UsageError
from experts.kv_cache import KVCache, Step
from experts.row_groups import runs_of

MARKS = "adapters"  # the store's buffer of each token's key in the history
_REPLAY_SCORES = 2**23  # new tokens times all tokens, in one piece: it bounds a server's attention matrices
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
            step.write(MARKS, torch.tensor(keys, device="cpu")[:, None].expand(step.positions.shape))

    def pieces(
        self, store: KVCache, rows: range, held: Sequence[int], tokens: int, ends: Sequence[int]
    ) -> Iterator[tuple[slice, slice, CallAdapters | None]]:
        """Rows and slots, in an order in which to read again what follows `held`, and their adapters.

        A piece has about `tokens` at most, and does not go past one of the `ends`.
        """
        lengths, is_marked = store.lengths, MARKS in store.buffers

        def past_of(row: int) -> tuple[int, tuple[tuple[int, int], ...]] | None:
            if held[row] == lengths[row]:
                return None
            runs = runs_of(_marks(store, row).tolist()) if is_marked else [(0, slice(0, None))]
            return held[row], tuple((run.start, key) for key, run in runs)

        for past, run in runs_of(list(map(past_of, rows))):  # neighbours with one history are read together
            if past is None:
                continue
            own, at = rows[run], past[0]
            for (_, key), (stop, _) in itertools.pairwise([*past[1], (max(lengths[row] for row in own), 0)]):
                while at < stop:
                    left = [lengths[row] > at for row in own]
                    width = max(1, min(tokens, _REPLAY_SCORES // (at + tokens)) // sum(left))
                    end = min(stop, at + width, *(end for end in ends if end > at))
                    for piece in (own[some] for goes_on, some in runs_of(left) if goes_on):
                        adapters = CallAdapters([self._states[key]]) if is_marked else None
                        yield slice(piece.start, piece.stop), slice(at, end), adapters
                    at = end

    def _forget(self, store: KVCache, needed: Iterable[int]) -> None:
        """The states that no token has any more."""
        rows = range(len(store.lengths) if MARKS in store.buffers else 0)
        used = {0, *needed, *(key for row in rows for key in _marks(store, row).unique().tolist())}
        if len(used) > _MAX_STATES:
            raise UsageError(f"this session's tokens have had {_MAX_STATES} versions of adapters: reset it")
        self._states = {key: self._states[key] for key in used}


def _marks(store: KVCache, row: int) -> torch.Tensor:
    return store.read(MARKS, slice(row, row + 1), slice(0, store.lengths[row]))[0]

"""Runs a function of its own on each group of a batch's rows, such as those that share an adapter."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

K = TypeVar("K", bound=Hashable)


def groups_of(keys: Sequence[K]) -> dict[K, list[int]]:
    groups: dict[K, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return groups


def runs_of(keys: Sequence[K]) -> Iterator[tuple[K, slice]]:
    """Neighbours with equal keys."""
    start = 0
    for key, same in groupby(keys):
        yield key, slice(start, start := start + len(list(same)))


def by_groups(keys: Sequence[K], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function(key, ...)` for the rows of each key. A first dimension has rows, or their tokens."""
    if len(groups := groups_of(keys)) == 1:
        return function(keys[0], *args, **kwargs)
    size = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)).shape[:1]
    back = sorted(range(len(keys)), key=[row for rows in groups.values() for row in rows].__getitem__)

    def pick(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
        return torch.unflatten(tensor, 0, (len(keys), -1))[rows].flatten(0, 1)

    def run(key: K, rows: list[int]) -> Any:
        own = tree_map_only(
            torch.Tensor, lambda x: pick(x, rows) if x.shape[:1] == size else x, (args, kwargs)
        )
        return function(key, *own[0], **own[1])

    def join(*pieces: Any) -> Any:
        return pick(torch.cat(pieces), back) if isinstance(pieces[0], torch.Tensor) else pieces[0]

    return tree_map(join, *(run(key, rows) for key, rows in groups.items()))

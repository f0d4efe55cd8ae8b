"""Experts' names: their families, and short ways to write many."""

import re
from collections.abc import Collection, Iterable

from experts.swarm.records import prefix_of

Run = tuple[str, int, int]  # a prefix, and the indices from the first number up to before the second

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_LAYER = re.compile(r"(?<=\.)[0-9]+\.\Z")


def index_of(uid: str) -> int | None:
    """None for a name that no client would ask for, such as `ffn.07`."""
    digits = uid[len(prefix_of(uid)) :]
    return int(digits) if _INDEX.fullmatch(digits) else None


def family_of(prefix: str) -> str:
    """`model.*.` for `model.3.`: the layers of a mixture of experts belong together."""
    return _LAYER.sub("*.", prefix)


def runs_of(uids: Iterable[str]) -> list[Run]:
    """Of names that have an index, in their natural order."""
    return joined((prefix_of(uid), index, index + 1) for uid in uids if (index := index_of(uid)) is not None)


def joined(runs: Iterable[Run]) -> list[Run]:
    result: list[Run] = []
    for prefix, start, stop in runs:
        if result and result[-1][0] == prefix and result[-1][2] == start:
            start = result.pop()[1]
        result.append((prefix, start, stop))
    return result


def written(runs: Iterable[Run], prefixes: Collection[str]) -> list[str]:
    """As `experts serve` takes them: `ffn.3`, `ffn.0:8`. A run that all `prefixes` have gets a `*`."""
    having: dict[tuple[int, int], list[str]] = {}
    for prefix, start, stop in runs:
        having.setdefault((start, stop), []).append(prefix)
    return [
        f"{prefix}{start}" if stop == start + 1 else f"{prefix}{start}:{stop}"
        for (start, stop), some in having.items()
        for prefix in ([family_of(some[0])] if len(some) == len(prefixes) > 1 else some)
    ]

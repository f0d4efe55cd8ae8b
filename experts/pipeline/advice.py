"""The command that would serve a chain's missing blocks, for its errors."""

import shlex
import weakref
from collections.abc import Sequence
from itertools import groupby

from experts.client.pool import Pool

_model_flags: "weakref.WeakKeyDictionary[Pool, Sequence[str]]" = weakref.WeakKeyDictionary()


def note_model(pools: Sequence[Pool], flags: Sequence[str]) -> None:
    """These are a checkpoint's blocks or ends, which `experts serve` hosts with these flags."""
    _model_flags.update(dict.fromkeys(pools, flags))


def serve_command(pools: Sequence[Pool]) -> str:
    """A sentence, or nothing if every one has a server."""
    if not (missing := [pool for pool in pools if not pool.alive]):
        return ""
    flags = _model_flags.get(missing[0])
    ends = [pool for pool in missing if flags and pool.uid.endswith((".ends.0", ".ends.1"))]
    spans = _spans([int(pool.uid.rpartition(".")[2]) for pool in missing if pool not in ends])
    if flags:
        words = [*flags, *["--blocks", ",".join(spans)] * bool(spans), *["--ends"] * bool(ends)]
    else:
        prefix = missing[0].uid.rpartition(".")[0]
        words = [*(f"{prefix}.{span}" for span in spans), "--module", "FILE.py:CALLABLE"]
    return f" To serve what is missing: experts serve {shlex.join(words)} --peers ADDRESS"


def _spans(indices: Sequence[int]) -> list[str]:
    runs = groupby(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0])
    return [f"{run[0][1]}:{run[-1][1] + 1}" for run in (list(group) for _, group in runs)]

"""Whether a replica may go, so that servers which decide at once never all drop an expert.

A server first marks the replica as leaving, and only then asks the others. It goes only if one of them
answers that it keeps its own. Whoever marks last therefore finds no such answer, and stays.
"""

import enum
from collections.abc import Collection


class Verdict(enum.Enum):
    GO = enum.auto()
    STAY = enum.auto()
    ASK_AGAIN = enum.auto()


def verdict(me: str, keeping: Collection[str], leaving: Collection[str]) -> Verdict:
    """From the other servers that have answered since `me` marked its replica. The lower id stays."""
    if not leaving:
        return Verdict.GO if keeping else Verdict.STAY
    # One goes at a time even if a third keeps it, since each planned on the other's staying. Winning the
    # tie is not enough to go: the other may have heard "keeping" from us before we marked.
    return Verdict.ASK_AGAIN if me > max(leaving) else Verdict.STAY

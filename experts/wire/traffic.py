"""Counts requests, in the same words on both sides. Every call passes here, so these are plain numbers.

They take no lock: CPython does not switch threads within a `+=` of numbers, and a fork inherits none.
"""

from bisect import bisect_left

from experts.errors import Busy, ExpertsError, Refusal, ReplicaFault
from experts.wire.frames import Op

_NAMED = {Op.FORWARD: "forward", Op.BACKWARD: "backward", Op.STEP: "step"} | dict.fromkeys(
    [Op.SEAL, Op.REDUCE, Op.APPLY, Op.PULL], "commit"
)
OP_NAMES = {op: _NAMED.get(op, "other") for op in Op}
OUTCOMES = ("ok", "busy", "refused", "failed", "error", "cancelled")

# From the smallest call over loopback to a large step on a slow device.
_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Histogram:
    __slots__ = ("counts", "total")
    bounds: tuple[float, ...] = _BOUNDS_S

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS_S) + 1)  # not cumulative; the last is past every bound
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self.total += seconds


def histograms() -> dict[str, Histogram]:
    """One for each name of an operation."""
    return {name: Histogram() for name in OP_NAMES.values()}


class Traffic:
    """All the requests to one server."""

    def __init__(self) -> None:
        self.served = histograms()
        self.unserved = {(name, outcome): 0 for name in self.served for outcome in OUTCOMES[1:]}
        self.sent_bytes = self.received_bytes = 0

    def count(self, op: Op, error: BaseException | None, seconds: float) -> None:
        if error is None:
            self.served[OP_NAMES[op]].observe(seconds)
        else:
            self.unserved[OP_NAMES[op], _outcome(error)] += 1

    def requests(self) -> dict[tuple[str, str], int]:
        """By operation and outcome."""
        return {(name, "ok"): sum(one.counts) for name, one in self.served.items()} | self.unserved

    def nbytes(self) -> dict[str, int]:
        return {"sent": self.sent_bytes, "received": self.received_bytes}


def _outcome(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return "busy" if isinstance(error, Busy) else "refused"
    if isinstance(error, ReplicaFault):
        return "failed"
    return "error" if isinstance(error, ExpertsError) else "cancelled"

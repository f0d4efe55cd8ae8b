"""Draws replicas by weight, more evenly than chance would."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from random import Random

from balancer.measure import Replica

_STRIDE = (5**0.5 - 1) / 2  # steps of the golden ratio never bunch


class Lottery:
    def __init__(self, rng: Random) -> None:
        self._random = rng.random
        self._phase = rng.random()  # so that a client's very first draw is by weight too
        self._replicas: Sequence[Replica] = ()
        self._bounds: list[float] = []

    def weigh(self, replicas: Sequence[Replica], weights: Sequence[float]) -> None:
        total = sum(weights)
        self._replicas, self._bounds = replicas, [bound / total for bound in accumulate(weights[:-1])]

    def draw(self, count: int) -> list[Replica]:
        """With replacement. The first follows a fixed stride from call to call, and the rest are random."""
        replicas, bounds, random = self._replicas, self._bounds, self._random
        if not replicas:
            return []
        self._phase = (self._phase + _STRIDE) % 1
        drawn = [replicas[bisect(bounds, self._phase)]]
        for _ in range(count - 1):
            drawn.append(replicas[bisect(bounds, random())])
        return drawn

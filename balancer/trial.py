"""Finds out, by timing both, whether a second way to do a repeated step is faster than the first."""

from collections import deque

_STEPS = 3  # of the usual way before a trial: the quickest of them is what the trial must beat
_GAIN = 0.92  # the second way must save more than noise does
_COST = 0.01  # of all time, that trials may lose
_MAX_LOSS = 2.0  # steps: a trial that lost more met a stall, and must not put off the next for ever


class Trial:
    """Only steps of one size are compared."""

    def __init__(self) -> None:
        self._second = False  # which way is the usual one
        self._size = 0
        self._recent_s: deque[float] = deque(maxlen=_STEPS)
        self._lost_s = 0.0  # by the last trial, and not yet made up for

    def choose(self, size: int) -> bool:
        """Whether the next step should go the second way."""
        due = size == self._size and len(self._recent_s) == _STEPS and self._lost_s <= 0
        return self._second != due

    def observe(self, size: int, second: bool, seconds: float) -> None:
        if second == self._second:
            if size != self._size:
                self._size = size
                self._recent_s.clear()
            self._recent_s.append(seconds)
            self._lost_s -= _COST * seconds
            return
        usual_s = min(self._recent_s)
        self._recent_s.clear()
        self._lost_s = min(seconds - usual_s, _MAX_LOSS * usual_s)
        if seconds < usual_s * (_GAIN if second else 1.0):
            self._second = second

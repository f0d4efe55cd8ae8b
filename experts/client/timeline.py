"""Divides wall time among requests that overlap. No clock, locks or tensors here."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

STAGES = ("copy", "wire", "queue", "compute", "replay", "commit")

Key = tuple[str, str]  # an expert and a server
CLIENT: Key = ("", "")  # for time that belongs to no one replica

Activity = tuple[Key, str]  # and a stage
LOCAL: Activity = (CLIENT, "local")


class Mark(NamedTuple):
    at: float
    shared_s: float


class Timeline:
    """`seconds` is how long each activity took. `waited_s` adds up to the wall time.

    There, a moment is shared equally by the requests that are out, so a straggler bears the time that it
    flies alone. With none out, it goes to the newest of `open`, which the caller keeps.
    """

    def __init__(self, now: float) -> None:
        self.seconds: defaultdict[Activity, float] = defaultdict(float)
        self.waited_s: defaultdict[Activity, float] = defaultdict(float)
        self.open = [LOCAL]
        self._began = self._now = now
        self._out = 0
        self._shared_s = 0.0  # what a request that had been out all along would have borne

    @property
    def wall_s(self) -> float:
        return self._now - self._began

    def advance(self, now: float) -> None:
        passed_s, self._now = now - self._now, now
        if self._out:
            self._shared_s += passed_s / self._out
        else:
            self.seconds[self.open[-1]] += passed_s
            self.waited_s[self.open[-1]] += passed_s

    def depart(self, now: float) -> Mark:
        self.advance(now)
        self._out += 1
        return Mark(now, self._shared_s)

    def arrive(self, mark: Mark, now: float, spent_s: Mapping[Activity, float]) -> None:
        self.advance(now)
        self._out -= 1
        weight = (self._shared_s - mark.shared_s) / (sum(spent_s.values()) or 1)
        for activity, seconds in spent_s.items():
            self.seconds[activity] += seconds
            self.waited_s[activity] += seconds * weight

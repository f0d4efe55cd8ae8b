"""Whether, where and when a call that was not served is tried again."""

import math

from balancer.values import Outcome

MAX_CRASHES = 3  # servers lost to one call: two can be bad luck
_PAUSE_S = (0.005, 1.0)  # before a call returns to a replica that turned it down: first, and at most


class Attempts:
    """The story of one call that has run into trouble."""

    def __init__(self, wait_s: float, now: float, max_crashes: int = MAX_CRASHES) -> None:
        self.deadline = now + wait_s
        self._max_crashes = max_crashes
        self._tries: dict[str, int] = {}
        self._not_before: dict[str, float] = {}
        self.crashed: set[str] = set()
        self.timed_out: set[str] = set()

    @property
    def lethal(self) -> bool:
        """Whether this call has seen so many servers die that it may be what kills them."""
        return len(self.crashed) >= self._max_crashes

    def note(self, replica_id: str, outcome: Outcome, now: float) -> None:
        tries = self._tries[replica_id] = self._tries.get(replica_id, 0) + 1
        self._not_before[replica_id] = now + min(_PAUSE_S[0] * 2 ** min(tries - 1, 16), _PAUSE_S[1])
        if outcome is Outcome.CRASHED:
            self.crashed.add(replica_id)
        elif outcome is Outcome.TIMED_OUT:  # it would be as slow a second time
            self.timed_out.add(replica_id)
            self._not_before[replica_id] = math.inf

    def avoid(self, now: float) -> set[str]:
        """Past the deadline, only replicas that have not been tried are left."""
        return {key for key, at in self._not_before.items() if now < at or now >= self.deadline}

    def next_chance(self, now: float) -> float:
        """When a replica now avoided may be tried again, or the deadline."""
        return min([self.deadline, *(at for at in self._not_before.values() if at > now)])

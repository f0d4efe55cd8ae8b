"""Whether, where and when a call that was not served is tried again."""

import math

from balancer.calls.measure import Outcome

MAX_CRASHES = 3  # servers lost to one call: two can be bad luck
_PAUSE_S = (0.005, 1.0)  # before a call returns to a replica that turned it down: first, and at most

_RETRY_SHARE, _RETRIES_PER_S = 0.2, 10.0  # Finagle's defaults
_RETRIES_SAVED = 100.0  # Finagle's 10 s window at the base rate
_MAX_DELAY_S = 2.0  # the debt is bounded, so that a storm is not paid for long after it
_HEDGE_SHARE = 0.05  # "The Tail at Scale" hedges at the 95th percentile
_HEDGES_SAVED = 10.0  # gRPC's example of throttling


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


class Budget:
    """Bounds a client's retries and hedges in one pool, as a share of the requests served.

    The earnings are added up only when something is to be spent.
    """

    def __init__(self) -> None:
        self.served = 0
        self._hedges, self._retries = 1.0, _RETRIES_SAVED
        self._served_at_hedge = self._served_at_retry = 0
        self._retried_at = -math.inf

    def allows_hedge(self) -> bool:
        earned = (self.served - self._served_at_hedge) * _HEDGE_SHARE
        self._served_at_hedge, self._hedges = self.served, min(self._hedges + earned, _HEDGES_SAVED)
        return self._hedges >= 1

    def spend_hedge(self) -> None:
        self._hedges -= 1

    def retry_delay_s(self, now: float) -> float:
        earned = (self.served - self._served_at_retry) * _RETRY_SHARE
        earned += max(0.0, now - self._retried_at) * _RETRIES_PER_S
        self._served_at_retry, self._retried_at = self.served, now
        self._retries = max(min(self._retries + earned, _RETRIES_SAVED) - 1, -_MAX_DELAY_S * _RETRIES_PER_S)
        return max(0.0, -self._retries / _RETRIES_PER_S)

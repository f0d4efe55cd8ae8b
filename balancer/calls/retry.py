"""Whether, where and when a call that was not served is tried again."""

import math

from balancer.calls.measure import Outcome

MAX_CRASHES = 3  # servers lost to one call: two can be bad luck
_PAUSE_S = (0.005, 1.0)  # before a call returns to a replica that turned it down: first, and at most

_RETRY_SHARE, _RETRIES_PER_S = 0.2, 10.0  # Finagle's defaults
_RETRIES_SAVED = 100.0  # Finagle's 10 s window at the base rate
_MAX_DELAY_S = 2.0  # the debt is bounded, so that a storm is not paid for long after it
_EXTRA_SHARE = 1 / 400  # for each of three reasons, so that a healthy pool does under 1% of its work twice
_EXTRAS_SAVED = 10.0  # gRPC's example of throttling
_OVERDUE = (4.0, 1.0)  # times the predicted latency, plus a floor above the pauses of a busy host
_FIRST_OVERDUE_S = 5.0  # the floor until a reply has come: a server's first call may load kernels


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


class Allowance:
    """How many requests may be made twice for one reason: a share of those that were served."""

    def __init__(self, left: float) -> None:
        self._left, self._served = left, 0

    def allows(self, served: int) -> bool:
        self._left = min(self._left + (served - self._served) * _EXTRA_SHARE, _EXTRAS_SAVED)
        self._served = served
        return self._left >= 1

    def spend(self) -> None:
        self._left -= 1


class Budget:
    """Bounds the work that a client does twice in one pool, as a share of what was served.

    The earnings are added up only when something is to be spent.
    """

    def __init__(self) -> None:
        self.served = 0
        self.hedges = Allowance(1.0)
        # Second opinions that only confirmed a result. Apart, so that -inf in every result hides no NaN.
        self.rechecks = {"NaN": Allowance(_EXTRAS_SAVED), "inf": Allowance(_EXTRAS_SAVED)}
        self.longest_s = 0.0  # of the requests that were served lately
        self.longest_for_s = 0.0  # how much more must be served before it is forgotten
        self._retries, self._served_at_retry, self._retried_at = _RETRIES_SAVED, 0, -math.inf

    def note_long(self, seconds: float) -> None:
        """A slow request may have been sent twice. Its like are waited for until that is earned back."""
        self.longest_s = max(seconds, self.longest_s if self.longest_for_s > 0 else 0.0)
        self.longest_for_s = seconds / _EXTRA_SHARE

    def overdue_after_s(self, predicted_s: float) -> float:
        floor_s = _OVERDUE[1] if self.served else _FIRST_OVERDUE_S
        return max(_OVERDUE[0] * predicted_s + floor_s, 2 * self.longest_s if self.longest_for_s > 0 else 0.0)

    def retry_delay_s(self, now: float) -> float:
        earned = (self.served - self._served_at_retry) * _RETRY_SHARE
        earned += max(0.0, now - self._retried_at) * _RETRIES_PER_S
        self._served_at_retry, self._retried_at = self.served, now
        self._retries = max(min(self._retries + earned, _RETRIES_SAVED) - 1, -_MAX_DELAY_S * _RETRIES_PER_S)
        return max(0.0, -self._retries / _RETRIES_PER_S)

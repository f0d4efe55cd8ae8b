"""Ejects a replica that fails, and lets it back one probe at a time."""

import math

_REST_S = (0.5, 30.0)  # after the first failure, and at most; Envoy's base is 30 s
_BUSY_S = 0.05  # a few calls' time: a full queue has room again soon


class Health:
    def __init__(self) -> None:
        self.out_until = -math.inf  # for any reason; until then it is picked only as a last resort
        self.rests_until = -math.inf
        self.failures_in_a_row = 0
        self.reachable = True
        self._failed_at = -math.inf

    def set_reachable(self, reachable: bool) -> None:
        self.reachable = reachable
        self.out_until = self.rests_until if reachable else math.inf

    def fail(self, booked_at: float, now: float) -> None:
        """Requests that were in flight together count as one failure."""
        if booked_at >= self._failed_at or not self.failures_in_a_row:
            self.failures_in_a_row += 1
        self._failed_at = now
        self.rests_until = now + self._rest_s()
        self.out_until = max(self.out_until, self.rests_until)

    def refuse(self, now: float) -> None:
        self.out_until = max(self.out_until, now + _BUSY_S)

    def probe(self, now: float) -> None:
        """A replica that has failed gets one request, and no more until that one is served."""
        self.out_until = max(self.out_until, now + self._rest_s())

    def succeed(self, booked_at: float) -> bool:
        """Returns whether it is back. A request sent before the failure proves nothing."""
        if booked_at < self._failed_at:
            return False
        self.failures_in_a_row, self.rests_until = 0, -math.inf
        self.set_reachable(self.reachable)
        return True

    def _rest_s(self) -> float:
        return min(_REST_S[0] * (1 << min(self.failures_in_a_row - 1, 16)), _REST_S[1])

"""Bounds what a client does for a pool in trouble: retries, hedges, and spills onto slow replicas."""

import math

_RETRY_SHARE, _RETRIES_PER_S = 0.2, 10.0  # Finagle's defaults
_RETRIES_SAVED = 100.0  # Finagle's 10 s window at the base rate
_MAX_DELAY_S = 2.0  # the debt is bounded, so that a storm is not paid for long after it
_HEDGE_SHARE = 0.05  # "The Tail at Scale" hedges at the 95th percentile
_HEDGES_SAVED = 10.0  # gRPC's example of throttling
_SPILL_SHARE = 0.002  # with the probes, well under the 1% that would set the 99th percentile
_SPILLS_SAVED = 4.0  # enough for one long burst


class Ration:
    """Allows something for a share of the requests served, and saves up a few."""

    def __init__(self, share: float, most_saved: float, saved: float) -> None:
        self._share, self._most_saved, self._saved = share, most_saved, saved
        self._served = 0

    def allows(self, served: int) -> bool:
        earned = (served - self._served) * self._share
        self._served, self._saved = served, min(self._saved + earned, self._most_saved)
        return self._saved >= 1

    def spend(self) -> None:
        self._saved -= 1


class Budget:
    """Earns with each request served. The earnings are added up only when something is spent."""

    def __init__(self) -> None:
        self.served = 0
        self.hedges = Ration(_HEDGE_SHARE, _HEDGES_SAVED, 1.0)
        self.spills = Ration(_SPILL_SHARE, _SPILLS_SAVED, 0.0)
        self._retries = _RETRIES_SAVED
        self._retried_at = -math.inf
        self._served_at_retry = 0

    def retry_delay_s(self, now: float) -> float:
        earned = (self.served - self._served_at_retry) * _RETRY_SHARE
        earned += max(0.0, now - self._retried_at) * _RETRIES_PER_S
        self._served_at_retry, self._retried_at = self.served, now
        self._retries = max(min(self._retries + earned, _RETRIES_SAVED) - 1, -_MAX_DELAY_S * _RETRIES_PER_S)
        return max(0.0, -self._retries / _RETRIES_PER_S)

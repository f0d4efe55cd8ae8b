"""Bounds what a client does for a pool in trouble: retries, hedges, and spills onto slow replicas."""

import math

_RETRY_SHARE, _RETRIES_PER_S = 0.2, 10.0  # Finagle's defaults
_RETRIES_SAVED = 100.0  # Finagle's 10 s window at the base rate
_MAX_DELAY_S = 2.0  # the debt is bounded, so that a storm is not paid for long after it
_HEDGE_SHARE = 0.05  # "The Tail at Scale" hedges at the 95th percentile
_HEDGES_SAVED = 10.0  # gRPC's example of throttling
_SPILL_SHARE = 0.002  # with the probes, well under the 1% that would set the 99th percentile
_SPILLS_SAVED = 4.0  # enough for one long burst


class Budget:
    """Earns with each request served. The earnings are added up only when something is spent."""

    def __init__(self) -> None:
        self.served = 0
        self._retries, self._hedges, self._spills = _RETRIES_SAVED, 1.0, 0.0
        self._retried_at = -math.inf
        self._served_at_retry = self._served_at_hedge = self._served_at_spill = 0

    def retry_delay_s(self, now: float) -> float:
        earned = (self.served - self._served_at_retry) * _RETRY_SHARE
        earned += max(0.0, now - self._retried_at) * _RETRIES_PER_S
        self._served_at_retry, self._retried_at = self.served, now
        self._retries = max(min(self._retries + earned, _RETRIES_SAVED) - 1, -_MAX_DELAY_S * _RETRIES_PER_S)
        return max(0.0, -self._retries / _RETRIES_PER_S)

    def can_hedge(self) -> bool:
        earned = (self.served - self._served_at_hedge) * _HEDGE_SHARE
        self._served_at_hedge, self._hedges = self.served, min(self._hedges + earned, _HEDGES_SAVED)
        return self._hedges >= 1

    def spend_hedge(self) -> None:
        self._hedges -= 1

    def can_spill(self) -> bool:
        earned = (self.served - self._served_at_spill) * _SPILL_SHARE
        self._served_at_spill, self._spills = self.served, min(self._spills + earned, _SPILLS_SAVED)
        return self._spills >= 1

    def spend_spill(self) -> None:
        self._spills -= 1

"""Bounds the extra requests, retries and hedges, that a client adds to a pool in trouble."""

import math

_RETRY_SHARE, _RETRIES_PER_S = 0.2, 10.0  # Finagle's defaults
_RETRIES_SAVED = 100.0  # Finagle's 10 s window at the base rate
_MAX_DELAY_S = 2.0  # the debt is bounded, so that a storm is not paid for long after it
_HEDGE_SHARE = 0.05  # "The Tail at Scale" hedges at the 95th percentile
_HEDGES_SAVED = 10.0  # gRPC's example of throttling


class Budget:
    """Earns with each request served. The earnings are added up only when something is spent."""

    def __init__(self) -> None:
        self.served = 0
        self._retries, self._hedges = _RETRIES_SAVED, 1.0
        self._retried_at = -math.inf
        self._served_at_retry = self._served_at_hedge = 0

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

"""Keeps trying a request on a pool's replicas until one serves it, or patience runs out."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from balancer.calls.measure import Work
from balancer.calls.retry import MAX_CRASHES, Attempts
from experts.client.flight import Flight, fly, fly_hedged
from experts.client.lease import Lease, outcome_of
from experts.client.pool import Pool
from experts.client.stopwatch import timed
from experts.errors import (
    Behind,
    GraphLost,
    NoReplicaError,
    OutOfStepError,
    ReplicaFault,
    SwarmError,
    UsageError,
    few,
)
from experts.limits import CEILING_S
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_S = 0.05  # a server that answers pings again is noticed this soon
_LISTING_S = 2.0  # spent naming the other pools in an error


@dataclass(frozen=True)
class Patience:
    forward_s: float = CEILING_S  # for one attempt
    backward_s: float = CEILING_S
    wait_s: float = 60.0  # for all the searching and retrying, from the first setback
    max_crashes: int = MAX_CRASHES


def duration(name: str, value: object, *, zero: bool = False) -> float:
    """Checks a timeout that a user gave."""
    if value is None or value == math.inf:
        return CEILING_S
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not (value > 0 or (zero and value == 0))
    ):
        raise UsageError(f"{name} should be a positive number of seconds or None, not {value!r}")
    return min(float(value), 1e6)  # poll() takes at most 24 days


class Search:
    """One request's hunt for a replica. `tried` is an attempt that has already met a setback."""

    def __init__(self, pool: Pool, patience: Patience, tried: Flight[Any] | None = None) -> None:
        self._pool = pool
        self._patience = patience
        self._attempts: Attempts | None = None
        self._stories: dict[str, str] = {}
        self._behind: set[str] = set()
        if tried:
            self.note(tried)

    def run(
        self,
        work: Work,
        attempt: Callable[[Lease], Flight[T]],
        first: Lease | None = None,
        hedge: bool = False,
    ) -> T:
        """Raises NoReplicaError, or whatever a flight raises that is not the replica's doing."""
        while True:
            lease, first = first or self.lease(work), None
            flights = [attempt(lease)]
            if hedge and (after_s := self._pool.hedge_after_s(lease)) is not None:
                flights = fly_hedged(
                    flights[0], after_s, partial(self._second, work, attempt, lease.replica.id)
                )
            else:
                fly(flights[0])
            for flight in flights:
                if not flight.setback:
                    return flight.value
                self.note(flight)

    def note(self, flight: Flight[Any]) -> None:
        replica, error = flight.lease.replica, flight.setback
        self._pool.tally.retry(error)
        if isinstance(error, GraphLost):  # an eviction: nobody's fault, and no reason to go elsewhere
            return
        if isinstance(error, ReplicaFault) and replica.id not in self._stories:
            logger.info("replica %s of %s failed (%s); trying another", replica.id, self._pool.uid, error)
        self._stories[replica.id] = str(error)
        if isinstance(error, Behind):
            self._behind.add(replica.id)
        attempts = self._trouble()
        attempts.note(replica.id, outcome_of(error), time.monotonic())
        if delay_s := self._pool.retry_delay_s():
            with timed("queue"):
                time.sleep(max(0.0, min(delay_s, attempts.deadline - time.monotonic())))

    def lease(self, work: Work, wait_if_empty: bool = True) -> Lease:
        if self._attempts is None and (lease := self._pool.pick(work)):
            return lease
        attempts = self._trouble()
        while True:
            if attempts.lethal:
                raise self._give_up(
                    f"{len(attempts.crashed)} servers died on this call, so it is not sent to more"
                )
            now, looked_up = time.monotonic(), not self._pool.awaits_first_lookup()
            if lease := self._pool.pick(work, attempts.avoid(now)):
                return lease
            live = {replica.id for replica in self._pool.members() if not replica.link.down}
            if not live and looked_up and not wait_if_empty:
                raise NoReplicaError(f"{self._pool.uid} has no replica")
            if live and live <= attempts.timed_out:
                raise self._give_up("every replica ran past the timeout")
            if now >= attempts.deadline and looked_up:
                raise self._give_up(f"none took the call within {self._patience.wait_s:g} s")
            if not live:
                self._pool.directory.hurry()
            with timed("queue"):
                self._pool.wait(min(POLL_S, attempts.next_chance(now) - now) if looked_up else POLL_S)

    def _second(self, work: Work, attempt: Callable[[Lease], Flight[T]], taken: str) -> Flight[T] | None:
        return attempt(spare) if (spare := self._pool.hedge(work, {taken, *self._stories})) else None

    def _trouble(self) -> Attempts:
        if self._attempts is None:
            self._attempts = Attempts(self._patience.wait_s, time.monotonic(), self._patience.max_crashes)
        return self._attempts

    def _all_behind(self) -> bool:
        return all(replica.link.down or replica.id in self._behind for replica in self._pool.members())

    def _give_up(self, reason: str) -> NoReplicaError:
        pool = self._pool
        pool.tally.unserved += 1
        versions = [
            Version(*replica.record.version) for replica in pool.published().values() if not replica.link.down
        ]
        if pool.floor and versions and max(versions) < pool.floor and self._all_behind():
            return OutOfStepError.behind(pool.uid, max(versions).step, pool.floor.step)
        down = {replica.id: replica.link.down for replica in pool.members() if replica.link.down}
        stories = [f"{key}: {story}" for key, story in {**down, **self._stories, **pool.left_out()}.items()]
        message = f"no replica of {pool.uid}: {reason}."
        if stories:
            message += f" Replicas: {few(stories, '; ')}."
        return NoReplicaError(message + ("" if pool.alive else other_pools(pool)))


def other_pools(pool: Pool) -> str:
    """A sentence for an error, since a pool that nobody serves is often a misspelt one."""
    try:
        others = sorted(set(pool.directory.pools(_LISTING_S)) - {pool.uid})
    except SwarmError as error:
        return f" The other pools cannot be listed: {error}."
    ignored = f" It is {pool.directory.complaint}." if pool.directory.complaint else ""
    return f" Other pools in this swarm and namespace: {few(others) or 'none'}.{ignored}"

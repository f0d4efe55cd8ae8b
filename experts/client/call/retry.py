"""What a call remembers once it has met trouble: who let it down, how long to go on, and what to say."""

import logging
import math
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

from balancer.calls.measure import Work
from balancer.calls.retry import MAX_CRASHES, Attempts
from experts.client.observe.stopwatch import timed
from experts.client.pool.choice import served_models
from experts.client.pool.membership import Membership
from experts.client.pool.pool import Pool, Reservation, outcome_of
from experts.errors import (
    BatchKilled,
    Behind,
    Busy,
    DeviceKilled,
    ExpertsError,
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

Failure = ReplicaFault | Busy | GraphLost  # what another attempt may get past

_POLL_S = 0.05  # a server that answers pings again is noticed this soon
_LISTING_S = 2.0  # spent naming the other pools in an error
_SPARED = "this call's batch has killed a server's device, so it spares the last replica, and no other came"


@dataclass(frozen=True)
class Timeouts:
    forward_s: float = CEILING_S  # for one attempt
    backward_s: float = CEILING_S
    wait_s: float = 60.0  # for all the searching and retrying, from the first failure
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


class Spare(NamedTuple):
    """The terms on which work is done a second time, because its first server is late or may be wrong."""

    avoid: frozenset[str]  # the servers that have it already
    not_finite: list[str] | None = None  # for a second opinion: what its own replies held


class NoSpare(ExpertsError):
    """No other replica can take the second copy of some work."""


class Retries:
    """Made when some work first fails or finds no replica, and `wait_s` counts from then."""

    def __init__(self, timeouts: Timeouts, spare: Spare | None = None) -> None:
        self._timeouts, self.spare = timeouts, spare
        self._attempts = Attempts(timeouts.wait_s, time.monotonic(), timeouts.max_crashes)
        self.crashed = self._attempts.crashed
        self._not_before = 0.0  # the budget's pause
        self.failures: dict[str, Failure] = {}  # the latest of each server
        self.suspected = False  # its batch has killed a device, so it runs alone and never on a last replica

    def note(self, pools: Sequence[Pool], server: str, failure: Failure, crashed: Set[str]) -> None:
        """A request for these experts has failed there. Copies of it were on the servers that `crashed`."""
        self.crashed |= crashed
        self.suspected |= isinstance(failure, BatchKilled)
        count_retry(pools, failure)
        known, self.failures[server] = server in self.failures, failure
        if isinstance(failure, ReplicaFault) and not known:
            logger.info("replica %s of %s failed (%s); trying another", server, pools[0].uid, failure)
        if known or not isinstance(failure, GraphLost):  # one eviction is no reason to go elsewhere
            now = time.monotonic()
            self._attempts.note(server, outcome_of(failure), now)
            self._not_before = min(now + pools[0].retry_delay_s(), self._attempts.deadline)

    def pick(self, pool: Pool, work: Work, wait_if_empty: bool = True) -> Reservation:
        return self.search([pool], lambda pool, avoid: pool.pick(work, avoid), wait_if_empty)[0]

    def search(
        self, pools: Sequence[Pool], look: Callable[[Pool, set[str]], T | None], wait_if_empty: bool = True
    ) -> list[T]:
        """Waits until `look` finds something in every pool, outside the servers to avoid.

        Raises NoReplicaError.
        """
        attempts, taken = self._attempts, self.spare.avoid if self.spare else set()
        if any(type(failure) is DeviceKilled for failure in self.failures.values()):
            raise self._give_up(pools, "this call has killed a server's device, so it is not sent to more")
        if taken and self.crashed and len(self.crashed | taken) >= self._timeouts.max_crashes:
            raise NoSpare  # those that have it already may be dying of it too
        if attempts.lethal:
            died = len(attempts.crashed)
            raise self._give_up(pools, f"{died} servers died on this call, so it is not sent to more")
        if (pause_s := self._not_before - time.monotonic()) > 0:
            with timed("queue"):
                time.sleep(pause_s)
        while True:
            # Before looking: a first lookup that ends in between has not been seen.
            unknown = {pool for pool in pools if pool.membership.awaits_first_lookup()}
            now = time.monotonic()
            avoid = attempts.avoid(now) | taken
            spared = [
                pool for pool in pools if self.suspected and len(pool.membership.live() - self.crashed) < 2
            ]
            found = {pool: one for pool in pools if pool not in spared and (one := look(pool, avoid))}
            if not (blocked := [pool for pool in pools if pool not in found]):
                return [found[pool] for pool in pools]
            membership, wait_s = blocked[0].membership, _POLL_S
            membership.check_open()
            live = membership.live()
            if self.spare and (
                self.spare.not_finite is None or live <= taken
            ):  # only an opinion is waited for
                raise NoSpare
            if live and live <= attempts.timed_out:
                raise self._give_up(blocked, "every replica ran past the timeout")
            if blocked[0] not in unknown:
                if not live and not wait_if_empty:
                    raise NoReplicaError(f"{membership.uid} has no replica")
                if now >= attempts.deadline:
                    why = _SPARED if blocked[0] in spared else "none took the call"
                    raise self._give_up(blocked, f"{why} within {self._timeouts.wait_s:g} s")
                wait_s = min(wait_s, attempts.next_chance(now) - now)
            if not live or spared:
                membership.directory.hurry()
            with timed("queue"):
                membership.wait(wait_s)

    def _give_up(self, pools: Sequence[Pool], reason: str) -> NoReplicaError:
        for pool in pools:
            pool.tally.unserved += 1
        membership = pools[0].membership
        members, floor = membership.members, membership.floor
        down = {key: replica.link.down for key, replica in members.items() if replica.link.down}
        versions = [Version(*r.record.version) for r in membership.published.values() if not r.link.down]
        all_behind = all(key in down or isinstance(self.failures.get(key), Behind) for key in members)
        if floor and versions and max(versions) < floor and all_behind:
            return OutOfStepError.behind(membership.uid, max(versions).step, floor.step)
        message = f"no replica of {few([pool.uid for pool in pools])}: {reason}."
        if stories := {**down, **self.failures, **membership.left_out()}:
            message += f" Replicas: {few([f'{key}: {story}' for key, story in stories.items()], '; ')}."
        return NoReplicaError(message + ("" if membership.alive else _other_pools(membership)))


def count_retry(pools: Sequence[Pool], cause: Failure | None) -> None:
    """For the metrics: other replicas do the work of a request to these experts."""
    for pool in pools:
        pool.tally.retries += 1
        pool.tally.failovers += isinstance(cause, ReplicaFault)


def await_lookups(pools: Sequence[Pool], timeouts: Timeouts) -> None:
    """A plan made before the DHT's first answer sees no replica, and its work would go whole to any one."""
    if new := [pool for pool in pools if pool.membership.awaits_first_lookup()]:
        Retries(timeouts).search(new, lambda pool, _: pool.membership.looked_up)


def train_modes(pools: Sequence[Pool], timeouts: Timeouts) -> list[str]:
    """Their servers' `--train`. Waits for a replica of each that has had none. Raises NoReplicaError."""
    modes = [pool.membership.train or "" for pool in pools]
    return modes if all(modes) else Retries(timeouts).search(pools, lambda pool, _: pool.membership.train)


def _other_pools(membership: Membership) -> str:
    """A sentence for an error, since a pool that nobody serves is often a misspelt one."""
    directory = membership.directory
    try:
        pools = directory.pools(_LISTING_S)
    except SwarmError as error:
        return f" The other pools cannot be listed: {error}."
    ignored = f" It is {directory.complaint}." if directory.complaint else ""
    others, models = sorted(pools.keys() - {membership.uid}), served_models(chain(*pools.values()))
    return f" Other pools in this swarm and namespace: {few(others) or 'none'}.{models}{ignored}"

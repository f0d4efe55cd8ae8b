"""Has other replicas do an attempt's work as well, because it is late or its reply is not finite."""

from __future__ import annotations

import logging
import math
import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from experts.client.call.retry import NoSpare, Retries, Spare, Timeouts, count_retry
from experts.errors import InputsChanged, NoReplicaError, WeightsChanged
from experts.wire.link import stuck
from experts.wire.messages import not_finite

if TYPE_CHECKING:
    from experts.client.call.runner import Attempt, Elsewhere, Steps

logger = logging.getLogger(__name__)

T = TypeVar("T")

LOOK_S = 0.25  # how often a slow request looks for a spare
_MAX_COPIES = 2  # of one request: it may be what hangs its servers
_LATER = 4.0  # a copy must be this many times as late as the request before it, to be copied in turn
_UNREPEATABLE = (InputsChanged, WeightsChanged)  # only the first replica still has what the work needs


def race(
    attempt: Attempt[Any], timeouts: Timeouts, elsewhere: Elsewhere[T], spare: Spare | None, hedge: bool
) -> Steps[tuple[T] | None]:
    """Waits for a slow attempt. If a copy of its work finishes first, returns what that gave."""
    booking, server = attempt.booking, attempt.replica.id
    spare = spare or Spare(frozenset())
    overdue_at = attempt.sent_at + booking.overdue_after_s() * _LATER ** len(spare.avoid)
    if len(spare.avoid) >= _MAX_COPIES:
        overdue_at = math.inf
    hedge_at = attempt.sent_at + booking.hedge_after_s() if hedge else math.inf
    retries = None
    while not attempt.done:
        now = time.monotonic()
        due = overdue = now >= overdue_at or (server in stuck and overdue_at < math.inf)
        if not due and now >= hedge_at:
            due, hedge_at = booking.may_repeat("late", spend=True), math.inf
        if not due:
            yield from _wait(attempt, min(now + LOOK_S, overdue_at, hedge_at))
            continue
        retries = retries or Retries(timeouts, spare._replace(avoid=spare.avoid | {server}))
        attempt.crashed = retries.crashed
        try:
            return (yield from _first_of(attempt, elsewhere(retries), now if overdue else overdue_at))
        except NoSpare:
            look_at = time.monotonic() + LOOK_S
        except _UNREPEATABLE:
            look_at = math.inf
        yield from _wait(attempt, look_at)
    return None


def second_opinion(
    attempt: Attempt[Any], timeouts: Timeouts, elsewhere: Elsewhere[T], spare: Spare | None, kind: str
) -> Steps[T | None]:
    """What other replicas make of the work, if that is finite where the attempt's reply was not."""
    if spare and spare.not_finite is not None:  # this is the second opinion
        spare.not_finite.append(kind)
        return None
    booking, found = attempt.booking, list[str]()
    if not_finite(attempt.tensors) == "NaN" or not booking.may_repeat(kind, spend=False):
        return None
    # Masks and overflows make inf an ordinary result, which must not wait long for a bad or busy replica.
    wait_s = timeouts.wait_s if kind == "NaN" else 0.0
    deadline = time.monotonic() + max(
        wait_s, booking.overdue_after_s(), 2 * (time.monotonic() - attempt.sent_at)
    )
    # Not the slow replica that this attempt may be racing: it can be the only other one.
    avoid = frozenset([attempt.replica.id, *list(stuck)])
    value: T | None = None
    with closing(elsewhere(Retries(replace(timeouts, wait_s=wait_s), Spare(avoid, found)))) as copy:
        try:
            while time.monotonic() < deadline:
                yield next(copy)
        except StopIteration as end:
            value = end.value
        except (NoSpare, NoReplicaError, *_UNREPEATABLE):
            return None
    if value is None or kind in found or "NaN" in found:
        booking.may_repeat(kind, spend=True)
        return None
    booking.blame_not_finite()
    _overtake(attempt, f"it gave {kind} where another replica did not", logging.WARNING)
    return value


def _first_of(attempt: Attempt[Any], copy: Steps[T], overdue_at: float) -> Steps[tuple[T] | None]:
    """What the copy gives, or None if the attempt's own end is what counts."""
    attempt.look_at = math.inf
    with closing(copy):
        try:
            while not attempt.done:
                yield [attempt, *next(copy)]
            if not attempt.failure or (attempt.trains_alone and attempt.had_no_effect):
                return None  # in the second case to be retried, since the copy trains nothing
            value = yield from copy
        except StopIteration as end:
            value = end.value
    if attempt.failure:
        _overtake(attempt, str(attempt.failure))
    elif (now := time.monotonic()) >= overdue_at:
        attempt.replica.link.mark_stuck()
        _overtake(attempt, f"it had not answered after {now - attempt.sent_at:.2g} s")
    return (value,)


def _wait(attempt: Attempt[Any], until: float) -> Steps[None]:
    attempt.look_at = until
    while not attempt.done and time.monotonic() < until:
        yield [attempt]


def _overtake(attempt: Attempt[Any], why: str, level: int = logging.INFO) -> None:
    logger.log(level, "replica %s of %s is set aside: %s", attempt.replica.id, attempt.replica.uid, why)
    earlier = attempt.failure
    attempt.overtake(why)
    count_retry([one.pool for one in attempt.booking.reservations], earlier or attempt.failure)

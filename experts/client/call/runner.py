"""Keeps requests in flight, all on the calling thread, so that Ctrl-C cancels them at once.

A *plan* is a generator. It yields an attempt, or several plans to run together, and is resumed when that
has ended.
"""

import select
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from balancer.calls.measure import Report, Work
from experts.client.call.retry import Failure, Retries, Timeouts
from experts.client.observe import stopwatch
from experts.client.pool.pool import Booking, Pool
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import Exchange
from experts.wire.messages import amounts
from experts.wire.tcp import SILENCE_S

T = TypeVar("T")

Steps = Generator["Attempt[Any] | Together | _Hedged", Any, T]  # a plan that returns a T

_CHECK_S = 0.05  # how often a request with nothing to read is held against its deadline


class Attempt(Generic[T]):
    """One request to one server. It ends with a `value` or a `failure`, and other errors are raised.

    `read` turns the reply into the value before the booking is released, so a bad reply counts against
    its replica.
    """

    value: T
    failure: Failure | None = None
    done = False
    _sent_at = 0.0
    _exchange: Exchange | None = None
    _lap: stopwatch.Lap | None = None  # while a profile is open

    def __init__(
        self,
        booking: Booking,
        op: Op,
        header: Header,
        tensors: Sequence[torch.Tensor],
        timeout_s: float,
        read: Callable[[Booking, Frame], T],
    ) -> None:
        self.booking, self.replica = booking, booking.replicas[0]
        self._op, self._header, self._tensors = op, header, tensors
        self._timeout_s, self._read = timeout_s, read

    def complete(self) -> None:
        try:
            self.send()
            while not self.poll(SILENCE_S):
                pass
        finally:
            self.cancel()

    def send(self, wait_for_lane: bool = True) -> None:
        self._sent_at, tensors = time.monotonic(), self._tensors
        try:
            if watch := stopwatch.running:
                self._lap = stopwatch.Lap(watch, self.booking, self._op, self._header)
                tensors = self._lap.begin(tensors)
            deadline = self._sent_at + self._timeout_s
            self._exchange = self.replica.link.send(self._op, self._header, tensors, deadline, wait_for_lane)
        except BaseException as error:
            if not self._fail(error):
                raise

    def poll(self, timeout_s: float) -> bool:
        """Whether it is over, after waiting up to `timeout_s` for its reply to begin."""
        if self._exchange and not self.done:
            try:
                if reply := self._exchange.poll(timeout_s):
                    if "compute_s" in reply.header:
                        self.booking.report = Report(*amounts(reply.header, Report._fields))
                    self.value = self._read(self.booking, reply)
                    self._end(None)
            except BaseException as error:
                if not self._fail(error):
                    raise
        return self.done

    def cancel(self) -> None:
        if not self.done:
            self._end(InterruptedError())

    def fileno(self) -> int:
        assert self._exchange
        return self._exchange.lane.fileno()

    def _fail(self, error: BaseException) -> bool:
        """Whether another attempt may get past it."""
        if not self.done:
            self._end(error)
        if isinstance(error, Failure):
            # Their frames lead back here, and hold tensors.
            self.failure, error.__context__ = error.with_traceback(None), None
        return self.failure is not None

    def _end(self, error: BaseException | None) -> None:
        self.done = True
        traffic = self.replica.tally.server
        if exchange := self._exchange:
            exchange.end(error)
            traffic.sent_bytes += exchange.sent_bytes
            traffic.received_bytes += exchange.received_bytes
        self.booking.release(error)
        traffic.count(self._op, error, time.monotonic() - self._sent_at)
        if self._lap:
            self._lap.end(error)


class Together(NamedTuple):
    """Plans that yield only attempts, with up to `window` in flight. It gives what each returns."""

    plans: Sequence[Steps[Any]]
    window: int | None = None

    def complete(self) -> list[Any]:
        """If one raises, the others are cancelled."""
        waiting, results = deque(range(len(self.plans))), {}
        flying: dict[Attempt[Any], int] = {}

        def advance(index: int) -> None:
            try:
                attempt = next(self.plans[index])
            except StopIteration as end:
                results[index] = end.value
                return
            assert isinstance(attempt, Attempt)
            flying[attempt] = index
            # Threads that each waited for a connection while holding others could all wait for ever.
            while attempt.replica.link.full and (others := [a for a in flying if not a.done][:-1]):
                _poll_any(others)
            attempt.send()

        try:
            while waiting or flying:
                if waiting and len(flying) < (self.window or len(self.plans)):
                    advance(waiting.popleft())
                elif ended := [attempt for attempt in flying if attempt.done]:
                    for attempt in ended:
                        advance(flying.pop(attempt))
                else:
                    _poll_any(list(flying))
        finally:
            for attempt in flying:
                attempt.cancel()
            for plan in self.plans:
                plan.close()
        return [results[index] for index in range(len(self.plans))]


class _Hedged(NamedTuple):
    """`first`, and a copy on another replica if it is late. It gives those that ended, a winner last."""

    first: Attempt[Any]
    after_s: float
    attempt_on: Callable[[Booking], Attempt[Any]]
    avoid: Sequence[str]

    def complete(self) -> list[Attempt[Any]]:
        both = [self.first]
        pool, replica, _, work = self.first.booking.reservations[0]
        try:
            self.first.send()
            if not self.first.poll(self.after_s) and (spare := pool.hedge(work, {replica.id, *self.avoid})):
                both.append(self.attempt_on(Booking([spare])))
                both[1].send(wait_for_lane=False)
            while (pending := [a for a in both if not a.done]) and all(a.failure for a in both if a.done):
                _poll_any(pending)
            return sorted((attempt for attempt in both if attempt.done), key=lambda one: not one.failure)
        finally:
            for attempt in both:
                attempt.cancel()


def run(plan: Steps[T]) -> T:
    try:
        step = next(plan)
        while True:
            step = plan.send(step.complete())
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        plan.close()


def once(attempt: Attempt[Any]) -> Steps[None]:
    yield attempt


def until_served(
    pool: Pool,
    timeouts: Timeouts,
    work: Work,
    attempt_on: Callable[[Booking], Attempt[T]],
    booking: Booking | None = None,
    hedge: bool = False,
) -> Steps[T]:
    """Tries a pool's replicas, from `booking` on if there is one, until one serves the request.

    Raises NoReplicaError, or whatever an attempt raises that is not the replica's doing.
    """
    retries: Retries | None = None
    while True:
        if not booking:
            if retries or not (reservation := pool.pick(work)):
                retries = retries or Retries(timeouts)
                reservation = retries.pick(pool, work)
            booking = Booking([reservation])
        with booking:
            attempts = [attempt_on(booking)]
            if hedge and (after_s := pool.hedge_after_s(booking.reservations[0].ticket)) is not None:
                attempts = yield _Hedged(
                    attempts[0], after_s, attempt_on, [*retries.failures] if retries else ()
                )
            else:
                yield attempts[0]
        for attempt in attempts:
            if not attempt.failure:
                return attempt.value
            retries = retries or Retries(timeouts)
            retries.note([pool], attempt.replica.id, attempt.failure)
        booking = None


def _poll_any(attempts: Sequence[Attempt[Any]]) -> None:
    if len(attempts) == 1:
        attempts[0].poll(SILENCE_S)
        return
    poll = select.poll()
    for attempt in attempts:
        poll.register(attempt, select.POLLIN)
    ready = {fd for fd, _ in poll.poll(_CHECK_S * 1000)}
    for attempt in [attempt for attempt in attempts if not ready or attempt.fileno() in ready]:
        attempt.poll(0.0)

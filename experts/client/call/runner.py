"""Keeps requests in flight, all on the calling thread, so that Ctrl-C cancels them at once.

A *plan* is a generator. It yields the attempts that it is waiting for, and is resumed when one has ended or
wants a look at the clock. Plans are built from `send`, `together` and each other.
"""

import math
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence, Set
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from balancer.calls.measure import Report, Work
from experts.client.call.copies import LOOK_S, race, second_opinion
from experts.client.call.retry import Failure, Retries, Timeouts
from experts.client.observe import stopwatch
from experts.client.pool.pool import Booking, Pool
from experts.errors import AlreadyTrained, Overtaken, Refusal, ReplicaFault
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import Exchange
from experts.wire.messages import amounts, not_finite
from experts.wire.tcp import SILENCE_S

T = TypeVar("T")

Steps = Generator[list["Attempt[Any]"], None, T]  # a plan that returns a T
Elsewhere = Callable[[Retries], Steps[T]]  # plans an attempt's work again, on the terms of these retries

_CHECK_S = 0.05  # how often a request with nothing to read is held against its deadline
_FIRST_LOOK_S = 0.005  # a quicker request is never asked whether it is late


class _ThisThread(threading.local):
    in_flight = 0


_thread = _ThisThread()


class Attempt(Generic[T]):
    """One request to one server. It ends with a `value` or a `failure`, and other errors are raised.

    `read` turns the reply into the value before the booking is released, so a bad reply counts against
    its replica.
    """

    value: T
    failure: Failure | None = None
    done = False
    trains_alone = False  # it trains an async replica, which copies of it then must not
    sent_at, look_at = 0.0, math.inf  # its plan is resumed then, even if it has not ended
    crashed: Set[str] = frozenset()  # the servers that died under copies of it
    received: Sequence[torch.Tensor] = ()
    on_failure: Callable[[Failure], None] | None = None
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
        self._op, self._header, self.tensors = op, header, tensors
        self._timeout_s, self._read = timeout_s, read

    def start(self) -> None:
        self.sent_at = time.monotonic()
        try:
            if watch := stopwatch.running:
                self._lap = stopwatch.Lap(watch, self.booking, self._op, self._header)
                self._lap.begin()
            deadline = self.sent_at + self._timeout_s
            self._exchange = self.replica.link.send(self._op, self._header, self.tensors, deadline)
            _thread.in_flight += 1
        except BaseException as error:
            if not self._fail(error):
                raise

    def poll(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for its reply to begin."""
        if self._exchange and not self.done:
            try:
                if reply := self._exchange.poll(timeout_s):
                    if "compute_s" in reply.header:
                        self.booking.report = Report(*amounts(reply.header, Report._fields))
                    self.value, self.received = self._read(self.booking, reply), reply.tensors
                    self._end(None)
            except BaseException as error:
                if not self._fail(error):
                    raise

    def forbid_batching(self) -> None:
        self._header["alone"] = True

    def cancel(self) -> None:
        if not self.done:
            self._end(InterruptedError())

    def overtake(self, why: str) -> None:
        """Another replica has done its work, through this one's fault."""
        self._fail(Overtaken(why))

    @property
    def had_no_effect(self) -> bool:
        """Whether it is known that it never reached its server, or was turned down there."""
        if isinstance(self.failure, Refusal):
            return not isinstance(self.failure, AlreadyTrained)
        # The subclasses are what goes wrong on the way, and the class itself is a server's own word.
        return self.done and (not self._exchange or type(self.failure) is ReplicaFault)

    @property
    def pending(self) -> Exchange | None:
        return None if self.done else self._exchange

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
            if self.on_failure:
                self.on_failure(error)
        return self.failure is not None

    def _end(self, error: BaseException | None) -> None:
        self.done = True
        traffic = self.replica.tally.server
        if exchange := self._exchange:
            _thread.in_flight -= 1
            exchange.end(error)
            traffic.sent_bytes += exchange.sent_bytes
            traffic.received_bytes += exchange.received_bytes
        self.booking.release(error)
        traffic.count(self._op, error, time.monotonic() - self.sent_at)
        if self._lap:
            self._lap.end(error)


def run(plan: Steps[T]) -> T:
    try:
        while True:
            _poll_any(next(plan))
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        plan.close()


def together(plans: Sequence[Steps[T]], window: int | None = None) -> Steps[list[T]]:
    """What each returns, with up to `window` under way at once. If one raises, the others are cancelled."""
    waiting, results = deque(range(len(plans))), {}
    active = [waiting.popleft() for _ in range(min(len(plans), window or len(plans)))]
    try:
        while active:
            attempts, still = [], []
            for index in active:  # which grows as plans end
                try:
                    attempts += next(plans[index])
                    still.append(index)
                except StopIteration as end:
                    results[index] = end.value
                    active += [waiting.popleft()] if waiting else []
            if active := still:
                yield attempts
    finally:
        for plan in plans:
            plan.close()
    return [results[index] for index in range(len(plans))]


def send(
    attempt: Attempt[Any],
    timeouts: Timeouts,
    elsewhere: Elsewhere[T] | None = None,
    retries: Retries | None = None,
    hedge: bool = False,
) -> Steps[T | None]:
    """Sees an attempt to its end. Returns None, or what `elsewhere` gave in its place.

    The work also goes elsewhere if the attempt is far later than predicted, or with `hedge` unusually late,
    and the first to finish counts. So it does if the reply is not finite, which may be the replica's fault.
    """
    try:
        # Threads that each waited for a connection while holding others could all wait for ever.
        while attempt.replica.link.full and _thread.in_flight > 0:
            yield []
        attempt.start()
        attempt.look_at = time.monotonic() + _FIRST_LOOK_S
        if not attempt.done:
            yield [attempt]
        while not (elsewhere and attempt.booking.has_spares()):
            if attempt.done:
                return None
            attempt.look_at = time.monotonic() + LOOK_S
            yield [attempt]
        spare = retries.spare if retries else None
        if not attempt.done and (found := (yield from race(attempt, timeouts, elsewhere, spare, hedge))):
            return found[0]
        if kind := not_finite(attempt.received):
            return (yield from second_opinion(attempt, timeouts, elsewhere, spare, kind))
        return None
    finally:
        attempt.cancel()


def until_served(
    pool: Pool,
    timeouts: Timeouts,
    work: Work,
    attempt_on: Callable[[Booking], Attempt[T]],
    booking: Booking | None = None,
    hedge: bool = False,
    retries: Retries | None = None,
) -> Steps[T]:
    """Tries a pool's replicas, from `booking` on if there is one, until one serves the request.

    Raises NoReplicaError, or whatever an attempt raises that is not the replica's doing.
    """
    elsewhere = partial(until_served, pool, timeouts, work, attempt_on, None, False)
    while True:
        if not booking:
            if retries or not (reservation := pool.pick(work)):
                retries = retries or Retries(timeouts)
                reservation = retries.pick(pool, work)
            booking = Booking([reservation])
        with booking:
            attempt = attempt_on(booking)
            if retries and retries.suspected:
                attempt.forbid_batching()
                hedge = False
            instead = yield from send(attempt, timeouts, elsewhere, retries, hedge)
        if instead is not None or not attempt.failure:
            return attempt.value if instead is None else instead
        booking, retries = None, retries or Retries(timeouts)
        retries.note([pool], attempt.replica.id, attempt.failure, attempt.crashed)


def _poll_any(attempts: Sequence[Attempt[Any]]) -> None:
    """Returns when one has ended or wants a look, and sometimes sooner."""
    if len(attempts) == 1:
        attempts[0].poll(min(SILENCE_S, attempts[0].look_at - time.monotonic()))
        return
    poll, now = select.poll(), time.monotonic()
    for attempt in attempts:
        poll.register(attempt, select.POLLIN)
    wait_s = min([_CHECK_S, *(attempt.look_at - now for attempt in attempts)]) if attempts else 0.0
    ready = {fd for fd, _ in poll.poll(max(0.0, wait_s) * 1000)}
    for attempt in [attempt for attempt in attempts if not ready or attempt.fileno() in ready]:
        attempt.poll(0.0)

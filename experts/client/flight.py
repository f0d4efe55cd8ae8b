"""Requests in the air. One thread flies any number of them, so Ctrl-C cancels them all at once."""

import select
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from experts.client import stopwatch
from experts.client.lease import Lease
from experts.errors import Busy, GraphLost, ReplicaFault
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import Exchange
from experts.wire.tcp import SILENCE_S

T = TypeVar("T")

Setback = ReplicaFault | Busy | GraphLost  # what another replica may get past

_CHECK_S = 0.05  # how often a request with nothing to read is held against its deadline


class Errand(NamedTuple):
    op: Op
    header: Header
    tensors: Sequence[torch.Tensor]
    timeout_s: float


class Flight(Generic[T]):
    """One request on one replica. It ends with a `value`, or a `setback`; other errors are raised.

    `read` turns the reply into the value while the lease is open, so a bad reply counts against its
    replica. Use it in a `with`: leaving early cancels it.
    """

    value: T
    _launched_at = 0.0
    _lap: stopwatch.Lap | None = None  # while a profile is open

    def __init__(self, lease: Lease, errand: Errand, read: Callable[[Lease, Frame], T]) -> None:
        self.lease = lease
        self.done = False
        self.setback: Setback | None = None
        self._errand = errand
        self._read = read
        self._exchange: Exchange | None = None

    def __enter__(self) -> "Flight[T]":
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        if not self.done:
            self._land(InterruptedError())

    def fileno(self) -> int:
        assert self._exchange
        return self._exchange.lane.fileno()

    def launch(self, wait_for_lane: bool = True) -> None:
        op, header, tensors, timeout_s = self._errand
        self._launched_at = time.monotonic()
        try:
            if watch := stopwatch.running:
                self._lap = stopwatch.Lap(watch, self.lease, op, header)
                tensors = self._lap.begin(tensors)
            self._exchange = self.lease.send(op, header, tensors, timeout_s, wait_for_lane)
        except BaseException as error:
            self._fail(error)

    def poll(self, timeout_s: float) -> bool:
        """Whether it is over, after waiting up to `timeout_s` for its reply to begin."""
        if self._exchange and not self.done:
            try:
                if reply := self._exchange.poll(timeout_s):
                    self.value = self._read(self.lease, self.lease.note(reply))
                    self._land(None)
            except BaseException as error:
                self._fail(error)
        return self.done

    def _fail(self, error: BaseException) -> None:
        if not self.done:
            self._land(error)
        if not isinstance(error, Setback):
            raise error
        self.setback = error.with_traceback(None)  # whose frames lead back here, and hold tensors

    def _land(self, error: BaseException | None) -> None:
        self.done = True
        traffic = self.lease.replica.tally.server
        if exchange := self._exchange:
            exchange.end(error)
            traffic.sent_bytes += exchange.sent_bytes
            traffic.received_bytes += exchange.received_bytes
        self.lease.end(error)
        traffic.count(self._errand.op, error, time.monotonic() - self._launched_at)
        if self._lap:
            self._lap.end(error)


def fly(flight: Flight[Any]) -> None:
    """Returns when it is over."""
    with flight:
        flight.launch()
        while not flight.poll(SILENCE_S):
            pass


def fly_all(flights: Sequence[Flight[Any]]) -> None:
    """Returns when every one is over."""
    try:
        # Always in the same order, or two threads could each hold the lane that the other waits for.
        for flight in sorted(flights, key=lambda flight: flight.lease.replica.id):
            flight.launch()
        while pending := [flight for flight in flights if not flight.done]:
            poll_any(pending)
    finally:
        for flight in flights:
            flight.cancel()


def fly_hedged(
    first: Flight[T], after_s: float, make_second: Callable[[], Flight[T] | None]
) -> list[Flight[T]]:
    """Flies `first`, and a second if it takes over `after_s`. Returns those that ended, a winner last."""
    with first:
        first.launch()
        if first.poll(after_s) or not (second := make_second()):
            while not first.poll(SILENCE_S):
                pass
            return [first]
        with second:
            second.launch(wait_for_lane=False)
            both = [first, second]
            while (pending := [f for f in both if not f.done]) and all(f.setback for f in both if f.done):
                poll_any(pending)
            return sorted((flight for flight in both if flight.done), key=lambda flight: not flight.setback)


def poll_any(flights: Sequence[Flight[Any]]) -> None:
    if len(flights) == 1:
        flights[0].poll(SILENCE_S)
        return
    poll = select.poll()
    for flight in flights:
        poll.register(flight, select.POLLIN)
    ready = {fd for fd, _ in poll.poll(_CHECK_S * 1000)}
    for flight in [flight for flight in flights if not ready or flight.fileno() in ready]:
        flight.poll(0.0)

"""A replica as a client sees it, and the scope in which one request is booked on it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from balancer.choose import Ticket
from balancer.values import Outcome, Report
from experts.errors import Busy, ConnectionLost, ReplicaFault, TimedOut
from experts.swarm.records import ReplicaRecord
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import Exchange, Link
from experts.wire.messages import seconds


@dataclass(eq=False)
class Replica:
    """The counters are this client's own, since it first saw the replica."""

    record: ReplicaRecord
    link: Link
    rows: float = 0
    calls: int = 0
    failures: int = 0

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def uid(self) -> str:
        return self.record.uid

    @property
    def capacity(self) -> float | None:
        return self.record.capacity

    @property
    def part(self) -> Header:
        """How a request names this replica."""
        return {"uid": self.record.uid, "identity": self.record.identity}


def outcome_of(error: BaseException | None) -> Outcome:
    if error is None:
        return Outcome.DONE
    if isinstance(error, Busy):
        return Outcome.BUSY
    if isinstance(error, ConnectionLost):
        return Outcome.CRASHED
    if isinstance(error, TimedOut):
        return Outcome.TIMED_OUT
    return Outcome.FAILED if isinstance(error, ReplicaFault) else Outcome.ABANDONED


class Lease:
    """Use it in a `with`: leaving tells the balancer how the request went."""

    def __init__(
        self, replica: Replica, ticket: Ticket | None, rows: float, end: Callable[["Lease", Outcome], None]
    ) -> None:
        self.replica = replica
        self.ticket = ticket
        self.rows = rows  # of forward work
        self.report: Report | None = None
        self._end = end

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        self._end(self, outcome_of(error))

    def send(self, op: Op, header: Header, tensors: Sequence[torch.Tensor], timeout_s: float) -> Exchange:
        header = {**header, "parts": [self.replica.part]}
        return self.replica.link.send(op, header, tensors, time.monotonic() + timeout_s)

    def request(self, op: Op, header: Header, tensors: Sequence[torch.Tensor], timeout_s: float) -> Frame:
        with self.send(op, header, tensors, timeout_s) as exchange:
            return self.note(exchange.result())

    def note(self, reply: Frame) -> Frame:
        """Keeps what the reply says about the server's load."""
        if "compute_s" in reply.header:
            self.report = Report(*(seconds(reply.header, name) for name in Report._fields))
        return reply

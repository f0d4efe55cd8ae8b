"""A replica as a client sees it, and the scope in which one request is booked on it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from balancer.calls.choose import Ticket
from balancer.calls.measure import Outcome, Report, Work
from experts.client.compression import Compression
from experts.client.tally import replica_tally
from experts.errors import Busy, ConnectionLost, ReplicaFault, TimedOut
from experts.swarm.records import ReplicaRecord
from experts.wire.frames import Frame, Header, Op
from experts.wire.link import Exchange, Link
from experts.wire.messages import amounts


@dataclass(eq=False)
class Replica:
    """The counters are this client's own, since it first saw the replica."""

    record: ReplicaRecord
    link: Link
    rows: float = 0
    calls: int = 0
    failures: int = 0

    def __post_init__(self) -> None:
        self.tally = replica_tally(self.uid, self.id)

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


class Books(Protocol):
    compression: Compression | None

    def end(self, lease: "Lease", outcome: Outcome) -> None: ...

    def forgive(self, ticket: Ticket) -> None: ...


class Lease:
    """One request's booking. It must be ended, which tells the balancer how the request went."""

    def __init__(self, books: Books | None, replica: Replica, ticket: Ticket | None, work: Work) -> None:
        self.replica = replica
        self.ticket = ticket
        self.work = work
        self.rows = ticket.rows if ticket else work.rows
        self.report: Report | None = None
        self.owes = False  # its graph is held, and the balancer expects a backward until `forgive`
        self._books = books
        self.compression = books.compression if books else None

    def end(self, error: BaseException | None) -> None:
        if self._books:
            outcome = outcome_of(error)
            self._books.end(self, outcome)
            self.replica.tally.count(outcome, self.work, self.rows)

    def members(self) -> Sequence["Lease"]:
        """One booking for each expert that the request is for."""
        return (self,)

    def expect_backward(self) -> None:
        self.owes = True

    def forgive(self) -> None:
        """Safe to repeat, and from a finalizer."""
        if self.owes and self.ticket and self._books:
            self.owes = False
            self._books.forgive(self.ticket)

    def send(
        self, op: Op, header: Header, tensors: Sequence[torch.Tensor], timeout_s: float, wait_for_lane: bool
    ) -> Exchange:
        if "parts" not in header:
            header = {"parts": [self.replica.part], **header}
        if self.compression:
            header = header | self.compression.header(op, header, len(tensors))
        return self.replica.link.send(op, header, tensors, time.monotonic() + timeout_s, wait_for_lane)

    def note(self, reply: Frame) -> Frame:
        """Keeps what the reply says about the server's load."""
        if "compute_s" in reply.header:
            self.report = Report(*amounts(reply.header, Report._fields))
        return reply

"""What goes into the policy and what comes out."""

from enum import Enum, auto
from typing import NamedTuple


class Offer(NamedTuple):
    """What a replica publishes."""

    capacity: float | None  # forward rows per busy second; None until it has measured one
    backward_capacity: float | None = None
    fixed_s: float = 0.0  # what a call costs before its first row
    load: float = 0.0  # the share of recent time that its device was busy


class Work(NamedTuple):
    """One request."""

    rows: float
    nbytes: int = 0  # of the request; the reply is taken to be as large
    forward: bool = True
    backward: bool = False  # with `forward`, a replay
    owes_backward: bool = False  # a backward will probably follow on the same replica


class Report(NamedTuple):
    """What a reply says about the server."""

    queue_s: float  # this request's wait for the device
    compute_s: float  # its time on the device
    backlog_s: float  # the work, from all clients, that was still waiting when the reply left
    share: float = 1.0  # this request's fraction of the rows in the batch that `compute_s` timed


class Quote(NamedTuple):
    """What one block of a chain would cost on one server."""

    hop_s: float  # getting there, and waiting for the device: paid once for neighbouring blocks
    fixed_s: float
    rows_s: float


class Outcome(Enum):
    DONE = auto()
    ABANDONED = auto()  # cancelled, or the inputs were bad: no fault of the replica
    BUSY = auto()
    FAILED = auto()  # a fault that it survived
    TIMED_OUT = auto()
    CRASHED = auto()  # the server went away while it had the request

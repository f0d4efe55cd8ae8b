"""Errors. The type says whose fault it is, so retry loops never look at text."""


class ExpertsError(Exception):
    """The base of every error that this package raises."""


class RemoteExpertError(ExpertsError):
    """The expert's module raised on these inputs. The call was not retried."""

    def __init__(self, message: str, remote_type: str = "", remote_traceback: str = "") -> None:
        super().__init__(message)
        self.remote_type = remote_type
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}\n\nOn the server:\n{self.remote_traceback}" if self.remote_traceback else message


class NoReplicaError(ExpertsError):
    """No replica took the call within `wait_timeout`."""


class SwarmError(ExpertsError):
    """The DHT could not be started, joined or read."""


class UsageError(ExpertsError, ValueError):
    """An argument or flag is wrong. Nothing was started or sent."""


class ReplicaFault(ExpertsError):
    """The replica is at fault: it is rested and the call goes elsewhere."""


class ConnectionFault(ReplicaFault):
    """The server could not be reached, or went silent."""


class ConnectionLost(ConnectionFault):
    """The connection broke while the server had the request."""


class TimedOut(ReplicaFault):
    """The server is alive, but did not answer within the caller's timeout."""


class FrameError(ReplicaFault):
    """The peer sent bytes that are not a valid frame."""


class Refusal(ExpertsError):
    """The replica did not take the request, through no fault of its own."""


class Busy(Refusal):
    """The server is full, draining or out of memory."""


class GraphLost(Refusal):
    """The replica no longer holds the graph that a backward needs."""


class NeedsRandomness(Refusal):
    """The module drew random numbers, and the call brought no generator state to draw them from."""

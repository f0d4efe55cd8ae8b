"""Errors. The type says whose fault it is, so retry loops never look at text."""

from collections.abc import Sequence

_MAX_NAMED = 12  # replicas, pools or keys in one message


def few(items: Sequence[str], separator: str = ", ") -> str:
    """A list that is short enough for a message."""
    more = f" and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return separator.join(items[:_MAX_NAMED]) + more


def one_line(error: BaseException) -> str:
    """Another library's error, to be quoted in one of ours."""
    return " ".join(str(error).split())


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


class Overtaken(ReplicaFault):
    """Another replica did what this one was far too late with, or got wrong."""


class FrameError(ReplicaFault):
    """The peer sent bytes that are not a valid frame."""


class RankLost(ReplicaFault):
    """One process of a tensor-parallel server has failed, and so has the server."""


class DeviceKilled(ReplicaFault):
    """The request made a kernel fail in a way that no device survives, and its server is ending."""


class BatchKilled(DeviceKilled):
    """The same, but the request ran in a batch, so another may be the cause."""


class Refusal(ExpertsError):
    """The replica did not take the request, through no fault of its own."""


class Busy(Refusal):
    """The server is full, draining or out of memory."""


class GraphLost(Refusal):
    """The replica no longer holds the graph that a backward needs, or the cache that a step does."""


class NeedsRandomness(Refusal):
    """The module drew random numbers, and the call brought no generator state to draw them from."""


class Behind(Busy):
    """The replica's weights are older than its pool's."""


class AlreadyTrained(Busy):
    """The server failed to finish a backward that has trained an `async` replica there."""


class WeightsChanged(ExpertsError, RuntimeError):
    """A backward came after a commit had changed the weights that its forward used."""


class InputsChanged(ExpertsError, RuntimeError):
    """A backward had to be replayed, but its forward's inputs were changed in place or freed since."""


class TrainerConflict(ExpertsError):
    """Another trainer has the expert, or has trained it."""

    @classmethod
    def other_run(cls, uid: str, job: str) -> "TrainerConflict":
        return cls(
            f"{uid} has been trained by another job, {job!r}. To start from its first weights, call "
            "reset_parameters() on it. To carry on, load a saved state or its own state_dict(), or give both "
            "jobs the same job= name"
        )


class NonFiniteGradientError(ExpertsError):
    """A replica's gradient holds inf or NaN. Nothing was committed."""


class OutOfStepError(NoReplicaError):
    """A pool's weights are behind or ahead of its trainer's."""

    @classmethod
    def behind(cls, uid: str, pool_step: int, trainer_step: int) -> "OutOfStepError":
        which = "step" if pool_step < trainer_step else "a later state of step"
        return cls(
            f"{uid} is behind: its replicas are at step {pool_step}, and this client knows of {which} "
            f"{trainer_step}. Bring back a server or --checkpoint-dir that has that step, or resume the job "
            "from your own checkpoint with the model's and the optimizer's load_state_dict. To go back "
            "to the servers' checkpoints, restart all of them and then the trainer"
        )

    @classmethod
    def spoiled(cls, uid: str, cause: str) -> "OutOfStepError":
        return cls(
            f"the step of {uid} failed midway on every replica ({cause}), and cannot be repeated on what it "
            "left: resume the job from your own checkpoint with load_state_dict, or restart its servers"
        )

    @classmethod
    def ahead(cls, uid: str, replica_id: str, replica_step: int, trainer_step: int) -> "OutOfStepError":
        return cls(
            f"{uid} is ahead: replica {replica_id} has step {replica_step} of an earlier run, and this "
            f"trainer is at step {trainer_step}. To keep that run, stop the other replicas and restart the "
            "trainer; to drop it, stop that server, or resume from your own checkpoint with load_state_dict"
        )

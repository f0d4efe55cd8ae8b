"""A server's settings. No torch here: `experts serve` makes its flags from this file."""

# ruff: noqa: RUF009  (`_flag` returns a dataclass field)
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from experts.errors import UsageError

TRAIN_MODES = ("frozen", "sync", "async")


def _flag(default: Any, help: str, metavar: str | None = None, **limits: int) -> Any:
    """`limits` are `min` and `max`."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **limits})


@dataclass(frozen=True)
class ServerSettings:
    """Each is a keyword of `local_swarm`, and a flag of `experts serve`: `--max-queue`, `--drain-timeout`."""

    auto: bool = _flag(False, "Host only those of the experts that the swarm needs most.")
    memory: int | None = _flag(None, "--auto, --blocks auto: the weights' budget.", "SIZE", min=0)
    port: int = _flag(0, "The port for calls; 0 picks a free one.", min=0, max=65535)
    metrics_port: int | None = _flag(None, "For Prometheus; 0 picks a free one.", "PORT", min=0, max=65535)
    model_size: int | None = _flag(None, "Experts of each prefix on all servers: for monitoring.", "N", min=1)
    device: str = _flag("auto", "auto tries CUDA, MPS, then CPU.")
    threads: int | None = _flag(None, "torch's CPU threads.", min=1)
    tensor_parallel: int = _flag(1, "Shard each expert over N local devices.", "N", min=1)
    train: str = _flag("frozen", "How weights change.", "|".join(TRAIN_MODES))
    optimizer: str | Callable[..., Any] | None = _flag(
        None, "Any in torch.optim, or module:callable. Default: the trainer's, or else adamw.", "NAME"
    )
    lr: float | None = _flag(None, "Default: the trainer's, or else the optimizer's own.", min=0)
    optimizer_args: Mapping[str, Any] | None = _flag(None, "Such as weight_decay=0.1.", "NAME=VALUE")
    # By default it steps on every backward, as a local loop does.
    target_rows: int = _flag(1, "async: rows of backwards that a replica sums before it steps.", min=1)
    # A round takes over a second, and moves the weights in and out.
    average_every_s: float = _flag(5.0, "async: between rounds of averaging.", "SECONDS")
    checkpoint_dir: str | os.PathLike[str] | None = _flag(
        None, "Where trained experts are saved, and resumed from.", "DIR"
    )
    # What a crash of the whole pool can cost.
    checkpoint_every_s: float = _flag(60.0, "Between saves; one more is made on shutdown.", "SECONDS")
    adopt_checkpoint: bool = _flag(False, "Resume although the expert's identity has changed.")
    # Under the 30 s that Kubernetes and Slurm allow before SIGKILL.
    drain_timeout_s: float = _flag(25.0, "From SIGTERM to the exit, saving and draining included.", "SECONDS")
    rowwise: bool = _flag(False, "Rows are independent: calls may be split and batched.")
    # Four clients with every lane in use.
    max_queue: int = _flag(256, "Calls taken at once; more are told 'busy'.", min=1)
    queue_bytes: int | None = _flag(None, "Their inputs' budget. Default: RAM/8.", "SIZE", min=0)
    graph_bytes: int | None = _flag(None, "Held graphs' budget. Default: memory/4.", "SIZE", min=0)
    carried_bytes: int | None = _flag(None, "Clients' own weights' budget. Default: memory/8.", "SIZE", min=0)
    cache_bytes: int | None = _flag(None, "Sessions' caches' budget. Default: memory/4.", "SIZE", min=0)


@dataclass(frozen=True)
class ServerOptions(ServerSettings):
    """One server's settings, checked against each other. Raises UsageError."""

    id: str = field(default_factory=lambda: secrets.token_hex(4))

    def __post_init__(self) -> None:
        if self.train not in TRAIN_MODES:
            raise UsageError(f"train is {self.train!r}, but must be one of: {', '.join(TRAIN_MODES)}")
        if self.train == "frozen" and (self.lr is not None or self.optimizer_args):
            raise UsageError("a frozen expert has no optimizer to take these settings: add --train sync")
        if self.train == "frozen" and self.checkpoint_dir is not None:
            raise UsageError(
                "a frozen expert has nothing to save: add --train sync, or serve a checkpoint with --weights"
            )
        if self.auto and self.train != "frozen":
            raise UsageError(f"--auto moves only frozen experts, so it cannot go with --train {self.train}")
        if self.tensor_parallel > 1 and (self.auto or self.train != "frozen"):
            other = "--auto" if self.auto else f"--train {self.train}"
            raise UsageError(
                f"--tensor-parallel serves a fixed set of frozen experts, so it cannot go with {other}"
            )
        if self.auto and self.memory is None:
            raise UsageError("--auto needs a budget for the experts' weights, such as --memory 4GiB")
        if self.memory is not None and not self.auto:
            raise UsageError(f"--memory ({self.memory!r} bytes) is the budget of --auto: add --auto")
        if self.memory is not None and not isinstance(self.memory, int | float):
            raise UsageError(f"memory is {self.memory!r}, but must be a number of bytes")
        pace = (self.target_rows, self.average_every_s)
        if self.train != "async" and pace != (ServerOptions.target_rows, ServerOptions.average_every_s):
            raise UsageError("--target-rows and --average-every need --train async")
        if self.checkpoint_dir == "":
            raise UsageError("--checkpoint-dir is empty: name a folder")
        if self.checkpoint_dir is None and (
            self.adopt_checkpoint or self.checkpoint_every_s != ServerOptions.checkpoint_every_s
        ):
            raise UsageError("--checkpoint-every and --adopt-checkpoint need --checkpoint-dir DIR")
        for setting in fields(ServerSettings):
            if (value := getattr(self, setting.name)) is not None or setting.default is not None:
                _check_range(setting.name, value, setting.metadata)


def _check_range(name: str, value: Any, flag: Mapping[str, Any]) -> None:
    if flag["metavar"] == "SECONDS" and not 0 < value < threading.TIMEOUT_MAX:
        raise UsageError(f"{name} is {value}, but must be a finite number of seconds above 0")
    if "max" in flag and value not in range(flag["min"], flag["max"] + 1):
        raise UsageError(f"{name} is {value!r}, but must be from {flag['min']} to {flag['max']}")
    if "min" in flag and value < flag["min"]:
        raise UsageError(f"{name} is {value}, but must be at least {flag['min']}")

"""A server's settings. No torch here: the command line reads its defaults from this file."""

import os
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from experts.errors import UsageError

TRAIN_MODES = ("frozen", "sync", "async")


@dataclass(frozen=True)
class ServerOptions:
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    port: int = 0  # for calls, on the host that its DHT listens on
    metrics_port: int | None = None  # for Prometheus, on the same host; 0 picks a free one
    device: str = "auto"
    threads: int | None = None  # torch's own default
    tensor_parallel: int = 1  # local devices that share each expert
    train: str = "frozen"
    optimizer: str | Callable[..., Any] = "adamw"  # a name in torch.optim, module:callable, or a callable
    lr: float | None = None  # the optimizer's own default
    optimizer_args: Mapping[str, Any] = field(default_factory=dict)
    target_rows: int = 1  # that an async replica sums before a step: every backward, as in a local loop
    average_every_s: float = 5.0  # a round takes over a second, and moves the weights in and out
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every_s: float = 60.0  # what a crash of the whole pool can cost
    adopt_checkpoint: bool = False  # resume from a checkpoint of another identity, if it fits
    rowwise: bool = False  # rows are independent, so calls may be split and batched
    auto: bool = False  # the experts are candidates, of which it hosts those that the swarm needs most
    memory: int | None = None  # bytes, for the weights of those that it hosts
    max_queue: int = 256  # calls: four clients with every lane in use
    queue_bytes: int | None = None  # an eighth of the host's memory
    graph_bytes: int | None = None  # a quarter of the device's memory
    cache_bytes: int | None = None  # for sessions: another quarter
    drain_timeout_s: float = 25.0  # under the 30 s that Kubernetes and Slurm allow before SIGKILL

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
        if self.metrics_port is not None and self.metrics_port not in range(65536):
            raise UsageError(f"metrics_port is {self.metrics_port!r}, but must be from 0 to 65535")
        if self.checkpoint_dir == "":
            raise UsageError("--checkpoint-dir is empty: name a folder")
        if self.checkpoint_dir is None and (
            self.adopt_checkpoint or self.checkpoint_every_s != ServerOptions.checkpoint_every_s
        ):
            raise UsageError("--checkpoint-every and --adopt-checkpoint need --checkpoint-dir DIR")
        for name in ["checkpoint_every_s", "average_every_s", "drain_timeout_s"]:
            if not 0 < (seconds := getattr(self, name)) < threading.TIMEOUT_MAX:
                raise UsageError(f"{name} is {seconds}, but must be a finite number of seconds above 0")
        for name, least in [
            ("threads", 1),
            ("tensor_parallel", 1),
            ("max_queue", 1),
            ("target_rows", 1),
            ("memory", 0),
            ("queue_bytes", 0),
            ("graph_bytes", 0),
            ("cache_bytes", 0),
        ]:
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"{name} is {value}, but must be at least {least}")

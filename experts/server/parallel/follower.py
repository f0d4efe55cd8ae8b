"""Every rank but 0: the commands that it takes, and how it repeats on its own shards what rank 0 does."""

import os
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import nn

from experts.errors import RankLost
from experts.kv_cache import KVCache, Step
from experts.server.compute.device import Generators, prepare_thread
from experts.server.compute.device_errors import is_out_of_memory
from experts.server.hosting.replica import set_mode
from experts.server.hosting.token_ids import guard_lookups
from experts.server.parallel import collectives
from experts.server.parallel.plan import make_shard, open_whole
from experts.wire.messages import TrainingMode, Tree, unflatten


class RankConfig(NamedTuple):
    """What a rank is started with."""

    modules: Mapping[str, nn.Module]
    rank: int
    size: int
    device: torch.device
    threads: int
    folder: str


class ForwardCommand(NamedTuple):
    uid: str
    tree: Tree
    wanted: Sequence[int]
    handle: int  # under which its graph is kept, if anything is wanted
    training: TrainingMode
    autocast: torch.dtype | None
    random_states: tuple[bytes, bytes]  # dropout outside the shards must agree on all ranks


class BackwardCommand(NamedTuple):
    handle: int


class BeginStepCommand(NamedTuple):
    """A session's step. Its tensor is the positions."""

    handle: int  # of the session
    lengths: Sequence[int]  # of all its rows, some of which rank 0 may have cut or evicted
    first: int
    starts: Sequence[int]
    row_order: Sequence[int] | None


class DecodeCommand(NamedTuple):
    uid: str
    autocast: torch.dtype | None
    random_states: tuple[bytes, bytes]


class FailedCommand(NamedTuple):
    """The last command raised on rank 0."""


Command = ForwardCommand | BackwardCommand | BeginStepCommand | DecodeCommand | FailedCommand
Specs = Sequence[tuple[torch.Size, torch.dtype]]


def is_fatal(error: Exception) -> bool:
    """Unlike bad inputs, these may strike one rank alone."""
    return isinstance(error, RankLost) or is_out_of_memory(error)


def run_forward(
    module: nn.Module, command: ForwardCommand, tensors: Sequence[torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """The output, and the leaves of its graph. All ranks run this."""
    inputs = [tensor.detach() for tensor in tensors]
    leaves = [inputs[index].requires_grad_() for index in command.wanted]
    with torch.set_grad_enabled(bool(leaves)):
        args, kwargs = unflatten(command.tree, [tensor.clone() for tensor in inputs])  # it may work in place
        return module(*args, **kwargs), leaves


class Follower:
    def __init__(self, config: RankConfig) -> None:
        self._device, self._generators = config.device, Generators(config.device)
        self._shards: dict[str, nn.Module] = {}
        self._kept: dict[int, Any] = {}  # graphs and sessions, until rank 0 drops its own
        self._step: Step | None = None
        self._modes: dict[str, TrainingMode] = {}
        torch.set_num_threads(config.threads)
        prepare_thread(config.device)
        for uid in config.modules:
            module, read = open_whole(config.modules, uid)
            if (plan := make_shard(uid, module, read, config.rank, config.size, config.device)).cuts:
                collectives.connect(module, plan)
                guard_lookups(module, config.device)
                self._shards[uid] = module

    def execute(self, dropped: Sequence[int], command: Command | None, specs: Specs) -> bool:
        """False if the module raised. After what this raises itself, the ranks are out of step."""
        for handle in dropped:
            kept = self._kept.pop(handle, None)
            if self._step and self._step.store is kept:
                self._step = None
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in specs]
        for tensor in tensors:
            collectives.broadcast(tensor)
        try:
            self._run(command, tensors)
        except Exception as error:
            if is_fatal(error):
                raise
            return False  # bad inputs fail at the same place on rank 0, which tells the client
        return True

    def _run(self, command: Command | None, tensors: Sequence[torch.Tensor]) -> None:
        if isinstance(command, ForwardCommand):
            with self._as_on_rank_0(command):
                graph = run_forward(self._shard(command.uid, command.training), command, tensors)
            if command.wanted:
                self._kept[command.handle] = (command, *graph)
        elif isinstance(command, BackwardCommand):
            forward, output, leaves = self._kept.pop(command.handle)
            self._shard(forward.uid, forward.training)  # activation checkpointing runs the module again
            torch.autograd.grad(output, leaves, tensors[0], allow_unused=True)
        elif isinstance(command, BeginStepCommand):
            store = self._kept.setdefault(command.handle, KVCache())
            if command.row_order is not None or store.lengths != list(command.lengths):
                store.arrange(command.row_order or range(len(command.lengths)), command.lengths)
            self._step = store.begin(len(command.lengths), command.first, command.starts, tensors[0])
            self._step.finish()  # if it fails, rank 0 drops the session
        elif isinstance(command, DecodeCommand):
            shard: Any = self._shard(command.uid, False)
            with torch.inference_mode(), self._as_on_rank_0(command):
                shard.forward_cached(tensors[0], self._step)

    def _as_on_rank_0(self, command: ForwardCommand | DecodeCommand) -> torch.autocast:
        self._generators.restore(command.random_states)
        return torch.autocast(self._device.type, command.autocast, enabled=command.autocast is not None)

    def _shard(self, uid: str, mode: TrainingMode) -> nn.Module:
        if self._modes.get(uid) != mode:
            set_mode(self._shards[uid], mode)
            self._modes[uid] = mode
        return self._shards[uid]


def main(pipe_fd: int) -> None:
    """Every pickle on the pipe is from rank 0, this process's parent."""
    pipe = Connection(pipe_fd)
    try:
        follower = _load(pipe)
        agree_by = None  # after an error here, when rank 0 must have met it too
        while agree_by is None or pipe.poll(max(0.0, agree_by - time.monotonic())):
            dropped, command, specs = pickle.loads(pipe.recv_bytes())
            if command is not None:
                if isinstance(command, FailedCommand) != (agree_by is not None):
                    break
                agree_by = None
            if not follower.execute(dropped, command, specs):
                pipe.send_bytes(b"")
                agree_by = time.monotonic() + collectives.AGREE_S
        print("an error was met by some ranks and not by others, so they are out of step", file=sys.stderr)
        os._exit(1)
    except (EOFError, ConnectionError, RankLost):
        os._exit(0)


def _load(pipe: Connection) -> Follower:
    config: RankConfig = pickle.loads(pipe.recv_bytes())
    follower, config = Follower(config), config._replace(modules={})  # the whole weights are not needed again
    pipe.send_bytes(b"")
    pipe.recv_bytes()  # every rank has loaded
    collectives.join(config.folder, config.rank, config.size, config.device)
    return follower

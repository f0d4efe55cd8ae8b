"""Rank 0: it starts and commands the other ranks, and wraps its shards as modules that a server can host."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import nn

from experts import scratch
from experts.errors import RankLost, UsageError
from experts.kv_cache import KVCache, Step
from experts.server.compute.device import Generators
from experts.server.hosting import identity
from experts.server.hosting.replica import set_mode
from experts.server.hosting.trials import example_maker, gap_between
from experts.server.parallel import collectives
from experts.server.parallel.follower import (
    BackwardCommand,
    BeginStepCommand,
    Command,
    DecodeCommand,
    FailedCommand,
    ForwardCommand,
    RankConfig,
    is_fatal,
    run_forward,
)
from experts.server.parallel.plan import make_shard, open_whole
from experts.wire.messages import INITIAL, TrainingMode, flatten

_LOAD_S = 3600.0  # a rank may have to download its shards
_POLL_S = 0.1  # how soon a wait notices a rank that has died
_DYING_S = 1.0  # from the end of its connections to its exit status
# It watches rank 0 before it imports torch, which takes seconds.
_FOLLOWER = """import os, sys
sys.path[:] = sys.argv[3:]
from experts.owner import watch_owner
watch_owner(int(sys.argv[1]), lambda: os._exit(1))
from experts.importing import importing
with importing():
    from experts.server.parallel.follower import main
main(int(sys.argv[2]))"""

_sessions: "weakref.WeakKeyDictionary[KVCache, int]" = weakref.WeakKeyDictionary()  # and their handles


class RankProcesses:
    """Once `failure` is set the ranks are out of step for good, and the server must end."""

    def __init__(
        self, modules: Mapping[str, nn.Module], size: int, device: torch.device, threads: int
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"--tensor-parallel needs CPU or CUDA devices, not {device.type}")
        first = device.index or 0
        if device.type == "cuda" and first + size > torch.cuda.device_count():
            raise UsageError(
                f"{size} ranks from {device} on need more than this host's {torch.cuda.device_count()} GPUs"
            )
        self.size, self.device = size, device
        self._failure: str | None = None
        self._cause = ""
        self._handles, self._dropped = itertools.count(), deque[int]()
        self._lock = threading.Lock()  # of the pipes
        self._others: list[tuple[subprocess.Popen[bytes], Connection]] = []
        with ExitStack() as stack:
            self._folder = scratch.subfolder()
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            for _ in range(1, size):
                self._others.append(_start(stack))
            try:
                for rank, (_, pipe) in enumerate(self._others, 1):
                    own = torch.device("cuda", first + rank) if device.type == "cuda" else device
                    config = RankConfig(modules, rank, size, own, threads, self._folder)
                    pipe.send_bytes(cloudpickle.dumps(config))
            except OSError:
                raise self.fail("a rank ended as it started") from None
            self._stack = stack.pop_all()

    @property
    def failure(self) -> str | None:
        for rank, (process, _) in enumerate(self._others, 1):
            if process.poll() is not None:
                return f"its rank {rank} has ended, with status {process.returncode}{self._cause}"
        return self._failure and self._failure + self._cause

    def join(self) -> None:
        """Returns when every rank has loaded. Raises RankLost."""
        self._hear_all(_LOAD_S, f"a rank had not loaded after {_LOAD_S:g} s")
        self._tell(b"")
        collectives.join(self._folder, 0, self.size, self.device)
        self._stack.callback(dist.destroy_process_group)

    def handle_for(self, owner: object) -> int:
        """A name for something that the other ranks keep for as long as `owner` lives."""
        handle = next(self._handles)
        weakref.finalize(owner, self._dropped.append, handle)
        return handle

    def send(self, command: Command | None, tensors: Sequence[torch.Tensor] = ()) -> None:
        """Needs the device's turn, but for None, which only passes on what was dropped."""
        with self._lock:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            if command is not None or dropped:
                self._tell(pickle.dumps((dropped, command, [(one.shape, one.dtype) for one in tensors])))
        for tensor in tensors:
            collectives.broadcast(tensor.detach().contiguous())

    def agree_on(self, error: Exception) -> None:
        """Returns if the last command raised on every other rank too. If not, raises RankLost."""
        self._cause = f", after rank 0 met {error!r:.200}"
        self.send(FailedCommand())
        self._hear_all(collectives.AGREE_S, "its ranks are out of step")
        self._cause = ""

    def fail(self, reason: str) -> RankLost:
        # A dying rank's sockets close first, and its exit is the better reason.
        deadline = time.monotonic() + _DYING_S
        while not self.failure and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._failure = self._failure or reason
        return RankLost(self.failure)

    def abort(self) -> None:
        """After a failure: frees rank 0 if it waits in a sum. Any thread may call it."""
        collectives.abort()

    def close(self) -> None:
        if self.failure:  # or leaving the group would wait for its sums
            self.abort()
        self._stack.close()

    def _hear_all(self, timeout_s: float, reason: str) -> None:
        deadline = time.monotonic() + timeout_s
        for _, pipe in self._others:
            while not pipe.poll(_POLL_S):
                if self.failure or time.monotonic() > deadline:
                    raise self.fail(reason)
            try:
                pipe.recv_bytes()
            except (EOFError, OSError):
                raise self.fail("a rank has closed its pipe") from None

    def _tell(self, message: bytes) -> None:
        try:
            if not self.failure:
                for _, pipe in self._others:
                    pipe.send_bytes(message)
                return
        except OSError:
            pass
        raise self.fail("a rank has closed its pipe")


def _start(stack: ExitStack) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        paths = map(os.path.abspath, sys.path)
        process = subprocess.Popen(
            [sys.executable, "-c", _FOLLOWER, str(os.getpid()), str(theirs.fileno()), *paths],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the server
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process, ours


class Sharded(nn.Module):
    """`stands_for` is the whole module's architecture and identity, so that it joins that module's pool."""

    def __init__(
        self, uid: str, shard: nn.Module, ranks: RankProcesses, stands_for: identity.Identified
    ) -> None:
        super().__init__()
        self.uid, self.shard, self.ranks, self.stands_for = uid, shard, ranks, stands_for
        self.training, self._generators = shard.training, Generators(ranks.device)
        self.mode: TrainingMode = INITIAL
        self.token_bytes = getattr(shard, "token_bytes", 0) // ranks.size
        self.example_inputs = getattr(shard, "example_inputs", None)
        self.origin = getattr(shard, "origin", None)
        self.forward_cached = self._forward_cached if hasattr(shard, "forward_cached") else None

    def forward(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        tree, tensors = flatten((args, kwargs))
        wanted = [at for at, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
        command = ForwardCommand(self.uid, tree, wanted, 0, self.mode, *self._autocast_and_random_states())
        y: torch.Tensor = _ShardedForward.apply(self, command, *tensors)  # type: ignore[no-untyped-call]
        return y

    def _forward_cached(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        shard: Any = self.shard
        if step.shared.setdefault(BeginStepCommand, self) is self:
            if step.store not in _sessions:
                _sessions[step.store] = self.ranks.handle_for(step.store)
            begin = BeginStepCommand(
                _sessions[step.store], list(step.store.lengths), step.first, step.starts, step.order
            )
            with in_step(self.ranks, begin, [step.given]):
                pass  # rank 0 has begun already
        with in_step(self.ranks, DecodeCommand(self.uid, *self._autocast_and_random_states()), [hidden]):
            y: torch.Tensor = shard.forward_cached(hidden, step)
            return y

    def _autocast_and_random_states(self) -> tuple[torch.dtype | None, tuple[bytes, bytes]]:
        kind = self.ranks.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return autocast, self._generators.states()


class _Graph:
    """While it lives, the other ranks keep their graphs of the same call."""

    output: torch.Tensor
    leaves: list[torch.Tensor]


class _ShardedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Sharded, command: ForwardCommand, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.ranks, ctx.count, ctx.graph = module.ranks, len(tensors), _Graph()
        ctx.command = (
            command._replace(handle=module.ranks.handle_for(ctx.graph)) if command.wanted else command
        )
        with in_step(module.ranks, ctx.command, tensors):
            ctx.graph.output, ctx.graph.leaves = run_forward(module.shard, command, tensors)
        if not isinstance(output := ctx.graph.output, torch.Tensor):
            raise TypeError(
                f"{module.uid} should return one tensor to be sharded, not a {type(output).__name__}"
            )
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with in_step(ctx.ranks, BackwardCommand(ctx.command.handle), [grad]):
            found = torch.autograd.grad(ctx.graph.output, ctx.graph.leaves, grad, allow_unused=True)
        by_index = dict(zip(ctx.command.wanted, found, strict=True))
        return None, None, *map(by_index.get, range(ctx.count))


@contextmanager
def in_step(ranks: RankProcesses, command: Command, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The body is rank 0's share of the command. Bad inputs fail on all ranks; all else ends the server."""
    try:
        ranks.send(command, tensors)
        try:
            yield
        except Exception as error:
            if not is_fatal(error):
                ranks.agree_on(error)
            raise
    except Exception as error:
        if not is_fatal(error):
            raise
        raise ranks.fail(str(error) or "it ran out of memory") from None


def shard_all(modules: Mapping[str, nn.Module], factory: str, ranks: RankProcesses) -> dict[str, nn.Module]:
    """One at a time, so that the whole weights never pile up. Raises UsageError or RankLost."""
    hosted: dict[str, nn.Module] = {}
    checks: dict[str, tuple[str, Any, torch.Tensor]] = {}  # one for each architecture
    for uid in modules:
        module, read = open_whole(modules, uid)
        weights = identity.weights(module)
        whole = not any(weight.is_meta for weight in weights.values())
        values = (read(name, ()) if weight.is_meta else weight for name, weight in weights.items())
        stands_for = identity.examine(module, factory, None if whole else values)
        architecture = stands_for.architecture
        if whole and architecture not in checks and not hasattr(module, "prepare_shard"):
            checks[architecture] = (uid, *_try_whole(uid, module))
        if (plan := make_shard(uid, module, read, 0, ranks.size, ranks.device)).cuts:
            collectives.connect(module, plan)
            module = Sharded(uid, module, ranks, stands_for)
        hosted[uid] = module
    ranks.join()
    for uid, args, expected in checks.values():
        _compare(hosted[uid], args, expected)
    return hosted


def _try_whole(uid: str, module: nn.Module) -> tuple[Any, torch.Tensor]:
    try:
        made = example_maker(module)(3)
        args = [one + torch.rand_like(one) if one.is_floating_point() else one for one in flatten(made)[1]]
        set_mode(module, False)
        device = next(module.parameters()).device  # wherever its factory has put it
        with torch.no_grad():
            return args, module(*[one.to(device, copy=True) for one in args]).cpu()
    except Exception as error:
        raise UsageError(
            f"--tensor-parallel needs example_inputs(rows) to check {uid} on, which gave {error!r:.200}"
        ) from None


def _compare(module: Any, args: Any, expected: torch.Tensor) -> None:
    try:
        device = module.ranks.device
        with torch.no_grad():
            gap = gap_between(module(*[one.to(device) for one in args]).cpu(), expected, device)
        problem = gap and f"its output changes by {gap:.3g}"
    except RankLost:
        raise
    except Exception as error:
        problem = f"it raises {error!r:.200}"
    if problem:
        raise UsageError(f"{module.uid} cannot be sharded between its nn.Linear layers: {problem}")

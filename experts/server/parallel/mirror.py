"""A following rank's shards, graphs and caches, and the orders that it takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from experts.errors import RankLost
from experts.kv_cache import KVCache, Step
from experts.server.compute.device import Generators
from experts.server.hosting.replica import set_mode
from experts.server.parallel import collectives
from experts.server.parallel.plan import make_shard, open_whole
from experts.wire.messages import Tree, unflatten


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
    training: bool
    autocast: torch.dtype | None
    random_states: tuple[bytes, bytes]  # dropout outside the shards must agree on all ranks


class BackwardCommand(NamedTuple):
    handle: int


class BeginStepCommand(NamedTuple):
    """A session's step. Its tensor is the positions."""

    handle: int  # of the session
    rows: int
    first: int
    starts: Sequence[int]
    order: Sequence[int] | None


class DecodeCommand(NamedTuple):
    uid: str
    autocast: torch.dtype | None
    random_states: tuple[bytes, bytes]


class FailedCommand(NamedTuple):
    """The last order raised on rank 0."""


Command = ForwardCommand | BackwardCommand | BeginStepCommand | DecodeCommand | FailedCommand
Specs = Sequence[tuple[torch.Size, torch.dtype]]


def run_forward(
    module: nn.Module, order: ForwardCommand, tensors: Sequence[torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """The output, and the leaves of its graph. All ranks run this."""
    inputs = [tensor.detach() for tensor in tensors]
    leaves = [inputs[index].requires_grad_() for index in order.wanted]
    with torch.set_grad_enabled(bool(leaves)):
        args, kwargs = unflatten(order.tree, [tensor.clone() for tensor in inputs])  # it may work in place
        return module(*args, **kwargs), leaves


class Follower:
    def __init__(self, post: RankConfig) -> None:
        self._post, self._generators = post._replace(modules={}), Generators(post.device)
        self._shards: dict[str, nn.Module] = {}
        self._kept: dict[int, Any] = {}  # graphs and sessions, until rank 0 drops its own
        self._step: Step | None = None
        torch.set_num_threads(post.threads)
        if post.device.type == "cuda":
            torch.cuda.set_device(post.device)
        for uid in post.modules:
            module, read = open_whole(post.modules, uid)
            if (plan := make_shard(uid, module, read, post.rank, post.size, post.device)).cuts:
                collectives.connect(module, plan)
                set_mode(module, module.training)
                self._shards[uid] = module

    def join(self) -> None:
        collectives.join(self._post.folder, self._post.rank, self._post.size, self._post.device)

    def obey(self, dropped: Sequence[int], order: Command | None, specs: Specs) -> bool:
        """False if the module raised. After what this raises itself, the ranks are out of step."""
        for handle in dropped:
            kept = self._kept.pop(handle, None)
            if self._step and self._step.store is kept:
                self._step = None
        tensors = [torch.empty(shape, dtype=dtype, device=self._post.device) for shape, dtype in specs]
        for tensor in tensors:
            collectives.broadcast(tensor)
        try:
            self._run(order, tensors)
        except (RankLost, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # bad inputs fail at the same place on rank 0, which tells the client
            return False
        return True

    def _run(self, order: Command | None, tensors: Sequence[torch.Tensor]) -> None:
        if isinstance(order, ForwardCommand):
            with self._as_on_rank_0(order):
                graph = run_forward(self._shard(order.uid, order.training), order, tensors)
            if order.wanted:
                self._kept[order.handle] = (order, *graph)
        elif isinstance(order, BackwardCommand):
            forward, output, leaves = self._kept.pop(order.handle)
            self._shard(forward.uid, forward.training)  # activation checkpointing runs the module again
            torch.autograd.grad(output, leaves, tensors[0], allow_unused=True)
        elif isinstance(order, BeginStepCommand):
            store = self._kept.setdefault(order.handle, KVCache())
            if order.order is not None:
                store.arrange(order.order)
            self._step = store.begin(order.rows, order.first, order.starts, tensors[0])
            self._step.finish()  # if it fails, rank 0 drops the session
        elif isinstance(order, DecodeCommand):
            shard: Any = self._shard(order.uid, False)
            with torch.inference_mode(), self._as_on_rank_0(order):
                shard.forward_cached(tensors[0], self._step)

    def _as_on_rank_0(self, order: ForwardCommand | DecodeCommand) -> torch.autocast:
        self._generators.restore(order.random_states)
        return torch.autocast(self._post.device.type, order.autocast, enabled=order.autocast is not None)

    def _shard(self, uid: str, training: bool) -> nn.Module:
        if (shard := self._shards[uid]).training != training:
            set_mode(shard, training)
        return shard

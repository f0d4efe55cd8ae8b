"""Rank 0's shards, as modules that a server hosts like any other."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from experts.errors import RankLost, UsageError
from experts.rows import RowStore, Step
from experts.server import identity
from experts.server.device import Generators
from experts.server.parallel import collectives
from experts.server.parallel.mirror import Backward, Begin, Decode, Forward, Order, run_forward
from experts.server.parallel.ranks import Ranks
from experts.server.parallel.shards import make_shard, open_whole
from experts.server.rowwise import gap_between
from experts.server.trials import example_maker
from experts.wire.messages import flatten

_sessions: "weakref.WeakKeyDictionary[RowStore, int]" = weakref.WeakKeyDictionary()


class Sharded(nn.Module):
    """`stands_for` is the whole module's architecture and identity, so that it joins that module's pool."""

    def __init__(self, uid: str, shard: nn.Module, ranks: Ranks, stands_for: tuple[str, str]) -> None:
        super().__init__()
        self.uid, self.shard, self.ranks, self.stands_for = uid, shard, ranks, stands_for
        self.training, self._generators = shard.training, Generators(ranks.device)
        self.token_bytes = getattr(shard, "token_bytes", 0) // ranks.size
        self.example_inputs = getattr(shard, "example_inputs", None)
        self.forward_cached = self._forward_cached if hasattr(shard, "forward_cached") else None

    def forward(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        tree, tensors = flatten((args, kwargs))
        wanted = [at for at, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
        kind = self.ranks.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        order = Forward(self.uid, tree, wanted, 0, self.training, autocast, self._generators.states())
        y: torch.Tensor = _Together.apply(self, order, *tensors)  # type: ignore[no-untyped-call]
        return y

    def _forward_cached(self, hidden: torch.Tensor, step: Step) -> torch.Tensor:
        shard: Any = self.shard
        if step.shared.setdefault(Begin, self) is self:
            if step.store not in _sessions:
                _sessions[step.store] = self.ranks.handle_for(step.store)
            begin = Begin(_sessions[step.store], len(step.store.lengths), step.first, step.starts, step.order)
            with in_step(self.ranks, begin, [step.positions]):
                pass  # rank 0 has begun already
        with in_step(self.ranks, Decode(self.uid), [hidden]):
            y: torch.Tensor = shard.forward_cached(hidden, step)
            return y


class _Graph:
    """While it lives, the other ranks keep their graphs of the same call."""

    output: torch.Tensor
    leaves: list[torch.Tensor]


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Sharded, order: Forward, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.ranks, ctx.count, ctx.graph = module.ranks, len(tensors), _Graph()
        ctx.order = order._replace(handle=module.ranks.handle_for(ctx.graph)) if order.wanted else order
        with in_step(module.ranks, ctx.order, tensors):
            ctx.graph.output, ctx.graph.leaves = run_forward(module.shard, order, tensors)
        if not isinstance(output := ctx.graph.output, torch.Tensor):
            raise TypeError(
                f"{module.uid} should return one tensor to be sharded, not a {type(output).__name__}"
            )
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with in_step(ctx.ranks, Backward(ctx.order.handle), [grad]):
            found = torch.autograd.grad(ctx.graph.output, ctx.graph.leaves, grad, allow_unused=True)
        by_index = dict(zip(ctx.order.wanted, found, strict=True))
        return None, None, *map(by_index.get, range(ctx.count))


@contextmanager
def in_step(ranks: Ranks, order: Order, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """The body is rank 0's share of the order. Bad inputs fail on all ranks; all else ends the server."""
    try:
        ranks.order(order, tensors)
        try:
            yield
        except (RankLost, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            ranks.agree_on(error)
            raise
    except (RankLost, MemoryError, torch.OutOfMemoryError) as error:
        raise ranks.fail(str(error) or "it ran out of memory") from None


def shard_all(modules: Mapping[str, nn.Module], factory: str, ranks: Ranks) -> dict[str, nn.Module]:
    """One at a time, so that the whole weights never pile up. Raises UsageError or RankLost."""
    hosted: dict[str, nn.Module] = {}
    checks: dict[str, tuple[str, Any, torch.Tensor]] = {}  # one for each architecture
    for uid in modules:
        module, read = open_whole(modules, uid)
        architecture, weights = identity.architecture(module, factory), identity.weights(module)
        whole = not any(weight.is_meta for weight in weights.values())
        if whole:
            stands_for = architecture, identity.identify(module, architecture)
        else:
            values = (read(name, ()) if weight.is_meta else weight for name, weight in weights.items())
            stands_for = architecture, identity.checksum(values, architecture)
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
        with torch.no_grad():
            return args, module.eval()(*[one.clone() for one in args]).cpu()
    except Exception as error:
        raise UsageError(
            f"--tensor-parallel needs example_inputs(rows) to check {uid} on, which gave {error!r:.200}"
        ) from None


def _compare(module: Any, args: Any, expected: torch.Tensor) -> None:
    try:
        with torch.no_grad():
            gap = gap_between(module(*[one.to(module.ranks.device) for one in args]).cpu(), expected)
        problem = gap and f"its output changes by {gap:.3g}"
    except RankLost:
        raise
    except Exception as error:
        problem = f"it raises {error!r:.200}"
    if problem:
        raise UsageError(f"{module.uid} cannot be sharded between its nn.Linear layers: {problem}")

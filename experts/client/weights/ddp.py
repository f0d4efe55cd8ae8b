"""Lets DistributedDataParallel wrap a model that has handles.

DDP is told to pass them over. Where it averages the local gradients, at the end of a backward, the ranks have
the replicas sum the remote ones, so any one rank may then read those.
"""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from experts.client.pool.carried import Carried
from experts.client.training.ranks import TrainerRanks
from experts.client.training.trainer import trainer_of
from experts.client.weights.jobs import trainer_for
from experts.client.weights.remote import RemoteWeights
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError


class DataParallel:
    """What the experts under one DDP module know of it."""

    def __init__(self, group: Any, handles: list[WeightHandle]) -> None:
        self.group, self._handles = group, [weakref.ref(handle) for handle in handles]
        self.is_synced = True  # no backward under `no_sync` has come since the last sum
        self._is_due = False  # the next backward ends in a sum
        self._is_queued = self._has_accumulated = False

    def handles(self) -> list[WeightHandle]:
        alive = [reference() for reference in self._handles]
        return [one for one in alive if one is not None and one.requires_grad]

    def trained(self) -> list[RemoteWeights]:
        return list(dict.fromkeys(weights for handle in self.handles() for weights, _ in handle.places))

    def after_forward(self, module: DistributedDataParallel, _: Any, outputs: Any) -> None:
        if torch.is_grad_enabled():
            self._is_due = module.require_backward_grad_sync
            self._is_queued = self._has_accumulated = False
            # A reentrant checkpoint has a backward of its own, which ends before the whole one.
            for output in _tensors_in(outputs) if self._is_due else ():
                if output.grad_fn:
                    output.register_hook(self._queue)

    def during_backward(self, weight: torch.Tensor) -> None:
        self.is_synced, self._has_accumulated = False, True
        self._queue(weight)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel":
        """A copy of the DDP module has snapshots, which are in no pool."""
        return DataParallel(None, [])

    def _queue(self, _: torch.Tensor) -> None:
        if self._is_due and not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._sum)  # as DDP itself does

    def _sum(self) -> None:
        self._is_queued = False
        if not self._has_accumulated:  # it was `autograd.grad`
            return
        self.is_synced, self._is_due = True, False
        if (experts := self.trained()) and not (trainer := trainer_for(experts)).explicit:
            ledgers = trainer.ledgers
            own = {uid: ledger.reached() for uid, ledger in ledgers.items()}
            for theirs in TrainerRanks(self.group, lambda question: None).gather(own, "ending a backward"):
                for uid, slots in theirs.items():
                    ledgers[uid].share(slots)
            for handle in self.handles():
                handle.grad  # noqa: B018  (which gives a stacked one its zeros)
            trainer.reduce(list(trainer.ledgers), norms=True, again=True)


@cache
def watch_ddp() -> None:
    register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if not (isinstance(parent, DistributedDataParallel) and name == "module" and module is not None):
        return
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    remote = {
        key: one
        for key, one in named
        if isinstance(one, WeightHandle) and not one.places[0].weights.is_snapshot
    }
    if not remote:
        return
    local = [one for one in module.parameters() if one.requires_grad and not getattr(one, "in_pool", False)]
    if not local:
        raise UsageError(
            "DistributedDataParallel needs a local weight to train, and this model has none: leave "
            "it unwrapped, and step a RemoteOptimizer, which averages over the ranks"
        )
    parent.parameters_to_ignore.update(remote, [f".{key}" for key in remote])  # its name for the root's own
    experts = list(dict.fromkeys(weights for handle in remote.values() for weights, _ in handle.places))
    link = DataParallel(parent.process_group, [handle for handle in remote.values() if handle.in_pool])
    for weights in experts:
        weights.ranks = link
        if (trainer := trainer_of(weights.pool)) and not trainer.explicit:
            trainer.close()
    _follow_rank_0(experts, parent.process_group)
    parent.register_forward_hook(link.after_forward)
    for weight in local:
        weakref.finalize(parent, weight.register_post_accumulate_grad_hook(link.during_backward).remove)
    weakref.finalize(parent, partial(_unwrap, [weakref.ref(one) for one in experts], link))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for one in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(one)


def _follow_rank_0(experts: list[RemoteWeights], group: Any) -> None:
    """As DDP gives every rank the local weights of rank 0, so with those that were loaded into an expert."""
    ranks = TrainerRanks(group, lambda question: None)
    carried = [one.pool.carried for one in experts]
    digests = ranks.gather([one and (ranks.digest(one.values), one.loaded) for one in carried])
    for weights, own, *each in zip(experts, carried, *digests, strict=True):
        if not each[0]:
            weights.pool.carry(None)
        elif any(one != each[0] for one in each):
            weights.pool.carry(
                taken := Carried(ranks.gather(own.values if own and not ranks.rank else None)[0])
            )
            taken.loaded = each[0][1]


def _unwrap(experts: list["weakref.ref[RemoteWeights]"], link: DataParallel) -> None:
    for reference in experts:
        if (weights := reference()) and weights.ranks is link:
            weights.ranks = None
            if (trainer := trainer_of(weights.pool)) and not trainer.explicit:
                trainer.abandon()

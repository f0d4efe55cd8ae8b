"""Lets any optimizer of torch.optim step handles: servers run one of its class, with its groups' settings.

torch's global step hook gives it a closure, which commits the handles after the user's own has run. Their
`.grad` is then None until the optimizer has stepped the local weights, so it passes them over.
"""

import gc
import logging
import numbers
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from experts.client.autograd import uncompiled
from experts.client.training.groups import Settings
from experts.client.training.trainer import Trainer
from experts.client.weights import moments
from experts.client.weights.jobs import trainer_for
from experts.client.weights.remote import RemoteWeights
from experts.client.weights.step import Stepped, prepare
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError
from experts.stepping import KIND, OPTIMIZERS

logger = logging.getLogger(__name__)

_WHOLE_TENSOR = ("Adafactor", "Muon")  # their update of one element depends on all the others

steps_handles_itself: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _BegunStep(NamedTuple):
    """What `step` needs if it is cut short and called again."""

    trainer: Trainer
    handles: list[WeightHandle]
    loss: Any


_begun: "weakref.WeakKeyDictionary[Optimizer, _BegunStep]" = weakref.WeakKeyDictionary()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def kind_of(optimizer: Optimizer) -> str | None:
    """The class of torch.optim that steps as it does, if a server can run that."""
    for kind in type(optimizer).__mro__:
        if OPTIMIZERS.get(kind.__name__) is kind:
            return None if kind is torch.optim.LBFGS else kind.__name__
        # torch puts an inherited step on the subclass, wrapped for its hooks.
        if "step" in vars(kind) and not _is_inherited(kind):
            return None
    return None


def settings_of(optimizer: Optimizer, group: Settings) -> Settings:
    """Those that its class knows, as plain values."""
    return {key: _plain(group[key]) for key in optimizer.defaults if key in group and key != "capturable"}


def handles_in(optimizer: Optimizer) -> Iterator[tuple[int, WeightHandle]]:
    """Each with its group."""
    for at, group in enumerate(optimizer.param_groups):
        yield from ((at, one) for one in group["params"] if type(one) is WeightHandle and one.in_pool)


def remove_handles(optimizer: Optimizer, unwanted: Callable[[WeightHandle], bool]) -> None:
    gone = {id(handle) for _, handle in handles_in(optimizer) if unwanted(handle)}
    for group in optimizer.param_groups:
        kept = [at for at, one in enumerate(group["params"]) if id(one) not in gone]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [group[key][at] for at in kept]
    for handle in [one for one in optimizer.state if id(one) in gone]:
        del optimizer.state[handle]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if optimizer in steps_handles_itself or not any(handles_in(optimizer)):
        return None
    return uncompiled(_with_commit)(optimizer, args, kwargs)


def _with_commit(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """The arguments of `step`, with our closure."""
    handles = list(handles_in(optimizer))
    if any(_has_own_optimizer(handle) for _, handle in handles):
        gc.collect()
        logger.warning(
            "%s leaves to a RemoteOptimizer the experts that that trains", type(optimizer).__name__
        )
        remove_handles(optimizer, _has_own_optimizer)
        handles = list(handles_in(optimizer))
    if not (kind := kind_of(optimizer)):
        for _, handle in handles:
            if handle.requires_grad or isinstance(optimizer, torch.optim.LBFGS):
                raise UsageError(
                    f"{type(optimizer).__name__} cannot step {handle.label}: servers run the optimizers of "
                    "torch.optim, except LBFGS. Use one of those, or start the servers with --optimizer "
                    "module:callable and step RemoteOptimizer(model, local=optimizer)"
                )
        return None
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        hook = optimizer.register_step_post_hook(lambda *given: uncompiled(_after_step)(*given))
        if hooks := hook.hooks_dict_ref():
            hooks.move_to_end(hook.id, last=False)  # the user's own may read or zero gradients
        optimizer.register_state_dict_post_hook(moments.fill_in, prepend=True)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def commit_after_closure() -> Any:
        if (step := _begun.get(optimizer)) and step.trainer.unfinished:
            step.trainer.resume()
            _finish(optimizer, step)
            return step.loss
        loss = closure() if closure else None
        _commit(optimizer, kind, handles, loss)
        return loss

    return args[:1], {**kwargs, "closure": lambda: uncompiled(commit_after_closure)()}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for _, handle in handles_in(optimizer):
        for weights, spec in handle.places:
            weights.ledger.hidden.discard(spec.slot)


def _commit(optimizer: Optimizer, kind: str, handles: list[tuple[int, WeightHandle]], loss: Any) -> None:
    homes, trained = [], dict[RemoteWeights, None]()
    for at, handle in handles:
        if handle.stacked or handle.places[0].spec.slot is None:
            _check_steppable(handle, kind)
        if has_gradient := handle.grad is not None:
            homes.append((at, handle))
        for weights, _ in handle.places if has_gradient or handle.requires_grad else ():
            trained[weights] = None
    for weights in trained:
        if weights.ranks and not weights.ranks.is_synced:
            raise UsageError(
                f"the ranks have not averaged the gradient of {weights.pool.uid}: make the last backward "
                "before step() through the DistributedDataParallel module, and outside its no_sync()"
            )
    stepped = [handle for _, handle in homes]
    # A fused optimizer does GradScaler's work itself.
    if not stepped or getattr(optimizer, "found_inf", False):
        return _hide(stepped)
    trainer = trainer_for(trained)
    trainer.check_whole()
    trainer.check_own(weights.pool.uid for weights in trained)
    groups = [{**settings_of(optimizer, group), KIND: kind} for group in optimizer.param_groups]
    # After the first step there are usually none.
    unclaimed = [(at, handle) for at, handle in homes if not moments.is_on_servers(optimizer, handle)]
    moments.upload(optimizer, kind, [handle for _, handle in unclaimed], trainer, trained)
    fresh = {id(handle) for at, handle in unclaimed if moments.is_fresh(optimizer, groups[at], handle)}
    wanted = [
        Stepped(weights.pool.uid, spec.slot, at, id(handle) in fresh)
        for at, handle in homes
        for weights, spec in handle.places
        if spec.slot is not None
    ]
    if scale := getattr(optimizer, "grad_scale", None):
        torch._foreach_div_([handle.grad for handle in stepped], float(scale))  # type: ignore[misc]
    order, plans = prepare(trainer, wanted, groups, keep=True)
    for other in [other for other, step in _begun.items() if step.trainer is trainer]:
        del _begun[other]  # a load has given up its step
    _begun[optimizer] = step = _BegunStep(trainer, stepped, loss)
    moments.claim(
        optimizer, [handle for _, handle in unclaimed if handle.places[0].weights.pool.uid in plans]
    )
    trainer.apply(order, plans)
    _finish(optimizer, step)


def _finish(optimizer: Optimizer, step: _BegunStep) -> None:
    _hide(step.handles)
    step.trainer.finish()
    del _begun[optimizer]


def _hide(handles: list[WeightHandle]) -> None:
    for handle in handles:
        for weights, spec in handle.places:
            weights.ledger.hidden.add(spec.slot)  # type: ignore[arg-type]


def _check_steppable(handle: WeightHandle, kind: str) -> None:
    if handle.places[0].spec.slot is None and handle.requires_grad:
        raise UsageError(
            f"{handle.label} is frozen in the module that is served, so it cannot be trained: unfreeze it "
            "there, or call requires_grad_(False) on it here"
        )
    if handle.stacked and kind in _WHOLE_TENSOR and handle.requires_grad:
        raise UsageError(
            f"{kind} steps {handle.label} as one tensor, which is spread over servers: use an optimizer that "
            "works element by element, such as AdamW"
        )


def _has_own_optimizer(handle: WeightHandle) -> bool:
    hold = handle.places[0].weights.ledger.hold
    return bool(hold and hold.explicit)


def _is_inherited(kind: Any) -> bool:
    return any(getattr(kind.step, "__wrapped__", None) is getattr(base, "step", 0) for base in kind.__bases__)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, torch.Tensor):
        return value.item()
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, int) else value

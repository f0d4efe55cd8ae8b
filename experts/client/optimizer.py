"""`RemoteOptimizer`: a `torch.optim.Optimizer` whose weights live on `sync` replicas."""

import math
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from experts.client.expert import experts_in
from experts.client.training.groups import Followed, Settings, plan_groups
from experts.client.training.state import fetch
from experts.client.weights import optimizers
from experts.client.weights.jobs import take_over
from experts.client.weights.step import Stepped, prepare
from experts.client.weights.weight import WeightHandle
from experts.closing import Closing
from experts.errors import ExpertsError, UsageError, few
from experts.stepping import StepWatch

STATE_FORMAT = 1  # raise it when an older release would misread a state_dict
_SPOILED = (
    "the local optimizer's step failed midway, and cannot be repeated on the weights that it left: resume "
    "from a saved state with the model's and the RemoteOptimizer's load_state_dict"
)


class RemoteOptimizer(torch.optim.Optimizer, Closing):
    """Trains a model's `sync` experts with the optimizer that their servers were given, or else as `local`.

    Each backward since the last step counts exactly once, whichever replicas die. With `local`, the
    optimizer of the local weights, every method covers both. `groups` are like torch's, with name patterns
    for "params". Other keywords, such as `lr`, override the servers' settings.

    Under torch.distributed every rank of `process_group` makes one, and gradients are averaged.
    Making one waits for a replica of each expert, and raises ExpertsError if another trainer has them, unless
    that one has the same `job` name.
    """

    def __init__(
        self,
        model_or_experts: nn.Module | Iterable[nn.Module],
        local: torch.optim.Optimizer | None = None,
        *,
        groups: Sequence[Settings] = (),
        job: str | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Any,
    ) -> None:
        if local is not None and not isinstance(local, torch.optim.Optimizer):
            raise UsageError(f"local should be the local weights' optimizer, not a {type(local).__name__}")
        found = _handles_of(model_or_experts)
        pools = list(dict.fromkeys(weights.pool for handle in found for weights, _ in handle.places))
        self._trainer = take_over(pools, job, process_group, explicit=True)
        weakref.finalize(self, self._trainer.abandon)
        optimizers.steps_handles_itself.add(self)
        self._spoiled = False  # the step of `local` failed midway
        self.local: torch.optim.Optimizer | None = None
        # Several clients of one expert share the first one's gradient.
        first = set(self._trainer.by_uid.values())
        self._handles = [handle for handle in found if handle.places[0].weights.pool in first]
        self._plan_with = partial(plan_groups, self._trainer.descriptions, groups, settings)
        self._followed = _followed(local)
        try:
            planned = self._plan(self._followed)
            self._trainer.load_carried()
        except BaseException:
            self.close()
            raise
        self._own_groups: list[Settings] = []
        super().__init__(planned, {})
        self.defaults, self.local = {key: one for key, one in planned[-1].items() if key != "params"}, local
        if local:
            _hand_over(local, found)
        self._ready = True

    def _plan(self, followed: Followed | None) -> list[Settings]:
        self._planned, self._assignments = self._plan_with(followed)
        self._follows = followed is not None
        self._last = [dict(group.settings) for group in self._planned]  # of the settings that are followed
        groups: list[Settings] = [{"params": [], **group.settings} for group in self._planned]
        for handle in self._handles:
            weights, spec = handle.places[0]
            assert spec.slot is not None
            groups[self._assignments[weights.pool.uid][spec.slot]]["params"].append(handle)
        return groups

    def _follow_local(self) -> None:
        """A scheduler that was given `local` moves the remote groups too."""
        for group, planned, last in zip(self._own_groups, self._planned, self._last, strict=True):
            if self.local and planned.followed:
                theirs = optimizers.settings_of(self.local, self.local.param_groups[planned.source])
                for key in planned.followed:
                    # A scheduler of our own leaves `initial_lr`, and may hold our rate while it moves theirs.
                    if group[key] == last[key] and not (key == "lr" and "initial_lr" in group):
                        group[key] = theirs[key]
                    last[key] = theirs[key]

    @property
    def param_groups(self) -> list[Settings]:
        """The remote groups, then those of `local`."""
        if not self.local:
            return self._own_groups
        self._follow_local()
        return self._own_groups + self.local.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Settings]) -> None:
        self._own_groups = groups

    def add_param_group(self, param_group: Settings) -> None:
        """Adds local weights, to `local`."""
        if not hasattr(self, "_ready"):
            super().add_param_group(param_group)
        elif self.local:
            self.local.add_param_group(param_group)
        else:
            raise UsageError("remote groups are given as groups=, and local weights need a local= optimizer")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._check_whole()
        self._trainer.discard()
        if self.local:
            self.local.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Commits all experts together, steps `local`, and clears the remote gradients.

        Raises NonFiniteGradientError with nothing changed, and the remote gradients dropped. After any other
        error or an interrupt, call it again: what was applied is not applied twice. If a step failed
        midway and no replica has a whole state, or `local` did, it raises until a saved state is loaded.
        """
        if self._spoiled:
            raise ExpertsError(_SPOILED)
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        if self._trainer.unfinished:
            self._trainer.resume()
        else:
            self._trainer.check_open()
            trained = (handle for handle in self._handles if handle.requires_grad)
            self._trainer.check_own(weights.pool.uid for handle in trained for weights, _ in handle.places)
            self._follow_local()
            groups = [{k: v for k, v in group.items() if k != "params"} for group in self._own_groups]
            wanted = [
                Stepped(weights.pool.uid, spec.slot, self._assignments[weights.pool.uid][spec.slot])
                for handle in self._handles
                if handle.grad is not None
                for weights, spec in handle.places
                if spec.slot is not None
            ]
            order, plans = prepare(self._trainer, wanted, groups, keep=False)
            for uid in plans:
                self._trainer.ledgers[uid].owners.clear()
            self._trainer.apply(order, plans)
        stepped = False
        try:
            with _interrupt_held():
                if self.local:
                    self._step_local(self.local)
                stepped = True
                self._trainer.finish()
        except BaseException:
            if stepped and self.local:  # the caller is told to step again, which must find nothing to do
                self.local.zero_grad()
            raise
        return loss

    def _step_local(self, local: torch.optim.Optimizer) -> None:
        watch, self._spoiled = StepWatch(local), True
        try:
            local.step()
        except BaseException:
            if watch.undo():
                self._spoiled = False
            else:
                self._trainer.finish(_SPOILED)
            raise
        self._spoiled = False

    def _check_whole(self) -> None:
        if reason := _SPOILED if self._spoiled else self._trainer.unfinished:
            raise ExpertsError(reason)

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clips by the 2-norm over remote and local gradients together, and returns that norm."""
        weights = [weight for group in self.param_groups for weight in group["params"]]
        total = torch.nn.utils.clip_grad_norm_(weights, max_norm)
        if not math.isfinite(total):  # an infinite norm scales by 0, which would pass for a good step
            torch.nn.utils.clip_grads_with_norm_(self._handles, max_norm, total.new_full((), math.nan))
        return total

    def state_dict(self) -> dict[str, Any]:
        """The pools' moments and steps, the groups, and the state of `local`. Any one rank may ask."""
        self._check_whole()
        if self._trainer.hold.ranks == 1:
            self._trainer.load_carried()
        self._follow_local()
        remote = {}
        for uid, pool in self._trainer.by_uid.items():
            found = fetch(pool, self._trainer.timeouts, moments=True)
            remote[uid] = {
                "step": found["version"].step,
                "checksum": found["checksum"],
                "moments": found["moments"],
            }
        return {
            "format": STATE_FORMAT,
            "state": remote,
            "param_groups": [{**group, "params": [index]} for index, group in enumerate(self._own_groups)],
            "follows": self._follows,
            "local": self.local.state_dict() if self.local else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Sets the pools' moments and steps back or forward to the saved ones. Load the model's state too."""
        if state_dict.get("format") != STATE_FORMAT:
            raise UsageError(
                f"not a RemoteOptimizer state of format {STATE_FORMAT}: it says {state_dict.get('format')}"
            )
        # Release 0.1.0 never followed `local`, and its runs go on with the optimizer that they had.
        followed = self._followed if state_dict.get("follows") else None
        saved = (
            sorted(state_dict["state"]),
            len(state_dict["param_groups"]),
            state_dict["local"] is not None,
        )
        own = (sorted(self._trainer.by_uid), len(self._plan_with(followed)[0]), self.local is not None)
        if saved != own:
            raise UsageError(
                f"the saved (experts, groups, local optimizer) are {saved}, but this one has {own}"
            )
        if self.local:
            self.local.load_state_dict(_without_anchor(state_dict["local"], self.local))
        self._trainer.load_saved(state_dict["state"])
        self._spoiled = False
        self._own_groups = self._plan(followed)
        for group, settings in zip(self._own_groups, state_dict["param_groups"], strict=True):
            group.update({**settings, "params": group["params"]})
        for planned, last in zip(self._planned, self._last, strict=True):
            if self.local and planned.followed:
                last.update(optimizers.settings_of(self.local, self.local.param_groups[planned.source]))

    def close(self) -> None:
        """Lets another trainer have the experts. Forgetting the optimizer, or exiting, does the same."""
        self._trainer.close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a RemoteOptimizer cannot be pickled or copied: use its state_dict()")


@contextmanager
def _interrupt_held() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second at once."""
    held: list[tuple[Any, ...]] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *told: handler(*held.pop()) if held else held.append(told))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _handles_of(given: nn.Module | Iterable[nn.Module]) -> list[WeightHandle]:
    """Those that servers can train."""
    modules = [given] if isinstance(given, nn.Module) else list(given)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise UsageError("a RemoteOptimizer takes a model or its remote experts, and not parameters")
    weights = nn.ModuleList(modules).parameters()
    handles: list[WeightHandle] = [
        one for one in weights if isinstance(one, WeightHandle) and one.places[0].spec.slot is not None
    ]
    if snapshots := [handle for handle in handles if not handle.in_pool]:
        raise UsageError(
            f"{snapshots[0].label} is a deep copy, which the client holds: step it with an ordinary optimizer"
        )
    if not handles:
        modes = few([f"{one.uid} is {one._pool.membership.train}" for m in modules for one in experts_in(m)])
        raise UsageError(
            f"no expert here is served with --train sync ({modes or 'there is no remote expert'})"
        )
    identities: dict[str, str | None] = {}
    for pool in (weights.pool for handle in handles for weights, _ in handle.places):
        if identities.setdefault(pool.uid, pool.membership.identity) != pool.membership.identity:
            raise UsageError(f"two different experts are named {pool.uid}: give each its own RemoteOptimizer")
    return handles


def _followed(local: torch.optim.Optimizer | None) -> Followed | None:
    if not local or not (kind := optimizers.kind_of(local)):
        return None
    homes = {
        (weights.pool.uid, spec.slot): at
        for at, handle in optimizers.handles_in(local)
        for weights, spec in handle.places
        if spec.slot is not None
    }
    return Followed(kind, [optimizers.settings_of(local, group) for group in local.param_groups], homes)


def _without_anchor(saved: dict[str, Any], local: torch.optim.Optimizer) -> dict[str, Any]:
    """In release 0.1.0, a thin model had one empty parameter, which was never stepped."""
    if saved["state"] or any(group["params"] for group in local.param_groups):
        return saved
    return {**saved, "param_groups": [{**group, "params": []} for group in saved["param_groups"]]}


def _hand_over(local: torch.optim.Optimizer, handles: Sequence[WeightHandle]) -> None:
    """Takes the experts' handles out of `local`, whose `zero_grad` still reaches them."""
    own = {handle.places[0].weights for handle in handles}
    taken = [handle for _, handle in optimizers.handles_in(local) if handle.places[0].weights in own]
    optimizers.remove_handles(local, lambda handle: handle.places[0].weights in own)
    reference = weakref.ref(local)

    def zero_grad(set_to_none: bool = True) -> None:
        if optimizer := reference():
            type(optimizer).zero_grad(optimizer, set_to_none)
        for handle in taken:
            handle.grad = None

    if taken:
        vars(local)["zero_grad"] = zero_grad

"""`RemoteOptimizer`: a `torch.optim.Optimizer` whose weights live on `sync` replicas."""

import logging
import math
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from experts.client.call.retry import train_modes
from experts.client.expert import BalancedRemoteExpert
from experts.client.observe.stopwatch import timed
from experts.client.training import state
from experts.client.training.gradients import RemoteGradients
from experts.client.training.groups import Settings, plan_groups
from experts.client.training.trainer import Trainer
from experts.closing import Closing
from experts.errors import ExpertsError, UsageError, few
from experts.stepping import StepWatch

logger = logging.getLogger(__name__)

STATE_FORMAT = 1  # raise it when an older release would misread a state_dict
_SPOILED = (
    "the local optimizer's step failed midway, and cannot be repeated on the weights that it left: resume "
    "from a saved state with the model's and the RemoteOptimizer's load_state_dict"
)


class RemoteOptimizer(torch.optim.Optimizer, Closing):
    """Trains the `sync` experts in a model, with the optimizer that their servers were given.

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
        experts = _sync_experts(model_or_experts)
        self._timeouts = max((expert._timeouts for expert in experts), key=lambda timeouts: timeouts.wait_s)
        self._trainer = Trainer([expert._pool for expert in experts], job, self._timeouts, process_group)
        weakref.finalize(self, self._trainer.abandon)
        self._order: dict[str, Any] = {}
        self._spoiled = False  # the step of `local` failed midway
        self.local: torch.optim.Optimizer | None = None
        try:
            planned, assignments = plan_groups(self._trainer.descriptions, groups, settings)
        except UsageError:
            self.close()
            raise
        self._gradients = RemoteGradients(self._trainer, assignments)
        weights = [
            self._gradients.stand_in(),
            *(nn.Parameter(torch.zeros((), device="cpu")) for _ in planned[1:]),
        ]
        self._own_groups: list[Settings] = []
        super().__init__(
            [{"params": [one], **group} for one, group in zip(weights, planned, strict=True)], {}
        )
        self.defaults, self.local = dict(planned[-1]), local
        self._ready = True

    @property
    def param_groups(self) -> list[Settings]:
        """The remote groups, then those of `local`."""
        return self._own_groups + self.local.param_groups if self.local else self._own_groups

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
        if not self._trainer.unfinished:
            groups = [{k: v for k, v in group.items() if k != "params"} for group in self._own_groups]
            self._order = {"scale": self._gradients.scale(), "groups": groups}
        with timed("commit"):
            self._trainer.apply(self._order)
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
        remote = self._gradients.norm()
        groups = self.local.param_groups if self.local else []
        weights = [weight for group in groups for weight in group["params"] if weight.grad is not None]
        local = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        dtype = local.dtype if weights and local.element_size() >= 4 else torch.float64
        total = torch.tensor(math.hypot(remote, local), dtype=dtype, device=local.device)
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, total)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0).item()  # torch's own formula
        # An infinite norm gives 0, which would pass for a good step.
        self._gradients.multiply(factor if math.isfinite(local) else math.nan)
        return total

    def state_dict(self) -> dict[str, Any]:
        """The pools' moments and steps, the groups, and the state of `local`. Any one rank may ask."""
        self._check_whole()
        remote = {}
        for uid, pool in self._trainer.by_uid.items():
            found = state.fetch(pool, self._timeouts, "moments")
            remote[uid] = {
                "step": found["version"].step,
                "checksum": found["checksum"],
                "moments": found["moments"],
            }
        return {
            "format": STATE_FORMAT,
            "state": remote,
            "param_groups": [{**group, "params": [index]} for index, group in enumerate(self._own_groups)],
            "local": self.local.state_dict() if self.local else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Sets the pools' moments and steps back or forward to the saved ones. Load the model's state too."""
        if state_dict.get("format") != STATE_FORMAT:
            raise UsageError(
                f"not a RemoteOptimizer state of format {STATE_FORMAT}: it says {state_dict.get('format')}"
            )
        saved = (
            sorted(state_dict["state"]),
            len(state_dict["param_groups"]),
            state_dict["local"] is not None,
        )
        own = (sorted(self._trainer.by_uid), len(self._own_groups), self.local is not None)
        if saved != own:
            raise UsageError(
                f"the saved (experts, groups, local optimizer) are {saved}, but this one has {own}"
            )
        if self.local:
            self.local.load_state_dict(state_dict["local"])
        self._trainer.load_moments(state_dict["state"])
        self._spoiled = False
        for group, settings in zip(self._own_groups, state_dict["param_groups"], strict=True):
            group.update({**settings, "params": group["params"]})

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


def _sync_experts(given: nn.Module | Iterable[nn.Module]) -> list[BalancedRemoteExpert]:
    modules = [given] if isinstance(given, nn.Module) else list(given)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise UsageError("a RemoteOptimizer takes a model or its remote experts, and not parameters")
    found = {id(m): m for module in modules for m in module.modules() if isinstance(m, BalancedRemoteExpert)}
    experts = [
        expert for expert in found.values() if train_modes([expert._pool], expert._timeouts) == ["sync"]
    ]
    if not experts:
        modes = few([f"{expert.uid} is {expert._pool.membership.train}" for expert in found.values()])
        raise UsageError(
            f"no expert here is served with --train sync ({modes or 'there is no remote expert'})"
        )
    pools = {expert.uid: expert._pool for expert in experts}
    for expert in experts:
        if expert._pool.membership.identity != pools[expert.uid].membership.identity:
            raise UsageError(
                f"two different experts are named {expert.uid}: give each its own RemoteOptimizer"
            )
    if late := [expert.uid for expert in experts if expert._pool.missed_backward]:
        logger.warning("a backward through %s came before its RemoteOptimizer, and does not count", late[0])
    return experts

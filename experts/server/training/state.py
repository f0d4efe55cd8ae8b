"""A replica's training state: its module and optimizer, and what its calls need of a training mode."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from experts.errors import ReplicaFault, UsageError
from experts.packed import PackedWeight
from experts.scalars import differ
from experts.server.compute.device import traits
from experts.server.hosting import identity
from experts.stepping import KIND, OPTIMIZERS, StepWatch
from experts.wire.frames import DTYPE_NAMES, Header
from experts.wire.manifest import Plan, WeightStep
from experts.wire.messages import Version, flatten, unflatten

T = TypeVar("T")

# By slot: first the trained parameters' gradients, then the buffers' changes. Tensors in one are never
# changed in place, so a copy of the dict is a snapshot.
Sums = dict[int, torch.Tensor]
State = dict[str, Any]  # "version", "weights" and "moments"
Settings = dict[str, Any]  # of a parameter group
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

SPOILED = Version(-1)  # of weights that a failed step has left: older than any that may be served or saved


class TrainState:
    """A module and its optimizer. Touching the weights needs the device's turn."""

    def __init__(self, module: nn.Module, make_optimizer: MakeOptimizer, given: Sequence[str] = ()) -> None:
        named = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        if packed := [name for name, weight in module.named_parameters() if isinstance(weight, PackedWeight)]:
            raise UsageError(
                f"--train cannot train {packed[0]}, which is quantized: serve the unquantized model instead"
            )
        if not named:
            raise UsageError(f"{type(module).__name__} has no parameter that requires a gradient to train")
        self.module = module
        self.names, self.parameters = list(named), list(named.values())
        saved = module.state_dict()
        self.buffer_names = [name for name, _ in module.named_buffers() if name in saved]
        self.optimizer = make_optimizer(self.parameters)
        self.gradient_bytes = sum(weight.nbytes for weight in self.parameters)
        self._groups = self.optimizer.param_groups
        self._home = {
            id(weight): index for index, group in enumerate(self._groups) for weight in group["params"]
        }
        self._given = list(given)
        self._others: dict[str, torch.optim.Optimizer] = {}  # that trainers have named
        self.spoiled = False  # a step or a load failed midway

    def describe(self) -> dict[str, Any]:
        """What a trainer needs to build its parameter groups."""
        return {
            "names": self.names,
            "homes": [self._home.get(id(weight)) for weight in self.parameters],
            "groups": [_portable(group) for group in self._groups],
            "given": self._given,
        }

    def buffer_changes(self, after: Mapping[str, torch.Tensor]) -> Sums:
        """How one forward moved the buffers, each followed by a 1 that counts the calls in a sum."""
        pairs = {
            slot: (after[name].detach(), old)
            for slot, name in enumerate(self.buffer_names, len(self.parameters))
            if (old := self.module.get_buffer(name)).shape == after[name].shape
        }
        changes = {}
        for (slot, (new, old)), has_moved in zip(pairs.items(), differ(list(pairs.values())), strict=True):
            if has_moved:
                change = (_widened(new) - _widened(old)).flatten()
                changes[slot] = torch.cat([change, change.new_ones(1)])
        return changes

    def step(self, sums: Sums, scale: float, groups: Sequence[Settings] = (), plan: Plan = ()) -> None:
        """One optimizer step on `sums * scale`. A `plan` says how for each weight, with one of `groups`."""
        with torch.no_grad():
            watch = None
            steps = {slot: step for slot, step in enumerate(plan) if step}
            kind = groups[next(iter(steps.values())).group].get(KIND) if steps else None
            optimizer = self._optimizer_named(kind)
            try:
                self._set_gradients(optimizer, sums, scale, steps if plan else None)
                if plan:
                    optimizer.param_groups = self._regroup(optimizer, groups, steps)
                    self._prepare_moments(kind, groups, steps)
                watch, self.spoiled = StepWatch(optimizer), True
                optimizer.step()
            except BaseException:
                self.spoiled = bool(watch and not watch.undo())
                raise
            finally:
                self.optimizer.param_groups = self._groups
                for weight in self.parameters:
                    weight.grad = None
            for slot in steps if kind else ():
                if moments := optimizer.state.get(self.parameters[slot]):
                    moments[KIND] = kind
            for slot, name in enumerate(self.buffer_names, len(self.parameters)):
                if (total := sums.get(slot)) is not None:
                    buffer = self.module.get_buffer(name)
                    wide = _widened(buffer)
                    moved = wide + (total[:-1] / total[-1]).view(buffer.shape).to(wide.device)
                    buffer.copy_((moved if buffer.is_floating_point() else moved.round()).to(buffer.dtype))
            self.spoiled = False

    def weights(self, keys: Sequence[str] | None = None) -> dict[str, Any]:
        """A copy on the CPU of the module's `state_dict`, or of some of it."""
        own = self.module.state_dict()
        return copy_to_host({key: own[key] for key in keys or own})

    def moments(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        """A copy on the CPU of the optimizer's state, by parameter name."""
        state = self.optimizer.state
        pairs = [
            pair for pair in zip(self.names, self.parameters, strict=True) if not names or pair[0] in names
        ]
        return copy_to_host({name: state[weight] for name, weight in pairs if weight in state})

    def outline(self, name: str) -> dict[str, Any]:
        """The keys of one parameter's moments, with the shape and dtype of those that are tensors."""
        moments = self.optimizer.state.get(self.parameters[self.names.index(name)], {})
        return {
            key: [list(one.shape), DTYPE_NAMES[one.dtype]] if isinstance(one, torch.Tensor) else None
            for key, one in moments.items()
        }

    def restore(
        self, weights: Mapping[str, Any] | None, moments: Mapping[str, Any] | None, merge: bool = False
    ) -> None:
        """Raises ValueError, with nothing changed, if they do not fit. `weights` may lack some keys.

        With `merge`, the parameters that `moments` does not name keep theirs.
        """
        own = self.module.state_dict()
        for name, value in (weights or {}).items():
            if name not in own or getattr(value, "shape", None) != getattr(own[name], "shape", None):
                wanted = f"has shape {list(own[name].shape)}" if name in own else "does not exist"
                raise ValueError(
                    f"{name} {wanted} in the expert, but {list(getattr(value, 'shape', []))} was given"
                )
        by_name = dict(zip(self.names, self.parameters, strict=True))
        if unknown := sorted(set(moments or ()) - set(by_name)):
            raise ValueError(f"the optimizer state is for {unknown[0]}, which the expert does not train")
        self.spoiled = True
        if moments is not None and not merge:
            position = {id(w): i for i, w in enumerate(w for group in self._groups for w in group["params"])}
            state = {
                position[id(by_name[name])]: value for name, value in moments.items() if KIND not in value
            }
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
            self._groups = self.optimizer.param_groups
        for name, value in (moments or {}).items():
            if KIND in value:  # which the server's own optimizer might misread. Counters stay on the CPU
                weight = by_name[name]
                self.optimizer.state[weight] = {
                    key: one.to(weight.device) if getattr(one, "ndim", 0) else one
                    for key, one in value.items()
                }
        if weights is not None:
            self.module.load_state_dict(weights, strict=False)
        self.spoiled = False

    def checksum(self) -> str:
        """Of the weights."""
        return fingerprint(dict(self.module.state_dict()))

    def _optimizer_named(self, kind: str | None) -> torch.optim.Optimizer:
        """All of them keep their moments in the state of the server's own."""
        if kind is None:
            return self.optimizer
        if kind not in self._others:
            if kind not in OPTIMIZERS:
                raise TypeError(
                    f"torch {torch.__version__}, which this server has, has no optimizer {kind!r:.40}"
                )
            self._others[kind] = OPTIMIZERS[kind]([nn.Parameter(torch.zeros(1, 1))])  # type: ignore[call-arg]
        self._others[kind].state = self.optimizer.state
        return self._others[kind]

    def _set_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        sums: Sums,
        scale: float,
        steps: Mapping[int, WeightStep] | None,
    ) -> None:
        taken = set()
        if steps is None:
            steps = dict.fromkeys(range(len(self.parameters)), WeightStep(0, 1.0))
        for slot, step in steps.items():
            weight, total = self.parameters[slot], sums.get(slot)
            if total is None and not step.zeros:
                continue
            grad = torch.zeros_like(weight) if total is None else total.view(weight.shape).to(weight.device)
            # Autograd may hand two weights one tensor, and some optimizers write to gradients.
            if scale * step.factor != 1 or grad.data_ptr() in taken:
                grad = grad * (scale * step.factor)
            if step.bounds:
                grad = grad.clamp(*step.bounds)
            taken.add(grad.data_ptr())
            if isinstance(optimizer, torch.optim.SparseAdam):
                grad = grad.to_sparse(1)
            elif not weight.is_contiguous():  # fused optimizers need the weight's own layout
                grad = torch.empty_like(weight).copy_(grad)
            weight.grad = grad

    def _regroup(
        self, optimizer: torch.optim.Optimizer, groups: Sequence[Settings], steps: Mapping[int, WeightStep]
    ) -> list[Settings]:
        found: dict[tuple[int, int], Settings] = {}
        is_own = optimizer is self.optimizer
        for slot, step in steps.items():
            weight = self.parameters[slot]
            if (home := self._home.get(id(weight)) if is_own else 0) is not None:
                if (home, step.group) not in found:
                    usual = self._groups[home] if is_own else optimizer.defaults
                    _check_settings(groups[step.group], usual)
                    found[home, step.group] = {**usual, **groups[step.group], "params": []}
                found[home, step.group]["params"].append(weight)
        return list(found.values())

    def _prepare_moments(
        self, kind: str | None, groups: Sequence[Settings], steps: Mapping[int, WeightStep]
    ) -> None:
        """Drops those that are not this optimizer's."""
        state, own = self.optimizer.state, type(self.optimizer).__name__
        for slot, step in steps.items():
            if moments := state.get(weight := self.parameters[slot]):
                if step.fresh or moments.get(KIND, own) != (kind or own):
                    del state[weight]
                elif (
                    not weight.is_cpu and "step" in moments and kind
                ):  # only a fused one counts on the device
                    moments["step"] = moments["step"].to(
                        weight.device if groups[step.group].get("fused") else "cpu"
                    )


def _check_settings(given: Settings, own: Settings) -> None:
    """Raises TypeError for one that would make the optimizer fail midway, such as an lr of "1e-3"."""

    def kind(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(kind, value))
        return float if isinstance(value, int | float | torch.Tensor) else type(value)

    for key, value in given.items():
        usual = own.get(key)
        is_numeric = usual is not None and not isinstance(usual, bool | str) and key != "params"
        if is_numeric and kind(value) != kind(usual):
            raise TypeError(f"the setting {key} should be like {usual!r:.80}, not {value!r:.80}")


def _widened(buffer: torch.Tensor) -> torch.Tensor:
    return (buffer if traits(buffer.device).has_float64 else buffer.cpu()).double()


def add(total: Sums, more: Sums) -> Sums:
    """On the devices of `total`: a pool's sum is on the host, and a replica's own on its device."""
    both = {slot: total[slot] + part.to(total[slot].device) for slot, part in more.items() if slot in total}
    return {**total, **more, **both}


def copy_to_host(value: T) -> T:
    tree, tensors = flatten(value)
    copied: T = unflatten(tree, [tensor.detach().to("cpu", copy=True) for tensor in tensors])
    return copied


def fingerprint(value: object) -> str:
    return identity.checksum(flatten(value)[1])


def _portable(group: Settings) -> Settings:
    """The settings that can travel. The others stay as the server has them."""
    kept = {}
    for key, value in group.items():
        try:
            if key not in ("params", "param_names"):
                kept[key] = copy_to_host(value)
        except TypeError:
            continue
    return kept


class TrainedReplica(ABC):
    """Its methods need the device's turn. `on_change` is called whenever the weights have changed."""

    def __init__(self, train_state: TrainState, on_change: Callable[[], None]) -> None:
        self.train_state = train_state
        self.version = Version()
        self.changed = threading.Condition()  # held while the weights change
        self.before_change: Callable[[], None] = lambda: None  # lets a checkpoint copy what it still needs
        self._on_change = on_change

    @property
    def order(self) -> Header | None:
        """Of its job's latest commit, if it has commits."""
        return None

    def standing(self) -> tuple[str, str]:
        """The state to publish, and why. Any thread may ask."""
        return "serving", ""

    @abstractmethod
    def check_call(self, floor: Version | None, exactly: Version | None) -> None:
        """Raises Behind or WeightsChanged unless these weights will do."""

    @abstractmethod
    def counts(self, backward_id: Header) -> bool:
        """Whether the backward with this backward_id has yet to be counted here."""

    @abstractmethod
    def add(self, backward_id: Header, sums: Sums, rows: int) -> None: ...

    def snapshot(self) -> State:
        return {
            "version": self.version,
            "weights": self.train_state.weights(),
            "moments": self.train_state.moments(),
        }

    def restore(self, state: State) -> None:
        """Raises ValueError, with nothing changed, if the state does not fit."""
        version = Version.read(state["version"])
        self.before_change()
        self.train_state.restore(state["weights"], state["moments"], bool(state.get("merge")))
        self._moved_to(version)

    def _moved_to(self, version: Version) -> None:
        self.version = version
        self._on_change()


def sign(state: State) -> State:
    return {**state, "fingerprint": fingerprint([state["weights"], state["moments"]])}


def verify(state: State) -> State:
    if state["fingerprint"] != fingerprint([state["weights"], state["moments"]]):
        raise ReplicaFault("its state does not match its fingerprint")
    return state

"""Modules that stand in transformers' tree for remote ones, and show `sync` weights under its names."""

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import nn

from experts.client.expert import BalancedRemoteExpert
from experts.client.weights import skeleton
from experts.client.weights.module import MAX_CONVERSIONS
from experts.client.weights.remote import Place, RemoteWeights
from experts.client.weights.saved import SavedWeight
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError
from experts.moe.call import Slots
from experts.moe.experts import RemoteExperts

LAYER = "layer"  # where a served block has transformers' own module


class StandIn(nn.Module):
    """Has the handles of its experts' weights under `root`, which those experts then do not show."""

    _experts: list[BalancedRemoteExpert]
    _root = ""
    _stacked = False
    _local: tuple[str, ...] = ()  # children whose weights are here
    _is_known = True  # whether they are `sync`. torch's own constructor must not wait to find out

    def _hold(self, experts: list[BalancedRemoteExpert], root: str, stacked: bool) -> None:
        self._experts, self._root, self._stacked = experts, root, stacked
        self._conversions: list[Any] = []
        self._is_known = False
        for expert in experts:
            expert._stand_in = _hidden
            expert._pool.make_handles = weakref.WeakMethod(self.make_handles)

    def make_handles(self, wait: bool) -> None:
        """Only replicas can tell whether there are any."""
        if not self._is_known and (wait or self._all_seen()):
            self._learn()

    def _learn(self) -> dict[str, WeightHandle]:
        handles: dict[str, WeightHandle] = vars(self)["_parameters"]
        if self._is_known:
            return handles
        found = [expert._weights for expert in self._experts]
        if len(synced := [weights for weights in found if weights]) == len(found):
            for key, spec in synced[0].specs.items():
                if key.startswith(self._root) and spec.is_parameter:
                    places = [Place(weights, weights.specs[key]) for weights in synced]
                    handle = WeightHandle.of(places, torch.device("cpu"), self._stacked)
                    handles[key.removeprefix(self._root)] = handle
            handles = vars(self)["_parameters"] = skeleton.guarded(handles, self._experts[0].uid)
        else:  # only some of them train, so no one tensor stands for them all
            for expert, weights in zip(self._experts, found, strict=True):
                if weights:
                    expert._show(skeleton.build(weights, torch.device("cpu"), expert._shared_mode))
        self._is_known, conversions, self._conversions = True, self._conversions, []
        for conversion in conversions:
            StandIn._apply(self, conversion)
        return handles

    def _all_seen(self) -> bool:
        return all(expert._learn(wait=False) is not None for expert in self._experts)

    @property
    def _parameters(self) -> Any:
        return self._learn()

    @_parameters.setter
    def _parameters(self, members: Any) -> None:
        vars(self)["_parameters"] = members

    def __getattr__(self, name: str) -> Any:
        if name[0] != "_":
            self.make_handles(wait=False)
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: torch.Tensor | None) -> None:
        if self._learn().get(name) is not param:
            raise UsageError(f"{name} of {self._experts[0].uid} is on servers, so it cannot be replaced")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._learn()
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if not self._is_known and all(expert._served is not None for expert in self._experts):
            self._learn()
        if not self._is_known:
            self._conversions = [*self._conversions[-MAX_CONVERSIONS:], fn]
        elif any(expert._served is not None for expert in self._experts):
            skeleton.convert(self, fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, handle in self._learn().items():
            destination[prefix + name] = handle if keep_vars else SavedWeight.of(handle.read(), handle)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, _: Any, __: Any, *found: Any) -> None:
        """Stacked experts may also be given one by one, as release 0.1.0 saved them."""
        missing, unexpected, count = found[0], found[1], len(self._experts)
        local = tuple(f"{prefix}{name}." for name in self._local)
        own = [key for key in state_dict if key.startswith(prefix) and not key.startswith(local)]
        if not (own or self._is_known or self._all_seen()):
            return
        handles, synced = self._learn(), [expert._weights for expert in self._experts]
        first = next(filter(None, synced), None)
        keys = [key for key in first.layout["keys"] if key.startswith(self._root)] if first else []
        given: list[dict[str, Any]] = [{} for _ in synced]
        for key in keys:
            name = key.removeprefix(self._root)
            if (whole := state_dict.pop(prefix + name, None)) is not None:
                if self._stacked and getattr(whole, "shape", ())[:1] != (count,):
                    raise UsageError(
                        f"{prefix}{name} should hold {count} experts, "
                        f"but has shape {list(getattr(whole, 'shape', ()))}"
                    )
                for values, part in zip(given, whole if self._stacked else [whole], strict=True):
                    values[key] = part
            elif handles:
                for at, values in enumerate(given):
                    if (part := state_dict.pop(f"{prefix}{at}.{name}", None)) is not None:
                        values[key] = part
                missing += [] if all(key in values for values in given) else [prefix + name]
        if not handles:  # those that show their own weights load them
            for at, (weights, values) in enumerate(zip(synced, given, strict=True)):
                state_dict.update({f"{prefix}{at}.{key}": part for key, part in values.items() if weights})
            own = [key for key in own if key.removeprefix(prefix).partition(".")[0] not in self._modules]
        unexpected += [key for key in own if key in state_dict]
        loads = [pair for pair in zip(synced, given, strict=True) if handles and pair[1]]
        for step in (RemoteWeights.check_fit, RemoteWeights.load):
            for weights, values in loads:
                assert weights
                step(weights, values)


class StackedExperts(StandIn, RemoteExperts):
    """As in transformers, each weight of a layer's experts is one tensor, which steps as a whole."""

    def __init__(self, **options: Any) -> None:
        RemoteExperts.__init__(self, **options)
        self._hold(self._experts, "", stacked=True)


class NormedExperts(StackedExperts):
    """Each expert's output passes a norm before the sum. That runs here, so servers return each choice."""

    def __init__(
        self, norms: Mapping[str, nn.Module], normalize: Callable[..., torch.Tensor], **options: Any
    ) -> None:
        super().__init__(**options)
        self._normalize, self._local = normalize, tuple(norms)
        self._modules.update(norms)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        for name in self._local:
            self.get_submodule(name)._apply(fn)
        return self

    def _mix(self, x: torch.Tensor, gates: torch.Tensor, choices: Mapping[int, Slots]) -> torch.Tensor:
        chosen = torch.zeros(gates.numel(), dtype=torch.long, device="cpu")
        for expert, slots in choices.items():
            chosen[slots] = expert
        each = super()._mix(x.repeat_interleave(gates.shape[1], 0), x.new_ones(len(chosen), 1), choices)
        each = self._normalize(self, each, chosen.to(x.device))
        return (each.reshape(*gates.shape, each.shape[1]) * gates[..., None]).sum(1).to(x.dtype)


class EndPart(StandIn):
    """One module of a thin model's embedding or head."""

    def __init__(self, like: nn.Module, expert: BalancedRemoteExpert, path: str) -> None:
        nn.Module.__init__(self)
        vars(self).update({name: value for name, value in vars(like).items() if name[0] != "_"})
        vars(self).update({name: None for name, weight in like._parameters.items() if weight is None})
        self._hold([expert], f"{path}.", stacked=False)
        self._modules["expert"] = expert

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("a thin model has no embedding or head of its own: load it without thin=True")

    def extra_repr(self) -> str:
        return "remote"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_end, (type(self).__bases__[-1],), vars(self)


def end_part(like: nn.Module, expert: BalancedRemoteExpert, path: str) -> EndPart:
    """An instance of `like`'s class, since scripts group weights by that."""
    kind: Any = type(like)
    return _end_class(kind)(like, expert, path)


def show_layer(block: BalancedRemoteExpert) -> None:
    """Has a block stand for the layer that is in it."""
    block._stand_in = partial(_part_of, LAYER)


class _Hidden(skeleton.Submodule):
    """For an expert whose weights a StandIn has."""

    def _save_to_state_dict(self, *args: Any) -> None:
        return None

    def _load_from_state_dict(self, *args: Any) -> None:
        return None


def _hidden(weights: RemoteWeights, device: torch.device, mode: list[bool]) -> skeleton.Submodule:
    return _Hidden(weights, "", {}, mode)


def _part_of(path: str, weights: RemoteWeights, device: torch.device, mode: list[bool]) -> Any:
    return skeleton.build(weights, device, mode).get_submodule(path)


@cache
def _end_class(kind: Any) -> type[EndPart]:
    return type(kind.__name__, (EndPart, kind), {})


def _blank_end(kind: Any) -> EndPart:
    return object.__new__(_end_class(kind))

"""Stand-ins for a `sync` expert's submodules, so that its handles have their real names and owners.

Each is an instance of the nearest class in torch.nn, since scripts group and initialise weights by that.
"""

import copy
from functools import cache
from typing import Any, NoReturn

import torch
from torch import nn

from experts.client.load_balancer import refuse_pickling
from experts.client.weights.remote import Place, RemoteWeights
from experts.client.weights.saved import SavedWeight
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError

MEMBERS = ("_parameters", "_buffers", "_modules")


class _Members(dict[str, Any]):
    """Pruning, parametrizations and `functional_call` change these directly, which no call would see."""

    served: frozenset[str] = frozenset()
    owner = ""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and value is not self[name]:
            self._check(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._check(name)
        super().__delitem__(name)

    def _check(self, name: str) -> None:
        if name in self.served:
            raise UsageError(
                f"{self.owner} is on servers, so its {name} cannot be replaced: change the module that is "
                "served, or load other values with load_state_dict"
            )


def guarded(members: dict[str, Any], owner: str) -> dict[str, Any]:
    """A copy that refuses to replace or drop these members."""
    made = _Members(members)
    made.served, made.owner = frozenset(members), owner
    return made


class Submodule(nn.Module):
    """It cannot be called or changed. Its weights are saved and loaded with the expert's, or alone."""

    _weights: RemoteWeights
    _path: str
    _settings: dict[str, Any]
    _mode: list[bool]  # the expert's, which all of its submodules share

    def __init__(self, weights: RemoteWeights, path: str, settings: dict[str, Any], mode: list[bool]) -> None:
        nn.Module.__init__(self)
        vars(self).update(
            settings, _weights=weights, _path=path, _settings=settings, _mode=mode, training=mode[0]
        )

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("it cannot be called by itself: call the expert")

    def train(self, mode: bool = True) -> Any:
        if mode != self._mode[0]:
            self._refuse(
                "it has the expert's mode: switch it in the module that is served, or switch the expert"
            )
        return nn.Module.train(self, mode)

    def extra_repr(self) -> str:
        return "remote"

    def has(self, name: str) -> bool:
        """Whether the served module has this too."""
        return any(name in own for own in (self._settings, self._parameters, self._buffers, self._modules))

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.has(name):
            nn.Module.__setattr__(self, name, value)
        elif (old := getattr(self, name)) is not value and (isinstance(value, torch.Tensor) or old != value):
            self._refuse(f"its {name} cannot be replaced: change the module that is served")

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._refuse(f"it cannot be given a submodule {name}: change the module that is served")

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("a hook on it would never run: put it on the expert")

    register_forward_pre_hook = register_full_backward_hook = register_forward_hook

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_pickling(self._weights.pool)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        convert(self, fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(self, self._weights, self._path, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, _: Any, __: Any, *found: Any) -> None:
        load(self._weights, self._path, state_dict, prefix, *found[:2])

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(f"{self._label} is on servers, so {what}")

    @property
    def _label(self) -> str:
        return f"{self._path or 'the module'} of {self._weights.pool.uid}"


def build(weights: RemoteWeights, device: torch.device, mode: list[bool]) -> Submodule:
    """The served module's whole tree."""
    modules: dict[str, Submodule] = {}
    for path, name, base, settings in weights.layout["modules"]:
        settings = {
            key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()
        }
        modules[path] = _class_of(name, base)(weights, path, settings, mode)
        if path:
            parent, _, own = path.rpartition(".")
            modules[parent]._modules[own] = modules[path]
    handles: dict[str, Any] = {}
    for key, spec in weights.specs.items():
        if spec.key not in handles:
            handles[spec.key] = WeightHandle.of([Place(weights, spec)], device)
        path, _, own = key.rpartition(".")
        (modules[path]._parameters if spec.is_parameter else modules[path]._buffers)[own] = handles[spec.key]
    for module in modules.values():
        for kind in MEMBERS:
            vars(module)[kind] = guarded(vars(module)[kind], module._label)
    return modules[""]


def convert(module: nn.Module, fn: Any) -> None:
    """What `to`, `cuda` and `double` do."""
    handles = [one for one in (*module.parameters(), *module.buffers()) if isinstance(one, WeightHandle)]
    after = {
        key: fn(torch.empty(0, dtype=key[0], device=key[1])) for key in {(h.dtype, h.device) for h in handles}
    }
    for handle in handles:
        if (dtype := after[handle.dtype, handle.device].dtype) != handle.dtype:
            raise UsageError(
                f"{handle.label} is served in {handle.dtype}, and cannot become {dtype} here: serve the "
                "module in that dtype, or convert only the local layers"
            )
    for handle in handles:
        handle.move(after[handle.dtype, handle.device].device)


def save(
    module: nn.Module,
    weights: RemoteWeights,
    path: str,
    destination: dict[str, Any],
    prefix: str,
    keep_vars: bool,
) -> None:
    """All that lies under `path`, in one request. The submodules then find their part done."""
    if (keys := _keys_under(weights, path)) and prefix + next(iter(keys)) not in destination:
        handles: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
        handles.update(module.named_buffers(remove_duplicate=False))
        wanted = [key for name, key in keys.items() if not (keep_vars and name in handles)]
        values = weights.read(wanted) if wanted else {}
        for name, key in keys.items():
            if name not in handles:
                destination[prefix + name] = values[key]
            else:
                handle = handles[name]
                destination[prefix + name] = handle if keep_vars else SavedWeight.of(values[key], handle)


def load(
    weights: RemoteWeights,
    path: str,
    state_dict: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
) -> None:
    """Likewise. `missing` is one list for a whole `load_state_dict`."""
    if isinstance(done := weights.loading, tuple) and done[0] is missing and prefix.startswith(done[1]):
        return
    weights.loading, keys = (missing, prefix), _keys_under(weights, path)
    given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    missing += [prefix + name for name in keys if name not in given]
    unexpected += [prefix + name for name in given if name not in keys]
    if values := {key: given[name] for name, key in keys.items() if name in given}:
        weights.load(values)


def _keys_under(weights: RemoteWeights, path: str) -> dict[str, str]:
    start = f"{path}." if path else ""
    return {key.removeprefix(start): key for key in weights.layout["keys"] if key.startswith(start)}


@cache
def _class_of(name: str, base: str) -> type[Submodule]:
    kind = getattr(nn, base, None)
    # These two keep their names in private attributes.
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)) or kind in (
        nn.ParameterList,
        nn.ParameterDict,
    ):
        kind = nn.Module
    return type(name, (Submodule,) if kind is nn.Module else (Submodule, kind), {})

"""A stock optimizer's state for handles. The servers keep it, and `state_dict` has it as it would locally."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from experts.client.training.groups import Settings
from experts.client.training.state import fetch
from experts.client.training.trainer import Trainer
from experts.client.weights.remote import RemoteWeights
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError
from experts.stepping import KIND

_hooked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class RemoteMoments(dict[str, Any]):
    """Stands in `optimizer.state` while the pool has that optimizer's moments. Looking one up fetches it."""

    def __init__(self, handle: WeightHandle) -> None:
        self.handle, self._token = handle, object()
        for weights, spec in handle.places:
            weights.ledger.owners[spec.slot] = self._token

    @property
    def is_current(self) -> bool:
        return all(
            weights.ledger.owners.get(spec.slot) is self._token for weights, spec in self.handle.places
        )

    def fetch(self, known: dict[RemoteWeights, Any] | None = None) -> dict[str, Any]:
        """`known` saves asking an expert once for each of its weights."""
        known = {} if known is None else known
        if not self.is_current:
            self.refuse()
        parts = []
        for weights, spec in self.handle.places:
            if weights not in known:
                known[weights] = fetch(weights.pool, weights.timeouts, moments=True)["moments"]
            parts.append({key: one for key, one in known[weights].get(spec.key, {}).items() if key != KIND})
        if not self.handle.stacked:
            return parts[0]
        return {
            key: torch.stack([part[key] for part in parts]) if _is_by_element(one) else one
            for key, one in parts[0].items()
        }

    def refuse(self) -> NoReturn:
        raise UsageError(
            f"this optimizer's state for {self.handle.label} is gone, since servers keep only that of "
            "the last one to step it: make a new optimizer, or load a state_dict into this one"
        )

    def __missing__(self, key: str) -> Any:
        return self.fetch()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.fetch()

    def get(self, key: str, default: Any = None) -> Any:
        return self.fetch().get(key, default)

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise UsageError(
            f"the optimizer's state for {self.handle.label} is on servers: change {key} in its "
            "state_dict(), and load that"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.fetch(),)


def is_fresh(optimizer: Optimizer, groups: Sequence[Settings], at: int, handle: WeightHandle) -> bool:
    """Whether the pool has to drop what moments it has. Raises UsageError if it has dropped this one's."""
    state = optimizer.state.get(handle)
    if isinstance(state, RemoteMoments) and not state.is_current:
        if groups[at][KIND] != "SGD" or groups[at]["momentum"]:
            state.refuse()
        return True
    return not isinstance(state, RemoteMoments)


def claim(optimizer: Optimizer, handles: Iterable[WeightHandle]) -> None:
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_fill_in, prepend=True)
    for handle in handles:
        if not (isinstance(state := optimizer.state.get(handle), RemoteMoments) and state.is_current):
            optimizer.state[handle] = RemoteMoments(handle)


def upload(optimizer: Optimizer, kind: str, handles: Sequence[WeightHandle], trainer: Trainer) -> None:
    """Moves to the servers what `load_state_dict`, or the optimizer's constructor, has left in its state."""
    if not (loaded := [handle for handle in handles if optimizer.state.get(handle)]):
        return
    moments: dict[str, dict[str, Any]] = {}
    for handle in loaded:
        for at, (weights, spec) in enumerate(handle.places):
            own = {
                key: (one[at] if _is_by_element(one) else one).clone()
                if handle.stacked and isinstance(one, torch.Tensor)
                else one
                for key, one in optimizer.state[handle].items()
            }
            moments.setdefault(weights.pool.uid, {})[spec.key] = {**own, KIND: kind}
    trainer.load_carried({weights.pool.uid for handle in handles for weights, _ in handle.places})
    trainer.load_moments(moments)
    claim(optimizer, loaded)


def _fill_in(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    known: dict[RemoteWeights, Any] = {}
    for index, state in list(saved["state"].items()):
        if isinstance(state, RemoteMoments):
            saved["state"][index] = state.fetch(known)
            if not saved["state"][index]:
                del saved["state"][index]


def _is_by_element(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0

"""A stock optimizer's state for handles. The servers keep it, and `state_dict` has it as it would locally."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
from torch.optim import Optimizer

from experts.client.training.groups import Settings
from experts.client.training.state import fetch
from experts.client.training.trainer import Trainer
from experts.client.weights.handle import Handle
from experts.client.weights.remote import RemoteWeights
from experts.client.weights.weight import WeightHandle
from experts.errors import UsageError
from experts.stepping import KIND
from experts.wire.frames import DTYPES


class RemoteMoments(MutableMapping[str, Any]):
    """Stands in `optimizer.state` while the pool has that optimizer's moments. Its tensors are handles.

    A change brings them to the client, and the next step takes them back.
    """

    def __init__(self, handle: WeightHandle) -> None:
        self.handle = handle
        self.claim()

    def claim(self) -> None:
        self._token = object()
        self.changed: dict[str, Any] | None = None
        self._outline: dict[str, Any] = {}
        for weights, spec in self.handle.places:
            weights.ledger.owners[spec.slot] = self._token

    @property
    def is_current(self) -> bool:
        for weights, spec in self.handle.places:
            if weights.ledger.owners.get(spec.slot) is not self._token:
                return False
        return True

    def fetch(self, known: dict[RemoteWeights, Any] | None = None) -> dict[str, Any]:
        """`known` saves asking an expert once for each of its weights."""
        if self.changed is not None:
            return self.changed
        if not self.is_current:
            self.refuse()
        parts = []
        for weights, spec in self.handle.places:
            if known is None:
                found = fetch(weights.pool, weights.timeouts, moments=True, keys=[spec.key])["moments"]
            elif (found := known.get(weights)) is None:
                found = known[weights] = fetch(weights.pool, weights.timeouts, moments=True)["moments"]
            parts.append({key: one for key, one in found.get(spec.key, {}).items() if key != KIND})
        if not self.handle.stacked:
            return parts[0]
        return {
            key: torch.stack([part[key] for part in parts]) if _is_by_element(one) else one
            for key, one in parts[0].items()
        }

    def take(self) -> dict[str, Any]:
        """The values, to be changed."""
        with torch.inference_mode(False):
            self.changed = self.fetch()
        return self.changed

    def refuse(self) -> NoReturn:
        raise UsageError(
            f"this optimizer's state for {self.handle.label} is gone, since servers keep only that of "
            "the last one to step it: make a new optimizer, or load a state_dict into this one"
        )

    def __getitem__(self, key: str) -> Any:
        if self.changed is not None:
            return self.changed[key]
        if not (form := self._forms()[key]):
            return self.fetch()[key]
        shape = [len(self.handle.places), *form[0]] if self.handle.stacked and form[0] else form[0]
        like = torch.empty(shape, dtype=DTYPES[form[1]], device="meta")
        # On the CPU, so that a framework that moves the state off a GPU fetches nothing.
        made = MomentHandle.make(self.handle.places, self.handle.stacked, torch.device("cpu"), like)
        made.moments, made.key = self, key
        return made

    def __setitem__(self, key: str, value: Any) -> None:
        if not (isinstance(value, MomentHandle) and value.moments is self and value.key == key):
            self.take()[key] = _values(value)

    def __delitem__(self, key: str) -> None:
        del self.take()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._forms() if self.changed is None else self.changed)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        self.changed = {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.fetch(),)

    def _forms(self) -> dict[str, Any]:
        """Each tensor's shape and dtype."""
        if not self._outline:  # a weight that no backward has reached has none yet
            weights, spec = self.handle.places[0]
            found = fetch(weights.pool, weights.timeouts, outline=spec.key) if self.is_current else None
            self._outline = (
                {key: one for key, one in found["outline"].items() if key != KIND} if found else {}
            )
        return self._outline


class MomentHandle(Handle):
    moments: RemoteMoments | None = None  # unless it is a view
    key: str

    def read(self) -> torch.Tensor:
        return self.whole.moments.fetch()[self.whole.key].cpu()  # type: ignore[no-any-return]

    def write(self, change: Callable[[torch.Tensor], object], operation: str) -> None:
        change(self.whole.moments.take()[self.whole.key])

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.fetch()

    def _meta(self) -> torch.Tensor:
        return self._view_of(torch.empty(self.whole.shape, dtype=self.whole.dtype, device="meta"))


def is_on_servers(optimizer: Optimizer, handle: WeightHandle) -> bool:
    return _is_remote(state := optimizer.state.get(handle)) and state.handle is handle and state.is_current


def is_fresh(optimizer: Optimizer, group: Settings, handle: WeightHandle) -> bool:
    """Whether the pool has to drop what moments it has. Raises UsageError if it has dropped this one's."""
    if not _is_remote(state := optimizer.state.get(handle)):
        return True
    if not state.is_current and (group[KIND] != "SGD" or group["momentum"]):
        state.refuse()
    return not state.is_current


def claim(optimizer: Optimizer, handles: Iterable[WeightHandle]) -> None:
    for handle in handles:
        if isinstance(state := optimizer.state.get(handle), RemoteMoments) and state.handle is handle:
            state.claim()
        else:
            optimizer.state[handle] = RemoteMoments(handle)


def upload(
    optimizer: Optimizer,
    kind: str,
    handles: Sequence[WeightHandle],
    trainer: Trainer,
    trained: Iterable[RemoteWeights],
) -> None:
    """Moves to the servers what `load_state_dict`, or the optimizer's constructor, has left in its state."""
    loaded = [one for one in handles if not _is_remote(state := optimizer.state.get(one)) and state]
    if not loaded:
        return
    moments: dict[str, dict[str, Any]] = {}
    for handle in loaded:
        values = {key: _values(one) for key, one in optimizer.state[handle].items()}
        for at, (weights, spec) in enumerate(handle.places):
            own = {
                key: (one[at] if _is_by_element(one) else one).clone()
                if handle.stacked and isinstance(one, torch.Tensor)
                else one
                for key, one in values.items()
            }
            moments.setdefault(weights.pool.uid, {})[spec.key] = {**own, KIND: kind}
    trainer.load_carried({weights.pool.uid for weights in trained if weights.pool.carried})
    trainer.load_moments(moments)
    claim(optimizer, loaded)


def fill_in(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Puts the values in a `state_dict`."""
    known: dict[RemoteWeights, Any] = {}
    for index, state in list(saved["state"].items()):
        if isinstance(state, RemoteMoments):
            saved["state"][index] = state.fetch(known)
            if not saved["state"][index] and state.changed is None:
                del saved["state"][index]


def _is_remote(state: Any) -> TypeGuard[RemoteMoments]:
    return type(state) is RemoteMoments and state.changed is None


def _values(one: Any) -> Any:
    return one.fetch() if isinstance(one, Handle) else one


def _is_by_element(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0

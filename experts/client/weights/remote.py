"""One `sync` expert's weights, wherever they are: in its pool, or carried by this client."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from experts.client.call.info import layout_of, ledger_of
from experts.client.call.retry import Timeouts
from experts.client.pool.carried import Carried
from experts.client.pool.ledger import Ledger
from experts.client.pool.pool import Pool
from experts.client.training.state import fetch
from experts.client.training.trainer import trainer_of
from experts.errors import UsageError
from experts.wire.frames import DTYPES
from experts.wire.messages import Version, flatten, unflatten

alive: "weakref.WeakValueDictionary[Pool, RemoteWeights]" = weakref.WeakValueDictionary()
_CHANGED = (
    "its weights were changed between a backward and its step (change them after step(), or for an update of "
    "your own, clone all the gradients before the first write)"
)


class WeightSpec(NamedTuple):
    key: str  # the first that the tensor has
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool
    slot: int | None  # if its servers train it


class RemoteWeights:
    """Its module and its handles keep it alive, and it keeps neither. A deep copy is a snapshot."""

    def __init__(self, pool: Pool, timeouts: Timeouts, layout: Mapping[str, Any] | None = None) -> None:
        self.pool, self.timeouts = pool, timeouts
        self.layout = layout or layout_of(pool, timeouts)
        self.specs = {
            key: WeightSpec(first, torch.Size(shape), DTYPES[dtype], is_parameter, slot)
            for key, first, shape, dtype, is_parameter, slot in self.layout["tensors"]
        }
        self.ranks: Any = None  # the DDP module that it is part of, as `ddp.DataParallel`
        self.ending: weakref.finalize[..., Any] | None = None  # closes the trainer that was made for it
        self.loading: object = None  # tells one call of `load_state_dict` from the next
        self._handles: dict[int, weakref.ref[torch.Tensor]] = {}
        pool.ledger = pool.ledger or Ledger(pool.uid, self.layout["slots"])
        alive[pool] = self

    @property
    def ledger(self) -> Ledger:
        return self.pool.ledger or ledger_of(self.pool, self.timeouts)

    @property
    def is_second(self) -> bool:
        """It shares its gradient with an earlier client of its expert, under one RemoteOptimizer."""
        trainer = trainer_of(self.pool)
        return trainer is not None and trainer.by_uid[self.pool.uid] is not self.pool

    @property
    def is_snapshot(self) -> bool:
        return bool(self.pool.carried and self.pool.carried.own)

    def adopt(self, key: str, handle: torch.Tensor) -> None:
        """Calls follow this handle's `requires_grad` from now on."""
        if (slot := self.specs[key].slot) is None:
            return
        self._handles[slot] = weakref.ref(handle)
        if self.pool.carried and self.is_snapshot:
            self.pool.carried.parameters[key] = self._handles[slot]
        elif len(self._handles) == self.ledger.slots:
            self.ledger.handles = [self._handles[slot] for slot in range(self.ledger.slots)]

    def read(self, keys: Sequence[str] | None = None) -> dict[str, Any]:
        """Its `state_dict`, or some of it. These are copies if the weights are in the pool."""
        self.pool.membership.check_open()
        if keys and (unsaved := [key for key in keys if key not in self.layout["keys"]]):
            raise UsageError(
                f"{unsaved[0]} is not in the state_dict of {self.pool.uid}, so it cannot be read"
            )
        if self.pool.carried:
            values = self._with_buffers(self.pool.carried.values)
            return {key: values[key] for key in keys or values}
        if trainer := trainer_of(self.pool):
            trainer.check_whole()
        with torch.inference_mode(False):
            state = fetch(self.pool, self.timeouts, weights=True, keys=keys)
            buffers = self.pool.buffers
            if buffers and self.pool.version_of(buffers) in (None, Version.read(state["version"])):
                moved = self._with_buffers({})
                return {k: moved[k].clone() if k in moved else one for k, one in state["weights"].items()}
            return dict(state["weights"])

    def write(self, key: str) -> torch.Tensor:
        """A tensor to change in place. The client carries the weights from now until their next step."""
        carried = self._carry({})
        carried.writes += 1
        tensor: torch.Tensor = self.read([key])[key]
        return tensor

    def check_fit(self, given: Mapping[str, Any]) -> None:
        for key, value in given.items():
            if (spec := self.specs.get(key)) and getattr(value, "shape", None) != spec.shape:
                found = list(value.shape) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise UsageError(
                    f"loading into {self.pool.uid}: {key} has shape {list(spec.shape)} in the expert, "
                    f"but {found} was given"
                )

    def load(self, given: Mapping[str, Any]) -> None:
        """The pool gets them when it is next trained, or at once when all of its job's experts are loaded."""
        self.check_fit(given)
        with torch.inference_mode(False), torch.no_grad():
            tree, tensors = flatten(dict(given))
            copies = unflatten(tree, [tensor.detach().to("cpu", copy=True) for tensor in tensors])
            for key, spec in self.specs.items():
                if key in copies:
                    copies[spec.key] = copies[key].to(spec.dtype)
            copies |= {key: copies[spec.key] for key, spec in self.specs.items() if spec.key in copies}
        self._carry(copies).loaded = True
        trainer = trainer_of(self.pool)
        # Under DDP one rank may load by itself, to evaluate.
        if trainer and (trainer.explicit or trainer.hold.ranks == 1) and trainer.is_all_carried():
            trainer.load_carried()

    def _with_buffers(self, values: dict[str, Any]) -> dict[str, Any]:
        """With those that calls have moved, under all their keys."""
        if not self.pool.buffers:
            return values
        moved = self.pool.buffers.values
        return values | {key: moved[spec.key] for key, spec in self.specs.items() if spec.key in moved}

    def _carry(self, changed: dict[str, Any]) -> Carried:
        old = self.pool.carried
        if old and self.pool.buffers:
            for key, value in self.pool.buffers.values.items():
                old.values[key].copy_(value)
            self.pool.buffers = None
        if old and not changed:
            return old
        if old and old.own:  # in place, since its state_dict shares these tensors, as a local one's does
            for key in changed.keys() & self.specs.keys():
                old.values[key].copy_(changed.pop(key))
            old.replace(changed)
            return old
        rest = [key for key in self.layout["keys"] if key not in changed]
        values = {**(self.read(rest) if rest else {}), **changed}
        values |= {key: values[spec.key] for key, spec in self.specs.items() if spec.key in values}
        if (trainer := trainer_of(self.pool)) and trainer.explicit and changed:
            self.ledger.clear()
        self.ledger.lose_backwards(_CHANGED)
        self.pool.carry(carried := Carried({key: values[key] for key in self.layout["keys"]}))
        return carried

    def __deepcopy__(self, memo: dict[int, Any]) -> "RemoteWeights":
        with torch.inference_mode(False):
            values = copy.deepcopy(self.read()) if self.pool.carried else self.read()
        values |= {key: values[spec.key] for key, spec in self.specs.items() if spec.key in values}
        pool = copy.deepcopy(self.pool, memo)
        pool.carry(Carried(values, own=True))
        return RemoteWeights(pool, self.timeouts, self.layout)


class Place(NamedTuple):
    """One tensor of one expert."""

    weights: RemoteWeights
    spec: WeightSpec

"""The handle of a parameter or a buffer. It is an `nn.Parameter` with the real one's shape and dtype."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from experts.client.weights.gradient import GradientHandle
from experts.client.weights.handle import Handle, View
from experts.client.weights.remote import Place
from experts.errors import UsageError


class WeightHandle(Handle):
    """A snapshot's has an ordinary `.grad`, since its calls bring their gradients back."""

    in_pool = False  # it is the whole parameter, and its gradient is on the servers
    _gradient: GradientHandle | None = None
    _guarded = False
    _aliases: "weakref.WeakValueDictionary[int, WeightHandle] | None" = None
    _former: Tensor | None = None  # the values, if it is the whole of aliases that were left behind

    @classmethod
    def of(cls, places: Sequence[Place], device: torch.device, stacked: bool = False) -> "WeightHandle":
        handle: WeightHandle = cls.make(places, stacked, device)
        weights, spec = places[0]
        if spec.is_parameter:
            handle._is_param, handle.in_pool = True, not weights.is_snapshot
            handle.requires_grad = spec.slot is not None
            for weights, spec in places:
                weights.adopt(spec.key, handle)
        return handle

    @property
    def grad(self) -> Tensor | None:
        if not self.in_pool:
            return Tensor.grad.__get__(self)  # type: ignore[no-any-return, union-attr]
        present, life = False, 0
        for weights, spec in self.places:
            if (slot := spec.slot) is None:
                continue
            ledger = weights.pool.ledger or weights.ledger  # a call less: a step reads this six times
            if (hold := ledger.hold) and hold.explicit:
                if weights.is_second:  # or it would be clipped twice
                    continue
                # The ranks of a RemoteOptimizer cannot tell which of them has one, and must all do the same.
                present = present or (hold.ranks > 1 and self.requires_grad)
            present = present or ledger.has(slot)
            life += ledger.lives[slot]
            ledger.looked = True
        if not present:
            return None
        if self._gradient is None or self._gradient.life != life:
            self._gradient = made = GradientHandle.make(self.places, self.stacked, self.device)
            made.life = life
        if self.stacked:  # as in one tensor, the slices that no backward has reached have a gradient of zeros
            for _, ledger, slot in self._gradient.slots():
                ledger.fill(slot)
        return self._gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if not self.in_pool:
            Tensor.grad.__set__(self, value)  # type: ignore[union-attr]
        elif value is None:
            for weights, spec in self.places:
                if spec.slot is not None:
                    weights.ledger.forget(spec.slot)
        elif value is not self.grad:
            self._refuse(
                "its .grad can be set only to None. Change it in place, as with grad.mul_() or clamp_()"
            )

    @property
    def data(self) -> Any:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            self._refuse(
                f"it stays {self.dtype} {list(self.shape)}, and cannot be {value.dtype} {list(value.shape)}"
            )
        if not (isinstance(value, Handle) and value.whole is self.whole and not value.views):
            if self.source is not None:
                self._refuse("the data of a view or an alias of it cannot be assigned: use copy_()")
            with torch.no_grad():
                self._leave_aliases()
                self.copy_(value)

    def alias(self, like: Tensor | None = None, view: View | None = None) -> Any:
        made, whole = super().alias(like, view), self.whole
        if whole._aliases is None:
            whole._aliases = weakref.WeakValueDictionary()
        whole._aliases[id(made)] = made
        return made

    def move(self, device: torch.device) -> None:
        """Only what is read from it goes there."""
        if device != self.device:
            grad, self._gradient = None if self.in_pool else self.grad, None
            Tensor.data.__set__(self, self.make(self.places, self.stacked, device))  # type: ignore[attr-defined]
            if grad is not None:
                self.grad = grad.to(device)

    def read(self) -> Tensor:
        whole: WeightHandle = self.whole
        if whole._former is not None:
            return whole._former
        if whole.in_pool and whole.requires_grad and not whole._guarded:
            whole._guarded = True
            Tensor.register_hook(whole, partial(_refuse_gradient, self.label))  # type: ignore[no-untyped-call]
        parts: list[Tensor] = [weights.read([spec.key])[spec.key] for weights, spec in self.places]
        return torch.stack(parts) if self.stacked else parts[0]

    def write(self, change: Callable[[Tensor], object], operation: str) -> None:
        if self.whole._former is not None:
            change(self.whole._former)
            return
        parts = [weights.write(spec.key) for weights, spec in self.places]
        if not self.stacked:
            change(parts[0])
            return
        change(whole := torch.stack(parts))
        for part, changed in zip(parts, whole, strict=True):
            part.copy_(changed)

    def register_hook(self, hook: Any) -> Any:
        self._refuse_hooks()
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self._refuse_hooks()
        return super().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            for one in args[1]:
                if isinstance(one, cls) and one.in_pool:
                    one._refuse(
                        "autograd.grad cannot return its gradient: call backward(), and read its .grad"
                    )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.source is not None:
            return self.fetch()
        places = [Place(copy.deepcopy(weights, memo), spec) for weights, spec in self.places]
        memo[id(self)] = twin = self.of(places, self.device, self.stacked)
        return twin.requires_grad_(self.requires_grad)

    def _leave_aliases(self) -> None:
        """As locally, `kept = weight.data` keeps the old values when the weight is given other data."""
        if self._aliases:
            former = self.make(self.places, self.stacked, self.device)
            former._former, former._aliases, self._aliases = self.read().clone(), self._aliases, None
            for alias in former._aliases.values():
                alias.source = former

    def _refuse_hooks(self) -> None:
        if self.in_pool:
            self._refuse("no hook can see its gradient: read its .grad after backward()")


def _refuse_gradient(label: str, grad: Tensor | None) -> None:
    if grad is not None:
        raise UsageError(
            f"the loss uses {label} outside its expert, and that gradient cannot reach the servers. For a "
            "penalty on the weights, give the optimizer a weight_decay, or have the expert's module return it"
        )

"""A tensor of a `sync` expert's `state_dict`. It has real values, and a write to it reaches the model."""

import copy
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from experts.client.weights.handle import Handle, written_by


class SavedWeight(Tensor):
    """As locally, so does a write to a view of it or to its `data`. It does not keep the model alive."""

    _whole: Tensor  # an ordinary tensor, whose memory this is in
    _handle: "weakref.ref[Handle]"

    __torch_function__ = nn.Parameter.__torch_function__  # which does nothing

    @classmethod
    def of(cls, values: Tensor, handle: Handle) -> "SavedWeight":
        return cls._over(values, weakref.ref(handle), values)

    @classmethod
    def _over(cls, whole: Tensor, handle: "weakref.ref[Handle]", part: Tensor) -> "SavedWeight":
        with torch.inference_mode(part.is_inference()):
            made = Tensor._make_subclass(cls, part)
        made._whole, made._handle = whole, handle
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (done := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
            return done
        if torch.Tag.inplace_view in func.tags:  # which changes no value
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        name, changed = func.overloadpacket.__name__, written_by(func, args, kwargs, cls)
        reached = [(one._whole, handle) for one in changed if (handle := one._owner()) is not None]
        for whole, handle in reached:  # the model may have moved on, and it is the model that is written to
            handle.write(whole.copy_, name)
        result = func(*tree_map(_plain, args), **tree_map(_plain, kwargs))
        for whole, handle in reached:
            handle.write(partial(Tensor.copy_, other=whole), name)
        if func.is_view:
            return tree_map(partial(cls._over, args[0]._whole, args[0]._handle), result)
        return result

    def tolist(self) -> Any:
        return _plain(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _plain(self).numpy(force=force)

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def _ordinary(self) -> Tensor:
        plain: Tensor = _plain(self)
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    def _owner(self) -> Handle | None:
        """None once the model is gone or closed, or this has been given other `data`."""
        handle = self._handle()
        is_open = handle is not None and not handle.places[0].weights.pool.membership.closed
        return handle if is_open and self.untyped_storage() is self._whole.untyped_storage() else None


def _plain(value: Any) -> Any:
    if not isinstance(value, SavedWeight):
        return value
    with torch._C._DisableTorchDispatch():
        return value.detach()

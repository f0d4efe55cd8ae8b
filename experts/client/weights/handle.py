"""A tensor with no storage that stands for one on the servers. An operation on it reaches them, or raises."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from experts.client.weights.remote import Place
from experts.errors import UsageError

_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "randint", "empty_strided"}

T = TypeVar("T")
View = Callable[[Tensor], Tensor]


class Handle(Tensor):
    """Reading it fetches the values. A view of it is a handle too, so that writing to that is not lost.

    With `stacked`, it is the tensors of several experts along a new first dimension.
    """

    places: Sequence[Place]
    stacked: bool
    views: tuple[View, ...] = ()  # lead from the whole tensor to this one
    source: "Handle | None" = None  # the whole, if this is a view or an alias of it

    __torch_function__ = torch.nn.Parameter.__torch_function__  # which does nothing

    @classmethod
    def make(
        cls, places: Sequence[Place], stacked: bool, device: torch.device, like: Tensor | None = None
    ) -> Any:
        spec = places[0].spec
        shape = like.shape if like is not None else (len(places), *spec.shape) if stacked else spec.shape
        layout = {} if like is None else {"strides": like.stride(), "storage_offset": like.storage_offset()}
        dtype = spec.dtype if like is None else like.dtype
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)  # type: ignore[arg-type]
        made.places, made.stacked = places, stacked
        return made

    @property
    def label(self) -> str:
        first = self.places[0]
        return f"{first.spec.key} of {first.weights.pool.uid}" + " and its neighbours" * self.stacked

    def read(self) -> Tensor:
        """The whole, on the CPU. It must not be changed."""
        raise NotImplementedError

    def write(self, change: Callable[[Tensor], object], operation: str) -> None:
        """Has `change` work on the whole, in place."""
        raise NotImplementedError

    def fetch(self) -> Tensor:
        """Its values, as an ordinary tensor."""
        return self._view_of(self.read()).to(self.device, copy=True)

    def alias(self, like: Tensor | None = None, view: View | None = None) -> Any:
        if like is None and self.views:
            like = self._meta()
        made = self.make(self.places, self.stacked, self.device, like)
        made.source, made.views = self.whole, (*self.views, view) if view else self.views
        return made

    @property
    def whole(self) -> Any:
        return self if self.source is None else self.source

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (
            done := func.decompose(*args, **kwargs)
        ) is not NotImplemented:  # only inference mode leaves these
            return done
        name = func.overloadpacket.__name__
        if func.namespace != "aten":
            raise UsageError(
                f"{func} cannot work on a remote weight or its gradient. To average gradients over ranks, "
                "wrap the model in DistributedDataParallel, or step a RemoteOptimizer"
            )
        if name == "detach":
            return args[0].alias()
        if func.is_view:
            return _view(func, args, kwargs)
        if name.removesuffix("_like").removeprefix("new_") in _FACTORIES and isinstance(args[0], Handle):
            blank = torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape)
            return func(blank, *args[1:], **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise UsageError(f"{name} cannot change the shape of {args[0].label}, which is on servers")
        return _on_values(func, args, kwargs)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.fetch().numpy(force=force)
        values.flags.writeable = False  # it is a copy
        return values

    def __format__(self, spec: str) -> str:
        return format(self.fetch(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.label}, shape={list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def _view_of(self, whole: Tensor) -> Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    def _meta(self) -> Tensor:
        spec = self.places[0].spec
        shape = (len(self.places), *spec.shape) if self.stacked else spec.shape
        return self._view_of(torch.empty(shape, dtype=spec.dtype, device="meta"))

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(f"{self.label} is on servers, so {what}")


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    def view(whole: Tensor, at: int | None = None) -> Any:
        made = func(whole, *args[1:], **kwargs)
        return made if at is None else made[at]

    like = view(args[0]._meta())
    if isinstance(like, Tensor):
        return args[0].alias(like, view)
    return [args[0].alias(one, partial(view, at=at)) for at, one in enumerate(like)]


def written_by(func: Any, args: Any, kwargs: Any, kind: type[T]) -> list[T]:
    """The arguments of that `kind` which the operation changes."""
    schema = func._schema.arguments
    given = dict(zip((one.name for one in schema), args, strict=False)) | kwargs
    return [
        one
        for argument in schema
        if argument.alias_info and argument.alias_info.is_write
        for one in _listed(given.get(argument.name))
        if isinstance(one, kind)
    ]


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs it on copies, and writes back those that it changes."""
    changed = written_by(func, args, kwargs, Handle)
    for handle in changed:  # before anything has changed, if one of them refuses
        handle.write(lambda whole: None, func.overloadpacket.__name__)
    copies: dict[int, Tensor] = {}

    def value(one: Any) -> Any:
        if isinstance(one, list | tuple):
            return [value(item) for item in one]
        if isinstance(one, Handle) and id(one) not in copies:
            copies[id(one)] = one.fetch()
        return copies.get(id(one), one)

    result = func(*map(value, args), **{name: value(one) for name, one in kwargs.items()})
    for handle in changed:
        handle.write(partial(_put, handle, copies[id(handle)]), func.overloadpacket.__name__)
    return next((handle for handle in changed if copies[id(handle)] is result), result)


def _put(handle: Handle, values: Tensor, whole: Tensor) -> None:
    handle._view_of(whole).copy_(values)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]

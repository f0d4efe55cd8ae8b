"""A tensor that acts as W + scale * b @ a, while W stays shared, and packed if it is.

A product with it is one with W and two thin ones. Only an operation that is not listed here builds the sum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from experts.errors import UsageError
from experts.packed import unpacked

_ALIGNED = 8  # a grouped product needs rows of a multiple of 16 bytes
_DESCRIBING = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "layout", "data_ptr"),
    *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "requires_grad"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"),
}


class Term(NamedTuple):
    a: Tensor  # [..., r, columns]
    b: Tensor  # [..., rows, r]
    scale: float
    dropout: float
    bias: Tensor | None
    rows: tuple[Tensor, int] | None = None  # if it is only for these, of a batch of so many


class AdaptedWeight(Tensor):
    """It works above autograd, which sees only the plain products."""

    base: Tensor
    terms: Sequence[Term]
    key: str

    @staticmethod
    def __new__(cls: Any, base: Tensor, terms: Sequence[Term], key: str) -> "AdaptedWeight":
        self: AdaptedWeight = Tensor._make_wrapper_subclass(
            cls, base.shape, dtype=base.dtype, device=base.device
        )
        self.base, self.terms, self.key = base, terms, key
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":  # a property
            name = func.__self__.__name__
        if name in _DESCRIBING:
            return func(args[0].base, *args[1:], **kwargs)
        if name in _OPERATIONS and (result := _OPERATIONS[name](func, *args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(AdaptedWeight, partial(_summed, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise UsageError(f"{func} takes a weight in a way that an adapter cannot follow")


def _summed(operation: str, weight: AdaptedWeight) -> Tensor:
    total = unpacked(weight.base)
    for a, b, scale, dropout, bias, rows in weight.terms:
        if dropout or rows or bias is not None:
            raise UsageError(
                f"{weight.key} is used in {operation}, so its adapter can have no dropout or bias"
            )
        with torch.autocast(total.device.type, enabled=False):
            total = total.add((b @ a).to(total.dtype), alpha=scale)
    return total


def _plus_terms(result: Tensor, x: Tensor, terms: Sequence[Term], product: Callable[..., Tensor]) -> Tensor:
    """In peft's order and dtypes, so that dropout draws the same masks."""
    dtype = result.dtype

    def plus(result: Tensor, x: Tensor, term: Term) -> Tensor:
        x = x.to(term.a.dtype) if x.is_floating_point() else x
        y = product(functional.dropout(x, term.dropout) if term.dropout else x, term.a, term.b)
        return result.add(y if term.bias is None else y + term.bias, alpha=term.scale)

    for term in terms:
        if term.rows:
            rows, count = term.rows
            whole, given = (torch.unflatten(one, 0, (count, -1)) for one in (result, x))
            whole[rows] = plus(whole[rows], given[rows], term).to(dtype)
        else:
            result = plus(result, x, term)
    return result.to(dtype)


def _only(weight: Any, *others: Any) -> bool:
    return type(weight) is AdaptedWeight and AdaptedWeight not in map(type, others)


# Each of these returns None for a case that it does not cover.


def _linear(linear: Any, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not _only(weight, input, bias):
        return None
    result = linear(input, weight.base, bias)
    return _plus_terms(result, input, weight.terms, lambda x, a, b: linear(linear(x, a), b))


def _matmul(multiply: Any, x: Any = None, weight: Any = None, *rest: Any, **options: Any) -> Tensor | None:
    if rest or options:
        return None
    if _only(weight, x):
        return _plus_terms(multiply(x, weight.base), x, weight.terms, lambda x, a, b: x @ b @ a)
    if _only(x, weight) and all(term.bias is None for term in x.terms):
        return _plus_terms(multiply(x.base, weight), weight, x.terms, lambda x, a, b: b @ (a @ x))
    return None


def _addmm(addmm: Any, bias: Any = None, x: Any = None, weight: Any = None, **options: Any) -> Tensor | None:
    if options or not _only(weight, x, bias):
        return None
    return _plus_terms(addmm(bias, x, weight.base), x, weight.terms, lambda x, a, b: x @ b @ a)


def _grouped(multiply: Any, x: Any, weight: Any, offs: Any = None, **options: Any) -> Tensor | None:
    if not _only(weight, x) or x.ndim != 2 or any(value is not None for value in options.values()):
        return None

    def product(x: Tensor, a: Tensor, b: Tensor) -> Any:
        if padding := -a.shape[-2] % _ALIGNED:
            a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
        return multiply(multiply(x, b, offs=offs), a, offs=offs)

    terms = [term._replace(a=term.a.to(x.dtype), b=term.b.to(x.dtype)) for term in weight.terms]
    return _plus_terms(multiply(x, weight.base, offs=offs), x, terms, product)


def _embedding(look_up: Any, ids: Any, weight: Any, *rest: Any, **options: Any) -> Tensor:
    def product(ids: Tensor, a: Tensor, b: Tensor) -> Any:
        return look_up(ids, b, *rest, **options) @ a

    terms = [term._replace(dropout=0.0) for term in weight.terms]  # tokens cannot be dropped out
    return _plus_terms(look_up(ids, weight.base, *rest, **options), ids, terms, product)


def _transpose(transpose: Any, weight: Any, *dims: Any, **named: Any) -> Tensor | None:
    count = weight.base.ndim
    swapped = {dim % count for dim in dims} if dims else {0, 1}
    if named or swapped != {count - 2, count - 1}:
        return None
    terms = [term._replace(a=term.b.mT, b=term.a.mT) for term in weight.terms]
    return AdaptedWeight(weight.base.transpose(-2, -1), terms, weight.key)


def _experts(pick: Any, weight: Any, index: Any) -> Tensor | None:
    is_index = type(index) is int or (type(index) is Tensor and index.dtype is not torch.bool)
    if not _only(weight) or weight.base.ndim < 3 or not is_index:
        return None
    terms = [term._replace(a=term.a[index], b=term.b[index]) for term in weight.terms]
    return AdaptedWeight(weight.base[index], terms, weight.key)


# By name, since one operation may be a function, a method and an operator, and older torch lacks some.
_OPERATIONS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    "embedding": _embedding,
    "__getitem__": _experts,
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["_grouped_mm", "grouped_mm_fallback"], _grouped),
    **dict.fromkeys(["t", "T", "mT", "transpose"], _transpose),
}

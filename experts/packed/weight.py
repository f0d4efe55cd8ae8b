"""A tensor that holds a weight's packed parts, and answers torch's operations from them.

It works below autograd. So a graph saves the packed weight, and the backward unpacks it again.
An operation that is not listed here runs on an unpacked copy, which lives no longer than it does.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from experts.allocator import HUGE_BYTES, off_heap, use_huge_pages
from experts.errors import UsageError
from experts.packed.layouts import Kernel, Layout, Parts, Reordered
from experts.packed.products import by_kernel, pieces, project, project_back, suits_kernel

aten = torch.ops.aten
_plainly = torch._C.DisableTorchFunctionSubclass

# Each returns None for a case that it does not cover.
_OPERATIONS: dict[Any, Callable[..., Any]] = {}
_SHORTCUTS: dict[Any, Callable[..., Any]] = {}  # taken before torch's dispatcher


class PackedWeight(torch.Tensor):
    """Frozen, with the shape and dtype of the unpacked weight. `nbytes` is what it really takes.

    If `transposed`, its last two dimensions are the stored columns and rows.
    """

    packing: Layout
    parts: Parts
    columns: int
    transposed: bool

    @staticmethod
    def __new__(
        cls: Any, packing: Layout, parts: Parts, columns: int, dtype: torch.dtype, transposed: bool = False
    ) -> "PackedWeight":
        *lead, rows, _ = parts[0].shape
        shape = (*lead, columns, rows) if transposed else (*lead, rows, columns)
        with torch.inference_mode(False):  # or it could not be a view of a parameter
            self: PackedWeight = torch.Tensor._make_wrapper_subclass(
                cls, shape, dtype=dtype, device=parts[0].device
            )
        self.packing, self.parts, self.columns, self.transposed = packing, parts, columns, transposed
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def unpack(self) -> torch.Tensor:
        parts, dtype = self.parts, self.dtype
        values = torch.empty(*parts[0].shape[:-1], self.columns, dtype=dtype, device=self.device)
        for rows, piece in pieces(tuple(part.flatten(0, -2) for part in parts), self.columns):
            values.flatten(0, -2)[rows] = self.packing.unpack(piece, dtype)
        return values.mT.contiguous() if self.transposed else values

    @cached_property
    def kernels(self) -> list[Kernel]:
        """One for each matrix of [R, C] or [E, R, C], or none. They take what `by_kernel` gives them."""
        if self.transposed or not self.is_cpu or self.dtype is not torch.bfloat16 or self.ndim > 3:
            return []
        each = zip(*self.parts, strict=True) if self.ndim == 3 else [self.parts]
        found = list(map(self.packing.kernel, each))
        return list(filter(None, found)) if all(found) else []

    def for_kernel(self) -> "PackedWeight":
        """The same values, laid out to be kept and run on this processor. Picking rows of it is slower."""
        if not self.is_cpu:
            return self
        layout, parts = self.packing, self.parts
        if self.dtype is torch.bfloat16:
            layout, parts = layout.for_kernel(parts)
        return PackedWeight(layout, tuple(map(off_heap, parts)), self.columns, self.dtype, self.transposed)

    def repeated(self, count: int) -> "PackedWeight":
        """Room for `count` weights like this one along its first dimension, which `fill_at` fills in turn."""
        room = (part.new_empty_strided((count, *part.shape[1:]), _dense(part)) for part in self.parts)
        stack = _with(self, (off_heap(part, copy=False) for part in room))
        for part in stack.parts:
            if part.is_cpu and part.nbytes >= HUGE_BYTES:  # decoding streams it, and would miss the TLB
                use_huge_pages(part.data_ptr(), part.nbytes)
        return stack

    def fill_at(self, at: int, other: torch.Tensor) -> bool:
        """False if `other` is not packed in the same way."""
        if not isinstance(other, PackedWeight) or _kind(other) != _kind(self):
            return False
        for part, source in zip(self.parts, other.parts, strict=True):
            part[at : at + 1] = source
        return True

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.packing.name}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        twin = memo[id(self)] = _each(self, torch.clone)
        vars(twin).update({**self.__getstate__(), "parts": twin.parts})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "kernels"}

    # With these two, `Module.to` swaps a parameter whole, and torch can trace it.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [f"part_{index}" for index in range(len(self.parts))]
        return names, (self.packing, self.columns, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], rest: Any, *_: Any) -> "PackedWeight":
        return PackedWeight(rest[0], tuple(parts.values()), *rest[1:])

    def __getattr__(self, name: str) -> torch.Tensor:
        if not name.startswith("part_"):
            raise AttributeError(f"a PackedWeight has no attribute {name}")
        return self.parts[int(name.removeprefix("part_"))]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _plainly():
            if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs or {})) is not None:
                return result
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _plainly():
            handler = _OPERATIONS.get(func) or _OPERATIONS.get(func.name())
            if handler and (result := handler(*args, **kwargs)) is not None:
                return result
            for formal, value in zip(func._schema.arguments, args, strict=False):
                if formal.alias_info and formal.alias_info.is_write:
                    tree_map_only(PackedWeight, _refuse_change, value)
            tree_map_only(PackedWeight, _refuse_change, kwargs.get("out"))
            # Under inference mode, operations arrive before torch has split them into simpler ones.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            with torch.inference_mode(False) if func.is_view else nullcontext():
                args, kwargs = tree_map_only(PackedWeight, unpacked, (args, kwargs))
                return func(*args, **kwargs)


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unpack() if isinstance(tensor, PackedWeight) else tensor


def stored(tensor: torch.Tensor) -> Parts:
    """The plain tensors that say what it holds, in a form that is the same on every machine."""
    return _by_rows(tensor).parts if isinstance(tensor, PackedWeight) else (tensor,)


def _refuse_change(weight: PackedWeight) -> None:
    raise UsageError(
        f"a weight of shape {list(weight.shape)} is packed as {weight.packing.name}, and cannot be trained "
        "or changed: train an adapter beside it, or use the unquantized model"
    )


def _handles(table: dict[Any, Callable[..., Any]], *functions: Any) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        table.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _with(weight: PackedWeight, parts: Iterable[torch.Tensor]) -> PackedWeight:
    return PackedWeight(weight.packing, tuple(parts), weight.columns, weight.dtype, weight.transposed)


def _each(weight: PackedWeight, change: Callable[[torch.Tensor], torch.Tensor]) -> PackedWeight:
    return _with(weight, map(change, weight.parts))


def _by_rows(weight: PackedWeight) -> PackedWeight:
    layout, parts = weight.packing.by_rows(weight.parts)
    return PackedWeight(layout, parts, weight.columns, weight.dtype, weight.transposed)


def _kind(weight: PackedWeight) -> object:
    return weight.packing, weight.columns, weight.transposed, *(part.dtype for part in weight.parts)


def _dense(part: torch.Tensor) -> tuple[int, ...]:
    """Its strides, with the first dimension outermost."""
    return part[0].numel(), *torch.empty_like(part[0], device="meta").stride()


def _stored_dim(weight: PackedWeight, dim: int) -> int:
    """Counted from the end: -1 is the stored columns, and -2 the rows."""
    dim = dim % weight.ndim - weight.ndim
    return -3 - dim if weight.transposed and dim >= -2 else dim


# Shortcuts


@_handles(_SHORTCUTS, torch.nn.functional.linear)
def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if (
        not isinstance(weight, PackedWeight)
        or type(input) is not torch.Tensor
        or (input.requires_grad and torch.is_grad_enabled())
        or weight.ndim != 2
        or input.shape[-1:] != weight.shape[1:]
        or input.dtype is not weight.dtype
        or torch.is_autocast_enabled(input.device.type)
    ):
        return None
    rows = input.reshape(-1, input.shape[-1])
    if suits_kernel(rows, weight.packing) and weight.kernels:
        result = by_kernel(rows, weight.kernels[0])
    else:
        result = _multiply(rows, weight, weight.parts, not weight.transposed)
    result = result.view(*input.shape[:-1], weight.shape[0])
    return result if bias is None else result + bias


@_handles(_SHORTCUTS, torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: PackedWeight, requires_grad: bool = True) -> None:
    if requires_grad:
        _refuse_change(weight)


@_handles(_SHORTCUTS, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(weight: torch.Tensor, other: torch.Tensor) -> None:
    if isinstance(weight, PackedWeight):
        if not isinstance(other, PackedWeight):
            _refuse_change(weight)
        vars(weight).pop("kernels", None)
        vars(weight).update(vars(other))


# Products


def _multiply(x: torch.Tensor, weight: PackedWeight, parts: Parts, by_transpose: bool) -> torch.Tensor:
    if by_transpose:
        return project(x, weight.packing, parts)
    return project_back(x, weight.packing, parts, weight.columns)


def _fits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """If not, the plain operation says why."""
    return not isinstance(x, PackedWeight) and x.dtype is weight.dtype and x.shape[-1] == weight.shape[-2]


def _times_expert(x: torch.Tensor, weight: PackedWeight, index: int) -> torch.Tensor:
    return _multiply(x, weight, tuple(part[index] for part in weight.parts), weight.transposed)


@_handles(_OPERATIONS, aten.mm.default)
def _mm(x: Any, weight: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return _mm(weight.T, _transpose(x)).T.contiguous() if _fits(weight.T, _transpose(x)) else None
    return _multiply(x, weight, weight.parts, weight.transposed) if _fits(x, weight) else None


@_handles(_OPERATIONS, aten.addmm.default)
def _addmm(bias: Any, x: Any, weight: Any, beta: float = 1, alpha: float = 1) -> Any:
    if isinstance(bias, PackedWeight) or (beta, alpha) != (1, 1) or (result := _mm(x, weight)) is None:
        return None
    return result.add_(bias)


@_handles(_OPERATIONS, aten.bmm.default)
def _bmm(x: Any, weight: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        result = _bmm(weight.mT, _transpose(x))
        return None if result is None else result.mT.contiguous()
    if not _fits(x, weight) or not 0 < len(x) == len(weight):
        return None
    return torch.stack([_times_expert(rows, weight, index) for index, rows in enumerate(x)])


# By name, since older torch lacks the first. transformers takes the second on such torch, and on older GPUs.
@_handles(_OPERATIONS, "aten::_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(x: Any, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if x.ndim != 2 or weight.ndim != 3 or bias is not None or out_dtype or not _fits(x, weight):
        return None
    result, start = x.new_zeros(len(x), weight.shape[2]), 0
    for index, end in enumerate(offs.tolist()):
        if end > start:
            result[start:end] = _times_expert(x[start:end], weight, index)
        start = end
    return result


@_handles(_OPERATIONS, "transformers::grouped_mm_fallback_backward")
def _grouped_mm_backward(x: Any, weight: Any, offs: Any, grad: Any) -> Any:
    result = _grouped_mm(grad, _transpose(weight), offs) if isinstance(weight, PackedWeight) else None
    return None if result is None else (result, x.new_zeros(()).expand(weight.shape))


@_handles(_OPERATIONS, aten.embedding.default)
def _embedding(weight: PackedWeight, ids: torch.Tensor, *_: Any) -> Any:
    if weight.transposed:
        return None
    rows = _each(_by_rows(weight), lambda part: part.index_select(0, ids.flatten()))
    return rows.unpack().view(*ids.shape, weight.columns)


# Operations that give a packed weight


@_handles(_OPERATIONS, aten.detach.default, aten.alias.default)
def _alias(weight: PackedWeight) -> PackedWeight:
    return _with(weight, weight.parts)


@_handles(_OPERATIONS, aten.clone.default)
def _clone(weight: PackedWeight, memory_format: Any = None) -> PackedWeight:
    return _each(weight, torch.clone)


@_handles(_OPERATIONS, aten._to_copy.default)
def _to(weight: PackedWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """A cast changes only what the weight unpacks to, so the parts, which never change, are shared."""
    if dtype and not dtype.is_floating_point:
        return None
    parts = tuple(part.to(device) for part in weight.parts) if device else weight.parts
    return PackedWeight(weight.packing, parts, weight.columns, dtype or weight.dtype, weight.transposed)


@_handles(_OPERATIONS, aten.t.default, aten.transpose.int)
def _transpose(weight: PackedWeight, first: int = -2, second: int = -1) -> Any:
    order = list(range(weight.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(weight, order)


@_handles(_OPERATIONS, aten.permute.default)
def _permute(weight: PackedWeight, order: Sequence[int]) -> Any:
    dims = [_stored_dim(weight, dim) for dim in order]
    if sorted(dims) == list(range(-weight.ndim, 0)) and -1 in dims[-2:]:
        moved = [dim for dim in dims if dim != -1]
        weight = weight if moved[-1] == -2 else _by_rows(weight)
        parts = weight.parts if moved == sorted(moved) else [one.permute(*moved, -1) for one in weight.parts]
        return PackedWeight(weight.packing, tuple(parts), weight.columns, weight.dtype, dims[-1] != -1)
    return None


@_handles(_OPERATIONS, aten.select.int)
def _select(weight: PackedWeight, dim: int, index: int) -> Any:
    if (dim := _stored_dim(weight, dim)) >= -2:
        return None
    return _each(weight, lambda part: part.select(dim, index))


@_handles(_OPERATIONS, aten.slice.Tensor)
def _slice(weight: PackedWeight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    kept = range(weight.shape[dim])[start:end:step]
    if len(kept) == weight.shape[dim]:
        return _alias(weight)
    weight = weight if (dim := _stored_dim(weight, dim)) < -2 else _by_rows(weight)
    if dim < -1:
        return _each(weight, lambda part: aten.slice(part, dim, start, end, step))
    group, columns = weight.packing.group, weight.columns
    if step != 1 or not kept or not group or kept.start % group or kept.stop % group or columns % group:
        return _pick_columns(weight, kept)
    parts = [
        part if width == 1 else part[..., kept.start * width // columns : kept.stop * width // columns]
        for part in weight.parts
        for width in part.shape[-1:]
    ]
    return PackedWeight(weight.packing, tuple(parts), len(kept), weight.dtype, weight.transposed)


def _pick_columns(weight: PackedWeight, columns: Iterable[int]) -> PackedWeight:
    layout = Reordered(0, weight.packing, tuple(column % weight.columns for column in columns))
    return PackedWeight(layout, weight.parts, len(layout.columns), weight.dtype, weight.transposed)


@_handles(_OPERATIONS, aten.split.Tensor, aten.split_with_sizes.default)
def _split(weight: PackedWeight, sizes: Any, dim: int = 0) -> Any:
    total = weight.shape[dim]
    weight = weight if _stored_dim(weight, dim) < -2 else _by_rows(weight)
    sizes = [sizes] * math.ceil(total / sizes) if isinstance(sizes, int) else sizes
    return [_slice(weight, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


@_handles(_OPERATIONS, aten.unbind.int)
def _unbind(weight: PackedWeight, dim: int = 0) -> Any:
    if _stored_dim(weight, dim) >= -2:
        return None
    return [_select(weight, dim, index) for index in range(weight.shape[dim])]


@_handles(_OPERATIONS, aten.index.Tensor)
def _index(weight: Any, indices: Sequence[Any]) -> Any:
    *skipped, index = indices
    if any(one is not None for one in skipped) or index.ndim != 1 or index.dtype in (torch.bool, torch.uint8):
        return None
    return _index_select(weight, len(skipped), index.where(index >= 0, index + weight.shape[len(skipped)]))


@_handles(_OPERATIONS, aten.index_select.default)
def _index_select(weight: PackedWeight, dim: int, index: torch.Tensor) -> Any:
    weight = weight if (dim := _stored_dim(weight, dim)) < -2 else _by_rows(weight)
    if dim == -1:
        return _pick_columns(weight, index.tolist())
    return _each(weight, lambda part: part.index_select(dim, index.to(part.device)))


@_handles(_OPERATIONS, aten.expand.default)
def _expand(weight: PackedWeight, shape: Sequence[int], implicit: bool = False) -> Any:
    return _alias(weight) if tuple(shape) == weight.shape else None


@_handles(_OPERATIONS, aten.view.default, aten._unsafe_view.default)
def _reshape(weight: PackedWeight, shape: Sequence[int]) -> Any:
    shape = torch.empty(weight.shape, device="meta").view(shape).shape
    if shape[-2:] == weight.shape[-2:]:
        return _each(weight, lambda part: part.reshape(*shape[:-2], *part.shape[-2:]))
    if weight.transposed or len(shape) < 2 or shape[-1] != weight.columns:
        return None
    return _each(_by_rows(weight), lambda part: part.reshape(*shape[:-1], part.shape[-1]))


@_handles(_OPERATIONS, aten.unsqueeze.default)
def _unsqueeze(weight: PackedWeight, dim: int) -> Any:
    return _reshape(weight, torch.empty(weight.shape, device="meta").unsqueeze(dim).shape)


@_handles(_OPERATIONS, aten.squeeze.dim)
def _squeeze(weight: PackedWeight, dim: int) -> Any:
    return _reshape(weight, torch.empty(weight.shape, device="meta").squeeze(dim).shape)


@_handles(_OPERATIONS, aten.cat.default)
def _cat(weights: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(one, PackedWeight) for one in weights):
        return None
    if len(weights) == 1:
        return _clone(weights[0])
    if (dim := _stored_dim(weights[0], dim)) == -1:
        return None
    weights = [_by_rows(one) for one in weights]
    if len(set(map(_kind, weights))) > 1:
        return None
    return _with(weights[0], (torch.cat(same, dim) for same in zip(*(w.parts for w in weights), strict=True)))


@_handles(_OPERATIONS, aten.stack.default)
def _stack(weights: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(one, PackedWeight) for one in weights):
        return None
    return _cat([_unsqueeze(one, dim) for one in weights], dim)

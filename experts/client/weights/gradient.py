"""A handle's `.grad`. Its norm comes with the sum, and scaling or clamping it is noted for the step."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from experts.client import transfer
from experts.client.pool.ledger import Ledger
from experts.client.training.state import fetch
from experts.client.weights.handle import Handle
from experts.client.weights.jobs import summed
from experts.client.weights.remote import RemoteWeights
from experts.errors import UsageError

_factors = transfer.Numbers()


class GradientHandle(Handle):
    life: int  # of the gradient that it was made for

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.write(lambda whole: None, "assigning to its data")

    def detach(self) -> Any:
        return self

    def slots(self) -> Iterator[tuple[RemoteWeights, Ledger, int]]:
        for weights, spec in self.places:
            assert spec.slot is not None
            yield weights, weights.ledger, spec.slot

    def read(self) -> Tensor:
        self._check_current()
        parts = []
        for weights, ledger, slot in self.slots():
            trainer, spec = summed(weights), self.places[0].spec
            ledger.check(slot)
            is_zero = ledger.uid not in trainer.hold.summed and ledger.norms and not ledger.norms[slot]
            if not is_zero and ledger.uid not in trainer.hold.readable:
                raise UsageError(
                    f"under DDP, the gradient of {self.label} has only its 2-norm after step(): read it first"
                )
            total = None
            if not is_zero and ledger.uid in trainer.ready:
                total = fetch(weights.pool, weights.timeouts, gradient=(trainer.commit, slot))["gradient"]
            if total is None:
                total = torch.full(
                    spec.shape, math.nan if ledger.not_finite else 0, dtype=spec.dtype, device="cpu"
                )
            total = total.view(spec.shape) * (ledger.factors.get(slot, 1.0) / trainer.hold.ranks)
            parts.append(total.clamp(*ledger.bounds[slot]) if slot in ledger.bounds else total)
        return torch.stack(parts) if self.stacked else parts[0]

    def write(self, change: Callable[[Tensor], object], operation: str) -> None:
        raise UsageError(
            f"the gradient of {self.label} is on servers, and {operation} cannot change it. It can be "
            "zeroed, clamped, and multiplied or divided by a number, each in place and as a whole"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        first = args[0] if args else None
        if name in _NOTED and isinstance(first, cls) and not first.views:
            first._check_current()
            if (done := _NOTED[name](*args, **kwargs)) is not NotImplemented:
                return done
        if name in _FOR_EACH:
            return _FOR_EACH[name](*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _check_current(self) -> None:
        life = 0
        for weights, spec in self.places:
            life += weights.ledger.lives[spec.slot or 0]
        if self.whole.life != life:
            raise UsageError(
                f"this gradient of {self.label} has been set to None since: clone() one to keep it"
            )


def _norm(
    grad: GradientHandle, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord != 2 or dim is not None or keepdim:
        return NotImplemented
    norms = []
    for weights, ledger, slot in grad.slots():
        if slot in ledger.bounds:
            return NotImplemented
        if ledger.norms is None:
            summed(weights, norms=True)
        ledger.check(slot)
        assert ledger.norms is not None
        norms.append(
            ledger.norms[slot] * ledger.factors.get(slot, 1.0) / (ledger.hold.ranks if ledger.hold else 1)
        )
    return torch.scalar_tensor(math.hypot(*norms), dtype=dtype or grad.dtype.to_real(), device=grad.device)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) or _is_scalar(value) else None


def _is_scalar(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, Handle)
    return is_plain and value.numel() == 1 and not value.is_complex()


def _scale_later(grad: GradientHandle, factor: Callable[[], float]) -> Any:
    """Clipping scales each gradient by a number on the GPU, and to read it each time would wait each time."""
    for _, ledger, slot in grad.slots():
        ledger.scale_later(slot, factor)
    return grad


def _inverse(divisor: float) -> float:
    return 1 / divisor if divisor else math.inf


def _multiply(grad: GradientHandle, by: Any) -> Any:
    if _is_scalar(by) and not by.is_cpu:
        return _scale_later(grad, _factors.later(by))
    if (factor := _number(by)) is None:
        return NotImplemented
    for _, ledger, slot in grad.slots():
        ledger.scale(slot, factor)
    return grad


def _divide(grad: GradientHandle, by: Any, rounding_mode: str | None = None) -> Any:
    if _is_scalar(by) and not by.is_cpu and not rounding_mode:
        read = _factors.later(by)
        return _scale_later(grad, lambda: _inverse(read()))
    if (divisor := _number(by)) is None or rounding_mode:
        return NotImplemented
    return _multiply(grad, _inverse(divisor))


def _clamp(grad: GradientHandle, min: Any = None, max: Any = None) -> Any:
    low, high = _number(-math.inf if min is None else min), _number(math.inf if max is None else max)
    if low is None or high is None:
        return NotImplemented
    for _, ledger, slot in grad.slots():
        ledger.clamp(slot, low, high)
    return grad


def _zero(grad: GradientHandle, value: Any = 0) -> Any:
    if _number(value) != 0:
        return NotImplemented
    for _, ledger, slot in grad.slots():
        ledger.forget(slot, to_zeros=True)
    return grad


def _each(method: str) -> Callable[..., None]:
    def run(tensors: list[Tensor], *others: Any) -> None:
        for at, tensor in enumerate(tensors):
            getattr(tensor, method)(*(one[at] if isinstance(one, list | tuple) else one for one in others))

    return run


def _unscale(tensors: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's one operation."""
    if inverse_scale.is_cpu:  # a scaler on a GPU has only begun to copy both numbers here
        transfer.await_copies()
    if local := [one for one in tensors if not isinstance(one, GradientHandle)]:
        torch._amp_foreach_non_finite_check_and_unscale_(local, found_inf, inverse_scale)
    factor = float(inverse_scale)
    for grad in tensors:
        for weights, ledger, slot in grad.slots() if isinstance(grad, GradientHandle) else ():
            summed(weights)
            if ledger.not_finite or not math.isfinite(ledger.factors.get(slot, 1.0)):
                found_inf.fill_(1)
            ledger.scale(slot, factor)


_NOTED: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": _norm,
    "mul_": _multiply,
    "div_": _divide,
    "neg_": lambda grad: _multiply(grad, -1),
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda grad, max: _clamp(grad, None, max),
    "zero_": _zero,
    "fill_": _zero,
}
_FOR_EACH: dict[str, Callable[..., Any]] = {
    **{
        f"_foreach_{name}": _each(name)
        for name in ("mul_", "div_", "neg_", "clamp_min_", "clamp_max_", "zero_")
    },
    "_foreach_norm": lambda tensors, ord=2, dtype=None: [
        torch.linalg.vector_norm(one, ord, dtype=dtype) for one in tensors
    ],
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}

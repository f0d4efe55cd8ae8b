"""Joins a remote call to the caller's autograd graph."""

from __future__ import annotations  # or those of inner functions would be built on every call

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol

import torch

from experts.client.call import Grads, Request, Result, Tensors
from experts.client.stopwatch import timed
from experts.errors import ExpertsError
from experts.wire.frames import DTYPE_NAMES
from experts.wire.messages import Mode, flatten, unflatten

_CPU = torch.device("cpu")
_AS_IT_IS = nullcontext()


class Differentiable(Protocol):
    def forward(self, tensors: Tensors) -> Result: ...

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads: ...


def describe_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], training: bool, trained: bool
) -> tuple[Request, Tensors]:
    """Captures the arguments, and the switches that are set in this thread right now."""
    tree, tensors = flatten((args, kwargs))
    grad = torch.is_grad_enabled()
    wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad] if grad else []
    mode = Mode(
        training, grad, _autocast("cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type)
    )
    return Request(tree, mode, wanted, trains=grad and trained), tensors


def run_call(call: Differentiable, request: Request, tensors: Tensors) -> Any:
    """The expert's nested outputs, on the device of the first input."""
    if not request.wanted:
        result = call.forward(tensors)
        return unflatten(result.tree, bring_home(result, tensors))
    trees: list[Any] = []
    outputs = applier(RemoteFunction)(call, request.wanted, trees.append, *tensors)
    return unflatten(trees[0], outputs)


class RemoteFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Differentiable,
        wanted: list[int],
        keep_tree: Callable[[Any], None],
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        result = call.forward(tensors)
        keep_tree(result.tree)
        outputs = bring_home(result, tensors)
        ctx.call, ctx.wanted = call, wanted
        ctx.devices = [tensor.device for tensor in tensors]
        ctx.save_for_backward(*tensors)
        mark_constant(ctx, result, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Inputs are unpacked only for a replay: under checkpointing, that reruns the whole region.
        unpacked: list[Tensors] = []

        def inputs() -> Tensors:
            if not unpacked:  # and it allows that only once
                unpacked.append(ctx.saved_tensors)
            return unpacked[0]

        return None, None, None, *input_gradients(ctx.call, ctx.wanted, ctx.devices, grads, inputs, False)


def mark_constant(ctx: Any, result: Result, outputs: Tensors) -> None:
    """Leaves outputs that are constant or unused without a gradient."""
    ctx.set_materialize_grads(False)
    if len(result.differentiable) < len(outputs):
        differentiable = set(result.differentiable)
        ctx.mark_non_differentiable(*(out for i, out in enumerate(outputs) if i not in differentiable))


def input_gradients(
    call: Differentiable,
    wanted: Sequence[int],
    devices: Sequence[torch.device],
    grads: Grads,
    inputs: Callable[[], Tensors],
    train: bool,
) -> Grads:
    """Runs the backward, and returns a gradient or None for each input, on its device."""
    found: list[torch.Tensor | None] = [None] * len(devices)
    recording = torch.is_grad_enabled()  # create_graph=True
    dense = [grad if grad is None or not grad.is_sparse else grad.to_dense() for grad in grads]
    if any(grad is not None for grad in dense):
        with torch.no_grad() if recording else _AS_IT_IS:
            for index, grad in zip(wanted, call.backward(dense, inputs, train), strict=True):
                found[index] = grad if grad is None or devices[index] == _CPU else _move(grad, devices[index])
    if recording and wanted:
        return list(applier(_FirstOrderOnly)(found, *inputs(), *grads))
    return found


class _FirstOrderOnly(torch.autograd.Function):
    """Without this a gradient would pass for a constant, and a penalty on it would silently do nothing."""

    @staticmethod
    def forward(ctx: Any, grads: Grads, *sources: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise DoubleBackwardError(
            "double backward through a remote expert is not supported: its gradients cannot be differentiated"
        )


class DoubleBackwardError(ExpertsError, RuntimeError):
    """Also a RuntimeError, which is what torch's own layers raise."""


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of it. Not a decorator, which would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    return function.apply  # which has no annotations


def bring_home(result: Result, inputs: Tensors) -> Sequence[torch.Tensor]:
    if not inputs or inputs[0].is_cpu:
        return result.tensors
    return [_move(tensor, inputs[0].device) for tensor in result.tensors]


def _move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    with timed("copy"):
        return tensor.to(device)


def _autocast(device_type: str) -> str | None:
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        return DTYPE_NAMES[dtype] if dtype in (torch.float16, torch.bfloat16) else None
    return None

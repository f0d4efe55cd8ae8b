"""Joins a remote call to the caller's autograd graph.

A call on frozen experts is one node. On trained ones, `y.backward()` must train the remote weights and
`autograd.grad(y, x)` must not, and one node cannot tell which of them is running it. So there are three.
`_OutputsNode` only notes the gradients. `_WeightsNode` leads to the weights' handles, and so runs only
if they are to be trained. `_InputsNode` runs after it, being older, and asks only if `_WeightsNode` has not.

All of these see only the host's tensors, and `_CopyNode` is on either side of them. So a backward waits for
the network on the thread that called it, and not on the one thread that autograd has for a GPU.
"""

from __future__ import annotations  # or those of inner functions would be built on every call

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from experts.client import transfer
from experts.client.call.call import Call
from experts.client.call.share import Grads, Tensors
from experts.client.observe.stopwatch import timed_copy
from experts.errors import ExpertsError, InputsChanged
from experts.wire.messages import unflatten

_AS_IT_IS = nullcontext()


def apply(call: Call, tensors: Tensors) -> Any:
    """Runs the call, and returns its nested outputs on the device of the first input."""
    for tensor in tensors:
        if not tensor.is_cpu:
            break
    else:
        return unflatten(*_on_host(call, tensors, None))
    device, inputs = tensors[0].device, _moved(tensors, [transfer.CPU] * len(tensors))
    with transfer.replies_for(device):
        tree, outputs = _on_host(call, inputs, device)
    return unflatten(tree, _moved(outputs, [device] * len(outputs)))


def _on_host(call: Call, tensors: Tensors, device: torch.device | None) -> tuple[Any, Tensors]:
    if not call.request.differentiated:
        result = call.forward(tensors)
        return result.tree, result.tensors
    state = _NodeState(call, len(tensors), device)
    if call.request.trains:
        to_inputs = _applier(_InputsNode)(state, *tensors)
        # The last stands for weights that have no handle.
        to_weights = _applier(_WeightsNode)(
            state, *call.weights, torch.empty(0, device="cpu", requires_grad=True)
        )
        outputs = _applier(_OutputsNode)(state, to_weights, to_inputs, tensors)
    else:
        outputs = _applier(_FrozenNode)(state, *tensors)
    return state.tree, outputs


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of it. Not a decorator, which would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class DoubleBackwardError(ExpertsError, RuntimeError):
    """Also a RuntimeError, which is what torch's own layers raise."""


class _NodeState:
    """What the nodes of one call share."""

    tree: Any
    pending: tuple[Grads, Tensors] = ((), ())  # the outputs' gradients, and the inputs
    found: Grads | None = None  # the inputs' gradients
    returned: Grads = ()  # and the carried weights'

    def __init__(self, call: Call, inputs: int, device: torch.device | None) -> None:
        self._call, self._inputs, self._device = call, inputs, device

    def forward(self, ctx: Any, tensors: Tensors) -> tuple[torch.Tensor, ...]:
        result = self._call.forward(tensors)
        self.tree, ctx.state = result.tree, self
        outputs = result.tensors
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)  # an output that is constant or unused has no gradient
        if len(result.differentiable) < len(outputs):
            differentiable = set(result.differentiable)
            ctx.mark_non_differentiable(*(out for i, out in enumerate(outputs) if i not in differentiable))
        return tuple(outputs)

    def backward(
        self, grads: Grads, inputs: Callable[[], Tensors], train: bool, skipped: Container[int] = ()
    ) -> Grads:
        """A gradient or None for each input."""
        wanted = self._call.request.wanted
        found: list[torch.Tensor | None] = [None] * self._inputs
        recording = torch.is_grad_enabled()  # create_graph=True
        dense = [grad if grad is None or not grad.is_sparse else grad.to_dense() for grad in grads]
        if any(grad is not None for grad in dense):
            pinning = transfer.replies_for(self._device) if self._device else _AS_IT_IS
            with torch.no_grad() if recording else _AS_IT_IS, pinning:
                came = self._call.backward(dense, inputs, train, skipped)
                self.returned = came[len(wanted) :]
                for at, grad in zip(wanted, came[: len(wanted)], strict=True):
                    found[at] = grad
        if recording and self.returned:
            self.returned = _applier(_FirstOrderOnly)(self.returned, *self._call.weights)
        if recording and wanted:
            return list(_applier(_FirstOrderOnly)(found, *inputs(), *grads))
        return found

    def weight_grads(self) -> Grads:
        returned, self.returned = self.returned, ()
        weights = self._call.weights
        moved = _moved(returned, [weight.device for weight in weights[: len(returned)]]) if returned else []
        return [*moved, *[None] * (len(weights) - len(moved))]

    def backward_pending(self, train: bool, skipped: Container[int] = ()) -> Grads:
        (grads, inputs), self.pending = self.pending, ((), ())
        return self.backward(grads, lambda: inputs, train, skipped)


class _FrozenNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _NodeState, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return state.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # Inputs are unpacked only for a replay: under checkpointing, that reruns the whole region.
        unpacked: list[Tensors] = []

        def inputs() -> Tensors:
            if not unpacked:  # and it allows that only once
                unpacked.append(_saved_inputs(ctx))
            return unpacked[0]

        return None, *ctx.state.backward(grads, inputs, False)


class _InputsNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _NodeState, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.state = state
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found, ctx.state.found = ctx.state.found, None
        return None, *(ctx.state.backward_pending(train=False) if found is None else found)


class _WeightsNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _NodeState, *weights: torch.Tensor) -> torch.Tensor:
        ctx.state = state
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.state.found = ctx.state.backward_pending(train=True, skipped=_left_out(ctx))
        return None, *ctx.state.weight_grads(), None


class _OutputsNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: _NodeState, to_weights: torch.Tensor, to_inputs: torch.Tensor, tensors: Tensors
    ) -> tuple[torch.Tensor, ...]:
        return state.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.state.pending, ctx.state.found = (grads, ctx.saved_tensors), None
        # On the CPU, so that both go to one queue, where the younger node is first.
        return None, torch.empty(0, device="cpu"), torch.empty(0, device="cpu"), None


class _CopyNode(torch.autograd.Function):
    """Autograd gives a GPU's gradients to its backward on the stream that its forward had."""

    @staticmethod
    def forward(
        ctx: Any, devices: Sequence[torch.device], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.sources = [tensor.device for tensor in tensors]
        ctx.set_materialize_grads(False)
        with timed_copy(tensors):
            copies = [copy.detach() for copy in transfer.move(tensors, devices)]
        pairs = zip(copies, tensors, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, tensor in pairs if not tensor.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_moved(grads, ctx.sources)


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


def _left_out(ctx: Any) -> set[int]:
    """The ids of the handles that a `backward(inputs=...)` does not name."""
    will_run = torch._C._will_engine_execute_node
    *nodes, unnamed = [node for node, _ in ctx.next_functions if node]
    if will_run(unnamed):
        return set()
    in_pool = [node for node in nodes if getattr(getattr(node, "variable", None), "in_pool", False)]
    return {id(node.variable) for node in in_pool if not will_run(node)}


def _saved_inputs(ctx: Any) -> Tensors:
    try:
        saved: Tensors = ctx.saved_tensors
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # from a checkpointed region, which this reruns
            raise
        raise InputsChanged(f"a remote backward cannot be replayed: {error}") from error
    return saved


def _moved(tensors: Grads, devices: Sequence[torch.device]) -> list[Any]:
    moved = list(tensors)
    # One on the meta device is left for the frame to refuse.
    if away := [
        at for at, one in enumerate(moved) if not (one is None or one.device == devices[at] or one.is_meta)
    ]:
        copies = _applier(_CopyNode)([devices[at] for at in away], *(moved[at] for at in away))
        for at, copy in zip(away, copies, strict=True):
            moved[at] = copy
    return moved


def _applier(node: type[torch.autograd.Function]) -> Callable[..., Any]:
    return node.apply  # which has no annotations

"""Joins a call on a trained expert to the autograd graph.

`y.backward()` must train the remote weights and `autograd.grad(y, x)` must not, and one node cannot tell
which of them is running it. So there are three. `_Outputs` only notes the gradients. `_Weights` leads to a
stand-in for the weights, and so runs only if they are to be trained. `_Inputs` runs after it, being older,
and asks the replica only if `_Weights` has not.
"""

from typing import Any

import torch

from experts.client.call import Grads, Request, Tensors
from experts.client.function import (
    Differentiable,
    applier,
    bring_home,
    input_gradients,
    mark_constant,
    run_call,
)
from experts.wire.messages import unflatten


class _Relay:
    """What the nodes of one call hand to each other."""

    def __init__(self, call: Differentiable, request: Request, tensors: Tensors) -> None:
        self.call, self.wanted = call, request.wanted
        self.devices = [tensor.device for tensor in tensors]
        self.tree: Any = None
        self.grads: Grads = ()
        self.inputs: Tensors = ()
        self.found: Grads | None = None

    def ask(self, train: bool) -> Grads:
        grads, inputs, self.grads, self.inputs = self.grads, self.inputs, (), ()
        return input_gradients(self.call, self.wanted, self.devices, grads, lambda: inputs, train)


def run_any_call(call: Differentiable, request: Request, tensors: Tensors) -> Any:
    if not request.trains:
        return run_call(call, request, tensors)
    relay = _Relay(call, request, tensors)
    to_inputs = applier(_Inputs)(relay, *tensors)
    to_weights = applier(_Weights)(relay, torch.empty(0, device="cpu", requires_grad=True))
    outputs = applier(_Outputs)(relay, to_weights, to_inputs, tensors)
    return unflatten(relay.tree, outputs)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relay: _Relay, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.relay = relay
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found, ctx.relay.found = ctx.relay.found, None
        return None, *(ctx.relay.ask(train=False) if found is None else found)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relay: _Relay, anchor: torch.Tensor) -> torch.Tensor:
        ctx.relay = relay
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, None]:
        ctx.relay.found = ctx.relay.ask(train=True)
        return None, None


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, relay: _Relay, to_weights: torch.Tensor, to_inputs: torch.Tensor, tensors: Tensors
    ) -> tuple[torch.Tensor, ...]:
        result = relay.call.forward(tensors)
        relay.tree, ctx.relay = result.tree, relay
        outputs = bring_home(result, tensors)
        ctx.save_for_backward(*tensors)
        mark_constant(ctx, result, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.relay.grads, ctx.relay.inputs, ctx.relay.found = grads, ctx.saved_tensors, None
        # On the CPU, so that both go to one queue, where the younger node is first.
        return None, torch.empty(0, device="cpu"), torch.empty(0, device="cpu"), None

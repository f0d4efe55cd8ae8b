"""Runs a replica on its module's `example_inputs`, to learn its schema and speed before any call."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from experts.errors import UsageError, one_line
from experts.server.execution import Inputs, Outputs, backward, forward
from experts.server.programs import Program
from experts.server.replica import Replica
from experts.wire.frames import to_bytes
from experts.wire.messages import Mode, flatten
from experts.wire.schema import write_schema

logger = logging.getLogger(__name__)

_MIN_TOKENS = 64  # in the largest trial of a block: fewer say little about a token's cost
_MAX_TRIAL_BYTES = 64 << 20  # of held graph: the next trial is four times as large, and must fit anywhere


def example(replica: Replica, rows: int, training: bool = False) -> Inputs:
    assert replica.example_inputs
    made = replica.example_inputs(rows)
    tree, tensors = flatten((tuple(made) if isinstance(made, tuple | list) else (made,), {}))
    wanted = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point()]
    state = to_bytes(torch.get_rng_state())
    return Inputs(tree, [tensor.detach() for tensor in tensors], Mode(training, True, None), wanted, state)


def example_maker(module: torch.nn.Module) -> Callable[[int], Any]:
    """A feed-forward module that starts with a Linear tells its input's width by itself."""
    own: Callable[[int], Any] | None = getattr(module, "example_inputs", None)
    if own:
        return own
    first = next(part for part in module.modules() if isinstance(part, torch.nn.Linear))
    return lambda rows: torch.randn(rows, first.in_features, dtype=first.weight.dtype)


def guess_example_inputs(replica: Replica) -> None:
    if not replica.example_inputs:
        try:
            replica.example_inputs = example_maker(replica.module)
            forward(Program.of(replica), example(replica, 2))
        except Exception:
            replica.example_inputs = None


def warm_up() -> None:
    """The first backward imports half a second of torch, which no call or timing should pay for."""
    leaf = torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        torch.autograd.grad(leaf * 2, leaf, torch.ones(1))


def measure(replica: Replica) -> None:
    """Does nothing for a module without `example_inputs`. Raises UsageError if they do not run."""
    if not replica.example_inputs:
        return
    try:
        _learn_schemas(replica)
    except Exception as error:
        raise UsageError(
            f"{replica.uid} fails on its example_inputs: {type(error).__name__}: {one_line(error)}"
        ) from error
    with suppress(Exception):  # only to see whether it draws; it may be meant for inference alone
        forward(Program.of(replica), example(replica, 2, training=True))
    max_rows, max_bytes = math.inf, _MAX_TRIAL_BYTES
    if replica.forward_cached:  # a model's blocks are sized to fill their device
        max_bytes = min(max_bytes, sum(weight.nbytes for weight in replica.module.parameters()) // 16)

    def trial(rows: int) -> tuple[float, float | None] | None:
        nonlocal max_rows
        if rows > max_rows:
            return None
        try:
            outputs = forward(Program.of(replica), example(replica, rows))
        except Exception as error:  # a module may have a largest batch, and a device has a size
            logger.debug("%s stops at %d rows: %s", replica.uid, rows, error)
            return None
        nbytes = outputs.graph.nbytes if outputs.graph else sum(t.nbytes for t in outputs.tensors)
        if nbytes > (max_bytes if rows >= _MIN_TOKENS else _MAX_TRIAL_BYTES):
            max_rows = rows
        return outputs.compute_s, _time_backward(replica, outputs)

    replica.speed.calibrate(trial)


def _learn_schemas(replica: Replica) -> None:
    """A tensor is per-row if its first dimension follows the rows at two sizes."""
    one, two = example(replica, 1), example(replica, 2)
    from_one, from_two = forward(Program.of(replica), one), forward(Program.of(replica), two)

    def schema(small: Inputs | Outputs, large: Inputs | Outputs) -> list[object]:
        if len(small.tensors) != len(large.tensors):
            return write_schema(large.tree, large.tensors, [False] * len(large.tensors))
        pairs = zip(small.tensors, large.tensors, strict=True)
        return write_schema(
            large.tree, large.tensors, [a.shape[:1] + b.shape[:1] == (1, 2) for a, b in pairs]
        )

    replica.schemas = (schema(one, two), schema(from_one, from_two))
    replica.schemas_from_examples = True


def _time_backward(replica: Replica, outputs: Outputs) -> float | None:
    if not outputs.graph:
        return None
    grads = [torch.ones_like(outputs.tensors[index]) for index in outputs.differentiable]
    started = replica.clock.start()
    try:
        backward(Program.of(replica), outputs.graph, outputs.differentiable, grads)
    except Exception as error:  # it may be meant for inference alone
        logger.debug("%s has no backward: %s", replica.uid, error)
        return None
    return replica.clock.stop(started)

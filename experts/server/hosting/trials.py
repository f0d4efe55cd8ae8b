"""Runs a replica on its module's `example_inputs` before any call: its schema, its speed, and `--rowwise`."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from experts.errors import NeedsRandomness, UsageError, one_line
from experts.server.compute.device import traits
from experts.server.compute.execution import Inputs, Outputs, Program, backward, forward
from experts.server.hosting.replica import HostedReplica
from experts.wire.frames import to_bytes
from experts.wire.messages import INITIAL, Mode, TrainingMode, flatten
from experts.wire.schema import per_row_inputs, write_schema

logger = logging.getLogger(__name__)

_MIN_TOKENS = 64  # in the largest trial of a block: fewer say little about a token's cost
_MAX_TRIAL_BYTES = 64 << 20  # of held graph: the next trial is four times as large, and must fit anywhere

_CHECK_PIECES = (3, 1, 4)  # uneven, so that a module that looks at a row's position fails too
_TF32_GAP = 0.01  # ten of its roundings: a GPU chooses by a call's size whether to use it


def run_all(replica: HostedReplica, rowwise: bool) -> None:
    """Raises UsageError if its examples do not run, or if `rowwise` is not true of it."""
    if rowwise:
        guess_example_inputs(replica)
    measure(replica)
    if rowwise:
        verify_rowwise(replica)
        replica.rowwise = True
    replica.rows = replica.backward_rows = 0  # nobody asked for these


def run_briefly(replica: HostedReplica, rowwise: bool) -> None:
    """For one whose twin has been measured."""
    if rowwise:
        guess_example_inputs(replica)
    for mode in (False, INITIAL, True) if replica.example_inputs else ():
        with suppress(Exception):
            forward(Program.of(replica), example(replica, 2, mode), counted=False)


def example(replica: HostedReplica, rows: int, training: TrainingMode = False) -> Inputs:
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


def guess_example_inputs(replica: HostedReplica) -> None:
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


def measure(replica: HostedReplica) -> None:
    """Does nothing for a module without `example_inputs`. Raises UsageError if they do not run."""
    if not replica.example_inputs:
        return
    try:
        _learn_schemas(replica)
    except Exception as error:
        raise UsageError(
            f"{replica.uid} fails on its example_inputs: {type(error).__name__}: {one_line(error)}"
        ) from error
    for mode in (INITIAL, True):
        with suppress(Exception):  # only to see whether it draws; it may be meant for inference alone
            forward(Program.of(replica), example(replica, 2, mode))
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


def _learn_schemas(replica: HostedReplica) -> None:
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


def _time_backward(replica: HostedReplica, outputs: Outputs) -> float | None:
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


def verify_rowwise(replica: HostedReplica) -> None:
    """Raises UsageError unless a call in pieces gives the whole call's outputs and gradients."""
    refusal = f"{replica.uid} cannot be served --rowwise:"
    if not replica.schemas:
        raise UsageError(
            f"{refusal} give its module an example_inputs(rows) method, so that this can be checked"
        )
    for training in (False, True):
        try:
            problem = _compare_pieces(replica, training)
        except NeedsRandomness:  # such calls are never split or batched
            continue
        except Exception as error:
            problem = f"a part of a call raised {type(error).__name__}: {error}"
        if problem:
            raise UsageError(f"{refusal} in {'train' if training else 'eval'} mode, {problem}")


def _compare_pieces(replica: HostedReplica, training: bool) -> str | None:
    assert replica.schemas
    inputs = example(replica, sum(_CHECK_PIECES), training)._replace(random_state=None)
    per_row = per_row_inputs(replica.schemas[0], inputs.tree, inputs.tensors)
    if not per_row:
        return "the first tensor of example_inputs(rows) does not have that many rows"
    # Examples are often all zeros or ones, and equal rows would hide any mixing.
    tensors = [t + torch.rand_like(t) if t.is_floating_point() else t for t in inputs.tensors]
    rowed_wanted = [per_row[index] for index in inputs.wanted]

    def run(start: int, stop: int) -> tuple[object, dict[str, torch.Tensor]]:
        piece = [(t[start:stop] if rowed else t).clone() for t, rowed in zip(tensors, per_row, strict=True)]
        outputs = forward(Program.of(replica), inputs._replace(tensors=piece))
        found = {f"output {index}": tensor.detach() for index, tensor in enumerate(outputs.tensors)}
        if outputs.graph and replica.speed.backward.rows_per_s:
            grads = [outputs.tensors[index].detach().cos() for index in outputs.differentiable]
            for index, grad in enumerate(
                backward(Program.of(replica), outputs.graph, outputs.differentiable, grads)
            ):
                if grad is not None and rowed_wanted[index]:
                    found[f"the gradient of input {inputs.wanted[index]}"] = grad
        return outputs.tree, found

    tree, whole = run(0, sum(_CHECK_PIECES))
    start = 0
    for rows in _CHECK_PIECES:
        piece_tree, piece = run(start, start + rows)
        if piece_tree != tree:
            return "its outputs other than tensors depend on the number of rows"
        for name, value in whole.items():
            if value.shape[:1] != (sum(_CHECK_PIECES),) or piece[name].shape != (rows, *value.shape[1:]):
                return f"{name} has shape {list(piece[name].shape)} for {rows} rows"
            if (gap := gap_between(piece[name], value[start : start + rows], replica.device)) is not None:
                return f"{name} changes by {gap:.3g} when a call is split, so its rows depend on each other"
        start += rows
    return None


def gap_between(actual: torch.Tensor, expected: torch.Tensor, device: torch.device) -> float | None:
    """The largest difference, if it is more than another kernel of the device explains."""
    if not actual.numel():
        return None
    inexact = actual.is_floating_point() or actual.is_complex()
    tolerance = torch.finfo(actual.dtype).eps ** 0.5 if inexact else 0.0
    if actual.dtype in (torch.float32, torch.complex64) and not traits(device).exact_float32:
        tolerance = _TF32_GAP
    ours, theirs = (t.cpu().to(torch.complex128).nan_to_num(0, 0, 0) for t in (actual, expected))
    gap = float((ours - theirs).abs().max())
    return gap if gap > tolerance * float(theirs.abs().max()) else None

"""Experts whose rows are independent: checking that claim, and running several calls as one."""

from collections.abc import Hashable, Sequence

import torch

from experts.errors import NeedsRandomness, UsageError
from experts.server.execution import Inputs, Outputs, backward, check_weights, forward
from experts.server.programs import Program
from experts.server.replica import Replica
from experts.server.trials import example
from experts.wire.messages import count_rows
from experts.wire.schema import per_row_inputs

MAX_BATCHED_ROWS = 64  # a larger call has already spread its fixed cost, and batching would only copy it
_CHECK_PIECES = (3, 1, 4)  # uneven, so that a module that looks at a row's position fails too


def batch_key(program: Program, inputs: Inputs) -> Hashable | None:
    """Equal for calls that may run as one. A held graph or a lent generator belongs to one caller."""
    replica = program.parts[0].replica
    if (
        program.join
        or not replica.rowwise
        or inputs.wanted
        or inputs.trains
        or inputs.random_state
        or not replica.schemas
    ):
        return None
    if not 0 < count_rows(inputs.tensors) <= MAX_BATCHED_ROWS:
        return None
    per_row = per_row_inputs(replica.schemas[0], inputs.tree, inputs.tensors)
    if not per_row or not all(per_row):
        return None
    shapes = [(tensor.dtype, tensor.shape[1:]) for tensor in inputs.tensors]
    return replica.uid, inputs.mode, program.parts[0].training, repr(inputs.tree), *shapes


def forward_together(programs: Sequence[Program], calls: Sequence[Inputs]) -> list[Outputs] | None:
    """None if anything goes wrong: run alone, each call then gets its own result or its own error."""
    sizes = [count_rows(call.tensors) for call in calls]
    try:
        for program in programs:
            check_weights(program)
        joined = [torch.cat(column) for column in zip(*(call.tensors for call in calls), strict=True)]
        outputs = forward(programs[0], calls[0]._replace(tensors=joined))
        columns = [tensor.detach().split(sizes) for tensor in outputs.tensors]
    except BaseException:
        return None
    return [outputs._replace(tensors=[column[index] for column in columns]) for index in range(len(calls))]


def verify(replica: Replica) -> None:
    """Raises UsageError unless a call in pieces gives the whole call's outputs and gradients."""
    refusal = f"{replica.uid} cannot be served --rowwise:"
    if not replica.schemas:
        raise UsageError(
            f"{refusal} give its module an example_inputs(rows) method, so that this can be checked"
        )
    for training in (False, True):
        try:
            problem = _compare(replica, training)
        except NeedsRandomness:  # such calls are never split or batched
            continue
        except Exception as error:
            problem = f"a part of a call raised {type(error).__name__}: {error}"
        if problem:
            raise UsageError(f"{refusal} in {'train' if training else 'eval'} mode, {problem}")


def _compare(replica: Replica, training: bool) -> str | None:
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
            if (gap := gap_between(piece[name], value[start : start + rows])) is not None:
                return f"{name} changes by {gap:.3g} when a call is split, so its rows depend on each other"
        start += rows
    return None


def gap_between(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    """The largest difference, if it is more than another order of summation explains."""
    if not actual.numel():
        return None
    inexact = actual.is_floating_point() or actual.is_complex()
    tolerance = torch.finfo(actual.dtype).eps ** 0.5 if inexact else 0.0
    ours, theirs = (t.to("cpu", torch.complex128).nan_to_num(0, 0, 0) for t in (actual, expected))
    gap = float((ours - theirs).abs().max())
    return gap if gap > tolerance * float(theirs.abs().max()) else None

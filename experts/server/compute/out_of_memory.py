"""Running out of memory: shed the held graphs, try again, go on in pieces, and only then say "busy".

A row-wise call that does not fit the device is computed a few rows at a time, and joined on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from experts.errors import Busy, NeedsRandomness
from experts.server.compute import execution
from experts.server.compute.device_errors import is_out_of_memory
from experts.server.compute.execution import Grads, Inputs, Outputs, Program, WeightGrads
from experts.server.compute.graphs import HeldGraphs
from experts.server.training.state import add
from experts.wire.messages import TrainingMode, count_rows
from experts.wire.schema import per_row_inputs

T = TypeVar("T")
A = TypeVar("A")


def recover(
    graphs: HeldGraphs,
    tensors: Sequence[torch.Tensor],
    versions: list[int],
    whole: Callable[[Sequence[torch.Tensor]], T],
    pieces: Callable[[], T],
) -> T:
    """After `whole` has run out of memory on `tensors`, which had these `versions` before. May raise Busy."""

    def intact() -> bool:  # on a CPU server, a module that works in place leaves nothing to try again with
        return versions == [tensor._version for tensor in tensors]

    if graphs.shed() and intact() and (result := _attempt(whole, tensors)) is not None:
        return result
    if not intact():
        raise refusal()
    return pieces()


def in_pieces(rows: int, run: Callable[[slice], T]) -> Iterator[tuple[slice, T]]:
    """For rows that did not fit at once. Pieces are halved until they do. Raises Busy if one row does not."""
    start, failed = 0, rows
    while failed > 1:
        size = (failed + 1) // 2
        while (result := _attempt(run, piece := slice(start, min(rows, start + size)))) is not None:
            yield piece, result
            del result  # or it would take room from the next piece
            if (start := piece.stop) == rows:
                return
        failed = piece.stop - start
    raise refusal()


def _attempt(run: Callable[[A], T], argument: A) -> T | None:
    """None if memory ran out. Its tensors are free by then, unlike in a handler, whose error holds them."""
    try:
        return run(argument)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def refusal() -> Busy:
    return Busy("it is out of memory")


def forward_in_pieces(program: Program, inputs: Inputs) -> Outputs:
    """Keeps no graph, so its backward is a replay. Raises Busy if the call cannot be split."""
    cutter = _Cutter(program, inputs)

    def run(rows: slice) -> Outputs:
        outputs = cutter.forward(rows)
        return outputs._replace(tensors=[tensor.detach().cpu() for tensor in outputs.tensors], graph=None)

    results = [outputs for _, outputs in in_pieces(cutter.rows, run)]
    if len(set(map(_form, results))) > 1:
        raise refusal()
    columns = zip(*(one.tensors for one in results), strict=True)
    return results[0]._replace(tensors=[torch.cat(column) for column in columns])


def replay_in_pieces(
    program: Program, inputs: Inputs, given: Sequence[int], grads: Sequence[torch.Tensor]
) -> Grads:
    """Forward and backward. The weights' gradients count once, after the last piece, or not at all."""
    cutter = _Cutter(program, inputs)
    if any(grad.shape[:1] != (cutter.rows,) for grad in grads):
        raise refusal()
    totals: list[WeightGrads] | None = None
    terms = [leaf for part in program.parts if part.adapter for leaf in part.adapter.leaves]
    shapes = [inputs.tensors[index].shape for index in inputs.wanted] + [leaf.shape for leaf in terms]
    per_row = [cutter.per_row[index] for index in inputs.wanted] + [False] * len(terms)

    def run(rows: slice) -> Grads:
        nonlocal totals
        if not (graph := cutter.forward(rows).graph):
            return [None] * len(shapes)
        # Running statistics are averaged over a step's calls, and the pieces are one call.
        weight = (rows.stop - rows.start) / cutter.rows
        graph.buffer_changes = [{slot: weight * c for slot, c in own.items()} for own in graph.buffer_changes]
        found, more = execution.differentiate(cutter.program, graph, given, [grad[rows] for grad in grads])
        found = [None if grad is None else grad.cpu() for grad in found]
        totals = more if totals is None else _add_up(totals, more)  # last: a piece may run again
        return found

    joined: list[torch.Tensor | None] = [None] * len(shapes)
    for rows, found in in_pieces(cutter.rows, run):
        for at, (shape, grad) in enumerate(zip(shapes, found, strict=True)):
            if grad is not None:
                if (whole := joined[at]) is None:
                    whole = joined[at] = grad.new_zeros(shape)
                (whole[rows] if per_row[at] else whole).add_(grad)
    execution.count_backward(totals or [])
    return joined


def may_split(program: Program, training: TrainingMode) -> bool:
    """Not a mix, whose parts each have rows of their own."""
    return all(
        part.replica.rowwise
        and part.rows is None
        and not part.returns
        and not (part.adapter and part.adapter.choices)
        and (training if part.training is None else part.training) not in part.replica.random_modes
        for part in program.parts
    )


class _Cutter:
    def __init__(self, program: Program, inputs: Inputs) -> None:
        schemas = [part.replica.schemas for part in program.parts]
        first, *others = [own and per_row_inputs(own[0], inputs.tree, inputs.tensors) for own in schemas]
        if not may_split(program, inputs.mode.training) or not first or any(own != first for own in others):
            raise refusal()
        self.rows, self.per_row = count_rows(inputs.tensors), first
        self.program = program
        # Without a random stream, a module that draws after all gives itself away.
        self._inputs = inputs._replace(random_state=None)

    def forward(self, rows: slice) -> Outputs:
        device = self.program.parts[0].replica.device
        tensors = [  # copies, since a module may work in place
            (tensor[rows] if rowed else tensor).to(device, copy=True)
            for tensor, rowed in zip(self._inputs.tensors, self.per_row, strict=True)
        ]
        try:
            outputs = execution.forward(self.program, self._inputs._replace(tensors=tensors))
        except NeedsRandomness:
            raise refusal() from None
        # The check at the start saw only the examples, and other arguments may give other outputs.
        if any(tensor.shape[:1] != (rows.stop - rows.start,) for tensor in outputs.tensors):
            raise refusal()
        return outputs


def _form(outputs: Outputs) -> str:
    """Equal for pieces that join."""
    return repr((outputs.tree, outputs.differentiable, [(t.dtype, t.shape[1:]) for t in outputs.tensors]))


def _add_up(totals: Sequence[WeightGrads], more: Sequence[WeightGrads]) -> list[WeightGrads]:
    if [one.training for one in totals] != [one.training for one in more]:  # its trainer changed
        raise refusal()
    return [
        total._replace(rows=total.rows + one.rows, sums=add(total.sums, one.sums))
        for total, one in zip(totals, more, strict=True)
    ]

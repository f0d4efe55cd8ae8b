"""On a slow link, a backward replies with its inputs' gradients, and finds the weights' while those travel.

That takes two passes through the graph, and gives the numbers of one.
"""

import logging
from collections.abc import Sequence

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from experts.server.branches import children_first
from experts.server.execution import Backward, Grads, count_backward
from experts.server.graphs import Graph
from experts.server.programs import Program
from experts.server.training.sync.replica import SyncReplica

logger = logging.getLogger(__name__)

_MIN_TRANSFER_S = 0.02  # a shorter one may only have waited for the scheduler
# A custom node in C++, a wrapper around whatever changed a view in place, and kernels with a workspace.
_DOUBTFUL = ("CppNode", "CopySlices", "Rnn")


class Overlap:
    """The two passes. Both need one unbroken turn on the device, so that no commit comes between them."""

    def __init__(self) -> None:
        self._begun: Backward | None = None

    def begin(
        self, program: Program, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor]
    ) -> Grads:
        backward = Backward(program, graph, given, grads)
        found, self._begun = backward.run_for_inputs(), backward
        return found

    def finish(self) -> None:
        """Never raises. The commit finds a backward that did not count, and has it replayed in one pass."""
        backward, self._begun = self._begun, None
        try:
            if backward:
                count_backward(backward.run_for_weights())
        except BaseException as error:
            logger.warning("a backward failed after its reply, and its trainer will replay it: %r", error)


def plan(program: Program, graph: Graph, transfer_s: float, backward_s: float) -> Overlap | None:
    """`transfer_s` is what the request took to arrive, and stands for its reply's way back."""
    # The second pass may repeat a quarter of a feed-forward block's backward, so that much must be hidden.
    if transfer_s < max(_MIN_TRANSFER_S, backward_s / 4) or not graph.inputs:
        return None
    trained = [part.replica.training for part in program.parts if part.credit and part.replica.training]
    replayable = trained and all(isinstance(training, SyncReplica) for training in trained)
    return Overlap() if replayable and _is_repeatable(graph) else None


def _is_repeatable(graph: Graph) -> bool:
    """Only torch's own operations are sure to be: a custom one may overwrite what it saved."""
    nodes = children_first([output.grad_fn for output in graph.outputs if output.grad_fn])
    return all(getattr(node, "repeatable", False) or not _is_custom(node) for node in nodes)


def _is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) or any(word in node.name() for word in _DOUBTFUL)

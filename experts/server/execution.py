"""A program's forward and backward, with no sockets or queues in sight. Both need the device's turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from experts.errors import FrameError, GraphLost, NeedsRandomness
from experts.server import branches
from experts.server.capacity import Meter
from experts.server.device import RandomStream, hand_over
from experts.server.graphs import Graph, Weigher
from experts.server.programs import Functions, Part, Program, mix
from experts.server.replica import set_mode
from experts.server.training.state import Sums, TrainedReplica
from experts.wire.frames import DTYPES, Header
from experts.wire.messages import Mode, Tree, Version, count_rows, flatten, unflatten
from experts.wire.schema import write_schema

Grads = Sequence[torch.Tensor | None]

_FORWARD_METER, _BACKWARD_METER = attrgetter("replica.speed.forward"), attrgetter("replica.speed.backward")


class Inputs(NamedTuple):
    """Everything that decides what a forward computes."""

    tree: Tree  # of (args, kwargs)
    tensors: Sequence[torch.Tensor]
    mode: Mode
    wanted: Sequence[int] = ()  # the tensors whose gradients a backward returns
    random_state: bytes | None = None
    trains: bool = False  # a backward may follow for the weights' sake


class Outputs(NamedTuple):
    tree: Tree
    tensors: list[torch.Tensor]  # on the CPU, or still on the GPU
    differentiable: list[int]
    graph: Graph | None
    random_state: bytes | None
    compute_s: float


class Share(NamedTuple):
    """What a backward adds to one replica's sum."""

    training: TrainedReplica
    credit: Header
    rows: int
    sums: Sums


class _Enter(torch.autograd.Function):
    """Turns leaves into non-leaves without a copy, so that a module may change its inputs in place."""

    @staticmethod
    def forward(ctx: Any, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.repeatable = True  # for `overlap`
        return tuple(leaf.detach() for leaf in leaves)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grads


# Past the wrapper for `torch.func`, under which a request never runs.
_enter: Callable[..., tuple[torch.Tensor, ...]] = super(torch.autograd.Function, _Enter).apply


def forward(program: Program, inputs: Inputs) -> Outputs:
    """Raises a Refusal, WeightsChanged, FrameError, or whatever a module does."""
    check_weights(program)
    replicas = [part.replica for part in program.parts]
    first, rows = replicas[0], replicas[0].size_of(inputs.tensors)
    tensors = list(inputs.tensors) if first.on_cpu else [tensor.to(first.device) for tensor in inputs.tensors]
    started = first.clock.start()
    leaves = [tensors[index].detach().requires_grad_() for index in inputs.wanted]
    weigher = None
    if leaves or (inputs.trains and any(replica.training for replica in replicas)):
        weigher = Weigher(set().union(*(r.resident for r in replicas)) if program.join else first.resident)
    if torch.is_grad_enabled() != inputs.mode.grad:  # left as it is after: every forward sets it
        torch.set_grad_enabled(inputs.mode.grad)
    if leaves:
        for index, entered in zip(inputs.wanted, _enter(*leaves), strict=True):
            tensors[index] = entered
    args, kwargs = _arguments(inputs.tree, tensors)
    with weigher or nullcontext():
        result, buffers, random_state = run_parts(program, inputs.mode, inputs.random_state, args, kwargs)
    tree, outputs = flatten(result)

    differentiable = [index for index, output in enumerate(outputs) if weigher and output.requires_grad]
    graph = None
    if weigher and differentiable:
        changes = [
            replica.training.train_state.buffer_changes(after) if replica.training and after else {}
            for replica, after in zip(replicas, buffers, strict=True)
        ]
        nbytes = weigher.total([*leaves, *outputs])
        uids, modes = [r.uid for r in replicas], [r.module.training for r in replicas]
        graph = Graph(uids, versions(program), modes, rows, leaves, outputs, nbytes, changes)
    sent = outputs if first.on_cpu else list(map(hand_over, outputs))
    if first.schemas is None and not program.join:
        batch = count_rows(tensors)
        first.schemas = (_guess_schema(inputs.tree, tensors, batch), _guess_schema(tree, sent, batch))
    compute_s = first.clock.stop(started)
    count_forward(program, rows, compute_s)
    return Outputs(tree, sent, differentiable, graph, random_state, compute_s)


class Backward:
    """One backward through a graph, from the gradients of its `given` outputs. Uses up the graph.

    A part with a credit that its replica has not met before has a share in the replica's sum.
    """

    def __init__(
        self, program: Program, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor]
    ) -> None:
        check_weights(program)
        if graph.uids != [part.replica.uid for part in program.parts] or graph.versions != versions(program):
            raise GraphLost("its weights have changed since the forward")
        for part, mode in zip(program.parts, graph.modes, strict=True):
            if part.replica.module.training != mode:  # activation checkpointing runs the module again
                set_mode(part.replica.module, mode)
        self._parts, self._graph, self._first = program.parts, graph, program.parts[0].replica
        self._outputs = [graph.outputs[index] for index in given]
        if not self._first.on_cpu:
            grads = [grad.to(output.device) for grad, output in zip(grads, self._outputs, strict=True)]
        self._grads, self._spent_s = grads, 0.0
        self._branches: list[branches.Branch] = []
        self._counted = [
            (training, part.credit, part.rows or graph.rows, changes)
            for part, changes in zip(program.parts, graph.buffer_changes, strict=True)
            if part.credit and (training := part.replica.training) and training.counts(part.credit)
        ]
        self._weights = [
            weight for training, *_ in self._counted for weight in training.train_state.parameters
        ]

    def run(self) -> tuple[Grads, list[Share]]:
        """The gradient of each wanted input, and the shares, which have not counted yet."""
        sent, own = self._pass(self._graph.inputs, self._weights)
        return sent, self._finish(own)

    def run_for_inputs(self) -> Grads:
        """The first half of `run`."""
        self._branches = branches.find(self._outputs, self._graph.inputs, self._weights)
        return self._pass(self._graph.inputs, (), again=True)[0]

    def run_for_weights(self) -> list[Share]:
        if not self._branches or not all(branch.intact for branch in self._branches):
            while self._branches:
                self._branches.pop().forget()
            return self._finish(self._pass((), self._weights)[1])
        started = self._first.clock.start()
        found: dict[int, torch.Tensor | None] = {}
        while self._branches:
            found |= self._branches.pop().gradients(self._weights)
        self._spent_s += self._first.clock.stop(started)
        return self._finish([found.get(slot) for slot in range(len(self._weights))])

    def _pass(
        self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], again: bool = False
    ) -> tuple[Grads, Grads]:
        started, sources = self._first.clock.start(), [*inputs, *weights]
        # Not `backward`: frozen weights keep requires_grad, which some kernels choose by, and a backward that
        # fails halfway must leave nothing in the sum.
        found: Grads = ()
        if sources:
            grads = [grad.clone() for grad in self._grads] if again else self._grads  # a hook may change them
            found = torch.autograd.grad(self._outputs, sources, grads, again, allow_unused=True)
        sent = [None if grad is None else grad.to_dense() for grad in found[: len(inputs)]]
        if not self._first.on_cpu:
            sent = [None if grad is None else hand_over(grad) for grad in sent]
        self._spent_s += self._first.clock.stop(started)
        return sent, found[len(inputs) :]

    def _finish(self, grads: Grads) -> list[Share]:
        _observe(self._parts, self._graph.rows, self._spent_s, _BACKWARD_METER)
        for part in self._parts:
            part.replica.backward_rows += part.rows or self._graph.rows
        shares, found = [], iter(grads)
        for training, credit, rows, changes in self._counted:
            own = [next(found) for _ in training.train_state.parameters]
            sums = {slot: grad.to_dense().contiguous() for slot, grad in enumerate(own) if grad is not None}
            shares.append(Share(training, credit, rows, sums | changes))
        return shares


def backward(program: Program, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor]) -> Grads:
    """Runs a whole `Backward`, and counts it."""
    found, shares = Backward(program, graph, given, grads).run()
    count_backward(shares)
    return found


def count_backward(shares: Sequence[Share]) -> None:
    for training, credit, rows, sums in shares:
        training.add(credit, sums, rows)


def count_forward(program: Program, rows: int, seconds: float) -> None:
    _observe(program.parts, rows, seconds, _FORWARD_METER)
    for part in program.parts:
        part.replica.rows += part.rows or rows


def check_weights(program: Program) -> None:
    for part in program.parts:
        if part.replica.training:
            part.replica.training.check_call(part.floor, part.version)


def versions(program: Program) -> list[Version | None]:
    return [part.replica.training.version if part.replica.training else None for part in program.parts]


def predict_s(program: Program, rows: int, forward: bool, backward: bool) -> float:
    seconds = 0.0
    for part in program.parts:
        speed, own = part.replica.speed, part.rows or rows
        seconds += forward * speed.forward.predict_s(own) + backward * speed.backward.predict_s(own)
    return seconds


def run_parts(
    program: Program,
    mode: Mode,
    random_state: bytes | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    functions: Functions | None = None,
) -> tuple[Any, list[dict[str, torch.Tensor]], bytes | None]:
    """Calls the modules, or `functions` in their place, in the caller's modes and on its random stream.

    Returns the result, what became of each part's buffers, and where the stream stands if it was drawn on.
    """
    parts, first = program.parts, program.parts[0].replica
    modules, keeps_statistics = [], False
    for part in parts:
        module, training = part.replica.module, mode.training if part.training is None else part.training
        if module.training != training:
            set_mode(module, training)
        keeps_statistics |= training and bool(part.replica.buffers)
        modules.append(module)
    functions = functions or modules
    if stream := random_state and RandomStream(first.generators, random_state, program.join is mix):
        functions = [partial(stream.run, p.replica.uid, f) for p, f in zip(parts, functions, strict=True)]
    before = None if stream else first.generators.states()
    # Most calls need no scope, and opening one costs as much as a small kernel.
    scope: AbstractContextManager[list[dict[str, torch.Tensor]]] = (
        _scope(program, mode) if keeps_statistics or mode.autocast else nullcontext([{}] * len(parts))
    )
    with scope as buffers:
        if program.join:
            result = program.join(parts, functions, *args, **kwargs)
        else:
            result = functions[0](*args, **kwargs)
    after = stream.state() if stream else None
    if after or (before and first.generators.states() != before and parts[0].seed is None):
        if not program.join:
            first.random_modes.add(first.module.training)
        if not stream:
            raise NeedsRandomness(f"{program.name} draws random numbers")
    return result, buffers, after


@contextmanager
def _scope(program: Program, mode: Mode) -> Iterator[list[dict[str, torch.Tensor]]]:
    """Yields each part's scratch buffers."""
    replicas = [part.replica for part in program.parts]
    with ExitStack() as stack:
        if mode.autocast:
            stack.enter_context(torch.autocast(replicas[0].device.type, DTYPES[mode.autocast]))
        yield [
            stack.enter_context(r.scratch_buffers()) if r.module.training and r.buffers else {}
            for r in replicas
        ]


def _observe(parts: Sequence[Part], rows: int, seconds: float, meter_of: Callable[[Part], Meter]) -> None:
    """Each meter sees its parts' mean call, with the share of the time that it predicted."""
    if len(parts) == 1:
        meter_of(parts[0]).observe(parts[0].rows or rows, seconds)
        return
    sizes: dict[Meter, list[int]] = {}
    for part in parts:
        sizes.setdefault(meter_of(part), []).append(part.rows or rows)
    expected = {meter: sum(map(meter.predict_s, own)) or sum(own) for meter, own in sizes.items()}
    for meter, own in sizes.items():
        meter.observe(sum(own) / len(own), seconds * expected[meter] / sum(expected.values()) / len(own))


def _arguments(tree: Tree, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    pair = unflatten(tree, tensors)
    if type(pair) is tuple and len(pair) == 2 and type(pair[0]) is tuple and type(pair[1]) is dict:
        return pair
    raise FrameError("a call's inputs should be a tuple of arguments and a dict of keywords")


def _guess_schema(tree: Tree, tensors: Sequence[torch.Tensor], rows: int) -> list[Any]:
    return write_schema(tree, tensors, [tensor.shape[:1] == (rows,) for tensor in tensors])

"""What a request computes: one expert, or several joined into one program, and its forward and backward.

No sockets or queues here. Whatever runs a module needs the device's turn.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from experts.errors import Busy, FrameError, GraphLost, NeedsRandomness, WeightsChanged, few
from experts.kv_cache import shared_in_call
from experts.scalars import differ
from experts.server.compute.adapters import HostedAdapter
from experts.server.compute.device import RandomStream, hand_over
from experts.server.compute.graphs import Graph, Weigher
from experts.server.compute.pauses import Pauses, apply_all
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.capacity import Meter
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.state import Sums, TrainedReplica
from experts.wire import messages
from experts.wire.frames import DTYPES, Header
from experts.wire.messages import (
    Mode,
    TrainingMode,
    Tree,
    Version,
    count_rows,
    field,
    flatten,
    optional,
    unflatten,
)
from experts.wire.schema import write_schema

Functions = Sequence[Callable[..., Any]]  # what to call for each part

Grads = Sequence[torch.Tensor | None]

_clone = torch.Tensor.clone
_FORWARD_METER, _BACKWARD_METER = attrgetter("replica.speed.forward"), attrgetter("replica.speed.backward")


class Part(NamedTuple):
    """One expert's share of a request."""

    replica: HostedReplica
    rows: int | None = None  # if not all of the call's
    floor: Version | None = None  # the oldest weights that will do
    version: Version | None = None  # the very weights that its forward ran on
    backward_id: Header | None = None  # under which its backward counts
    training: TrainingMode | None = None  # if not the call's mode
    untrained: bool = False  # only the weights that it began with will do
    returns: Sequence[str] = ()  # the carried weights whose gradients go back to the client
    buffers: dict[str, torch.Tensor] | None = None  # as its client's calls have left them
    buffers_of: Version | None = None  # they count only on these weights
    reached: dict[int, bool] | None = None  # filled in by a `sync` backward: whether each slot got a gradient
    adapter: HostedAdapter | None = None

    def given_buffers(self) -> dict[str, torch.Tensor]:
        training = self.replica.training
        is_stale = training and self.buffers_of not in (None, training.version)
        return {} if is_stale else self.buffers or {}


class Program(NamedTuple):
    parts: Sequence[Part]
    join: Callable[..., torch.Tensor] | None = None  # `chain` or `mix`
    abandoned: Callable[[], bool] | None = None  # whether its caller has gone
    servers: int = 1  # on this host, that its caller has asked at once

    @classmethod
    def of(cls, replica: HostedReplica) -> "Program":
        return cls([Part(replica)])

    def size_of(self, tensors: Sequence[torch.Tensor]) -> int:
        return self.parts[0].replica.size_of(tensors)

    @property
    def name(self) -> str:
        uids = [part.replica.uid for part in self.parts]
        return uids[0] if len(uids) == 1 else f"one of {few(uids)}"


def read_program(header: Header, replicas: Sequence[HostedReplica]) -> Program:
    """`replicas` are those that the header's parts name."""
    parts = list(map(_read_part, replicas, field(header, "parts", list)))
    join = optional(header, "join", str)
    if join is None and len(parts) == 1:
        return Program(parts)
    if join == "mix" and parts and all(part.rows and part.rows > 0 for part in parts):
        return Program(parts, mix, None, optional(header, "servers", int) or 1)
    if join == "chain" and parts:
        return Program(parts, chain)
    raise FrameError(f"cannot join {len(parts)} experts by {join!r:.40}")


def _read_part(replica: HostedReplica, part: Header) -> Part:
    if len(part) == 2:  # a frozen expert's has only its name and identity
        return Part(replica)
    if len(part) == 3 and type(part.get("rows")) is int:  # and in a mix, its rows
        return Part(replica, part["rows"])
    if (drew_on := optional(part, "drew_on", str)) not in (None, own := replica.generators.kind):
        raise Busy(f"the forward drew random numbers on {drew_on:.80}, which its {own} would not repeat")
    floor, version = messages.version(part, "floor"), messages.version(part, "version")
    rows, backward_id = optional(part, "rows", int), optional(part, "backward_id", dict)
    return Part(
        replica,
        rows,
        floor,
        version,
        backward_id,
        messages.training_mode(part),
        part.get("untrained") is True,
        reached=None if backward_id is None or isinstance(replica.training, AsyncReplica) else {},
    )


def chain(
    parts: Sequence[Part], functions: Functions, x: torch.Tensor, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Each expert takes the output of the one before it, and the other arguments."""
    outer = shared_in_call.set({})
    try:
        for part, function in zip(parts, functions, strict=True):
            if not isinstance(x := function(x, *args, **kwargs), torch.Tensor):
                raise TypeError(
                    f"{part.replica.uid} should return one tensor in a chain, not a {type(x).__name__}"
                )
    finally:
        shared_in_call.reset(outer)
    return x


def mix(
    parts: Sequence[Part],
    functions: Functions,
    x: torch.Tensor,
    gates: torch.Tensor,
    tokens: torch.Tensor | None = None,
    servers: int = 1,
) -> torch.Tensor:
    """Each token's gated sum over the experts that it chose.

    T tokens of D features make N choices, listed expert by expert: x [T, D], gates [N], tokens [N].
    A lone token needs no `tokens`.
    """
    pieces: Sequence[torch.Tensor]
    if tokens is None:
        pieces = [x if part.rows == 1 else x.expand(part.rows or 0, -1) for part in parts]
    else:
        pieces = x.index_select(0, tokens).split_with_sizes([part.rows or 0 for part in parts])
    if (outputs := _together(parts, functions, pieces, servers)) is None:
        # An expert may work in place, and pieces share their memory, or a graph's version counter.
        is_shared = tokens is None or torch.is_grad_enabled()
        outputs = torch.cat(list(map(_alone, parts, functions, map(_clone, pieces) if is_shared else pieces)))
    if (gated := outputs * gates.unsqueeze(1)).dtype is not x.dtype:
        gated = gated.to(x.dtype)
    if tokens is None:
        return gated.sum(0, True, dtype=x.dtype)
    return gated.new_zeros(x.shape[0], gated.shape[1]).index_add(0, tokens, gated)


def _together(
    parts: Sequence[Part], functions: Functions, xs: Sequence[torch.Tensor], servers: int
) -> torch.Tensor | None:
    """The outputs of like experts whose class runs several at once, unless anything wraps one of them."""
    first = parts[0].replica
    if not first.forward_together or torch.is_grad_enabled():
        return None
    for part, function in zip(parts, functions, strict=True):
        module = part.replica.module
        is_wrapped = function is not module or module._forward_hooks or module._forward_pre_hooks
        if is_wrapped or part.replica.architecture != first.architecture:
            return None
    return first.forward_together(functions, xs, servers)


def _alone(part: Part, function: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
    y = function(x)
    if not isinstance(y, torch.Tensor) or y.ndim != 2 or y.shape[0] != part.rows:
        found = f"shape {list(y.shape)}" if isinstance(y, torch.Tensor) else f"a {type(y).__name__}"
        raise TypeError(f"{part.replica.uid} should return [{part.rows}, features], not {found}")
    return y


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
    buffers: list[dict[str, torch.Tensor]] | None = None  # of each part, if its client is to keep any


class WeightGrads(NamedTuple):
    """What a backward adds to one replica's sum."""

    training: TrainedReplica
    backward_id: Header
    rows: int
    sums: Sums


class _NonLeaves(torch.autograd.Function):
    """Turns leaves into non-leaves without a copy, so that a module may change its inputs in place."""

    @staticmethod
    def forward(ctx: Any, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(leaf.detach() for leaf in leaves)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grads


def forward(
    program: Program,
    inputs: Inputs,
    counted: bool = True,
    pauses: Pauses | None = None,
    room_bytes: float = math.inf,
) -> Outputs:
    """Raises a Refusal, WeightsChanged, FrameError, or whatever a module does.

    `room_bytes` is what is left of the budget for graphs.
    """
    check_weights(program)
    replicas = [part.replica for part in program.parts]
    first, rows = replicas[0], replicas[0].size_of(inputs.tensors)
    tensors = list(inputs.tensors) if first.on_cpu else [tensor.to(first.device) for tensor in inputs.tensors]
    started = first.clock.start()
    leaves = [tensors[index].detach().requires_grad_() for index in inputs.wanted]
    adapters = [part.adapter for part in program.parts if part.adapter]
    weigher, terms = None, [leaf for adapter in adapters for leaf in adapter.leaves]
    if leaves or terms or (inputs.trains and any(replica.training or replica.serial for replica in replicas)):
        weigher = Weigher(set().union(*(r.resident for r in replicas)) if program.join else first.resident)
    if torch.is_grad_enabled() != inputs.mode.grad:  # left as it is after: every forward sets it
        torch.set_grad_enabled(inputs.mode.grad)
    if leaves:
        entered = _NonLeaves.apply(*leaves)  # type: ignore[no-untyped-call]
        for index, tensor in zip(inputs.wanted, entered, strict=True):
            tensors[index] = tensor
    args, kwargs = _arguments(inputs.tree, tensors)
    is_crowded = None
    if (
        weigher and program.join is chain
    ):  # the other half is for the later blocks' inputs, and a recomputed one
        is_crowded = partial(weigher.is_over, room_bytes / 2)
    with weigher or nullcontext():
        result, buffers, random_state = run_parts(
            program, inputs.mode, inputs.random_state, args, kwargs, pauses=pauses, is_crowded=is_crowded
        )
    tree, outputs = flatten(result)
    moved = list(map(_moved_buffers, program.parts, buffers)) if any(buffers) else []

    differentiable = [index for index, output in enumerate(outputs) if weigher and output.requires_grad]
    graph = None
    if weigher and differentiable:
        changes = [
            replica.training.train_state.buffer_changes(after) if replica.training and after else {}
            for replica, after in zip(replicas, buffers, strict=True)
        ]
        nbytes = weigher.total([*leaves, *terms, *outputs])
        uids, modes = [r.uid for r in replicas], [r.mode for r in replicas]
        graph = Graph(
            uids, _states(program), modes, rows, leaves + terms, outputs, nbytes, changes, adapters, pauses
        )
    sent = outputs if first.on_cpu else list(map(hand_over, outputs))
    if first.schemas is None and not program.join:
        batch = count_rows(tensors)
        first.schemas = (_guess_schema(inputs.tree, tensors, batch), _guess_schema(tree, sent, batch))
    compute_s = max(0.0, first.clock.stop(started) - (pauses.take_paused_s() if pauses else 0.0))
    if counted:
        count_forward(program, rows, compute_s)
    return Outputs(tree, sent, differentiable, graph, random_state, compute_s, moved if any(moved) else None)


def differentiate(
    program: Program, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor]
) -> tuple[Grads, list[WeightGrads]]:
    """One backward from the gradients of the graph's `given` outputs. Uses up the graph.

    Returns the gradient of each wanted input, adapter's tensor and carried weight, and those of the weights
    of each part whose replica has not met its backward id before. These have not counted yet.
    """
    check_weights(program)
    parts, first = program.parts, program.parts[0].replica
    if graph.uids != [part.replica.uid for part in parts] or graph.versions != _states(program):
        raise GraphLost("its weights have changed since the forward")
    counted, sources = [], list(graph.inputs)
    counting: list[Part] = []
    uncounted: list[Part] = []
    for part in parts:
        sources += map(part.replica.module.get_parameter, part.returns)
    returned = len(sources)
    for part, mode, changes in zip(parts, graph.modes, graph.buffer_changes, strict=True):
        if part.replica.mode != mode:  # activation checkpointing runs the module again
            part.replica.switch_to(mode)
        if part.backward_id and (training := part.replica.training) and training.counts(part.backward_id):
            counted.append(WeightGrads(training, part.backward_id, part.rows or graph.rows, changes))
            sources += training.train_state.parameters
            counting.append(part)
        elif part.reached is not None:
            uncounted.append(part)
    outputs = [graph.outputs[index] for index in given]
    if not first.on_cpu:
        grads = [grad.to(output.device) for grad, output in zip(grads, outputs, strict=True)]
    if uncounted:
        _find_reached(uncounted, outputs)
    started = first.clock.start()
    # Not `backward`: frozen weights keep requires_grad, which some kernels choose by, and a backward that
    # fails halfway must leave nothing in the sum.
    with ExitStack() as stack:  # adapters are applied for activation checkpointing too
        if graph.pauses:
            stack.enter_context(graph.pauses.in_backward(graph.adapters))
        elif graph.adapters:
            apply_all(stack, graph.adapters)
        found: Grads = torch.autograd.grad(outputs, sources, grads, allow_unused=True) if sources else ()
    sent = [None if grad is None else grad.to_dense() for grad in found[:returned]]
    if not first.on_cpu:
        sent = [None if grad is None else hand_over(grad) for grad in sent]
    paused_s = graph.pauses.take_paused_s() if graph.pauses else 0.0
    _observe(parts, graph.rows, max(0.0, first.clock.stop(started) - paused_s), _BACKWARD_METER)
    for part in parts:
        part.replica.backward_rows += part.rows or graph.rows
    rest = iter(found[returned:])
    for at, one in enumerate(counted):
        own = [next(rest) for _ in one.training.train_state.parameters]
        sums = {slot: grad.to_dense().contiguous() for slot, grad in enumerate(own) if grad is not None}
        counted[at] = one._replace(sums=sums | one.sums)
        _note_reached(counting[at], [grad is not None for grad in own])
    return sent, counted


def backward(program: Program, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor]) -> Grads:
    """Differentiates, and counts the weights' gradients."""
    found, weight_grads = differentiate(program, graph, given, grads)
    if weight_grads and program.abandoned and program.abandoned():  # another replica has counted it
        raise Busy("the call was cancelled")
    count_backward(weight_grads)
    return found


def async_ids(program: Program) -> list[tuple[AsyncReplica, Header]]:
    """The async replicas that a backward is to train, each with its id."""
    return [
        (part.replica.training, part.backward_id)
        for part in program.parts
        if part.backward_id and isinstance(part.replica.training, AsyncReplica)
    ]


def has_trained(program: Program) -> bool:
    """Whether an async replica has counted this backward. Needs no turn."""
    return not all(training.counts(backward_id) for training, backward_id in async_ids(program))


def count_backward(weight_grads: Sequence[WeightGrads]) -> None:
    for training, backward_id, rows, sums in weight_grads:
        training.add(backward_id, sums, rows)


def count_forward(program: Program, rows: int, seconds: float) -> None:
    _observe(program.parts, rows, seconds, _FORWARD_METER)
    for part in program.parts:
        part.replica.rows += part.rows or rows
        part.replica.rows_at[part.replica.mode] = part.replica.rows


def check_weights(program: Program) -> None:
    for part in program.parts:
        if training := part.replica.training:
            training.check_call(part.floor, part.version)
            if part.untrained and not (now := training.version).is_first:
                raise WeightsChanged(
                    f"{part.replica.uid} no longer has the weights of {part.replica.origin.source}: "
                    f"a trainer has brought it to step {now.step}. To use those weights, give trained=True "
                    "or --trained. For the checkpoint's own, serve it without --train"
                )


def versions(program: Program) -> list[Version | None]:
    return [part.replica.training.version if part.replica.training else None for part in program.parts]


def _states(program: Program) -> list[Version | int]:
    """A copy that was dropped and made again has other tensors than a graph that was held meanwhile."""
    return [
        part.replica.training.version if part.replica.training else part.replica.serial
        for part in program.parts
    ]


def _moved_buffers(part: Part, after: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of a `sync` expert's `state_dict` that are no longer its replica's."""
    replica, given = part.replica, part.given_buffers()
    is_sync = replica.serial or (replica.training and not isinstance(replica.training, AsyncReplica))
    if not (is_sync and after and replica.module.training):
        return {}
    own = replica.module.state_dict()
    names = [name for name, value in after.items() if name in own and value.shape == own[name].shape]
    moved = zip(names, differ([(after[name], own[name]) for name in names]), strict=True)
    return {name: hand_over(after[name]) for name, has_moved in moved if has_moved or name in given}


def _find_reached(parts: Sequence[Part], outputs: Sequence[torch.Tensor]) -> None:
    """From the graph, since a backward that does not count yet computes no gradients for the weights."""
    leaves, seen, waiting = set(map(id, outputs)), set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    for part in parts:
        trained = [weight for weight in part.replica.module.parameters() if weight.requires_grad]
        _note_reached(part, [id(weight) in leaves for weight in trained])


def _note_reached(part: Part, found: Sequence[bool]) -> None:
    if (reached := part.reached) is not None:  # a call that is done in pieces comes here for each
        reached |= {slot: one or reached.get(slot, False) for slot, one in enumerate(found)}


def predict_s(program: Program, rows: int, forward: bool, backward: bool) -> float:
    seconds = 0.0
    for part in program.parts:
        speed, own = part.replica.speed, part.rows or rows
        if forward:
            seconds += speed.forward.predict_s(own)
        if backward:
            seconds += speed.backward.predict_s(own)
    return seconds


def run_parts(
    program: Program,
    mode: Mode,
    random_state: bytes | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    functions: Functions | None = None,
    pauses: Pauses | None = None,
    is_crowded: Callable[[], bool] | None = None,
) -> tuple[Any, list[dict[str, torch.Tensor]], bytes | None]:
    """Calls the modules, or `functions` in their place, in the caller's modes and on its random stream.

    Returns the result, what became of each part's buffers, and where the stream stands if it was drawn on.
    """
    parts, first = program.parts, program.parts[0].replica
    modules, keeps_statistics = [], False
    for part in parts:
        module, training = part.replica.module, mode.training if part.training is None else part.training
        if part.replica.mode != training:
            part.replica.switch_to(training)
        keeps_statistics |= bool((training and part.replica.buffers) or part.buffers)
        modules.append(module)
    functions = functions or modules
    if is_adapted := [part for part in parts if part.adapter]:
        functions = [
            partial(p.adapter.run, f) if p.adapter else f for p, f in zip(parts, functions, strict=True)
        ]
    if stream := random_state and RandomStream(first.generators, random_state, program.join is mix):
        functions = [partial(stream.run, p.replica.uid, f) for p, f in zip(parts, functions, strict=True)]
    before = None if stream else first.generators.states()
    buffers: list[dict[str, torch.Tensor]] = [{} for _ in parts]
    if keeps_statistics:
        functions = [partial(_on_scratch, *own) for own in zip(parts, buffers, functions, strict=True)]
    if is_crowded:
        functions = [partial(_recomputed, is_crowded, *own) for own in zip(parts, functions, strict=True)]
    if pauses:
        functions = [partial(pauses.after, function) for function in functions]
    with torch.autocast(first.device.type, DTYPES[mode.autocast]) if mode.autocast else nullcontext():
        if program.join is mix:
            result = program.join(parts, functions, *args, servers=program.servers)
        elif program.join:
            result = program.join(parts, functions, *args, **kwargs)
        else:
            result = functions[0](*args, **kwargs)
    after = stream.state() if stream else None
    if after or (before and first.generators.states() != before):
        if not (program.join or is_adapted):
            first.random_modes.add(first.mode)
        if before:
            first.generators.restore(before)  # a refused request leaves no trace
            raise NeedsRandomness(f"{program.name} draws random numbers")
    return result, buffers, after


def _recomputed(
    is_crowded: Callable[[], bool],
    part: Part,
    function: Callable[..., Any],
    x: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Once its graph is crowded, a frozen block of a language model keeps only its input for the backward."""
    replica = part.replica
    if (
        replica.forward_cached
        and not (replica.training or hasattr(replica.module, "stands_for"))
        and is_crowded()
    ):
        return checkpoint(lambda x: function(x, *args, **kwargs), x, use_reentrant=False)
    return function(x, *args, **kwargs)


def _on_scratch(
    part: Part, after: dict[str, torch.Tensor], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs one part on copies of its buffers, and leaves those in `after`."""
    replica, given = part.replica, part.given_buffers()
    if not (given or (replica.module.training and replica.buffers)):
        return function(*args, **kwargs)
    with replica.scratch_buffers(given) as updated:
        result = function(*args, **kwargs)
    after.update(updated)
    return result


def _observe(parts: Sequence[Part], rows: int, seconds: float, meter_of: Callable[[Part], Meter]) -> None:
    """Each meter sees its parts' mean call, with the share of the time that it predicted."""
    if len(parts) == 1:
        meter_of(parts[0]).observe(parts[0].rows or rows, seconds)
        return
    if len(set(map(meter_of, parts))) == 1:
        mean_rows = sum([part.rows or rows for part in parts]) / len(parts)
        meter_of(parts[0]).observe(mean_rows, seconds / len(parts))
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

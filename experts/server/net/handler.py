"""What each request means: from a frame to work on a replica, and from its result to a frame."""

from __future__ import annotations  # or those of inner functions would be built on every call

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import torch

from experts.errors import (
    ExpertsError,
    FrameError,
    GraphLost,
    RankLost,
    Refusal,
    ReplicaFault,
    TrainerConflict,
    WeightsChanged,
)
from experts.server.compute import execution, out_of_memory, sessions
from experts.server.compute.device_errors import is_device_error, is_out_of_memory
from experts.server.compute.execution import Grads, Inputs, Outputs, Program, read_program
from experts.server.compute.graphs import Graph, HeldGraphs
from experts.server.compute.pauses import LONG_S, Pauses
from experts.server.compute.sessions import Sessions, StepRequest
from experts.server.compute.transfer import Transfer, Upload
from experts.server.hosting import files
from experts.server.hosting.carried import CarriedWeights
from experts.server.hosting.hosted_experts import HostedExperts
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.queue import Batchable, Caller, Task
from experts.server.schedule.worker import Worker
from experts.server.training.lifecycle import ServerTraining
from experts.server.training.sync import commits
from experts.wire import messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import count_rows, field, indices, optional
from experts.wire.schema import per_row_inputs

T = TypeVar("T")
Tensors = Sequence[torch.Tensor]

_MAX_BATCHED_ROWS = 64  # a larger call has already spread its fixed cost, and batching would only copy it


class RequestHandler:
    def __init__(
        self,
        hosted: HostedExperts,
        graphs: HeldGraphs,
        sessions: Sessions,
        carried: CarriedWeights,
        transfer: Transfer | None,
        training: ServerTraining | None,
        worker: Worker,
    ) -> None:
        self._hosted, self._graphs, self._sessions = hosted, graphs, sessions
        self._carried = carried
        self._transfer, self._training, self._worker = transfer, training, worker

    def program_of(self, header: Header) -> Program:
        """What a FORWARD, BACKWARD or STEP computes. It needs none of the request's tensors."""
        replicas, left_out = self._replicas_in(header), self._hosted.left_out
        for replica in replicas if left_out.terms else ():
            if why := left_out.why(replica.uid):
                raise ReplicaFault(f"its {replica.uid} is left out: {why}")
        return read_program(header, replicas)

    def plan_call(self, request: Frame, program: Program, connection: Caller) -> Task:
        if "carried" in request.header:
            try:
                request, program = self._carried.resolve(request, program)
            except Exception as error:
                raise blame(f"copying {program.name} for a client's weights", error, self._graphs) from None
        if request.op is Op.FORWARD:
            return self._forward(request, program, connection)
        if request.op is Op.STEP:
            return self._step(request, program)
        if self._training and execution.async_ids(program):  # its caller lets no other server train on it
            return self._backward(request, program)._replace(cancellable=False)
        return self._backward(request, Program(program.parts, program.join, connection.abandoned))

    def plan_other(self, request: Frame) -> Frame | Task:
        """Returns the reply itself if the request does not need the device."""
        if request.op is Op.INFO:
            if len(replicas := self._replicas_in(request.header)) != 1:
                raise FrameError(f"this request names one expert, not {len(replicas)}")
            return _ok(request, replicas[0].info())
        if request.op is Op.PING and request.header.get("aspects"):
            return _ok(request, {"aspects": [one.aspects for one in self._replicas_in(request.header)[:1]]})
        if request.op is Op.PING and request.header.get("hosted"):
            return _ok(request, self._hosted.describe())
        if request.op is Op.PING:
            return _ok(request, self._ping(request.header))
        if request.op in commits.OPS:
            uids = [replica.uid for replica in self._replicas_in(request.header)]
            if not self._training:
                raise ReplicaFault("it does not serve with --train sync")
            return self._training.plan(request, uids)
        raise FrameError(f"{request.op.name} is not a request")

    def _ping(self, header: Header) -> Header:
        named = optional(header, "not_finite", list) or ()
        self._hosted.left_out.add(uid for uid in named if type(uid) is str and uid in self._hosted.replicas)
        parked = optional(header, "park", int)
        return {
            "parked": parked is not None and self._sessions.park((field(header, "client", str), parked)),
            "graphs": len(self._graphs),
            "graph_bytes": self._graphs.nbytes,
            "sessions": len(self._sessions),
            "cache_bytes": self._sessions.nbytes,
            "carried_bytes": self._carried.nbytes,
            "stuck_s": self._worker.stuck_s(),
            "hung_s": self._worker.hung_s(),
            "closing": self._hosted.closing,
        }

    def _forward(self, request: Frame, program: Program, connection: Caller) -> Task:
        inputs, first = _read_inputs(request.header, request.tensors), program.parts[0].replica
        rows, batchable = first.size_of(inputs.tensors), None
        if first.rowwise and "alone" not in request.header and (key := _batch_key(program, inputs)):
            extra_s = rows * first.speed.forward.row_s
            batchable = Batchable(key, rows, extra_s, (request, program, inputs), _forward_batch)
        upload = None if batchable else self._send_ahead(inputs.tensors)  # a batch is copied as one

        def whole(tensors: Tensors) -> Outputs:
            own = inputs if tensors is inputs.tensors else inputs._replace(tensors=tensors)
            return self._run_forward(program, own)

        def run() -> Frame:
            try:
                is_sampled = first.calls_to_sample and not any(part.adapter for part in program.parts)
                known = self._hosted.rechecks.sample(program, inputs) if is_sampled else None
                in_pieces = partial(out_of_memory.forward_in_pieces, program, inputs)
                outputs = self._compute(inputs.tensors, upload, whole, in_pieces)
            except BaseException as error:
                raise blame(program.name, error, self._graphs) from None
            if known:
                self._hosted.rechecks.keep(known, outputs)
            held = False
            # A graph would keep the weights of an expert that was dropped while this call waited.
            if outputs.graph and all(uid in self._hosted.replicas for uid in outputs.graph.uids):
                outputs.graph.owner = connection
                held = self._graphs.hold((request.header["client"], request.request_id), outputs.graph)
            return _forward_reply(request, program, outputs, held)

        return Task(
            run, execution.predict_s(program, rows, True, False), batchable, infers=not inputs.mode.grad
        )

    def _backward(self, request: Frame, program: Program) -> Task:
        """Uses the held graph, or replays the forward if the request brings the inputs."""
        header, tensors = request.header, request.tensors
        given = indices(header, "given", 2**31)
        if len(given) > len(tensors):
            raise FrameError(f"{len(given)} gradients are named, but {len(tensors)} tensors came")
        if (request_id := optional(header, "graph", int)) is None:
            inputs = _read_inputs(header, tensors[len(given) :])
            rows, compute = program.size_of(inputs.tensors), partial(self._replay, inputs)
        elif graph := self._graphs.take((header["client"], request_id)):
            rows, compute = graph.rows, partial(self._resume, graph)
        else:
            raise GraphLost("it no longer holds the graph")
        upload = self._send_ahead(tensors)

        def run() -> Frame:
            try:
                found = compute(program, given, tensors, upload)
            except BaseException as error:
                raise blame(f"the backward of {program.name}", error, self._graphs) from None
            present = [index for index, grad in enumerate(found) if grad is not None]
            sent = [grad for grad in found if grad is not None]
            read = _files_read(program) if files.any_read else {}
            if any(not all(part.reached.values()) for part in program.parts if part.reached):
                read["unreached"] = [
                    [slot for slot, is_reached in (part.reached or {}).items() if not is_reached]
                    for part in program.parts
                ]
            return Frame(Op.OK, request.request_id, {"present": present, **read}, sent)

        return Task(run, execution.predict_s(program, rows, request_id is None, True))

    def _resume(
        self, graph: Graph, program: Program, given: list[int], tensors: Tensors, upload: Upload | None
    ) -> Grads:
        try:
            return execution.backward(
                program, graph, given, (upload.take() if upload else tensors)[: len(given)]
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        graph.inputs = graph.outputs = ()  # half used, and the replay needs its memory
        self._graphs.shed()
        raise GraphLost("it ran out of memory in the backward")

    def _replay(
        self, inputs: Inputs, program: Program, given: list[int], tensors: Tensors, upload: Upload | None
    ) -> Grads:
        def whole(tensors: Tensors) -> Grads:
            graph = self._run_forward(program, inputs._replace(tensors=tensors[len(given) :])).graph
            # No graph: these are frozen experts among trained ones, and their inputs need no gradient.
            return execution.backward(program, graph, given, tensors[: len(given)]) if graph else []

        in_pieces = partial(out_of_memory.replay_in_pieces, program, inputs, given, tensors[: len(given)])
        return self._compute(tensors, upload, whole, in_pieces)

    def _step(self, request: Frame, program: Program) -> Task:
        step, upload = StepRequest.read(request, program), self._send_ahead(request.tensors)

        def run() -> Frame:
            try:
                cache, arranged = self._sessions.open(step)
                whole = partial(sessions.step_whole, step, cache, arranged)
                if arranged is None:
                    in_pieces = partial(sessions.step_in_pieces, step, cache)
                    hidden, state = self._compute(request.tensors, upload, whole, in_pieces)
                else:  # a second attempt would make a sharded block's other ranks rearrange their rows twice
                    hidden, state = whole(upload.take() if upload else request.tensors)
            except BaseException as error:
                self._sessions.drop(step.handle)  # its client starts afresh after any failure
                raise blame(program.name, error, self._graphs) from None
            read = _files_read(program) if files.any_read else {}
            news = self._sessions.news(step.handle)
            return Frame(Op.OK, request.request_id, {"random_state": state, **read, **news}, [hidden])

        return Task(
            run, execution.predict_s(program, program.size_of([step.hidden]), True, False), infers=True
        )

    def _run_forward(self, program: Program, inputs: Inputs) -> Outputs:
        if len(program.parts) < 2:
            return execution.forward(program, inputs)
        is_long = execution.predict_s(program, program.size_of(inputs.tensors), True, False) >= LONG_S
        pauses = Pauses(self._worker, [part.replica for part in program.parts]) if is_long else None
        return execution.forward(
            program, inputs, True, pauses, self._graphs.budget_bytes - self._graphs.nbytes
        )

    def _compute(
        self,
        tensors: Tensors,
        upload: Upload | None,
        whole: Callable[[Tensors], T],
        in_pieces: Callable[[], T],
    ) -> T:
        """What `whole` makes of the tensors, unless memory runs out."""
        versions = [tensor._version for tensor in tensors]
        try:
            return whole(upload.take() if upload else tensors)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Only here has the error gone, and with it the tensors of the failed attempt.
        return out_of_memory.recover(self._graphs, tensors, versions, whole, in_pieces)

    def _send_ahead(self, tensors: Tensors) -> Upload | None:
        return self._transfer.send_ahead(tensors) if self._transfer else None

    def _replicas_in(self, header: Header) -> list[HostedReplica]:
        replicas = []
        for part in field(header, "parts", list):
            uid, identity = field(part, "uid", str), field(part, "identity", str)
            if (replica := self._hosted.replicas.get(uid)) is None:
                raise self._hosted.why_not(uid)
            if replica.identity != identity:
                raise ReplicaFault(f"its {uid} has identity {replica.identity}, not {identity:.40}")
            replicas.append(replica)
        return replicas


def blame(where: str, error: BaseException, graphs: HeldGraphs) -> ExpertsError:
    """Turns whatever a replica raised into an error that says whose fault it is. May shed `graphs`."""
    if is_out_of_memory(error):
        graphs.shed()
        return out_of_memory.refusal()
    if is_device_error(error):
        return ReplicaFault(f"its device failed: {error}")
    if isinstance(error, Refusal | FrameError | RankLost | WeightsChanged | TrainerConflict):
        return type(error)(*error.args)
    return messages.blame_module(where, error)


def _ok(request: Frame, header: Header) -> Frame:
    return Frame(Op.OK, request.request_id, header)


def _batch_key(program: Program, inputs: Inputs) -> Hashable | None:
    """Equal for calls that may run as one. A held graph or a lent generator belongs to one caller."""
    replica = program.parts[0].replica
    if program.join or inputs.wanted or inputs.trains or inputs.random_state or not replica.schemas:
        return None
    if program.parts[0].buffers or not 0 < count_rows(inputs.tensors) <= _MAX_BATCHED_ROWS:
        return None
    per_row = per_row_inputs(replica.schemas[0], inputs.tree, inputs.tensors)
    if not per_row or not all(per_row):
        return None
    shapes = [(tensor.dtype, tensor.shape[1:]) for tensor in inputs.tensors]
    weights = replica.serial, (adapter := program.parts[0].adapter) and adapter.key
    return replica.uid, weights, inputs.mode, program.parts[0].training, repr(inputs.tree), *shapes


def _forward_batch(calls: list[tuple[Frame, Program, Inputs]]) -> list[Frame] | None:
    """None if anything goes wrong: run alone, each call then gets its own result or its own error."""
    _, programs, inputs = zip(*calls, strict=True)
    sizes = [count_rows(one.tensors) for one in inputs]
    try:
        for program in programs:
            execution.check_weights(program)
        joined = [torch.cat(column) for column in zip(*(one.tensors for one in inputs), strict=True)]
        outputs = execution.forward(programs[0], inputs[0]._replace(tensors=joined))
        columns = [tensor.detach().split(sizes) for tensor in outputs.tensors]
    except BaseException:
        return None
    if outputs.buffers:  # each client keeps what its own rows did to them
        return None
    return [
        _forward_reply(request, program, outputs._replace(tensors=[column[at] for column in columns]), False)
        for at, (request, program, _) in enumerate(calls)
    ]


def _forward_reply(request: Frame, program: Program, outputs: Outputs, held: bool) -> Frame:
    header = {
        "outputs": outputs.tree,
        "differentiable": outputs.differentiable,
        "held": held,
        "versions": execution.versions(program),
        "random_state": outputs.random_state,
    }
    if outputs.random_state:
        header["drew_on"] = program.parts[0].replica.generators.kind
    if files.any_read:
        header |= _files_read(program)
    if not outputs.buffers:
        return Frame(Op.OK, request.request_id, header, outputs.tensors)
    tree, buffers = messages.flatten(outputs.buffers)
    header |= {"buffers": tree, "raw": len(buffers)}
    return Frame(Op.OK, request.request_id, header, [*outputs.tensors, *buffers])


def _files_read(program: Program) -> Header:
    return files.report(part.replica.files for part in program.parts)


def _read_inputs(header: Header, tensors: Tensors) -> Inputs:
    wanted = indices(header, "wanted", len(tensors))
    mode, state = messages.read_mode(header), optional(header, "random_state", bytes)
    return Inputs(header.get("inputs"), tensors, mode, wanted, state, header.get("trains") is True)

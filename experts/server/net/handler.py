"""What each request means: from a frame to work on a replica, and from its result to a frame."""

from __future__ import annotations  # or those of inner functions would be built on every call

from collections.abc import Callable, Container, Hashable, Mapping, Sequence

import torch

from experts.errors import (
    Busy,
    ExpertsError,
    FrameError,
    GraphLost,
    RankLost,
    Refusal,
    ReplicaFault,
    TrainerConflict,
    WeightsChanged,
)
from experts.server.compute import execution, out_of_memory
from experts.server.compute.device import is_out_of_memory
from experts.server.compute.execution import Grads, Inputs, Outputs, Program, read_program
from experts.server.compute.graphs import Graph, HeldGraphs
from experts.server.compute.sessions import Sessions, StepRequest
from experts.server.compute.transfer import Payload, Transfer
from experts.server.hosting.replica import HostedReplica
from experts.server.net.clients import Clients
from experts.server.schedule.worker import Batchable, Task
from experts.server.training.lifecycle import ServerTraining
from experts.server.training.sync import commits
from experts.wire import messages
from experts.wire.frames import Frame, Head, Header, Op, Spec, allocate
from experts.wire.messages import count_rows, field, indices, optional
from experts.wire.schema import per_row_inputs
from experts.wire.tcp import Traffic, histograms

# torch names a device's own failures from 2.8 on.
_DEVICE_FAULTS = getattr(torch, "AcceleratorError", ())
_MAX_BATCHED_ROWS = 64  # a larger call has already spread its fixed cost, and batching would only copy it
_TRANSFERRED = (Op.FORWARD, Op.BACKWARD, Op.STEP)  # a commit's tensors may be kept, and would stay pinned


class RequestHandler:
    def __init__(
        self,
        server_id: str,
        replicas: Mapping[str, HostedReplica],
        graphs: HeldGraphs,
        sessions: Sessions,
        transfer: Transfer | None,
    ) -> None:
        self._server_id = server_id
        self._replicas = replicas
        self.graphs, self.sessions = graphs, sessions
        self._transfer = transfer
        self.traffic, self.queue_s, self.compute_s = Traffic(), histograms(), histograms()
        self.training: ServerTraining | None = None
        self.clients = Clients()
        self.candidates: Container[str] = ()  # the experts that may come and go
        self.leaving: frozenset[str] = frozenset()  # no other server may count on these
        self.placing: Header = {}  # what other `--auto` servers need to plan with this one
        self.closing = False  # nor, then, on any

    def connected(self, client: str) -> bool:
        return client in self.clients

    def part_with(self, connection: Hashable) -> None:
        client = self.clients.remove(connection)
        self.graphs.drop_owned_by(connection)
        if client and self.sessions and not self.connected(client):
            self.sessions.drop_of(client)

    def greet(self, header: Header, connection: Hashable) -> str:
        """Acts on what every request carries. Returns the client's id."""
        if (meant := field(header, "server", str)) != self._server_id:
            raise ReplicaFault(f"this address now belongs to server {self._server_id}, not {meant:.40}")
        client = field(header, "client", str)
        self.clients.add(connection, client)
        for request_id in optional(header, "release", list) or ():
            if type(request_id) is int:
                self.graphs.take((client, request_id))
                self.sessions.drop((client, request_id))
        return client

    def count(self, head: Head, seconds: float, sent_bytes: int, error: BaseException | None) -> None:
        """A request has ended."""
        self.traffic.received_bytes += head.payload_bytes
        self.traffic.sent_bytes += sent_bytes
        self.traffic.count(head.op, error, seconds)

    def must_admit(self, head: Head) -> bool:
        """Whether a request is taken even with the queue full: refusing it would only make more work."""
        if head.op is Op.STEP:
            return (
                not self.closing
                and (head.header["client"], field(head.header, "session", int)) in self.sessions
            )
        return head.op is not Op.FORWARD

    def allocator(self, op: Op) -> Callable[[Spec], torch.Tensor]:
        """What makes the tensors that a request is received into."""
        return self._transfer.allocate if self._transfer and op in _TRANSFERRED else allocate

    def fetch(self, op: Op, reply: Frame) -> Frame:
        """The reply with its tensors on the host. It needs no turn."""
        if not self._transfer or op not in _TRANSFERRED:
            return reply
        try:
            return reply._replace(tensors=self._transfer.fetch(reply.tensors))
        except Exception as error:
            raise self._blame("sending the expert's result", error) from None

    def plan(self, request: Frame, connection: Hashable, receive: Callable[[], None]) -> Frame | Task:
        """Returns the reply itself if the request does not need the device.

        The request's tensors are uninitialised until `receive` fills them, so a call is planned as they
        travel.
        """
        if request.op is Op.FORWARD:
            return self._forward(request, connection, receive)
        if request.op is Op.BACKWARD:
            return self._backward(request, receive)
        receive()
        if request.op is Op.STEP:
            return self._step(request)
        if request.op is Op.INFO:
            return _ok(request, self._replica(request.header).info())
        if request.op is Op.PING and request.header.get("hosted"):
            return _ok(request, self._hosted())
        if request.op is Op.PING:
            held = {"graphs": len(self.graphs), "graph_bytes": self.graphs.nbytes}
            return _ok(request, held | {"sessions": len(self.sessions), "cache_bytes": self.sessions.nbytes})
        if request.op in commits.OPS:
            uids = [replica.uid for replica in self._parts(request.header)]
            if not self.training:
                raise ReplicaFault("it does not serve with --train sync")
            return self.training.plan(request, uids)
        raise FrameError(f"{request.op.name} is not a request")

    def _forward(self, request: Frame, connection: Hashable, receive: Callable[[], None]) -> Task:
        program = read_program(request.header, self._parts(request.header))
        inputs = _read_inputs(request.header, list(request.tensors))
        key = _batch_key(program, inputs)
        rows, batchable = program.size_of(inputs.tensors), None
        if key:
            extra_s = rows * program.parts[0].replica.speed.forward.row_s
            batchable = Batchable(key, rows, extra_s, (request, program, inputs), _forward_batch)
        cost_s = execution.predict_s(program, rows, True, False)
        receive()
        payload = (
            Payload(inputs.tensors) if key else self._payload(inputs.tensors)
        )  # a batch is copied as one

        def whole(tensors: Sequence[torch.Tensor]) -> Outputs:
            return execution.forward(
                program, inputs if tensors is inputs.tensors else inputs._replace(tensors=tensors)
            )

        def run() -> Frame:
            try:
                outputs = out_of_memory.survive(
                    self.graphs, payload, whole, lambda: out_of_memory.forward_in_pieces(program, inputs)
                )
            except BaseException as error:
                raise self._blame(program.name, error) from None
            held = False
            # A graph would keep the weights of an expert that was dropped while this call waited.
            if outputs.graph and all(uid in self._replicas for uid in outputs.graph.uids):
                outputs.graph.owner = connection
                held = self.graphs.hold((request.header["client"], request.request_id), outputs.graph)
            return _forward_reply(request, program, outputs, held)

        return Task(run, cost_s, batchable)

    def _backward(self, request: Frame, receive: Callable[[], None]) -> Task:
        """Uses the held graph, or replays the forward if the request brings the inputs."""
        header = request.header
        program = read_program(header, self._parts(header))
        given = indices(header, "given", 2**31)
        if len(given) > len(request.tensors):
            raise FrameError(f"{len(given)} gradients are named, but {len(request.tensors)} tensors came")
        rest = list(request.tensors[len(given) :])
        source: Graph | Inputs | None
        receive()  # until now the graph stays within its budget, and may be shed
        if (request_id := optional(header, "graph", int)) is None:
            source, rows = _read_inputs(header, rest), program.size_of(rest)
        elif source := self.graphs.take((header["client"], request_id)):
            rows = source.rows
        else:
            raise GraphLost("it no longer holds the graph")
        cost_s = execution.predict_s(program, rows, request_id is None, True)
        payload = self._payload(request.tensors)

        def run() -> Frame:
            try:
                if isinstance(source, Inputs):
                    found = self._replay(program, source, given, payload)
                else:
                    found = self._resume(program, source, given, payload)
            except BaseException as error:
                raise self._blame(f"the backward of {program.name}", error) from None
            present = [index for index, grad in enumerate(found) if grad is not None]
            sent = [grad for grad in found if grad is not None]
            return Frame(Op.OK, request.request_id, {"present": present}, sent)

        return Task(run, cost_s)

    def _resume(self, program: Program, graph: Graph, given: Sequence[int], payload: Payload) -> Grads:
        def run(tensors: Sequence[torch.Tensor]) -> Grads:
            return execution.backward(program, graph, given, tensors[: len(given)])

        if (found := out_of_memory.attempt(run, payload.take())) is None:
            graph.inputs = graph.outputs = ()  # half used, and the replay needs its memory
            self.graphs.shed()
            raise GraphLost("it ran out of memory in the backward")
        return found

    def _replay(self, program: Program, inputs: Inputs, given: Sequence[int], payload: Payload) -> Grads:
        def whole(tensors: Sequence[torch.Tensor]) -> Grads:
            graph = execution.forward(program, inputs._replace(tensors=tensors[len(given) :])).graph
            # No graph: these are frozen experts among trained ones, and their inputs need no gradient.
            return execution.backward(program, graph, given, tensors[: len(given)]) if graph else []

        grads = payload.tensors[: len(given)]
        return out_of_memory.survive(
            self.graphs, payload, whole, lambda: out_of_memory.replay_in_pieces(program, inputs, given, grads)
        )

    def _step(self, request: Frame) -> Task:
        program, order = read_program(request.header, self._parts(request.header)), StepRequest.read(request)
        payload = self._payload(request.tensors)

        def run() -> Frame:
            try:
                hidden, random_state = self.sessions.step(program, order, payload, self.graphs)
                return Frame(Op.OK, request.request_id, {"random_state": random_state}, [hidden])
            except BaseException as error:
                raise self._blame(program.name, error) from None

        return Task(run, execution.predict_s(program, program.size_of([order.hidden]), True, False))

    def _payload(self, tensors: Sequence[torch.Tensor]) -> Payload:
        payload = Payload(tensors)
        if self._transfer:
            try:
                self._transfer.send_ahead(payload)
            except Exception as error:
                raise self._blame("copying the inputs to the device", error) from None
        return payload

    def _hosted(self) -> Header:
        # Read on both sides of the copy: a mark is lifted once its replica has gone, or is to stay.
        marked, replicas = self.leaving, {} if self.closing else dict(self._replicas)
        marked |= self.leaving
        return {
            "keeping": {uid: replica.identity for uid, replica in replicas.items() if uid not in marked},
            "leaving": {uid: replica.identity for uid, replica in replicas.items() if uid in marked},
            **self.placing,
        }

    def _replica(self, header: Header) -> HostedReplica:
        replicas = self._parts(header)
        if len(replicas) != 1:
            raise FrameError(f"this request names one expert, not {len(replicas)}")
        return replicas[0]

    def _parts(self, header: Header) -> list[HostedReplica]:
        return [
            self._find(field(part, "uid", str), field(part, "identity", str))
            for part in field(header, "parts", list)
        ]

    def _find(self, uid: str, identity: str) -> HostedReplica:
        replica = self._replicas.get(uid)
        if replica is None and uid in self.candidates:
            raise Busy(f"it has given up {uid}")
        if replica is None:
            raise ReplicaFault(f"it does not host {uid:.200}")
        if replica.identity != identity:
            raise ReplicaFault(f"its {uid} has identity {replica.identity}, not {identity:.40}")
        return replica

    def _blame(self, where: str, error: BaseException) -> ExpertsError:
        """Turns whatever a replica raised into an error that says whose fault it is."""
        if is_out_of_memory(error):
            self.graphs.shed()
            return out_of_memory.refusal()
        if isinstance(error, _DEVICE_FAULTS):
            return ReplicaFault(f"its device failed: {error}")
        if isinstance(error, Refusal | FrameError | RankLost | WeightsChanged | TrainerConflict):
            return type(error)(*error.args)
        return messages.blame_module(where, error)


def _ok(request: Frame, header: Header) -> Frame:
    return Frame(Op.OK, request.request_id, header)


def _batch_key(program: Program, inputs: Inputs) -> Hashable | None:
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
    if not 0 < count_rows(inputs.tensors) <= _MAX_BATCHED_ROWS:
        return None
    per_row = per_row_inputs(replica.schemas[0], inputs.tree, inputs.tensors)
    if not per_row or not all(per_row):
        return None
    shapes = [(tensor.dtype, tensor.shape[1:]) for tensor in inputs.tensors]
    return replica.uid, inputs.mode, program.parts[0].training, repr(inputs.tree), *shapes


def _forward_together(programs: Sequence[Program], calls: Sequence[Inputs]) -> list[Outputs] | None:
    """None if anything goes wrong: run alone, each call then gets its own result or its own error."""
    sizes = [count_rows(call.tensors) for call in calls]
    try:
        for program in programs:
            execution.check_weights(program)
        joined = [torch.cat(column) for column in zip(*(call.tensors for call in calls), strict=True)]
        outputs = execution.forward(programs[0], calls[0]._replace(tensors=joined))
        columns = [tensor.detach().split(sizes) for tensor in outputs.tensors]
    except BaseException:
        return None
    return [outputs._replace(tensors=[column[index] for column in columns]) for index in range(len(calls))]


def _forward_batch(calls: list[tuple[Frame, Program, Inputs]]) -> list[Frame] | None:
    requests, programs, inputs = zip(*calls, strict=True)
    results = _forward_together(programs, inputs)
    if results is None:
        return None
    return [
        _forward_reply(request, program, outputs, False)
        for request, program, outputs in zip(requests, programs, results, strict=True)
    ]


def _forward_reply(request: Frame, program: Program, outputs: Outputs, held: bool) -> Frame:
    header = {
        "outputs": outputs.tree,
        "differentiable": outputs.differentiable,
        "held": held,
        "versions": execution.versions(program),
        "random_state": outputs.random_state,
    }
    return Frame(Op.OK, request.request_id, header, outputs.tensors)


def _read_inputs(header: Header, tensors: list[torch.Tensor]) -> Inputs:
    wanted = indices(header, "wanted", len(tensors))
    mode, state = messages.read_mode(header), optional(header, "random_state", bytes)
    return Inputs(header.get("inputs"), tensors, mode, wanted, state, header.get("trains") is True)

"""What each request means: from a frame to work on a replica, and from its result to a frame."""

from collections.abc import Callable, Hashable, Mapping

import torch

from experts.errors import (
    Behind,
    Busy,
    ExpertsError,
    FrameError,
    GraphLost,
    Refusal,
    ReplicaFault,
    TrainerConflict,
    WeightsChanged,
)
from experts.server import rowwise
from experts.server.graphs import Graph, HeldGraphs
from experts.server.replica import Inputs, Outputs, Replica
from experts.server.training import commits
from experts.server.training.commits import Commits
from experts.server.training.participant import Participant
from experts.server.worker import Batchable, Task
from experts.wire import messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import field, indices, optional
from experts.wire.schema import count_rows
from experts.wire.version import Version

# torch names a device's own failures from 2.8 on.
_DEVICE_FAULTS = getattr(torch, "AcceleratorError", ())


class Service:
    def __init__(self, server_id: str, replicas: Mapping[str, Replica], graphs: HeldGraphs) -> None:
        self._server_id = server_id
        self._replicas = replicas
        self.graphs = graphs
        self.commits: Commits | None = None
        self.share_state: Callable[[Frame, list[str]], Task] | None = None  # of async replicas
        self.clients: dict[Hashable, str] = {}  # whose each open connection is

    def connected(self, client: str) -> bool:
        return client in list(self.clients.values())

    def part_with(self, connection: Hashable) -> None:
        self.clients.pop(connection, None)
        self.graphs.drop_owned_by(connection)

    def greet(self, header: Header, connection: Hashable) -> str:
        """Acts on what every request carries. Returns the client's id."""
        if (meant := field(header, "server", str)) != self._server_id:
            raise ReplicaFault(f"this address now belongs to server {self._server_id}, not {meant:.40}")
        client = self.clients[connection] = field(header, "client", str)
        for request_id in optional(header, "release", list) or ():
            if type(request_id) is int:
                self.graphs.take((client, request_id))
        return client

    def plan(self, request: Frame, connection: Hashable) -> Frame | Task:
        """Returns the reply itself if the request does not need the device."""
        if request.op is Op.FORWARD:
            return self._forward(request, connection)
        if request.op is Op.BACKWARD:
            return self._backward(request)
        if request.op is Op.INFO:
            return _ok(request, self._replica(request.header).info())
        if request.op is Op.PING:
            return _ok(request, {"graphs": len(self.graphs), "graph_bytes": self.graphs.nbytes})
        if request.op is Op.STATE and self.share_state:
            return self.share_state(request, [replica.uid for replica in self._parts(request.header)])
        if request.op in commits.OPS:
            trainings = {replica.uid: replica.training for replica in self._parts(request.header)}
            participants = {uid: one for uid, one in trainings.items() if isinstance(one, Participant)}
            if not self.commits or len(participants) < len(trainings):
                raise ReplicaFault("it does not serve with --train sync")
            return self.commits.plan(request, participants)
        raise FrameError(f"{request.op.name} is not a request")

    def _forward(self, request: Frame, connection: Hashable) -> Task:
        replica = self._replica(request.header)
        inputs = _read_inputs(request.header, list(request.tensors))

        floor = messages.version(request.header, "floor")

        def run() -> Frame:
            try:
                if replica.training:
                    replica.training.check_call(floor, None)
                outputs = replica.forward(inputs)
            except BaseException as error:
                raise self._blame(replica.uid, error) from None
            held = False
            if outputs.graph:
                outputs.graph.owner = connection
                held = self.graphs.hold((request.header["client"], request.request_id), outputs.graph)
            return _forward_reply(request, replica, outputs, held)

        def run_all(calls: list[tuple[Frame, Inputs]]) -> list[Frame] | None:
            try:
                if replica.training:
                    floors = [messages.version(call.header, "floor") or Version() for call, _ in calls]
                    replica.training.check_call(max(floors), None)
            except Behind:
                return None
            results = rowwise.forward_together(replica, [inputs for _, inputs in calls])
            if results is None:
                return None
            return [
                _forward_reply(call[0], replica, out, False) for call, out in zip(calls, results, strict=True)
            ]

        rows, meter, key = (
            count_rows(inputs.tensors),
            replica.speed.forward,
            rowwise.batch_key(replica, inputs),
        )
        batchable = Batchable(key, rows, rows * meter.row_s, (request, inputs), run_all) if key else None
        return Task(run, meter.predict_s(rows), batchable)

    def _backward(self, request: Frame) -> Task:
        """Uses the held graph, or replays the forward if the request brings the inputs."""
        header, replica = request.header, self._replica(request.header)
        given = indices(header, "given", 2**31)
        if len(given) > len(request.tensors):
            raise FrameError(f"{len(given)} gradients are named, but {len(request.tensors)} tensors came")
        grads, rest = request.tensors[: len(given)], list(request.tensors[len(given) :])
        source: Graph | Inputs | None
        if (request_id := optional(header, "graph", int)) is None:
            source = _read_inputs(header, rest)
            rows = count_rows(rest)
            cost_s = replica.speed.forward.predict_s(rows) + replica.speed.backward.predict_s(rows)
        elif (source := self.graphs.take((header["client"], request_id))) and source.uid == replica.uid:
            cost_s = replica.speed.backward.predict_s(source.rows)
        else:
            raise GraphLost("it no longer holds the graph")

        credit, version = optional(header, "credit", dict), messages.version(header, "version")

        def run() -> Frame:
            try:
                if replica.training:
                    replica.training.check_call(None, version)
                    if isinstance(source, Graph) and source.version != replica.training.version:
                        raise GraphLost("its weights have changed since the forward")
                graph = replica.forward(source).graph if isinstance(source, Inputs) else source
                if graph is None:
                    raise RuntimeError("the replayed forward has no output that depends on its inputs")
                found = replica.backward(graph, given, grads, credit)
            except BaseException as error:
                raise self._blame(f"the backward of {replica.uid}", error) from None
            present = [index for index, grad in enumerate(found) if grad is not None]
            sent = [grad for grad in found if grad is not None]
            return Frame(Op.OK, request.request_id, {"present": present}, sent)

        return Task(run, cost_s)

    def _replica(self, header: Header) -> Replica:
        replicas = self._parts(header)
        if len(replicas) != 1:
            raise FrameError(f"this request names one expert, not {len(replicas)}")
        return replicas[0]

    def _parts(self, header: Header) -> list[Replica]:
        return [
            self._find(field(part, "uid", str), field(part, "identity", str))
            for part in field(header, "parts", list)
        ]

    def _find(self, uid: str, identity: str) -> Replica:
        replica = self._replicas.get(uid)
        if replica is None:
            raise ReplicaFault(f"it does not host {uid:.200}")
        if replica.identity != identity:
            raise ReplicaFault(f"its {uid} has identity {replica.identity}, not {identity:.40}")
        return replica

    def _blame(self, where: str, error: BaseException) -> ExpertsError:
        """Turns whatever a replica raised into an error that says whose fault it is."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.graphs.clear()
            return Busy("it is out of memory")
        if isinstance(error, _DEVICE_FAULTS):
            return ReplicaFault(f"its device failed: {error}")
        if isinstance(error, Refusal | FrameError | WeightsChanged | TrainerConflict):
            return type(error)(*error.args)
        return messages.blame_module(where, error)


def _ok(request: Frame, header: Header) -> Frame:
    return Frame(Op.OK, request.request_id, header)


def _forward_reply(request: Frame, replica: Replica, outputs: Outputs, held: bool) -> Frame:
    header = {
        "outputs": outputs.tree,
        "differentiable": outputs.differentiable,
        "held": held,
        "version": replica.training.version if replica.training else None,
        "random_state": outputs.random_state,
    }
    return Frame(Op.OK, request.request_id, header, outputs.tensors)


def _read_inputs(header: Header, tensors: list[torch.Tensor]) -> Inputs:
    wanted = indices(header, "wanted", len(tensors))
    mode, state = messages.read_mode(header), optional(header, "random_state", bytes)
    return Inputs(header.get("inputs"), tensors, mode, wanted, state, header.get("trains") is True)

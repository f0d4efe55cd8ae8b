"""One server's share of a call: its forward, and its backward on the held graph or else by a replay.

As on the server, a request is some *parts* and a way to join them: alone, mixed or chained.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from balancer.calls.measure import Work
from experts.client.call.adapters import CallAdapters, of_expert
from experts.client.call.compression import Compression
from experts.client.call.retry import Failure, Timeouts
from experts.client.call.runner import Attempt, Steps
from experts.client.pool.adapter import AdapterVersion
from experts.client.pool.carried import MovedBuffers
from experts.client.pool.pool import Booking, Pool
from experts.errors import FrameError, GraphLost
from experts.wire import messages
from experts.wire.codecs import RAW
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import (
    ONE_TENSOR,
    Mode,
    TrainingMode,
    Tree,
    Version,
    field,
    flatten,
    indices,
    optional,
    unflatten,
)

T = TypeVar("T")

Tensors = Sequence[torch.Tensor]
Grads = Sequence[torch.Tensor | None]


class Request(NamedTuple):
    """What a caller asks for, less its tensors."""

    tree: Tree  # of (args, kwargs)
    mode: Mode
    wanted: list[int]  # the tensors that need a gradient
    timeouts: Timeouts
    compression: Compression | None
    trains: bool = False  # a backward may follow for the remote weights' sake
    random_state: bytes | None = None
    adapters: CallAdapters | None = None
    in_backward: bool = False  # as when activation checkpointing repeats a call
    drew_on: Mapping[str, str] = {}  # then, by expert: the kind of device that the first call drew on

    @property
    def differentiated(self) -> bool:
        return self.trains or bool(self.wanted)


class Result(NamedTuple):
    tree: Tree
    tensors: Tensors
    differentiable: list[int]
    random_state: bytes | None = None  # where the experts left the generator, if they drew


class CallPart:
    """One expert's part in a call, whichever replica runs it."""

    version: Version | None = None  # of the weights that its forward ran on, and that a replay must find
    unreached: Sequence[int] = ()  # the slots to which its last backward gave no gradient
    drew_on: str | None = None  # the kind of device whose random numbers a replay must repeat
    kept_bytes = 0  # of an input that its planner holds for a replay

    def __init__(self, pool: Pool, training: TrainingMode, rows: int) -> None:
        self.pool, self.training, self.rows = pool, training, rows
        self.carried, self.buffers = pool.carried and pool.carried.version(), pool.buffers


class BackwardPass(NamedTuple):
    """What one backward brings to all of its call's shares."""

    ids: Mapping[CallPart, Header]  # of the parts that it trains: each counts once under its id
    holders: dict[CallPart, str]  # filled in with the server that ran each part
    sent: dict[CallPart, list[Attempt[Grads]]]  # filled in with the attempts that train each async part
    for_commit: bool = False  # just the parts in `ids` are to be done again, and no gradients are wanted
    returns: Mapping[Pool, Sequence[str]] = {}  # the carried weights whose gradients are wanted
    returned: dict[CallPart, Grads] | None = None  # filled in with those
    adapted: dict[CallPart, Grads] | None = None  # and with the gradients of each part's adapter

    def needs(self, part: CallPart) -> bool:
        return not self.for_commit or part in self.ids

    def ids_for(self, parts: Sequence[CallPart], server: str) -> dict[CallPart, Header]:
        """Those under which it trains there. Nothing undoes an async step, so only one server may take it."""
        return {
            part: self.ids[part]
            for part in parts
            if part in self.ids
            and all(one.replica.id == server or one.had_no_effect for one in self.sent.get(part, ()))
        }


NO_TRAINING = BackwardPass({}, {}, {})  # with no ids, nothing is written to it


class _HeldGraph:
    """A graph on a server, which is released when this handle is freed."""

    def __init__(self, booking: Booking, request_id: int) -> None:
        self.booking: Booking | None = booking  # of the forward, until the backward is booked
        self.request_id: int | None = request_id  # until the backward has used it up
        self._link = booking.replicas[0].link

    def __del__(self) -> None:
        if self.booking:
            self.booking.cancel_backward()
        if self.request_id is not None:
            self._link.release(self.request_id)


class Share:
    """Makes the attempts for some parts, on whichever server a planner has booked for them."""

    _held: _HeldGraph | None = None
    servers = 1  # on its server's host, that work on the call at once

    def __init__(self, request: Request, parts: Sequence[CallPart], join: str | None = None) -> None:
        self.request, self.parts, self._join = request, parts, join

    def forward(self, booking: Booking, tensors: Tensors, shape: Sequence[int] = ()) -> Attempt[Result]:
        """Joined parts return one tensor, whose shape must begin with `shape`."""
        read = partial(self._read_forward, shape)
        return self._attempt(booking, Op.FORWARD, self._inputs_header(), tensors, {}, read)

    def step(
        self, booking: Booking, fields: Header, tensors: Tensors, shape: Sequence[int], evicted: list[int]
    ) -> Attempt[Result]:
        """A forward on a session's cache, which `fields` describe. It adds the rows lost to `evicted`."""

        def read(booking: Booking, reply: Frame) -> Result:
            _check_one_tensor(reply, shape)
            if "files" in reply.header:
                self._compare_files(reply)
            if "evicted" in reply.header:
                evicted.extend(indices(reply.header, "evicted", fields["rows"]))
            return Result(ONE_TENSOR, reply.tensors, [], optional(reply.header, "random_state", bytes))

        for part in self.parts:
            part.carried, part.buffers = part.pool.carried and part.pool.carried.version(), part.pool.buffers
        header = {**fields, "mode": self.request.mode, "random_state": self.request.random_state}
        return self._attempt(booking, Op.STEP, header, tensors, {}, read)

    def await_adapters(self, booking: Booking) -> Steps[None]:
        """Waits while another micro-batch is bringing them to this server, so that they travel once."""
        adapters, server = self.request.adapters, booking.replicas[0].id
        while adapters and (other := adapters.on_the_way.get(server)) and not other.done:
            yield []

    def book_holder(self) -> Booking | None:
        """Books the backward on the server that holds the graph, if one does. Pass it to `backward`."""
        if not self._held or not (forward := self._held.booking):
            self._held = None
            return None
        forward.cancel_backward()
        self._held.booking = None
        reservations = [
            pool.reserve(replica, Work(work.rows, work.nbytes, forward=False, backward=True))
            for pool, replica, _, work in forward.reservations
        ]
        return Booking(reservations, forward.replicas if self._join == "chain" else ())

    def backward(
        self, booking: Booking, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass
    ) -> Attempt[Grads]:
        """Gives each wanted input's gradient. A graph is tried once, and any later attempt is a replay."""
        given = [index for index, grad in enumerate(grads) if grad is not None]
        tensors = [grad for grad in grads if grad is not None]
        held, self._held = self._held, None
        if held:
            header = {"graph": held.request_id, "wanted": self.request.wanted, "given": given}
        else:
            header = {**self._inputs_header(), "given": given}
            tensors += inputs()
        read = partial(self._read_backward, held, backward)
        ids = backward.ids and backward.ids_for(self.parts, booking.replicas[0].id)
        attempt = self._attempt(booking, Op.BACKWARD, header, tensors, ids, read, backward)
        for part in ids:
            if part.pool.membership.train == "async":
                backward.sent.setdefault(part, []).append(attempt)
                attempt.trains_alone = True
        return attempt

    def _inputs_header(self) -> Header:
        request = self.request
        return {
            "inputs": request.tree,
            "mode": request.mode,
            "wanted": request.wanted,
            "random_state": request.random_state,
            "trains": request.trains,
        }

    def _attempt(
        self,
        booking: Booking,
        op: Op,
        header: Header,
        tensors: Tensors,
        ids: Mapping[CallPart, Header],
        read: Callable[[Booking, Frame], T],
        backward: BackwardPass = NO_TRAINING,
    ) -> Attempt[T]:
        request, carries = self.request, False
        header["parts"] = named = []
        for part, replica in zip(self.parts, booking.replicas, strict=True):
            own, membership = replica.part, part.pool.membership
            if self._join == "mix":
                own = {**own, "rows": part.rows}
            if drew_on := part.drew_on or request.drew_on.get(part.pool.uid):
                own = {**own, "drew_on": drew_on}
            if part.training != request.mode.training:
                own = {**own, "training": part.training}
            if (
                part.pool.renamed
                and (was := part.carried.name if part.carried else part.version) in part.pool.renamed
            ):
                part.version, part.carried = part.pool.renamed[was], None
            if part.carried or part.buffers:
                carries = True
            if part.carried and part in ids:
                own = {**own, "backward_id": {}}
            elif not part.carried and membership.train != "frozen":
                # An async expert has no optimizer by which to tell its trainers.
                if membership.train == "async" and request.trains and (part.training or part in ids):
                    membership.untrained = False
                own = {
                    **own,
                    "floor": membership.floor,
                    "version": part.version,
                    "untrained": membership.untrained and op is not Op.BACKWARD,
                    "backward_id": ids.get(part),
                }
            named.append(own)
        if self._join:
            header["join"] = self._join
        if self.servers > 1:
            header["servers"] = self.servers
        if request.compression:
            header |= request.compression.header(op, header, len(tensors))
        timeout_s = request.timeouts.backward_s if op is Op.BACKWARD else request.timeouts.forward_s
        adapted = []
        if request.adapters and "graph" not in header:  # a held graph has its own
            adapted = [request.adapters.describe(p.pool, partial(self._rows_of, p)) for p in self.parts]
        if not (carries or (adapted and any(versions for versions, _ in adapted))):
            return Attempt(booking, op, header, tensors, timeout_s, read)
        return self._carrying(booking, op, header, tensors, timeout_s, backward, read, adapted)

    def _rows_of(self, part: Any, count: int) -> Iterable[int]:
        """For each of the part's rows, which it is of the caller's `count`."""
        return range(count)

    def _carrying(
        self,
        booking: Booking,
        op: Op,
        header: Header,
        tensors: Tensors,
        timeout_s: float,
        backward: BackwardPass,
        read: Callable[[Booking, Frame], T],
        adapted: Sequence[tuple[list[AdapterVersion], Header]],
    ) -> Attempt[T]:
        """Names the client's weights. Brings those that the server is not known to have, and the buffers."""
        server, versions = booking.replicas[0].id, [part.carried for part in self.parts if part.carried]
        for version in versions if backward.for_commit else ():
            version.values()  # which raises: the pool was given other weights than these
        header["carried"] = [
            part.carried
            and {
                "version": part.carried.name,
                "returns": list(backward.returns.get(part.pool, ())),
            }
            for part in self.parts
        ]
        missing: dict[str, object] = {one.name: one.values() for one in versions if server not in one.sent}
        evicted_by = self.request.adapters.evicted_by if self.request.adapters else set()
        terms: list[tuple[AdapterVersion, str]] = []
        for at, (needed, named) in enumerate(adapted):
            pool = self.parts[at].pool
            for one in needed:
                header["carried"][at] = named
                terms.append((one, pool.uid))
                if server in evicted_by or not one.is_on(server, pool.uid):
                    missing[f"{pool.uid} {one.name}"] = [of_expert(t, pool).contiguous() for t in one.tensors]
        buffers = [part.buffers and part.buffers.values for part in self.parts]
        if op is not Op.BACKWARD:  # another client may have trained the pool since
            header["buffers_of"] = [p.buffers and p.pool.version_of(p.buffers) for p in self.parts]
        tree, weights = flatten((missing, buffers))
        header |= {"carried_tree": tree, "carried_tensors": len(weights)}
        if "codecs" in header:
            header["codecs"] += [RAW] * len(weights)

        def read_and_note(booking: Booking, reply: Frame) -> T:
            for version in versions:
                version.sent.add(server)
            for one, uid in terms:
                one.note(server, uid)
            return read(booking, reply)

        def forget(failure: Failure) -> None:
            for version in versions:
                version.sent.discard(server)
            if isinstance(failure, GraphLost):
                evicted_by.add(server)

        attempt = Attempt(booking, op, header, [*tensors, *weights], timeout_s, read_and_note)
        attempt.on_failure = forget
        if missing and self.request.adapters and server not in evicted_by:
            self.request.adapters.on_the_way[server] = attempt
        return attempt

    def _read_forward(self, shape: Sequence[int], booking: Booking, reply: Frame) -> Result:
        header, tree = reply.header, reply.header.get("outputs")
        moved = None
        if "buffers" in header:
            reply, moved = _take_buffers(reply, len(self.parts))
        if self._join:
            _check_one_tensor(reply, shape)
        unflatten(tree, reply.tensors)  # a bad tree is the replica's fault only if it is found here
        differentiable = indices(header, "differentiable", len(reply.tensors))
        result = Result(tree, reply.tensors, differentiable, optional(header, "random_state", bytes))
        held = field(header, "held", bool)
        if "files" in header:
            self._compare_files(reply)
        for part, version in zip(self.parts, messages.versions(header, len(self.parts)), strict=True):
            if version:
                part.version = version
                part.pool.membership.saw(version)
                if part.buffers and part.pool.version_of(part.buffers) not in (None, version):
                    part.buffers = part.pool.buffers = None  # the server has passed them over
        for part in self.parts if result.random_state else ():
            part.drew_on = optional(header, "drew_on", str)
        for part, values in zip(self.parts, moved, strict=True) if moved else ():
            if values and part.pool.buffers is part.buffers and _has_present_weights(part):  # not in a replay
                part.pool.buffers = MovedBuffers(values, part.version)
        if held:
            self._held = _HeldGraph(booking, reply.request_id)
        elif booking.reservations[0].work.owes_backward:
            booking.cancel_backward()
        return result

    def _read_backward(
        self, held: _HeldGraph | None, backward: BackwardPass, booking: Booking, reply: Frame
    ) -> Grads:
        if held:
            held.request_id = None
        if "files" in reply.header:
            self._compare_files(reply)
        adapters = self.request.adapters
        wanted = count = len(self.request.wanted)
        count += sum(adapters.count(part.pool) for part in self.parts) if adapters else 0
        for part in self.parts if backward.returns else ():
            count += len(backward.returns.get(part.pool, ()))
        found: list[torch.Tensor | None] = [None] * count
        present = indices(reply.header, "present", len(found))
        if len(present) != len(reply.tensors):
            raise FrameError(f"{len(present)} gradients are named, but {len(reply.tensors)} came")
        for index, grad in zip(present, reply.tensors, strict=True):
            found[index] = grad
        if backward.ids:
            backward.holders.update(dict.fromkeys(self.parts, booking.replicas[0].id))
            unreached = optional(reply.header, "unreached", list) or [[]] * len(self.parts)
            if len(unreached) != len(self.parts) or not all(type(one) is list for one in unreached):
                raise FrameError(f"the reply should name the unused weights of {len(self.parts)} experts")
            for part, slots in zip(self.parts, unreached, strict=True):
                part.unreached = slots
        rest = iter(found[wanted:])
        if adapters and backward.adapted is not None:
            adapted = {part: [next(rest) for _ in range(adapters.count(part.pool))] for part in self.parts}
            for part, grads in adapted.items():
                adapters.check(part.pool, grads)
            backward.adapted.update(adapted)
        if backward.returned is not None:
            backward.returned.update(
                {part: [next(rest) for _ in backward.returns.get(part.pool, ())] for part in self.parts}
            )
        return found[:wanted]

    def _compare_files(self, reply: Frame) -> None:
        found = field(reply.header, "files", list)
        if len(found) != len(self.parts) or not all(type(one) is dict for one in found):
            raise FrameError(f"the reply should name the files of {len(self.parts)} experts")
        for part, digests in zip(self.parts, found, strict=True):
            part.pool.membership.saw_files(digests)


def _take_buffers(reply: Frame, parts: int) -> tuple[Frame, list[dict[str, torch.Tensor]]]:
    """The reply less each part's buffers, which are its last tensors, and those."""
    outputs = len(reply.tensors) - field(reply.header, "raw", int)
    moved = unflatten(reply.header["buffers"], reply.tensors[outputs:])
    if type(moved) is not list or len(moved) != parts or not all(type(one) is dict for one in moved):
        raise FrameError(f"the reply should have the buffers of {parts} experts")
    with torch.inference_mode(False):  # they outlive the call, and must not keep its outputs' memory
        moved = [{name: value.clone() for name, value in one.items()} for one in moved]
    return reply._replace(tensors=reply.tensors[:outputs]), moved


def _has_present_weights(part: CallPart) -> bool:
    return part.carried is (part.pool.carried and part.pool.carried.version())


def _check_one_tensor(reply: Frame, shape: Sequence[int]) -> None:
    if [tensor.shape[: len(shape)] for tensor in reply.tensors] != [tuple(shape)]:
        found = [list(tensor.shape) for tensor in reply.tensors]
        raise FrameError(
            f"the reply should be one tensor whose shape begins {list(shape)}, not {found!r:.80}"
        )

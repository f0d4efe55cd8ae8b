"""Makes a stock replica answer our requests as a `Link` would, so that calls and failover need not know."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from experts.client.stock.signature import Signature
from experts.client.stock.stream import Stream
from experts.errors import Busy, ConnectionFault, FrameError, GraphLost, UsageError
from experts.swarm.stock import Listing
from experts.wire.frames import MAX_BYTES, Frame, Header, Op
from experts.wire.link import MAX_LANES, new_id
from experts.wire.messages import count_rows
from experts.wire.tcp import HEARTBEAT_S, SILENCE_S

Tensors = Sequence[torch.Tensor]

_ELEMENT_BYTES = 16  # the widest dtype
_SLACK_BYTES = 16 << 20  # of a reply: codebooks, envelopes and an error's text


class _Inputs(NamedTuple):
    """A forward's inputs. The server keeps no graph, so its backward needs them again."""

    tensors: Tensors
    order: list[int]
    wanted: list[int]
    versions: list[int]

    @property
    def flat(self) -> list[torch.Tensor]:
        return [self.tensors[at] for at in self.order]


class _Rpc(NamedTuple):
    method: str
    tensors: Tensors
    shapes: list[list[int]]  # that are expected back
    answer: Callable[[Tensors], tuple[Header, Tensors]]  # what one of our servers would have replied


class _Clock:
    """Divides time equally among the requests in flight, since a reply does not say how long it queued."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._share_s = self._read_at = 0.0
        self.in_flight = 0

    def read(self, change: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            if self.in_flight:
                self._share_s += (now - self._read_at) / self.in_flight
            self._read_at, self.in_flight = now, self.in_flight + change
            return self._share_s


class StockLink:
    """One expert on one stock server. Thread-safe."""

    def __init__(self, listing: Listing, daemon: str) -> None:
        self.listing = listing
        self.signature: Signature | None = None
        self.down: str | None = "it has not answered yet"  # until it answers `rpc_info`
        self.has_peers = False  # the pool has servers of ours, which take any arguments
        self.late = False  # a request is waiting, so the scout should see whether the server is there
        self.silent_since = math.inf  # when it first failed to answer the scout
        self._daemon = daemon
        self._held: dict[int, _Inputs] = {}  # one for each graph that the caller keeps
        self.reset()

    def reset(self) -> None:
        self.clock = _Clock()
        self.free_lanes = threading.Semaphore(MAX_LANES)

    @property
    def full(self) -> bool:
        return self.clock.in_flight >= MAX_LANES

    def mark_stuck(self) -> None:
        """A stock server cannot say whether it is, so it is only rested like any replica that fails."""

    def report_not_finite(self, uids: Iterable[str]) -> None:
        """Nor can it be told."""

    def hear(self, answer: bytes | str, asked_at: float) -> None:
        """Takes the scout's news: an answer to `rpc_info`, or why there was none."""
        if isinstance(answer, str):
            self.silent_since = min(self.silent_since, asked_at)
            if self.down or time.monotonic() - self.silent_since >= SILENCE_S:
                self.down = answer
            return
        try:
            self.signature = Signature(answer)
        except FrameError as error:
            self.down = str(error)
        else:
            self.down, self.late, self.silent_since = None, False, math.inf

    def release(self, request_id: int) -> None:
        """Takes no lock: finalizers may call it."""
        self._held.pop(request_id, None)

    def send(
        self, op: Op, header: Header, tensors: Tensors, deadline: float, wait_for_lane: bool = True
    ) -> "_Exchange | _Answered":
        if self.down or not (signature := self.signature):
            raise ConnectionFault(self.down)
        request_id = new_id()
        if op is Op.INFO:
            return _Answered(Frame(Op.OK, request_id, signature.description))
        if op is Op.FORWARD:
            rpc = self._forward(signature, header, tensors, request_id)
        else:
            rpc = self._backward(signature, header, tensors)
        if not self.free_lanes.acquire(timeout=max(0.0, deadline - time.monotonic()) if wait_for_lane else 0):
            raise Busy(f"all {MAX_LANES} streams to it stayed in use")
        exchange = _Exchange(self, rpc, request_id)
        try:
            exchange.lane = Stream(self._daemon, self.listing, rpc.method, deadline)
            exchange.lane.send_request(rpc.tensors)
        except BaseException as error:
            exchange.end(error)
            raise
        return exchange

    def _forward(self, signature: Signature, header: Header, tensors: Tensors, request_id: int) -> _Rpc:
        inputs, rows = self._arrange(signature, header, tensors), count_rows(tensors)
        held = bool(header["trains"] or header["wanted"])

        def answer(outputs: Tensors) -> tuple[Header, Tensors]:
            if any(output.shape[:1] != (rows,) for output in outputs):
                raise FrameError(f"an output does not have the call's {rows} rows")
            if held:
                self._held[request_id] = inputs
            floating = [at for at, output in enumerate(outputs) if held and output.is_floating_point()]
            found = {"outputs": signature.output_tree, "differentiable": floating, "versions": [None]}
            return {**found, "held": held}, outputs

        return _Rpc("rpc_forward_stream", inputs.flat, _output_shapes(signature, rows), answer)

    def _backward(self, signature: Signature, header: Header, tensors: Tensors) -> _Rpc:
        given = dict(zip(header["given"], tensors, strict=False))
        if "graph" not in header:  # a replay, whose inputs follow the gradients
            inputs: _Inputs | None = self._arrange(signature, header, tensors[len(given) :])
        else:
            inputs = self._held.pop(header["graph"], None)
        if not inputs or inputs.versions != _versions(inputs.tensors):  # the replay raises torch's own error
            raise GraphLost("the forward's inputs are gone or changed")
        flat, order, wanted = inputs.flat, inputs.order, inputs.wanted
        grads = [
            given[at] if at in given else torch.zeros(shape, dtype=signature.outputs[at].dtype, device="cpu")
            for at, shape in enumerate(_output_shapes(signature, count_rows(flat)))
        ]

        def answer(found: Tensors) -> tuple[Header, Tensors]:
            sums: dict[int, torch.Tensor] = {}  # a tensor that was passed twice has two gradients
            for at, tensor, grad in zip(order, flat, found, strict=True):
                if grad.shape != tensor.shape:
                    raise FrameError(f"a gradient of shape {list(grad.shape)} came for {list(tensor.shape)}")
                grad = grad.to(tensor.dtype)
                sums[at] = sums[at] + grad if at in sums else grad
            return {"present": list(range(len(wanted)))}, [sums[at] for at in wanted]

        return _Rpc("rpc_backward_stream", [*flat, *grads], [list(tensor.shape) for tensor in flat], answer)

    def _arrange(self, signature: Signature, header: Header, tensors: Tensors) -> _Inputs:
        try:
            order = signature.order(header["inputs"], tensors)
        except UsageError as error:
            kind = Busy if self.has_peers else UsageError
            raise kind(f"{self.listing.uid} is on a hivemind server, where {error}") from None
        tensors = [tensor.detach() for tensor in tensors]
        return _Inputs(tensors, order, header["wanted"], _versions(tensors))


class _Exchange:
    """A request that has been sent. It must be ended."""

    lane: Stream | None = None  # until it has been opened
    sent_bytes = received_bytes = 0  # not counted for stock servers

    def __init__(self, link: StockLink, rpc: _Rpc, request_id: int) -> None:
        self.request_id = request_id
        self._link = link
        self._rpc = rpc
        self._began_at, self._began_share_s = time.monotonic(), link.clock.read(+1)

    def poll(self, timeout_s: float) -> Frame | None:
        """The reply, if it begins to arrive within `timeout_s`."""
        link, rpc = self._link, self._rpc
        assert self.lane
        if not self.lane.readable(min(timeout_s, HEARTBEAT_S, self.lane.deadline - time.monotonic())):
            now = time.monotonic()
            self.lane.check_time(now, self.lane.deadline)
            if link.down and now - link.silent_since >= SILENCE_S:
                raise ConnectionFault(link.down)
            link.late |= now - self._began_at >= HEARTBEAT_S
            return None
        max_bytes = min(_ELEMENT_BYTES * sum(map(math.prod, rpc.shapes)) + _SLACK_BYTES, MAX_BYTES)
        header, tensors = rpc.answer(self.lane.receive_reply(len(rpc.shapes), max_bytes))
        compute_s = link.clock.read() - self._began_share_s
        queue_s = max(0.0, time.monotonic() - self._began_at - compute_s)
        header.update(queue_s=queue_s, compute_s=compute_s, backlog_s=0.0, share=1.0)
        return Frame(Op.OK, self.request_id, header, tensors)

    def end(self, error: BaseException | None) -> None:
        link = self._link
        if self.lane:
            self.lane.close()
        link.clock.read(-1)
        link.free_lanes.release()
        if error:
            link.release(self.request_id)
        if isinstance(error, ConnectionFault):
            link.down = str(error)


class _Answered(NamedTuple):
    """A request whose reply was at hand."""

    reply: Frame
    sent_bytes: int = 0
    received_bytes: int = 0

    def poll(self, timeout_s: float) -> Frame:
        return self.reply

    def end(self, error: BaseException | None) -> None:
        pass


def _output_shapes(signature: Signature, rows: int) -> list[list[int]]:
    return [[rows, *(size or 0 for size in leaf.shape[1:])] for leaf in signature.outputs]


def _versions(tensors: Tensors) -> list[int]:
    """The counters by which autograd itself notices a change in place."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

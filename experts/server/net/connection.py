"""One client connection: read a request, wait for the device with a heartbeat, write the reply."""

import dataclasses
import logging
import select
import threading
import time
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress

from experts import allocator, cores
from experts.errors import (
    AlreadyTrained,
    Busy,
    ConnectionFault,
    ConnectionLost,
    DeviceKilled,
    ExpertsError,
    FrameError,
    RankLost,
    Refusal,
    ReplicaFault,
    TimedOut,
)
from experts.server.compute.execution import has_trained
from experts.server.compute.graphs import HeldGraphs
from experts.server.compute.sessions import Sessions
from experts.server.compute.transfer import Transfer
from experts.server.hosting.hosted_experts import HostedExperts
from experts.server.net.handler import RequestHandler, blame
from experts.server.schedule.queue import QueuedTask, Room, Task
from experts.server.schedule.worker import Worker
from experts.wire import frames, messages
from experts.wire.codecs import RAW
from experts.wire.frames import Encoded, Frame, Head, Header, Op, decoded
from experts.wire.messages import field, optional
from experts.wire.tcp import HEARTBEAT_S, OP_NAMES, Channel, Histogram, Traffic, histograms

logger = logging.getLogger(__name__)

CLIENT_SILENCE_S = 60.0  # in mid-frame; long, since a client may sit in a debugger or a long collection
_IDLE_S = 3600.0  # frees the thread and graphs of a host that vanished; a live client just dials again
_REST_S = 1.0  # idle, until its OpenMP threads end: they would shorten the spins of those at work
_SLOWEST_BYTES_PER_S = 10_000  # a 5 Mbit/s link that 64 lanes share: a slower frame only holds memory
_SMALL_HEADER_BYTES = 64 << 10  # a call to 700 experts fits
_SWELLING = 64  # the most by which a header grows when it is decoded
_CALLS = (Op.FORWARD, Op.BACKWARD, Op.STEP)

_large_headers = threading.Semaphore(8)  # being read at once, by the whole process


class Clients:
    """Contains the id of every client with an open connection. Its length is the number of connections."""

    def __init__(self, graphs: HeldGraphs, sessions: Sessions) -> None:
        self._graphs, self._sessions = graphs, sessions
        self._owners: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._owners)

    def __contains__(self, client: str) -> bool:
        return client in self._counts

    def add(self, connection: Hashable, client: str) -> None:
        """Only the connection's own thread may add or remove it."""
        if self._owners.get(connection) != client:
            self.remove(connection)
            with self._lock:
                self._owners[connection] = client
                self._counts[client] += 1

    def remove(self, connection: Hashable) -> None:
        """A graph goes with the connection that its forward came on, and a session with its client's last."""
        self._graphs.drop_owned_by(connection)
        with self._lock:
            if (client := self._owners.pop(connection, None)) is not None:
                self._counts[client] -= 1
                if not self._counts[client]:
                    del self._counts[client]
                    self._sessions.drop_of(client)


@dataclasses.dataclass(frozen=True)
class ServerContext:
    """What all of a server's connections share."""

    id: str
    hosted: HostedExperts
    graphs: HeldGraphs
    sessions: Sessions
    clients: Clients
    room: Room
    handler: RequestHandler
    worker: Worker
    transfer: Transfer | None  # on a GPU
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    queue_s: dict[str, Histogram] = dataclasses.field(default_factory=histograms)
    compute_s: dict[str, Histogram] = dataclasses.field(default_factory=histograms)


class Connection:
    def __init__(self, channel: Channel, peer: str, server: ServerContext) -> None:
        self.channel, self._peer, self._server = channel, peer, server
        self._request_id = 0
        self._spoke_at = 0.0

    def serve(self) -> None:
        """Returns when the connection is over, with its graphs released."""
        try:
            self.channel.shake_hands()
            while self._await_request():
                self._request_id = 0
                self._serve_one(*self._receive_head())
        except FrameError as error:
            logger.warning("dropped the connection from %s: %s", self._peer, error)
            with suppress(ConnectionFault):
                self.channel.send(self._error(error))
        except (ConnectionFault, TimedOut) as error:
            # Before its first full header, a peer that breaks off is a stranger and not a client that quit.
            level = logging.DEBUG if self._spoke_at else logging.WARNING
            logger.log(level, "dropped the connection from %s: %s", self._peer, error)
        finally:
            self.channel.close()
            self._server.clients.remove(self)

    def abandoned(self) -> bool:
        # A client sends nothing while it waits, so anything to read is the end of the connection.
        poll = select.poll()  # not the channel's own, which two threads cannot use at once
        try:
            poll.register(self.channel, select.POLLIN)
        except ValueError:  # closed
            return True
        return bool(poll.poll(0))

    def beat(self) -> None:
        if time.monotonic() - self._spoke_at >= HEARTBEAT_S / 4:
            self._spoke_at = time.monotonic()
            news = {"stuck_s": self._server.worker.stuck_s()}
            self.channel.nudge(frames.encode(Frame(Op.ALIVE, self._request_id, news)))

    def _await_request(self) -> bool:
        if not self.channel.readable(_REST_S):
            cores.rest()
            if not self.channel.readable(_IDLE_S):
                return False
        return not self.channel.ended()

    def _receive_head(self) -> tuple[Head, int]:
        """Also the memory that the request will take."""
        deadline = time.monotonic() + CLIENT_SILENCE_S
        prefix = self.channel.receive_prefix(deadline)
        if prefix.header_bytes <= _SMALL_HEADER_BYTES:
            head = self.channel.receive_header(prefix, deadline)
            return head, _tensor_bytes(head)
        if not _large_headers.acquire(timeout=max(0.0, deadline - time.monotonic())):
            raise TimedOut("too many large headers were arriving at once")
        try:
            head = self.channel.receive_header(prefix, deadline)
            return head, _tensor_bytes(head) + _SWELLING * prefix.header_bytes
        finally:
            _large_headers.release()

    def _serve_one(self, head: Head, nbytes: int) -> None:
        """One request, from its header to its reply."""
        self._request_id, self._spoke_at = head.request_id, time.monotonic()
        server, began, unread, program = self._server, self._spoke_at, True, None
        deadline = began + CLIENT_SILENCE_S + head.payload_bytes / _SLOWEST_BYTES_PER_S
        server.traffic.received_bytes += head.payload_bytes
        try:
            client = self._identify(head.header)
            self._admit(head, client, nbytes)
            try:
                # What needs no values is done before the tensors are read, while they are still arriving.
                program = server.handler.program_of(head.header) if head.op in _CALLS else None
                transfer = server.transfer if program else None  # a commit's tensors may be kept, pinned
                request, plan = _allocate(head, nbytes, transfer), None
                if program and head.op is Op.FORWARD and not transfer and "carried" not in head.header:
                    plan = server.handler.plan_call(request, program, self)
                unread = False
                self.channel.fill_body(head, request, deadline, self.beat)
                if program:
                    plan = plan or server.handler.plan_call(request, program, self)
                work = plan or server.handler.plan_other(request)
                reply = self._compute(work, client, head.op) if isinstance(work, Task) else work
                if transfer:
                    reply = self._fetch(reply, transfer)
                if fault := server.hosted.rechecks.failure:
                    raise ReplicaFault(fault)
                self.channel.send(encoded := _encode(reply, head.header))
                server.traffic.sent_bytes += encoded.payload_bytes
                server.traffic.count(head.op, None, time.monotonic() - began)
            finally:
                server.room.leave(client, nbytes)
        except (ConnectionFault, TimedOut):
            server.traffic.count(head.op, InterruptedError(), 0.0)  # the client's doing
            raise
        except ExpertsError as error:
            if (fault := server.hosted.rechecks.failure) and not isinstance(error, DeviceKilled | RankLost):
                raise ConnectionLost(fault) from None  # its client must count this as a crash
            malformed = isinstance(error, FrameError)
            server.traffic.count(head.op, InterruptedError() if malformed else error, 0.0)
            if unread:  # or the client would meet a reset, and never read the reason
                self.channel.skip_body(head, deadline, self.beat)
            if malformed:
                raise
            # Such as for want of memory in its step. A plain refusal would have it trained elsewhere too.
            late = isinstance(error, Refusal | ReplicaFault) and program and has_trained(program)
            self.channel.send(self._error(AlreadyTrained(*error.args) if late else error))

    def _identify(self, header: Header) -> str:
        """Acts on what every request carries. Returns the client's id."""
        server = self._server
        if (meant := field(header, "server", str)) != server.id:
            raise ReplicaFault(f"this address now belongs to server {server.id}, not {meant:.40}")
        client = field(header, "client", str)
        server.clients.add(self, client)
        if "ring" in header:
            self.channel.bring_ring(header["ring"])
        for request_id in optional(header, "release", list) or ():
            if type(request_id) is int:
                server.graphs.take((client, request_id))
                server.sessions.drop((client, request_id))
        return client

    def _admit(self, head: Head, client: str, nbytes: int) -> None:
        """Raises Busy. A full queue refuses only new work: refusing the rest would make more of it."""
        is_new = head.op is Op.FORWARD or head.op is Op.STEP
        if is_new and self._server.hosted.closing:
            raise Busy("it is shutting down")
        if head.op is Op.STEP:
            is_new = (client, field(head.header, "session", int)) not in self._server.sessions
        self._server.room.enter(client, nbytes, always=not is_new)

    def _compute(self, task: Task, client: str, op: Op) -> Frame:
        server, worker = self._server, self._server.worker
        worker.submit(job := QueuedTask(task, client, self))
        while not job.wait(HEARTBEAT_S / 2):
            self.beat()
        reply: Frame = job.result()
        queue_s, compute_s = job.started_at - job.queued_at, job.finished_at - job.started_at
        server.queue_s[OP_NAMES[op]].observe(queue_s)
        server.compute_s[OP_NAMES[op]].observe(compute_s)
        reply.header.update(
            queue_s=queue_s, compute_s=compute_s, backlog_s=worker.backlog_s(), share=job.share
        )
        return reply

    def _fetch(self, reply: Frame, transfer: Transfer) -> Frame:
        try:
            return reply._replace(tensors=transfer.fetch(reply.tensors))
        except Exception as error:
            raise blame("sending the expert's result", error, self._server.graphs) from None

    def _error(self, error: ExpertsError) -> Encoded:
        return frames.encode(Frame(Op.ERROR, self._request_id, messages.write_error(error)))


def _tensor_bytes(head: Head) -> int:
    return sum(decoded(spec).nbytes for spec in head.specs)


def _allocate(head: Head, nbytes: int, transfer: Transfer | None) -> Frame:
    """The request, with tensors to receive into."""
    if nbytes >= allocator.LARGE_BYTES:
        allocator.keep_freed_memory()
    try:
        return frames.unfilled(head, transfer.allocate if transfer else None)
    except MemoryError as error:
        raise Busy(f"it is out of memory: {error}") from None


def _encode(reply: Frame, request: Header) -> Encoded:
    if "reply_codecs" in request:
        raw = reply.header.get("raw", 0)  # its last tensors are a module's buffers
        codecs = messages.reply_codecs(request, reply.header, len(reply.tensors) - raw)
        reply.header["codecs"] = codecs + [RAW] * raw
    try:
        return frames.encode(reply)
    except (TypeError, ValueError) as error:
        raise messages.blame_module("sending the expert's result", error) from None

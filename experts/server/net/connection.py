"""One client connection: read a request, wait for the device with a heartbeat, write the reply."""

import logging
import threading
import time
from contextlib import suppress

from experts import allocator
from experts.errors import Busy, ConnectionFault, ExpertsError, FrameError, TimedOut
from experts.server.net.handler import RequestHandler
from experts.server.schedule.worker import QueuedTask, Task, Worker
from experts.wire import frames, messages
from experts.wire.frames import Encoded, Frame, Head, Op, decoded
from experts.wire.tcp import HEARTBEAT_S, OP_NAMES, Channel

logger = logging.getLogger(__name__)

CLIENT_SILENCE_S = 60.0  # in mid-frame; long, since a client may sit in a debugger or a long collection
_IDLE_S = 3600.0  # frees the thread and graphs of a host that vanished; a live client just dials again
_SLOWEST_BYTES_PER_S = 10_000  # a 5 Mbit/s link that 64 lanes share: a slower frame only holds memory
_SMALL_HEADER_BYTES = 64 << 10  # a call to 700 experts fits
_SWELLING = 64  # the most by which a header grows when it is decoded

_large_headers = threading.Semaphore(8)  # being read at once, by the whole process


class Connection:
    def __init__(self, channel: Channel, peer: str, service: RequestHandler, worker: Worker) -> None:
        self.channel = channel
        self._peer = peer
        self._service = service
        self._worker = worker
        self._request_id = 0
        self._spoke_at = 0.0

    def serve(self) -> None:
        """Returns when the connection is over, with its graphs released."""
        try:
            self.channel.shake_hands()
            while self.channel.readable(_IDLE_S) and not self.channel.ended():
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
            self._service.part_with(self)

    def abandoned(self) -> bool:
        # A client sends nothing while it waits, so anything to read is the end of the connection.
        return self.channel.readable()

    def beat(self) -> None:
        if time.monotonic() - self._spoke_at >= HEARTBEAT_S / 2:
            self._spoke_at = time.monotonic()
            self.channel.nudge(frames.encode(Frame(Op.ALIVE, self._request_id, {})))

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
        self._request_id, self._spoke_at = head.request_id, time.monotonic()
        unread, began = True, self._spoke_at
        deadline = began + CLIENT_SILENCE_S + head.payload_bytes / _SLOWEST_BYTES_PER_S

        def receive() -> None:
            nonlocal unread
            unread = False
            self.channel.fill_body(head, request, deadline, self.beat)

        try:
            client = self._service.greet(head.header, self)
            self._worker.admit(client, nbytes, always=self._service.must_admit(head))
            try:
                if nbytes >= allocator.LARGE_BYTES:
                    allocator.keep_freed_memory()
                request = self._unfilled(head)
                plan = self._service.plan(request, self, receive)
                assert not unread
                answer = self._compute(plan, client, head.op) if isinstance(plan, Task) else plan
                if "reply_codecs" in head.header:
                    answer.header["codecs"] = messages.reply_codecs(
                        head.header, answer.header, len(answer.tensors)
                    )
                reply = _encode(answer)
                self.channel.send(reply)
                self._service.count(head, time.monotonic() - began, reply.payload_bytes, None)
            finally:
                self._worker.leave(client, nbytes)
        except (ConnectionFault, TimedOut):
            self._service.count(head, 0.0, 0, InterruptedError())  # the client's doing
            raise
        except ExpertsError as error:
            malformed = isinstance(error, FrameError)
            self._service.count(head, 0.0, 0, InterruptedError() if malformed else error)
            if unread:  # or the client would meet a reset, and never read the reason
                self.channel.skip_body(head, deadline, self.beat)
            if malformed:
                raise
            self.channel.send(self._error(error))

    def _unfilled(self, head: Head) -> Frame:
        try:
            return frames.unfilled(head, self._service.allocator(head.op))
        except MemoryError as error:
            raise Busy(f"it is out of memory: {error}") from None

    def _compute(self, task: Task, client: str, op: Op) -> Frame:
        job = QueuedTask(task, client, self)
        self._worker.submit(job)
        while not job.wait(HEARTBEAT_S):
            self.beat()
        if job.reply is None:
            assert job.error
            error, job.error = job.error, None  # its traceback leads back to the job, and holds tensors
            try:
                raise error
            finally:
                del error
        self._service.queue_s[OP_NAMES[op]].observe(job.started_at - job.queued_at)
        self._service.compute_s[OP_NAMES[op]].observe(job.finished_at - job.started_at)
        job.reply.header.update(
            queue_s=job.started_at - job.queued_at,
            compute_s=job.finished_at - job.started_at,
            backlog_s=self._worker.backlog_s(self),
            share=job.share,
        )
        return self._service.fetch(op, job.reply)

    def _error(self, error: ExpertsError) -> Encoded:
        return frames.encode(Frame(Op.ERROR, self._request_id, messages.write_error(error)))


def _tensor_bytes(head: Head) -> int:
    return sum(decoded(spec).nbytes for spec in head.specs)


def _encode(reply: Frame) -> Encoded:
    try:
        return frames.encode(reply)
    except (TypeError, ValueError) as error:
        raise messages.blame_module("sending the expert's result", error) from None

"""A process's connections to one server, shared by everything that calls it.

A link is a stack of lanes. A request has a lane to itself until its reply, so the calling thread does
its own I/O, a small call never waits behind a large one, and closing the lane cancels the request.
"""

import itertools
import os
import queue
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar

import torch

from experts import cores
from experts.errors import Busy, ConnectionFault, ExpertsError, FrameError, Overtaken
from experts.wire import frames, messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.tcp import SILENCE_S, Address, Channel

MAX_LANES = 64  # requests in flight to one server: enough to fill a batch, and far below `ulimit -n`
_MAX_RELEASES = 1 << 16  # past this the server's graph budget does the freeing
_TEND_S = 0.1  # how long a freed graph outlives its client's when no request carries the news
_PROBE_S = (0.1, 2.0)  # first and longest pause between pings of a server that is down
_STALLED_S = (1.5, 0.5)  # of silence, which is three missed heartbeats, and of a device being overdue
_PAUSE_EXPERT_S = 5e-4  # more for each expert: collecting garbage among thousands stops a server for a second

Dial = Callable[[float, bool], Channel]  # from a deadline, and whether it is only for a ping

stuck: set[str] = set()  # the ids of the servers that `Link.mark_stuck` has marked
reply_allocator: ContextVar[frames.Allocator | None] = ContextVar("reply_allocator", default=None)


class Exchange:
    """A request that has been sent. It must be ended, and ending it before the reply cancels it."""

    stuck_s = 0.0  # for how long the server's device had been overdue, at its last heartbeat

    def __init__(self, link: "Link", lane: Channel, request_id: int, deadline: float) -> None:
        self.request_id = request_id
        self.lane = lane
        self._link = link
        self._deadline = deadline
        self._heard = time.monotonic()
        self._answered = False
        self.sent_bytes = self.received_bytes = 0  # of tensors

    def end(self, error: BaseException | None) -> None:
        self._link.put_back(self.lane, reusable=self._answered)
        if isinstance(error, ConnectionFault):
            self._link.mark_down(error)

    def poll(self, timeout_s: float) -> Frame | None:
        """The reply, if it begins to arrive within `timeout_s`. Raises what the server or connection did."""
        until = min(time.monotonic() + timeout_s, self._deadline)
        while self.lane.readable(min(until, self._heard + SILENCE_S) - time.monotonic()):
            head = self.lane.receive_head(self._deadline)
            reply = self.lane.receive_body(head, self._deadline, reply_allocator.get())
            self._heard = time.monotonic()
            if reply.op is Op.ERROR:
                self._answered = reply.request_id == self.request_id
                raise messages.read_error(reply.header)
            if reply.request_id != self.request_id or reply.op not in (Op.OK, Op.ALIVE):
                raise FrameError(f"got {reply.op.name} {reply.request_id} for request {self.request_id}")
            if reply.op is Op.OK:
                self.received_bytes = head.payload_bytes
                self._answered = True
                return reply
            self.stuck_s = messages.optional(reply.header, "stuck_s", float) or 0.0
        self.lane.check_time(self._heard, self._deadline)
        return None

    def stalled(self, experts: int) -> bool:
        """Right after a `poll`: whether the server seems frozen, or its device hung."""
        silent_s, stuck_s = (limit_s + experts * _PAUSE_EXPERT_S for limit_s in _STALLED_S)
        return time.monotonic() - self._heard > silent_s or self.stuck_s > stuck_s


class Link:
    """Get one from `link_to`. Its lanes close when the last reference goes."""

    def __init__(self, server_id: str, address: Address, dial: Dial) -> None:
        self.server_id = server_id
        self.dial = dial
        self.address = address
        self.on_cpu = True  # whether the server may compute there
        self.down: str | None = None  # why the server is unreachable, until it answers a ping
        self._idle: list[Channel] = []
        weakref.finalize(self, _close_all, self._idle)
        weakref.finalize(self, stuck.discard, server_id)
        self.reset()

    def reset(self) -> None:
        self._idle.clear()
        # Not a Semaphore, which is slower, and whose inner lock Ctrl-C can leave held.
        self._free_lanes: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(MAX_LANES):
            self._free_lanes.put(None)
        self._releases: deque[int] = deque(maxlen=_MAX_RELEASES)
        self._not_finite: set[str] = set()  # the experts that the next ping reports
        self._pinger: threading.Thread | None = None
        self._probe_at, self._probe_pause_s = 0.0, _PROBE_S[0]

    @property
    def full(self) -> bool:
        """Whether a request would have to wait for a lane."""
        return self._free_lanes.empty()

    def request(
        self, op: Op, header: Header, tensors: Sequence[torch.Tensor], deadline: float, watch: int = 0
    ) -> Frame:
        """If it is to `watch` a server of so many experts, raises Overtaken once that has `stalled`."""
        exchange = self.send(op, header, tensors, deadline)
        try:
            while not (reply := exchange.poll(_TEND_S if watch else SILENCE_S)):
                if watch and exchange.stalled(watch):
                    raise Overtaken("it seems to be frozen or hung")
        except BaseException as error:
            exchange.end(error)
            raise
        exchange.end(None)
        return reply

    def send(
        self,
        op: Op,
        header: Header,
        tensors: Sequence[torch.Tensor],
        deadline: float,
        wait_for_lane: bool = True,
    ) -> Exchange:
        """Raises at once if the server is known to be down, and Busy if no lane frees up in time."""
        if self.down and op is not Op.PING:
            raise ConnectionFault(self.down)
        header = {**header, "server": self.server_id, "client": _registry.client_id}
        if self._releases:
            header["release"] = self._take_releases()
        request_id = new_id()
        encoded = frames.encode(Frame(op, request_id, header, tensors))
        lane = None
        try:
            lane = self._take_lane(deadline, wait_for_lane, op is Op.PING)
            if tensors and lane.same_host and self.on_cpu:  # it needs the cores on which our threads spin
                cores.computing = threading.current_thread().native_id or 0
                cores.rest()
            if terms := lane.offer_ring(encoded.payload_bytes):
                encoded = frames.encode(Frame(op, request_id, {**header, "ring": terms}, tensors))
            lane.send(encoded, deadline)
        except BaseException as error:
            if lane:
                self.put_back(lane, reusable=False)
            if isinstance(error, ConnectionFault):
                self.mark_down(error)
            raise
        exchange = Exchange(self, lane, request_id, deadline)
        exchange.sent_bytes = encoded.payload_bytes
        return exchange

    def release(self, request_id: int) -> None:
        """Lets the server drop the graph or session with this id. Takes no lock: finalizers may call it."""
        self._releases.append(request_id)

    def put_back(self, lane: Channel, reusable: bool) -> None:
        if reusable:
            self._idle.append(lane)
        else:
            lane.close()
        self._free_lanes.put(None)

    def mark_down(self, error: ConnectionFault) -> None:
        self._probe_at = time.monotonic() + self._probe_pause_s
        self._probe_pause_s = min(2 * self._probe_pause_s, _PROBE_S[1])
        self.down = str(error)
        _close_all(self._idle)  # after a partition, each would cost a probe its whole timeout

    def mark_stuck(self) -> None:
        """It was far too late with a request, and is a last resort until a ping finds its device free."""
        self._probe_at = 0.0
        stuck.add(self.server_id)

    def report_not_finite(self, uids: Iterable[str]) -> None:
        """Tells the server that these gave NaN or inf where other replicas did not."""
        self._not_finite |= set(uids)

    def tend(self) -> None:
        """Probes a server that is down or stuck, or delivers news, without ever blocking the caller."""
        in_doubt = self.down or self.server_id in stuck
        due = time.monotonic() >= self._probe_at if in_doubt else bool(self._releases or self._not_finite)
        if due and not (self._pinger and self._pinger.is_alive()):
            self._pinger = threading.Thread(target=self._ping, name="experts-ping", daemon=True)
            self._pinger.start()

    def _ping(self) -> None:
        uids, self._not_finite = self._not_finite, set()
        try:
            reply = self.request(Op.PING, {"not_finite": list(uids)}, (), time.monotonic() + 2 * SILENCE_S)
        except ExpertsError:
            self._probe_at = time.monotonic() + self._probe_pause_s
            return
        self.down, self._probe_pause_s = None, _PROBE_S[0]
        if reply.header.get("stuck_s"):
            self._probe_at = time.monotonic() + _PROBE_S[1] / 4
        else:
            stuck.discard(self.server_id)

    def _take_releases(self) -> list[int]:
        taken = []
        with suppress(IndexError):
            while True:
                taken.append(self._releases.popleft())
        return taken

    def _take_lane(self, deadline: float, wait: bool, probing: bool) -> Channel:
        try:
            self._free_lanes.get(wait, max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            raise Busy(f"all {MAX_LANES} connections to it stayed in use") from None
        try:
            while self._idle:
                try:
                    lane = self._idle.pop()
                except IndexError:  # another thread was quicker
                    break
                if not lane.readable():
                    return lane
                lane.close()  # an idle lane with something to read has been closed by the server
            _registry.keep_tending()  # a forked child has its parent's links, but not the thread
            return self.dial(deadline, probing)
        except BaseException:
            self._free_lanes.put(None)
            raise


def _close_all(lanes: list[Channel]) -> None:
    with suppress(IndexError):
        while True:
            lanes.pop().close()


class _Registry:
    """Every live link, and the one thread that tends them while there are any."""

    _tending: bool

    def __init__(self) -> None:
        self._links: weakref.WeakValueDictionary[Hashable, Link] = weakref.WeakValueDictionary()
        self.request_ids = itertools.count(1)  # a fork goes on counting: it has its parent's handles
        self._start()

    def link_to(self, server_id: str, address: Address, dial: Dial, via: Hashable) -> Link:
        """`dial` is used only if there is no link yet with this `via`, which stands for how it dials."""
        with self._lock:
            link = self._links.get((server_id, address, via))
            if link is None:
                link = self._links[server_id, address, via] = Link(server_id, address, dial)
        cores.take_charge()
        self.keep_tending()
        return link

    def keep_tending(self) -> None:
        with self._lock, suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
            if not self._tending:
                threading.Thread(target=self._run, name="experts-links", daemon=True).start()
                self._tending = True

    def after_fork(self) -> None:
        self._start()
        for link in list(self._links.values()):
            link.reset()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._tending = False
        # The process's and not a link's: a server that was unlisted for a while must still know us.
        self.client_id = secrets.token_hex(8)

    def _run(self) -> None:
        with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
            while self._tend():
                cores.tend()
                time.sleep(_TEND_S)

    def _tend(self) -> bool:
        with self._lock:
            links = list(self._links.values())
            self._tending = bool(links)
        for link in links:
            link.tend()
        return bool(links)


def new_id() -> int:
    """One that no request of this process has."""
    return next(_registry.request_ids)


_registry = _Registry()
link_to = _registry.link_to
os.register_at_fork(after_in_child=_registry.after_fork)

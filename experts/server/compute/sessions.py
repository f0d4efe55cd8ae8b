"""Sessions' caches, under a byte budget, and the step that uses one."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from experts.errors import Busy, FrameError, GraphLost, NeedsRandomness
from experts.kv_cache import MAX_ROWS, KVCache, Step
from experts.row_groups import runs_of
from experts.server.compute import execution, out_of_memory
from experts.server.compute.device import hand_over
from experts.server.compute.execution import Part, Program, chain
from experts.server.compute.graphs import Handle
from experts.server.hosting.replica import HostedReplica
from experts.wire.frames import Frame, Header
from experts.wire.messages import Mode, field, indices, optional, read_mode

IDLE_S = 600.0  # frees the caches of a host that vanished; a live client rebuilds its own
_BASE_BYTES = 4096  # counted for every session, so that the number of empty ones is bounded too
_ROW_BYTES = 16  # and for every row

Stepped = tuple[torch.Tensor, bytes | None]  # the output, and where the random stream stands if drawn on


class Arrangement(NamedTuple):
    serial: int  # so that it is applied once
    order: list[int]
    lengths: list[int]


class StepRequest(NamedTuple):
    """A STEP request."""

    program: Program
    handle: Handle
    rows: int  # in the whole session
    first: int
    starts: list[int]
    arrangement: Arrangement | None
    idle: int  # so many of the last rows are kept only in case they are wanted again
    tail: int | None
    hidden: torch.Tensor
    positions: torch.Tensor
    mode: Mode
    random_state: bytes | None

    @classmethod
    def read(cls, request: Frame, program: Program) -> "StepRequest":
        header = request.header
        rows, first = field(header, "rows", int), field(header, "first", int)
        starts, tail = indices(header, "starts", 2**31), optional(header, "tail", int)
        if not (starts and 0 <= first <= rows - len(starts) and rows <= MAX_ROWS and (tail or 0) >= 0):
            raise FrameError(f"{len(starts)} rows from {first} on are not within {rows} (at most {MAX_ROWS})")
        if len(request.tensors) != 2:
            raise FrameError(f"a step has two tensors, not {len(request.tensors)}")
        hidden, positions = request.tensors
        is_per_token = positions.ndim == 2 or positions.shape[2:] == (2,)
        if positions.dtype is not torch.int64 or not positions.numel() or not is_per_token:
            raise FrameError(
                f"positions should be int64 [rows, tokens], not {positions.dtype} {positions.shape}"
            )
        if positions.shape[:2] != hidden.shape[:2] or len(positions) != len(starts):
            raise FrameError(f"{len(starts)} rows came with shapes {hidden.shape} and {positions.shape}")
        arrangement = None
        if (order := optional(header, "order", list)) is not None:
            if len(order) != rows or not all(type(source) is int for source in order):
                raise FrameError(f"the order should name a source for each of {rows} rows")
            if len(lengths := indices(header, "lengths", 2**31)) != rows:
                raise FrameError(f"an order of {rows} rows came with {len(lengths)} lengths")
            arrangement = Arrangement(field(header, "serial", int), order, lengths)
        idle = max(0, min(optional(header, "idle", int) or 0, rows - first - len(starts)))
        handle = (field(header, "client", str), field(header, "session", int))
        if any(
            p.adapter and p.adapter.choices and len(p.adapter.choices) != len(starts) for p in program.parts
        ):
            raise FrameError(f"a step should choose an adapter for each of its {len(starts)} rows")
        mode = Mode(False, False, read_mode(header).autocast)
        state = optional(header, "random_state", bytes)
        # A session runs wholly in eval mode.
        parts = [
            p._replace(training=None, adapter=p.adapter and p.adapter.without_dropout())
            if p.training or p.adapter
            else p
            for p in program.parts
        ]
        program = Program(parts, chain)
        return cls(
            program, handle, rows, first, starts, arrangement, idle, tail, hidden, positions, mode, state
        )


class _Session:
    def __init__(self, program: Program, grant: Callable[[int], None]) -> None:
        self.uids = [part.replica.uid for part in program.parts]
        self._token_bytes = sum(part.replica.token_bytes for part in program.parts) or 1
        self._state_bytes = sum(part.replica.row_bytes for part in program.parts)
        self.cache = KVCache(partial(_ask_for, grant, self._state_bytes, self._token_bytes))
        self.serial = self.nbytes = self.rows = 0
        self.used_at = time.monotonic()
        self.idle: Sequence[int] = ()  # the rows that may be evicted, the least wanted last
        self.parked = False  # all of it may be
        self.has_lost_rows = False  # of which its client has yet to hear

    def spare_bytes(self) -> int:
        """What it holds beyond the room of the rows that are in use."""
        if self.parked:
            return self.nbytes
        idle, (seats, slots) = set(self.idle), self.cache.size
        rooms = [one.room for row, one in enumerate(self.cache.extents) if one.room and row not in idle]
        return (seats - len(rooms)) * self._state_bytes + (slots - sum(rooms)) * self._token_bytes

    def shed(self) -> None:
        """Half of its idle rows at once, since all the others move."""
        lengths = self.cache.lengths
        held = [row for row in self.idle if 0 <= row < len(lengths) and lengths[row]]
        self.has_lost_rows |= bool(held)
        self.cache.compact(set(held[len(held) // 2 :]))


def _ask_for(grant: Callable[[int], None], seat_bytes: int, slot_bytes: int, seats: int, slots: int) -> None:
    grant(_BASE_BYTES + seats * seat_bytes + slots * slot_bytes)


class Sessions:
    """A session opens with its first step. A full budget evicts idle rows, and then refuses growth."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.nbytes = 0
        self._sessions: dict[Handle, _Session] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._sessions)

    def __contains__(self, handle: Handle) -> bool:
        return handle in self._sessions

    def open(self, request: StepRequest) -> tuple[KVCache, list[int] | None]:
        """The step's cache, and how its rows have just been rearranged. Needs the device's turn."""
        execution.check_weights(request.program)
        session, arranged = self._find_or_start(request.handle, request.program), None
        session.used_at, session.rows = time.monotonic(), request.rows
        cache, session.parked, busy = session.cache, False, request.rows - request.idle
        if request.arrangement and request.arrangement.serial != session.serial:
            session.serial, arranged, lengths = request.arrangement
            wanted = set(arranged[:busy])
            session.idle = [source for source in arranged[busy:] if source not in wanted]
            self._with_room(partial(cache.arrange, arranged, lengths))
        session.idle = range(busy, request.rows)
        if not cache.can_resume(request.first, request.starts):
            raise GraphLost("it no longer holds the session")
        self._with_room(partial(cache.begin, request.rows, request.first, request.starts, request.positions))
        return cache, arranged

    def park(self, handle: Handle) -> bool:
        """Lets the whole session be evicted, until its next step. False if it has gone already."""
        if session := self._sessions.get(handle):
            session.parked = True
        return session is not None

    def news(self, handle: Handle) -> Header:
        """For the reply to a step: its empty rows, if some have been evicted since the last."""
        if not (session := self._sessions.get(handle)) or not session.has_lost_rows:
            return {}
        session.has_lost_rows = False
        return {"evicted": [row for row in session.idle if not session.cache.lengths[row]]}

    def needed_bytes(self) -> int:
        """Those that no eviction would free."""
        return max(0, self.nbytes - sum(one.spare_bytes() for one in list(self._sessions.values())))

    def drop(self, handle: Handle) -> None:
        with self._lock:
            if session := self._sessions.pop(handle, None):
                self.nbytes -= session.nbytes

    def drop_of(self, client: str) -> None:
        for handle in [handle for handle in list(self._sessions) if handle[0] == client]:
            self.drop(handle)

    def drop_idle(self) -> None:
        for handle, session in list(self._sessions.items()):
            if time.monotonic() > session.used_at + IDLE_S:
                self.drop(handle)

    def _with_room(self, grow: Callable[[], object]) -> None:
        """Evicts, from whichever session has the most to spare, until `grow` gets its room. Raises Busy."""
        while True:
            try:
                grow()
                return
            except Busy:
                spare = {handle: one for handle, one in list(self._sessions.items()) if one.spare_bytes()}
                if not spare:
                    raise
            handle = max(spare, key=lambda handle: spare[handle].spare_bytes())
            if spare[handle].parked:
                self.drop(handle)
            else:
                with suppress(GraphLost):  # its client has just left
                    spare[handle].shed()

    def _find_or_start(self, handle: Handle, program: Program) -> _Session:
        uids = [part.replica.uid for part in program.parts]
        if (session := self._sessions.get(handle)) is None:
            session = _Session(program, partial(self._grant, handle))
            with self._lock:
                self._sessions[handle] = session
        elif session.uids != uids:
            raise FrameError(f"this session is for {session.uids[0]} to {session.uids[-1]}")
        return session

    def _grant(self, handle: Handle, nbytes: int) -> None:
        with self._lock:
            if (session := self._sessions.get(handle)) is None:
                raise GraphLost("it no longer holds the session")
            others, nbytes = self.nbytes - session.nbytes, nbytes + session.rows * _ROW_BYTES
            if others + nbytes > self.budget_bytes:
                raise Busy(
                    f"its cache is full: this session needs {nbytes:,} bytes, others hold {others:,}, "
                    f"and --cache-bytes is {self.budget_bytes:,}"
                )
            self.nbytes, session.nbytes = others + nbytes, nbytes


def step_whole(
    request: StepRequest, cache: KVCache, arranged: list[int] | None, tensors: Sequence[torch.Tensor]
) -> Stepped:
    (hidden, positions), device = tensors, request.program.parts[0].replica.device
    step = cache.begin(request.rows, request.first, request.starts, positions.to(device), request.positions)
    step.order = arranged
    parts, state = request.program.parts, request.random_state
    mixed = [part.adapter for part in parts if part.adapter and part.adapter.choices]
    if not mixed or (all(map(int.__lt__, step.starts, step.ends)) and all(one.mixes_rows() for one in mixed)):
        step.mixes_adapters = bool(mixed)
        return _run(request, step, hidden.to(device), state)
    outputs = []  # of neighbouring rows that have the same adapters
    for _, rows in runs_of(list(zip(*(one.choices or () for one in mixed), strict=True))):
        own = Program([_of_row(part, rows.start) for part in parts], chain)
        piece = Step(
            cache,
            request.first + rows.start,
            request.starts[rows],
            positions[rows].to(device),
            request.positions[rows],
        )
        piece.order, arranged = arranged, None
        output, after = _run(request._replace(program=own), piece, hidden[rows].to(device), state)
        outputs.append(output)
        state = after or state
    return torch.cat(outputs), state


def _of_row(part: Part, row: int) -> Part:
    adapter = part.adapter
    return part._replace(adapter=adapter.only(adapter.choices[row])) if adapter and adapter.choices else part


def step_in_pieces(request: StepRequest, cache: KVCache) -> Stepped:
    if not out_of_memory.may_split(request.program, training=False):
        raise out_of_memory.refusal()
    device = request.program.parts[0].replica.device
    first, starts, positions = request.first, request.starts, request.positions
    cache.begin(request.rows, first, starts, positions)  # the cache needs room for them all

    def run(rows: slice) -> torch.Tensor:
        step = Step(cache, first + rows.start, starts[rows], positions[rows].to(device), positions[rows])
        try:
            return _run(request, step, request.hidden[rows].to(device, copy=True), None)[0].cpu()
        except NeedsRandomness:  # the pieces would not draw what the whole step does
            raise out_of_memory.refusal() from None

    return torch.cat([hidden for _, hidden in out_of_memory.in_pieces(len(starts), run)]), None


def _run(request: StepRequest, step: Step, hidden: torch.Tensor, state: bytes | None) -> Stepped:
    def run_block(replica: HostedReplica, x: torch.Tensor) -> torch.Tensor:
        y = replica.forward_cached(x, step) if replica.forward_cached else replica.module(x)
        if not isinstance(y, torch.Tensor) or y.ndim < 2:
            raise TypeError(f"{replica.uid} should return one tensor of shape [rows, tokens, ...]")
        return y

    program, step.tail = request.program, request.tail
    first, blocks = program.parts[0].replica, [partial(run_block, part.replica) for part in program.parts]
    started, size = first.clock.start(), program.size_of([hidden])
    with torch.inference_mode():
        hidden, _, state = execution.run_parts(program, request.mode, state, [hidden], {}, blocks)
    step.finish()
    if step.tail is not None:
        hidden = hidden[:, max(0, hidden.shape[1] - step.tail) :].contiguous()
    if not first.on_cpu:
        hidden = hand_over(hidden)
    execution.count_forward(program, size, first.clock.stop(started))
    return hidden, state

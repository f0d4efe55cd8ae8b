"""A call of any kind, from its arguments to its gradients. The rules of randomness and training are here.

What differs between an expert, a mixture and a chain is only their *planner*, which decides which servers
get what.
"""

import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils.module_tracker import ModuleTracker

from experts.client.call import recompute
from experts.client.call.adapters import CallAdapters
from experts.client.call.compression import Compression
from experts.client.call.info import ledger_of
from experts.client.call.retry import Timeouts, await_lookups, train_modes
from experts.client.call.runner import Steps, run
from experts.client.call.share import NO_TRAINING, BackwardPass, CallPart, Grads, Request, Result, Tensors
from experts.client.observe.stopwatch import CLIENT, timed
from experts.client.pool.ledger import KeptBackward, Ledger, LedgerEntry
from experts.client.pool.pool import Pool
from experts.errors import NeedsRandomness
from experts.wire.frames import DTYPE_NAMES, Header, to_bytes
from experts.wire.messages import ONE_ARGUMENT, Mode, TrainingMode, Tree, flatten

_lent = threading.Lock()  # the process's generator
_making_handles = threading.Lock()
_autograd = ModuleTracker()  # never entered: it tells whether this thread is in a backward


class Planner(Protocol):
    @property
    def parts(self) -> Sequence[CallPart]:
        """Complete once the forward has ended."""

    def forward(self, tensors: Tensors) -> Steps[Result]: ...

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass) -> Steps[Grads]:
        """The gradient of each wanted input. `inputs` is called only for the sake of a replay."""


def describe_call(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    training: TrainingMode,
    timeouts: Timeouts,
    compression: Compression | None,
) -> tuple[Request, Tensors]:
    """Captures the arguments, and the switches that are set in this thread right now."""
    plain = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
    tree, tensors = (ONE_ARGUMENT, list(args)) if plain else flatten((args, kwargs))
    return describe_tensors(tree, tensors, training, timeouts, compression), tensors


def describe_tensors(
    tree: Tree, tensors: Tensors, training: TrainingMode, timeouts: Timeouts, compression: Compression | None
) -> Request:
    grad = torch.is_grad_enabled()
    wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad] if grad else []
    mode = Mode(training, grad, autocast_of(tensors))
    return Request(tree, mode, wanted, timeouts, compression, in_backward=_autograd.is_bw)


def autocast_of(tensors: Tensors) -> str | None:
    """The name of the dtype that is in force on the first tensor's device."""
    return autocast_on("cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type)


def autocast_on(device_type: str) -> str | None:
    available = device_type == "cpu" or torch.amp.is_autocast_available(device_type)
    if available and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        return DTYPE_NAMES[dtype] if dtype in (torch.float16, torch.bfloat16) else None
    return None


class Call:
    """A forward on the experts of `pools`, and the backwards that may follow it.

    `random_modes` is where its module remembers the modes in which they draw.
    Raises RemoteExpertError or NoReplicaError. All else is retried elsewhere.
    """

    _planner: Planner
    weights: Tensors = ()  # that it trains: first adapters' and carried ones, whose gradients come back
    _returns: Mapping[Pool, Sequence[str]] = {}

    def __init__(
        self,
        request: Request,
        pools: Sequence[Pool],
        random_modes: set[TrainingMode],
        plan: Callable[[Request, Tensors], Planner],
    ) -> None:
        if new := [pool for pool in pools if not pool.membership.looked_up]:
            await_lookups(new, request.timeouts)
        # Whether they train decides what autograd must record, so it has to be known first.
        if request.mode.grad and [pool for pool in pools if pool.membership.train != "frozen"]:
            request = request._replace(trains=self._find_weights(pools, request.timeouts))
        if request.adapters is None and [pool for pool in pools if pool.adapter]:
            request = request._replace(adapters=CallAdapters.of(pools, request.mode.grad, request.timeouts))
        if request.adapters and request.adapters.trained:
            self.weights, request = [*request.adapters.trained, *self.weights], request._replace(trains=True)
        self.request, self._pools, self._random_modes, self._plan = request, pools, random_modes, plan

    def forward(self, tensors: Tensors) -> Result:
        return with_randomness(self.request, self._random_modes, partial(self._forward, tensors))

    def backward(
        self, grads: Grads, inputs: Callable[[], Tensors], train: bool, skipped: Container[int] = ()
    ) -> Grads:
        """The gradients of the wanted inputs, and if it is to `train`, then of adapters and carried weights.

        `skipped` has the ids of the handles that this backward is not for.
        """
        planner = self._planner
        if not train:
            return run(planner.backward(grads, inputs, NO_TRAINING))
        ids: dict[CallPart, Header] = {}
        entries: dict[CallPart, tuple[Ledger, LedgerEntry]] = {}
        for part in planner.parts:
            if part.pool.membership.train == "async":
                ids[part] = {"id": secrets.token_hex(8)}
            elif (ledger := part.pool.ledger) and (
                slots := {
                    slot
                    for slot, one in self._slots.get(part.pool, {}).items()
                    if one is None or (one.requires_grad and id(one) not in skipped)
                }
            ):
                entries[part] = ledger, ledger.new_entry(slots)
                ids[part] = ledger.id_of(entries[part][1])
        backward = BackwardPass(ids, {}, {}, False, self._returns, {} if self._returns else None, {})
        try:
            found = run(planner.backward(grads, inputs, backward))
        finally:
            backward.sent.clear()  # they lead back to it, and hold tensors
        if counted := {part: pair for part, pair in entries.items() if part in backward.holders}:
            self._keep(counted, grads, inputs, backward)
        if adapters := self.request.adapters:
            adapted = backward.adapted or {}  # in the parts' order, since the sums are rounded
            found = [*found, *adapters.join((p.pool, adapted[p]) for p in planner.parts if p in adapted)]
        return [*found, *_sum_returned(backward)] if self._returns else found

    def _find_weights(self, pools: Sequence[Pool], timeouts: Timeouts) -> bool:
        """Notes which weights require a gradient now. Returns whether any does."""
        self._slots: dict[Pool, dict[int, torch.Tensor | None]] = {}
        self._returns = returns = dict[Pool, Sequence[str]]()
        carried: list[torch.Tensor] = []
        handles: dict[int, torch.Tensor] = {}
        slices: dict[int, dict[Pool, torch.Tensor]] = {}
        modes = dict(zip(pools, train_modes(pools, timeouts), strict=True))
        for pool, mode in modes.items():
            if pool.carried and pool.carried.own:
                if named := pool.carried.trainable():
                    returns[pool] = list(named)
                    carried += [_own_part(one, pool, slices) for one in named.values()]
            elif mode == "sync" and (slots := _ledger_with_handles(pool, timeouts).trainable()):
                self._slots[pool] = slots
                handles |= {id(one): one for one in slots.values() if one is not None}
        self.weights = [*carried, *handles.values()]
        return bool(self._slots or self._returns or "async" in modes.values())

    def _keep(
        self,
        counted: dict[CallPart, tuple[Ledger, LedgerEntry]],
        grads: Grads,
        inputs: Callable[[], Tensors],
        backward: BackwardPass,
    ) -> None:
        """Until the commit, for which it may have to be replayed."""
        first = next(iter(counted))
        with timed("copy", (first.pool.uid, backward.holders[first]) if len(backward.ids) == 1 else CLIENT):
            # On the host, and not the caller's own, who may refill its buffers before the commit.
            kept_grads = [None if grad is None else grad.detach().to("cpu", copy=True) for grad in grads]
            kept = [tensor.detach().to("cpu", copy=True) for tensor in inputs()]
        nbytes = sum(tensor.nbytes for tensor in (*kept_grads, *kept) if tensor is not None)
        nbytes += sum(part.kept_bytes for part in self._planner.parts)
        shared = KeptBackward(nbytes, len(counted), partial(_replay, self._planner, kept_grads, kept))
        for part, (ledger, entry) in counted.items():
            entry.part, entry.rows, entry.kept = part, part.rows, shared
            entry.holder = backward.holders[part] if backward.ids[part] and not part.carried else ""
            ledger.keep(entry, part.unreached)

    def _forward(self, tensors: Tensors, request: Request) -> Result:
        may_draw = request.random_state and self._pools
        if may_draw and request.in_backward:
            request = recompute.held_to_its_devices(request, self._pools)
        self._planner = self._plan(request, tensors)
        result = run(self._planner.forward(tensors))
        if may_draw and result.random_state:
            recompute.note(request, self._pools, self._planner.parts)
        return result


def _own_part(handle: Any, pool: Pool, slices: dict[int, dict[Pool, torch.Tensor]]) -> Any:
    """A stacked handle is cut once for all its experts, so that autograd joins their gradients once."""
    if not handle.stacked:
        return handle
    if id(handle) not in slices:
        pools = [weights.pool for weights, _ in handle.places]
        slices[id(handle)] = dict(zip(pools, handle.unbind(), strict=True))
    return slices[id(handle)][pool]


def with_randomness(
    request: Request, random_modes: set[TrainingMode], forward: Callable[[Request], Result]
) -> Result:
    """Lends the caller's generator to experts that draw, so that they draw what local modules would.

    It moves only if they did draw, so what this client has learnt of them changes no number. While it is
    lent, other threads' calls get a branch of it, and no two share a mask.
    """
    if request.random_state or request.mode.training not in random_modes:
        try:
            return forward(request)
        except NeedsRandomness:
            random_modes.add(request.mode.training)
    lock = _lent
    if not lock.acquire(blocking=False):
        return forward(request._replace(random_state=branch_generator()))
    try:
        state = to_bytes(torch.get_rng_state())
        result = forward(request._replace(random_state=state))
        if result.random_state and result.random_state != state:
            if state == (now := to_bytes(torch.get_rng_state())):
                torch.set_rng_state(torch.frombuffer(bytearray(result.random_state), dtype=torch.uint8))
            else:  # another thread drew meanwhile, and going on from either place would repeat numbers
                digest = hashlib.sha256(now + result.random_state).digest()
                torch.default_generator.manual_seed(int.from_bytes(digest[:8], "little"))
        return result
    finally:
        lock.release()


def branch_generator() -> bytes:
    """The state of a new generator, seeded by one draw from the caller's."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return to_bytes(torch.Generator().manual_seed(seed).get_state())


def _ledger_with_handles(pool: Pool, timeouts: Timeouts) -> Ledger:
    """They must be in the first forward's graph too: the script may ask for them before its backward."""
    ledger = ledger_of(pool, timeouts)
    if not ledger.handles and (make := pool.make_handles and pool.make_handles()):
        with _making_handles:
            make(False)
    return ledger


def _sum_returned(backward: BackwardPass) -> Grads:
    """An expert whose rows were divided has several parts."""
    totals: dict[tuple[Pool, int], torch.Tensor] = {}
    for part, grads in (backward.returned or {}).items():
        for at, grad in enumerate(grads):
            if grad is not None:
                totals[part.pool, at] = totals[part.pool, at] + grad if (part.pool, at) in totals else grad
    return [totals.get((pool, at)) for pool, names in backward.returns.items() for at in range(len(names))]


def _replay(planner: Planner, grads: Grads, inputs: Tensors, ids: dict[CallPart, Header]) -> list[str]:
    """For a commit. Returns the servers that now hold these parts' backwards."""
    backward = BackwardPass(ids, {}, {}, for_commit=True)
    run(planner.backward(grads, lambda: inputs, backward))
    return [backward.holders[part] for part in ids]


def _after_fork() -> None:
    global _lent, _making_handles
    _lent, _making_handles = threading.Lock(), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)

"""A call of any kind, from its arguments to its gradients. The rules of randomness and training are here.

What differs between an expert, a mixture and a chain is only their *planner*, which decides which servers
get what.
"""

import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from experts.client.call.compression import Compression
from experts.client.call.retry import Timeouts, train_modes
from experts.client.call.runner import Steps, run
from experts.client.call.share import BackwardPass, CallPart, Grads, Request, Result, Tensors
from experts.client.observe.stopwatch import CLIENT, timed
from experts.client.pool.ledger import KeptBackward, LedgerEntry
from experts.client.pool.pool import Pool
from experts.errors import NeedsRandomness
from experts.wire.frames import DTYPE_NAMES, Header, to_bytes
from experts.wire.messages import ONE_ARGUMENT, Mode, TrainingMode, flatten

_FROZEN = BackwardPass({}, {}, {})  # with no ids, nothing is written to it

_lent = threading.Lock()  # the process's generator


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
    grad = torch.is_grad_enabled()
    wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad] if grad else []
    return Request(tree, Mode(training, grad, autocast_of(tensors)), wanted, timeouts, compression), tensors


def autocast_of(tensors: Tensors) -> str | None:
    """The name of the dtype that is in force on the first tensor's device."""
    device_type = "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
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

    def __init__(
        self,
        request: Request,
        pools: Sequence[Pool],
        random_modes: set[TrainingMode],
        plan: Callable[[Request, Tensors], Planner],
    ) -> None:
        # Whether they train decides what autograd must record, so it has to be known first.
        if request.mode.grad and [pool for pool in pools if pool.membership.train != "frozen"]:
            request = request._replace(trains=set(train_modes(pools, request.timeouts)) != {"frozen"})
        self.request, self._random_modes, self._plan = request, random_modes, plan

    def forward(self, tensors: Tensors) -> Result:
        return with_randomness(self.request, self._random_modes, partial(self._forward, tensors))

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], train: bool) -> Grads:
        """Each backward that trains has ids of its own, and is kept until the commit."""
        planner = self._planner
        if not train:
            return run(planner.backward(grads, inputs, _FROZEN))
        ids = {part: one for part in planner.parts if (one := _new_backward_id(part.pool))}
        backward = BackwardPass(ids, {}, {})
        try:
            found = run(planner.backward(grads, inputs, backward))
        finally:
            backward.sent.clear()  # they lead back to it, and hold tensors
        if counted := [(p, p.pool.ledger) for p in ids if p in backward.holders and p.pool.ledger]:
            first = counted[0][0]
            with timed("copy", (first.pool.uid, backward.holders[first]) if len(ids) == 1 else CLIENT):
                # On the host, and not the caller's own, who may refill its buffers before the commit.
                kept_grads = [None if grad is None else grad.detach().to("cpu", copy=True) for grad in grads]
                kept = [tensor.detach().to("cpu", copy=True) for tensor in inputs()]
            nbytes = sum(tensor.nbytes for tensor in (*kept_grads, *kept) if tensor is not None)
            nbytes += sum(part.kept_bytes for part in planner.parts)
            by_id = {ids[part]["id"]: (part, ids[part]) for part, _ in counted}
            shared = KeptBackward(nbytes, len(counted), partial(_replay, planner, by_id, kept_grads, kept))
            for part, ledger in counted:
                ledger.keep(LedgerEntry(ids[part]["id"], backward.holders[part], part.rows, shared))
        return found

    def _forward(self, tensors: Tensors, request: Request) -> Result:
        self._planner = self._plan(request, tensors)
        return run(self._planner.forward(tensors))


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


def _new_backward_id(pool: Pool) -> Header | None:
    """None if the backward has nobody to train for."""
    if pool.membership.train == "async":
        return {"id": secrets.token_hex(8)}
    pool.missed_backward |= pool.membership.train == "sync" and not pool.ledger
    return pool.ledger.new_id() if pool.ledger else None


def _replay(
    planner: Planner,
    by_id: Mapping[str, tuple[CallPart, Header]],
    grads: Grads,
    inputs: Tensors,
    ids: list[str],
) -> list[str]:
    """For a commit. Returns the servers that now hold these parts' backwards."""
    backward = BackwardPass(dict(by_id[one] for one in ids), {}, {}, for_commit=True)
    run(planner.backward(grads, lambda: inputs, backward))
    return [backward.holders[part] for part in backward.ids]


def _after_fork() -> None:
    global _lent
    _lent = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)

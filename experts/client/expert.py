"""`BalancedRemoteExpert`: a pool of replicas that looks like one `nn.Module`."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from balancer.calls.measure import Work
from balancer.calls.retry import MAX_CRASHES
from experts.client import autograd, transfer
from experts.client.background import Background
from experts.client.call.adapters import CallAdapters
from experts.client.call.call import Call, Planner, branch_generator, describe_call
from experts.client.call.compression import Compression, Setting
from experts.client.call.info import ExpertInfo, describe
from experts.client.call.retry import Timeouts, duration
from experts.client.call.runner import Steps, until_served
from experts.client.call.share import BackwardPass, CallPart, Grads, Request, Result, Share, Tensors
from experts.client.call.split import SplitCall, may_kill, most_pieces, per_row_tensors, slices
from experts.client.load_balancer import LoadBalancer
from experts.client.pool.pool import Booking, Pool
from experts.client.training.trainer import trainer_of
from experts.client.weights.module import HandleModule
from experts.client.weights.reset import applying, is_initialised, reset
from experts.closing import Closing
from experts.errors import NoReplicaError, UsageError
from experts.swarm.upstream import DHT
from experts.wire.messages import INITIAL, TrainingMode, count_rows


class Resettable(nn.Module):
    """A remote expert, or a module that is made of them."""

    def reset_parameters(self) -> None:
        """Takes the pool of each `sync` expert here back to its first weights, at once.

        It then has no moments and is no job's, so any may train it. Gradients are dropped, and local weights
        stay. On a snapshot it resets only the snapshot. Raises TrainerConflict while another job trains it,
        and UsageError if it is `async`, or if its servers can no longer make those weights.
        """
        experts = [one for one in experts_in(self) if not is_initialised(one._pool)]
        found = [weights for one in experts if (weights := one._weights)]
        for one in experts:
            if one._pool.membership.train == "async":
                raise UsageError(
                    f"{one.uid} is served with --train async, so each replica has weights of its own: to "
                    "reset it, restart all of its servers without their checkpoints"
                )
        reset(found)

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        """`fn` also meets stand-ins for a `sync` expert's modules, and may write their weights."""
        with applying():
            return super().apply(fn)


class BalancedRemoteExpert(HandleModule, Resettable, Closing):
    """Calls the expert `{uid_prefix}{index}` on whichever of its replicas is best.

    A replica that dies, freezes or is full costs time and never changes a number: the call goes to
    another. If the module itself raises, so does the call, at once, with RemoteExpertError. If no replica
    takes it within `wait_timeout` seconds of the first failure, it raises NoReplicaError.

    `forward_timeout` and `backward_timeout` limit one attempt on one replica; None means an hour.
    `max_crashes` is how many servers may die under one call before it is given up as their killer.

    A `sync` expert's `parameters()` are handles, which any optimizer of torch.optim trains. `job` names that
    run: a pool that another has trained is refused. A deep copy is a snapshot.

    `compression` trades exactness for bytes: "fp16", "bf16" or "int8", or a dict of them by direction.
    `hivemind_servers` also uses stock hivemind experts named `{uid_prefix}{index}.N`. Nothing checks their
    weights, and each backward steps one of them, so a retry may train twice: see docs/hivemind.md.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        uid_prefix: str,
        grid_size: tuple[int, ...] | None = None,
        index: int = 0,
        forward_timeout: float | None = None,
        backward_timeout: float | None = None,
        update_period: float = 30.0,
        backward_task_size_multiplier: float = 2.5,
        wait_timeout: float | None = 60.0,
        max_crashes: int = MAX_CRASHES,
        compression: Setting = None,
        hivemind_servers: bool = False,
        job: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(uid_prefix, str) or not uid_prefix:
            raise UsageError(f"uid_prefix should be a str such as 'ffn.', not {uid_prefix!r}")
        if not isinstance(index, int) or index < 0 or (grid_size and index >= grid_size[0]):
            raise UsageError(
                f"index {index!r} is not one of the experts" + f" of grid {grid_size}" * bool(grid_size)
            )
        if max_crashes < 1:
            raise UsageError(f"max_crashes should be at least 1, not {max_crashes}")
        self.uid_prefix, self.grid_size, self.uid = uid_prefix, grid_size, f"{uid_prefix}{index}"
        self._timeouts = Timeouts(
            duration("forward_timeout", forward_timeout),
            duration("backward_timeout", backward_timeout),
            duration("wait_timeout", wait_timeout, zero=True),
            max_crashes,
        )
        self._compression = None if compression is None else Compression(compression)
        self.expert_balancer = LoadBalancer(
            dht,
            f"{self.uid}.",
            update_period,
            wait_timeout=wait_timeout,
            backward_task_size_multiplier=backward_task_size_multiplier,
            hivemind_servers=hivemind_servers,
        )
        self._background = Background()
        self._train_mode: TrainingMode = INITIAL
        self._pool.job = job
        self._await_handles()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return autograd.uncompiled(self._forward)(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(*describe_call(args, kwargs, self._mode, self._timeouts, self._compression))

    def _run(self, request: Request, tensors: Tensors) -> Any:
        pool = self._pool
        return autograd.apply(Call(request, [pool], pool.random_modes, partial(_plan, pool)), tensors)

    def submit(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Starts a call, and returns a future of its outputs or its error. Gradients work as usual.

        Leave the inputs unchanged until it is done. An expert that draws random numbers is seeded by one
        draw from the caller's stream. Module hooks do not run. On a GPU it follows the work that is queued
        on the caller's current stream.
        """
        pool, timeouts = self._pool, self._timeouts
        request, tensors = describe_call(args, kwargs, self._mode, timeouts, self._compression)
        if not pool.membership.description and pool.membership.await_alive():
            with suppress(NoReplicaError):  # the call itself will wait, and say so
                describe(pool, dataclasses.replace(timeouts, wait_s=0.0))
        pool.membership.check_open()
        if pool.adapter:  # as it is now, and not when the call gets its thread
            request = request._replace(adapters=CallAdapters.of([pool], request.mode.grad, timeouts))
        if self._mode in pool.random_modes:
            request = request._replace(random_state=branch_generator())
        run = transfer.on_these_streams(partial(self._run, request, tensors), tensors)
        return self._background.submit(run, timeouts.forward_s)

    def train(self, mode: bool = True) -> "BalancedRemoteExpert":
        """Sets all of the remote module's submodules. Until then they are as their factory left them."""
        if not isinstance(mode, bool):
            raise UsageError(f"train() takes True or False, not {mode!r}")
        self._train_mode, self.training = True, mode
        self._show_mode()
        return self

    @property
    def _mode(self) -> TrainingMode:
        return self.training and self._train_mode

    @property
    def _pool(self) -> Pool:
        return self.expert_balancer._pool

    @property
    def info(self) -> ExpertInfo:
        """`keyword_names`, `forward_schema` (args, kwargs) and `outputs_schema`, asked of a replica.

        The schemas are None until the first call if the module has no `example_inputs`.
        """
        pool = self._pool
        return ExpertInfo(describe(pool, self._timeouts, fresh=not pool.membership.description.get("inputs")))

    def close(self) -> None:
        """Stops watching the pool and drops its connections. Forgetting the module does the same."""
        if trainer := trainer_of(self._pool):
            trainer.close(f"the client of {self.uid} has been closed")
        self._background.close()
        self.expert_balancer.close()

    def extra_repr(self) -> str:
        return self.uid


def experts_in(module: nn.Module) -> Iterator[BalancedRemoteExpert]:
    """Without waiting for any, as `modules()` may."""
    if isinstance(module, BalancedRemoteExpert):
        yield module
    else:
        for child in module.children():
            yield from experts_in(child)


class _ExpertCall:
    """Plans a call that one replica serves whole. `booking` is for its first attempt."""

    def __init__(self, pool: Pool, request: Request, work: Work, booking: Booking | None = None) -> None:
        self._pool, self._work, self._booking = pool, work, booking
        self.parts = [CallPart(pool, request.mode.training, int(work.rows))]
        self._share = Share(request, self.parts)

    def forward(self, tensors: Tensors) -> Steps[Result]:
        share, work = self._share, self._work
        attempt_on = partial(share.forward, tensors=tensors)
        hedge = not (work.owes_backward or may_kill(self._pool, tensors))
        return until_served(self._pool, share.request.timeouts, work, attempt_on, self._booking, hedge)

    def backward(self, grads: Grads, inputs: Callable[[], Tensors], backward: BackwardPass) -> Steps[Grads]:
        share, replay = self._share, Work(self._work.rows, 2 * self._work.nbytes, backward=True)
        attempt_on = partial(share.backward, grads=grads, inputs=inputs, backward=backward)
        # From within the plan, so that nothing is booked for one that is cancelled before it begins.
        return (
            yield from until_served(
                self._pool, share.request.timeouts, replay, attempt_on, share.book_holder()
            )
        )


def _plan(pool: Pool, request: Request, tensors: Tensors) -> Planner:
    """Spreads the rows over several replicas if that is allowed and pays."""
    nbytes = sum([tensor.numel() * tensor.element_size() for tensor in tensors])
    work = Work(count_rows(tensors), nbytes, owes_backward=request.differentiated)
    if not pool.membership.splittable or not (per_row := per_row_tensors(request, [pool], tensors)):
        return _ExpertCall(pool, request, work)
    reserved = pool.split(work, most_pieces(request, pool, tensors))
    bookings = [Booking([reservation]) for reservation in reserved]
    if len(bookings) < 2:
        return _ExpertCall(pool, request, work, bookings[0] if bookings else None)
    calls = [
        _ExpertCall(pool, request, one.work, booking) for one, booking in zip(reserved, bookings, strict=True)
    ]
    pieces = list(zip(calls, slices([int(one.work.rows) for one in reserved]), strict=True))
    return SplitCall(request, per_row, pieces, _ExpertCall(pool, request, work), bookings)

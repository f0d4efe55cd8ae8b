"""`BalancedRemoteExpert`: a pool of replicas that looks like one `nn.Module`."""

import dataclasses
import logging
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from torch import nn

from balancer.calls.retry import MAX_CRASHES
from experts.client.anchored import run_any_call
from experts.client.background import Background
from experts.client.call import Request, Tensors
from experts.client.compression import Compression, Setting
from experts.client.failover import Patience, duration
from experts.client.function import describe_call, uncompiled
from experts.client.info import ExpertInfo, describe, train_mode
from experts.client.load_balancer import LoadBalancer
from experts.client.pool import Pool
from experts.client.pool_call import PoolCall
from experts.client.randomness import branch
from experts.client.training import state
from experts.errors import NoReplicaError, UsageError
from experts.swarm.upstream import DHT

logger = logging.getLogger(__name__)


class BalancedRemoteExpert(nn.Module):
    """Calls the expert `{uid_prefix}{index}` on whichever of its replicas is best.

    A replica that dies, freezes or is full costs time and never changes a number: the call goes to
    another. If the module itself raises, so does the call, at once, with RemoteExpertError. If no replica
    takes it within `wait_timeout` seconds of the first setback, it raises NoReplicaError.

    `forward_timeout` and `backward_timeout` limit one attempt on one replica; None means an hour.
    `max_crashes` is how many servers may die under one call before it is given up as their killer.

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
        self._patience = Patience(
            duration("forward_timeout", forward_timeout),
            duration("backward_timeout", backward_timeout),
            duration("wait_timeout", wait_timeout, zero=True),
            max_crashes,
        )
        codecs = None if compression is None else Compression(compression)
        self.expert_balancer = LoadBalancer(
            dht,
            f"{self.uid}.",
            update_period,
            wait_timeout=wait_timeout,
            backward_task_size_multiplier=backward_task_size_multiplier,
            hivemind_servers=hivemind_servers,
        )
        self._pool.compression = codecs
        self._background = Background()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self._forward)(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(*describe_call(args, kwargs, self.training, self._pool.train != "frozen"))

    def _run(self, request: Request, tensors: Tensors) -> Any:
        if request.trains:  # whether it does decides what autograd must record
            request = request._replace(trains=train_mode(self._pool, self._patience) != "frozen")
        call = PoolCall(self._pool, self._patience, request)
        return run_any_call(call, request, tensors)

    def submit(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Starts a call, and returns a future of its outputs or its error. Gradients work as usual.

        Leave the inputs unchanged until it is done. An expert that draws random numbers is seeded by one
        draw from the caller's stream. Module hooks do not run.
        """
        pool, patience = self._pool, self._patience
        request, tensors = describe_call(args, kwargs, self.training, pool.train != "frozen")
        if not pool.description and pool.await_alive():
            with suppress(NoReplicaError):  # the call itself will wait, and say so
                describe(pool, dataclasses.replace(patience, wait_s=0.0))
        pool.check_open()
        if self.training in pool.random_modes:
            request = request._replace(random_state=branch())
        return self._background.submit(lambda: self._run(request, tensors), patience.forward_s)

    @property
    def _pool(self) -> Pool:
        return self.expert_balancer._pool

    @property
    def info(self) -> ExpertInfo:
        """`keyword_names`, `forward_schema` (args, kwargs) and `outputs_schema`, asked of a replica.

        The schemas are None until the first call if the module has no `example_inputs`.
        """
        pool = self._pool
        return ExpertInfo(describe(pool, self._patience, fresh=not pool.description.get("inputs")))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A `sync` expert's weights stand under the local module's own keys."""
        if self._is_sync(wait=False):
            weights = state.fetch(self._pool, self._patience, "weights")["weights"]
            destination.update({prefix + key: value for key, value in weights.items()})
        elif self._pool.train is None:
            logger.warning("the state_dict has nothing for %s, of which no replica has been seen", self.uid)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        keys = describe(self._pool, self._patience)["state_keys"] if self._is_sync(wait=bool(given)) else []
        missing_keys += [prefix + key for key in keys if key not in given]
        unexpected_keys += [prefix + key for key in given if key not in keys]
        if weights := {key: given[key] for key in keys if key in given}:
            state.load_weights(self._pool, self._patience, weights)

    def _is_sync(self, wait: bool) -> bool:
        """Unless told to `wait`, a pool in which no replica was ever seen counts as having no state."""
        if self._pool.train is None:
            self._pool.await_alive()
        return (train_mode(self._pool, self._patience) if wait else self._pool.train) == "sync"

    def close(self) -> None:
        """Stops watching the pool and drops its connections. Forgetting the module does the same."""
        if self._pool.trainer:
            self._pool.trainer.close(f"the client of {self.uid} has been closed")
        self._background.close()
        self.expert_balancer.close()

    def __enter__(self) -> "BalancedRemoteExpert":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        return self.uid

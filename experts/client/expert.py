"""`BalancedRemoteExpert`: a pool of replicas that looks like one `nn.Module`."""

from typing import Any

import torch
from torch import nn

from balancer.retry import MAX_CRASHES
from balancer.values import Work
from experts.client.call import Call
from experts.client.failover import Patience, Search, duration
from experts.client.function import describe_call, run_call
from experts.client.lease import Lease
from experts.client.load_balancer import LoadBalancer
from experts.errors import UsageError
from experts.swarm.upstream import DHT
from experts.wire.frames import Op
from experts.wire.messages import field
from experts.wire.schema import read_schema


class ExpertInfo(dict[str, Any]):
    """Reads as a dict, like hivemind's, or by attribute."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class BalancedRemoteExpert(nn.Module):
    """Calls the expert `{uid_prefix}{index}` on whichever of its replicas is best.

    A replica that dies, freezes or is full costs time and never changes a number: the call goes to
    another. If the module itself raises, so does the call, at once, with RemoteExpertError. If no replica
    takes it within `wait_timeout` seconds of the first setback, it raises NoReplicaError.

    `forward_timeout` and `backward_timeout` limit one attempt on one replica; None means an hour.
    `max_crashes` is how many servers may die under one call before it is given up as their killer.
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
        self.expert_balancer = LoadBalancer(
            dht,
            f"{self.uid}.",
            update_period,
            wait_timeout=wait_timeout,
            backward_task_size_multiplier=backward_task_size_multiplier,
        )
        self._info: ExpertInfo | None = None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # asked here, since the decorator would import the compiler
            return torch.compiler.disable(self._forward)(args, kwargs)
        return self._forward(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request, tensors = describe_call(args, kwargs, self.training)
        return run_call(Call(self.expert_balancer._pool, self._patience, request), request, tensors)

    @property
    def info(self) -> ExpertInfo:
        """`keyword_names`, `forward_schema` (args, kwargs) and `outputs_schema`, asked of a replica.

        The schemas are None until the first call if the module has no `example_inputs`.
        """
        if self._info is None or self._info.forward_schema is None:
            self._info = Search(self.expert_balancer._pool, self._patience).run(Work(0), self._ask_info)
        return self._info

    def _ask_info(self, lease: Lease) -> ExpertInfo:
        header = lease.request(Op.INFO, {}, (), self._patience.forward_s).header
        return ExpertInfo(
            keyword_names=tuple(field(header, "keyword_names", list)),
            forward_schema=read_schema(header.get("inputs")),
            outputs_schema=read_schema(header.get("outputs")),
        )

    def close(self) -> None:
        """Stops watching the pool and drops its connections. Forgetting the module does the same."""
        self.expert_balancer.close()

    def __enter__(self) -> "BalancedRemoteExpert":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        return self.uid

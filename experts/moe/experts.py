"""`RemoteExperts`: all the experts of one MoE layer, called with a router's choices."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from experts.client import autograd
from experts.client.call.call import Call, describe_tensors
from experts.client.expert import BalancedRemoteExpert, Resettable
from experts.errors import UsageError
from experts.moe.call import MixCall, PoolGone, Slots, sort_choices
from experts.swarm.upstream import DHT
from experts.wire.messages import ARGUMENTS, TrainingMode

logger = logging.getLogger(__name__)


class RemoteExperts(Resettable):
    """Experts `{uid_prefix}0` onwards, which are its children. Each maps [n, D] to [n, D'].

    `options` are BalancedRemoteExpert's. With `on_missing="skip"`, a token's gates are renormalised over its
    experts that have a replica, and `skipped` counts the choices that were left out, by expert.
    """

    def __init__(
        self, *, dht: DHT, uid_prefix: str, num_experts: int, on_missing: str = "wait", **options: Any
    ) -> None:
        super().__init__()
        if not isinstance(num_experts, int) or num_experts < 1:
            raise UsageError(f"num_experts should be at least 1, not {num_experts!r}")
        if on_missing not in ("wait", "skip"):
            raise UsageError(f"on_missing should be 'wait' or 'skip', not {on_missing!r}")
        self.uid_prefix, self.num_experts, self.on_missing = uid_prefix, num_experts, on_missing
        self.skipped: Counter[int] = Counter()
        self._experts = [
            BalancedRemoteExpert(dht=dht, uid_prefix=uid_prefix, index=index, **options)
            for index in range(num_experts)
        ]
        siblings = [expert._pool for expert in self._experts]
        for index, expert in enumerate(self._experts):
            self.add_module(str(index), expert)
            if on_missing == "skip":  # a frozen layer that does without missing experts is not kept waiting
                expert._siblings = siblings
        self._random_modes: set[TrainingMode] = set()  # the modes in which some expert draws
        self._out_features: int | None = None

    def __len__(self) -> int:
        return self.num_experts

    def __iter__(self) -> Iterator[BalancedRemoteExpert]:
        return iter(self._experts)

    def __getitem__(self, index: int) -> BalancedRemoteExpert:
        return self._experts[index]

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """x [T, D], chosen [T, K] and gates [T, K] give each token's gated sum, [T, D'].

        Retries and raises as BalancedRemoteExpert does, for each server's part by itself.
        """
        y: torch.Tensor = autograd.uncompiled(self._forward)(x, chosen, gates)
        return y

    def close(self) -> None:
        for expert in self._experts:
            expert.close()

    def __repr__(self) -> str:
        return f"RemoteExperts({self.uid_prefix}0:{self.num_experts})"

    def _forward(self, x: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        if (
            x.ndim != 2
            or gates.ndim != 2
            or chosen.shape != gates.shape
            or gates.shape[0] != x.shape[0]
            or chosen.is_floating_point()
        ):
            raise UsageError(
                f"for tokens of shape {list(x.shape)}, the choices (integers) and gates should both be "
                f"[{len(x)}, top_k], not {chosen.dtype} {list(chosen.shape)} and {list(gates.shape)}"
            )
        choices = sort_choices(chosen, self.num_experts)
        if self.on_missing != "skip":
            return self._mix(x, gates, choices)
        while True:
            gone = [i for i in choices if not self._experts[i]._pool.membership.await_alive()]
            left = {i: slots for i, slots in choices.items() if i not in gone}
            with suppress(PoolGone):  # in mid-call: the gates must be renormalised again
                y = self._mix(x, _without([choices[i] for i in gone], gates), left)
                break
        for index in gone:
            self._count_skip(index, choices[index])
        return y

    def _mix(self, x: torch.Tensor, gates: torch.Tensor, choices: Mapping[int, Slots]) -> torch.Tensor:
        if not choices:  # empty sums: zeros that are still part of the graph, and cannot overflow
            zeros = (x[:, :0].sum(-1, True) + gates[:, :0].sum(-1, True)).to(x.dtype)
            return zeros.repeat(1, self._out_features or x.shape[1])
        used = [self._experts[index] for index in choices]
        training = next((expert._mode for expert in used if expert.training), False)
        tensors = [x, gates]
        request = describe_tensors(ARGUMENTS[2], tensors, training, used[0]._timeouts, used[0]._compression)
        plan = partial(
            MixCall, self._experts, choices, self._count_skip if self.on_missing == "skip" else None
        )
        call = Call(request, [expert._pool for expert in used], self._random_modes, plan)
        y: torch.Tensor = autograd.apply(call, tensors)
        if self._out_features != y.shape[1]:  # setting a module's attribute is slow
            self._out_features = y.shape[1]
        return y

    def _count_skip(self, index: int, slots: Slots) -> None:
        if index not in self.skipped:
            logger.warning("skipping %s%d, which has no replica", self.uid_prefix, index)
        self.skipped[index] += len(slots)


def _without(gone: list[Slots], gates: torch.Tensor) -> torch.Tensor:
    """Each token's other gates grow to make up its sum."""
    if not gone:
        return gates
    keep = torch.ones(gates.numel(), dtype=torch.bool, device="cpu")
    for slots in gone:
        keep[slots] = False
    left = gates * keep.view_as(gates).to(gates.device)
    remaining = left.sum(-1, True)
    return left * (gates.sum(-1, True) / remaining.masked_fill(remaining == 0, 1))

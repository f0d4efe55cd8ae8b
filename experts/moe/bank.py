"""`RemoteExperts`: all the experts of one MoE layer, called with a router's choices."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from experts.client.anchored import run_any_call
from experts.client.expert import BalancedRemoteExpert
from experts.client.function import describe_call, uncompiled
from experts.client.info import train_mode
from experts.client.randomness import draw_seed
from experts.errors import NeedsRandomness, UsageError
from experts.moe.call import MixCall
from experts.moe.choices import Piece, sort_choices
from experts.moe.dispatch import PoolGone
from experts.swarm.upstream import DHT

logger = logging.getLogger(__name__)


class RemoteExperts(nn.Module):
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
        for index, expert in enumerate(self._experts):
            self.add_module(str(index), expert)
        self._random_modes: set[bool] = set()  # the values of `training` in which some expert draws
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
        y: torch.Tensor = uncompiled(self._forward)(x, chosen, gates)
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
            or len(gates) != len(x)
            or chosen.is_floating_point()
        ):
            raise UsageError(
                f"for tokens of shape {list(x.shape)}, the choices (integers) and gates should both be "
                f"[{len(x)}, top_k], not {chosen.dtype} {list(chosen.shape)} and {list(gates.shape)}"
            )
        while True:
            pieces, gone = sort_choices(chosen, self.num_experts), []
            if self.on_missing == "skip":
                gone = [piece for piece in pieces if not self._experts[piece.expert]._pool.await_alive()]
            try:
                y = self._mix(x, _without(gone, gates), [piece for piece in pieces if piece not in gone])
            except PoolGone:  # in mid-call: the gates must be renormalised again
                continue
            except NeedsRandomness:
                self._random_modes.add(self.training)
                continue
            for piece in gone:
                self._count_skip(piece)
            return y

    def _mix(self, x: torch.Tensor, gates: torch.Tensor, pieces: list[Piece]) -> torch.Tensor:
        if not pieces:  # empty sums: zeros that are still part of the graph, and cannot overflow
            zeros = (x[:, :0].sum(-1, True) + gates[:, :0].sum(-1, True)).to(x.dtype)
            return zeros.repeat(1, self._out_features or x.shape[1])
        pools, patience = [expert._pool for expert in self._experts], self._experts[0]._patience
        trained = False
        if torch.is_grad_enabled():  # whether they train decides what autograd must record
            trained = {train_mode(pools[piece.expert], patience) for piece in pieces} != {"frozen"}
        request, tensors = describe_call((x, gates), {}, self.training, trained)
        seed = draw_seed() if self.training in self._random_modes else None
        call = MixCall(
            pools, patience, request, pieces, seed, self._count_skip if self.on_missing == "skip" else None
        )
        y: torch.Tensor = run_any_call(call, request, tensors)
        self._out_features = y.shape[1]
        return y

    def _count_skip(self, piece: Piece) -> None:
        if piece.expert not in self.skipped:
            logger.warning("skipping %s%d, which has no replica", self.uid_prefix, piece.expert)
        self.skipped[piece.expert] += len(piece.slots)


def _without(gone: list[Piece], gates: torch.Tensor) -> torch.Tensor:
    """Each token's other gates grow to make up its sum."""
    if not gone:
        return gates
    keep = torch.ones(gates.numel(), dtype=torch.bool, device="cpu")
    for piece in gone:
        keep[piece.slots] = False
    left = gates * keep.view_as(gates).to(gates.device)
    remaining = left.sum(-1, True)
    return left * (gates.sum(-1, True) / remaining.masked_fill(remaining == 0, 1))

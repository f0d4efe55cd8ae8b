"""`RemoteMoE`: a trainable router in front of remote experts. T tokens choose K of E experts."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from experts.client.expert import Resettable
from experts.closing import Closing
from experts.errors import UsageError
from experts.moe.experts import RemoteExperts
from experts.swarm.upstream import DHT


class RemoteMoE(Resettable, Closing):
    """Sends each token to its `top_k` of the experts `{uid_prefix}0` onwards, and sums their gated outputs.

    No token is dropped. Gates are softmax probabilities, rescaled to sum to 1 if `normalize` (by default when
    `top_k` > 1: a lone gate of 1 would give the router no gradient). `router` maps [T, in_features] to logits
    [T, num_experts], or to its own (chosen, gates), both [T, k].

    After a call, `aux_loss` is `balance_weight * balance_loss + z_weight * z_loss`: add it to your loss.
    An expert with no replica is waited for and then raises NoReplicaError, unless `on_missing="skip"`.
    Other keywords, such as `wait_timeout`, are BalancedRemoteExpert's.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        uid_prefix: str,
        in_features: int,
        num_experts: int,
        top_k: int = 2,
        router: nn.Module | None = None,
        normalize: bool | None = None,
        balance_weight: float = 1e-2,  # Switch Transformer's
        z_weight: float = 1e-3,  # ST-MoE's
        on_missing: str = "wait",
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(top_k, int) or not 1 <= top_k <= num_experts:
            raise UsageError(f"top_k is {top_k!r}, but must be from 1 to num_experts, which is {num_experts}")
        self.in_features, self.num_experts, self.top_k = in_features, num_experts, top_k
        self.normalize = top_k > 1 if normalize is None else normalize
        self.balance_weight, self.z_weight = balance_weight, z_weight
        self.router = nn.Linear(in_features, num_experts, bias=False) if router is None else router
        self.experts = RemoteExperts(
            dht=dht, uid_prefix=uid_prefix, num_experts=num_experts, on_missing=on_missing, **options
        )
        self.aux_loss = self.balance_loss = self.z_loss = torch.zeros(())

    @property
    def skipped(self) -> Counter[int]:
        """How many choices of each expert were left out for want of a replica."""
        return self.experts.skipped

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """x is [..., in_features]. A token whose `mask` [...] is 0 is padding: zeros out, and no loss."""
        if x.shape[-1:] != (self.in_features,):
            raise UsageError(f"the input should be [..., {self.in_features}], not {list(x.shape)}")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise UsageError(
                f"the mask should be {list(x.shape[:-1])}, like the tokens, not {list(mask.shape)}"
            )
        everything = x.reshape(-1, self.in_features)
        real = None if mask is None else mask.flatten().nonzero().squeeze(1).to(x.device)
        tokens = everything if real is None else everything[real]
        y: torch.Tensor = self.experts(tokens, *self._route(tokens))
        if real is not None:
            y = y.new_zeros(len(everything), y.shape[1]).index_copy(0, real, y)
        return y.view(*x.shape[:-1], y.shape[1])

    def close(self) -> None:
        self.experts.close()

    def __getstate__(self) -> dict[str, Any]:
        """Without the last call's losses, whose graph `deepcopy` would refuse."""
        state: Callable[[], dict[str, Any]] = super().__getstate__  # which has no annotations
        return {
            **state(),
            **dict.fromkeys(["aux_loss", "balance_loss", "z_loss"], self.aux_loss.new_zeros(())),
        }

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"

    def _route(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        routed = self.router(tokens)
        if isinstance(routed, tuple):
            chosen, gates = routed
            return chosen, gates
        if routed.shape != (len(tokens), self.num_experts):
            raise UsageError(
                f"the router should give [{len(tokens)}, {self.num_experts}], not {list(routed.shape)}"
            )
        logits = routed.to(torch.promote_types(routed.dtype, torch.float32))  # half precision ties too often
        probabilities, chosen, gates = _choose(logits, self.top_k, self.normalize)
        self.balance_loss, self.z_loss = _balance_loss(probabilities, chosen), _z_loss(logits)
        self.aux_loss = self.balance_weight * self.balance_loss + self.z_weight * self.z_loss
        return chosen, gates


def _choose(
    logits: torch.Tensor, top_k: int, normalize: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Probabilities [T, E], chosen experts [T, K] and their gates [T, K]."""
    probabilities = logits.softmax(-1)
    gates, chosen = probabilities.topk(top_k, -1)
    return probabilities, chosen, gates / gates.sum(-1, True) if normalize else gates


def _balance_loss(probabilities: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Switch Transformer's: E times the sum of (share of choices x mean probability). 1 when even."""
    tokens, experts = probabilities.shape
    counts = torch.bincount(chosen.flatten(), minlength=experts)
    shares = counts.to(probabilities.dtype) / max(1, chosen.numel())
    return experts * (shares * probabilities.sum(0)).sum() / max(1, tokens)


def _z_loss(logits: torch.Tensor) -> torch.Tensor:
    """ST-MoE's: the mean squared log-partition, which keeps logits small."""
    return logits.logsumexp(-1).square().sum() / max(1, len(logits))

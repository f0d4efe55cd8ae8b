"""Top-k routing, and its losses. T tokens of D features choose K of E experts."""

import torch


def choose(
    logits: torch.Tensor, top_k: int, normalize: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Probabilities [T, E], chosen experts [T, K] and their gates [T, K]."""
    probabilities = logits.softmax(-1)
    gates, chosen = probabilities.topk(top_k, -1)
    return probabilities, chosen, gates / gates.sum(-1, True) if normalize else gates


def balance_loss(probabilities: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Switch Transformer's: E times the sum of (share of choices x mean probability). 1 when even."""
    tokens, experts = probabilities.shape
    counts = torch.bincount(chosen.flatten(), minlength=experts)
    shares = counts.to(probabilities.dtype) / max(1, chosen.numel())
    return experts * (shares * probabilities.sum(0)).sum() / max(1, tokens)


def z_loss(logits: torch.Tensor) -> torch.Tensor:
    """ST-MoE's: the mean squared log-partition, which keeps logits small."""
    return logits.logsumexp(-1).square().sum() / max(1, len(logits))

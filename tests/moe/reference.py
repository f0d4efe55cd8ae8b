"""A plain local MoE, written without the library."""

import torch
from torch import nn


class LocalMoE(nn.Module):
    def __init__(self, experts, dim, top_k):
        super().__init__()
        self.router = nn.Linear(dim, len(experts), bias=False)
        self.experts = nn.ModuleList(experts)
        self.top_k = top_k

    def forward(self, x, missing=()):
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.router(tokens).to(x.dtype)  # not the half precision of autocast
        probabilities = logits.softmax(-1)
        gates, chosen = probabilities.topk(self.top_k)
        if self.top_k > 1:
            gates = gates / gates.sum(-1, True)
        if missing:
            gates = gates * ~torch.isin(chosen, torch.tensor(missing))
            gates = gates / gates.sum(-1, True).clamp(min=1e-30)
        y = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == index)
            if len(rows) and index not in missing:
                y = y.index_add(0, rows, (expert(tokens[rows]) * gates[rows, ranks, None]).to(y.dtype))
        shares = nn.functional.one_hot(chosen, len(self.experts)).to(x.dtype).mean((0, 1))
        balance = len(self.experts) * (shares * probabilities.mean(0)).sum()
        self.aux_loss = 1e-2 * balance + 1e-3 * logits.logsumexp(-1).square().mean()
        return y.view_as(x)

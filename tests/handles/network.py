"""A model of a user's own modules, built with local experts or with remote ones."""

import copy
import itertools

import torch
from torch import nn

from experts import BalancedRemoteExpert, RemoteMoE
from tests.helpers import eventually, serving
from tests.modules import seeded

WIDTH, EXPERTS = 6, 4
KILLED_AFTER = 5  # backwards: in the middle of an accumulation, with moments to lose


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


BLOCK = seeded(Block).double()
MIXED = [seeded(lambda: nn.Linear(WIDTH, WIDTH), seed=index).double() for index in range(EXPERTS)]


class LocalMoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), nn.ModuleList(copy.deepcopy(MIXED))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).max(-1)
        return torch.stack(
            [gate * self.experts[at](row) for row, gate, at in zip(x, gates, chosen, strict=True)]
        )


class Network(nn.Module):
    def __init__(self, block, moe):
        super().__init__()
        self.stem, self.block, self.moe, self.head = nn.Linear(WIDTH, WIDTH), block, moe, nn.Linear(WIDTH, 2)

    def forward(self, x, labels):
        y = self.block(self.stem(x))
        logits = self.head(y + self.moe(y))
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def rows(count, seed):
    inputs = 2 * torch.randn(count, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return [{"x": x, "labels": x[:2].sin()} for x in inputs]


def served(name):
    return {f"{name}.block.0": BLOCK} | {f"{name}.moe.{index}": one for index, one in enumerate(MIXED)}


def local_network():
    return seeded(lambda: Network(copy.deepcopy(BLOCK), LocalMoE()).double())


def remote_network(dht, name):
    def make():
        moe = RemoteMoE(dht=dht, uid_prefix=f"{name}.moe.", in_features=WIDTH, num_experts=EXPERTS, top_k=1)
        return Network(BalancedRemoteExpert(dht=dht, uid_prefix=f"{name}.block."), moe).double()

    return seeded(make)


def with_a_kill(build, kill):
    """Its first model has `kill` called with the id of a server that holds a gradient not yet stepped."""
    models = itertools.count()

    def build_and_watch():
        model = build()
        if next(models):
            return model
        eventually(lambda: len(serving(model.block)) == 2)
        stats, history = model.block.expert_balancer.stats, []

        def after_backward(_):
            history.append({one.id: one.calls for one in stats()})
            if len(history) == KILLED_AFTER:
                kill(next(server for server, calls in history[-1].items() if calls > history[-2][server]))

        model.stem.weight.register_post_accumulate_grad_hook(after_backward)
        return model

    return build_and_watch

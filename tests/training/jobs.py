"""A small training job that runs the same with a local expert or a remote one."""

import copy

import torch
from torch import nn

from experts import RemoteOptimizer
from experts.server.training.peers import PoolPeers
from experts.stepping import KIND
from experts.swarm.records.discover import Directory
from experts.wire.frames import Op
from experts.wire.messages import Version
from tests.helpers import eventually
from tests.modules import DIM, Ffn, seeded

LR = 1e-2
EXPERT = seeded(Ffn).double()
_records = {}  # by server and expert: a lookup is slow while a killed server is still listed


def batch(step, rows=24):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, DIM, dtype=torch.float64, generator=generator)
    return x, x.roll(1, -1).sin()


def around(expert):
    return seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM), expert, nn.Linear(DIM, DIM)).double(), seed=5)


def local_job(expert=EXPERT, **settings):
    model = around(copy.deepcopy(expert))
    return model, torch.optim.AdamW(model.parameters(), **{"lr": LR, **settings})


def remote_job(expert, **options):
    model = around(expert)
    return model, RemoteOptimizer(model, local=torch.optim.AdamW(model.parameters(), lr=LR), **options)


def loss_of(model, step, rows=24):
    x, target = batch(step, rows)
    return (model(x) - target).square().mean()


def train(model, optimizer, steps, rows=24):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step, rows)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def state_on(swarm, server, uid):
    """One replica's weights and moments, asked for as a joining peer would."""

    def find():
        return next((r for r in Directory.of(swarm.dht).pools().get(uid, ()) if r.id == server.id), None)

    record = _records[server.id, uid] = _records.get((server.id, uid)) or eventually(find)
    command = {"floor": Version(), "weights": True, "moments": True}
    peers = PoolPeers(swarm.dht, "test", {uid: record.identity})
    state = peers.ask((record.id, record.address), Op.STATE, {uid: command})[0][uid]
    # The optimizer's name goes into the key, since torch compares no strings.
    return state["weights"], {(name, one.pop(KIND, None)): one for name, one in state["moments"].items()}


def assert_alike(actual, expected):
    if isinstance(actual, nn.Module):
        actual, expected = dict(actual.state_dict()), dict(expected.state_dict())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)

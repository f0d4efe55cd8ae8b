"""The training loop of release 0.1.0's manual. `released.pt` is what that release made of it."""

import torch
from torch import nn

from experts import BalancedRemoteExpert, RemoteOptimizer

FLAGS = {"flags": {"optimizer": "adamw", "lr": 3e-3, "optimizer_args": {"weight_decay": 0.1}}, "plain": {}}


def layer(shift):
    made = nn.Linear(2, 2).double()
    for weight in made.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight).double() + shift).sin()
    return made


def run(dht, prefix, steps, saved=None):
    model = nn.Sequential(layer(1), BalancedRemoteExpert(dht=dht, uid_prefix=prefix), layer(2))
    groups = [{"params": "bias", "weight_decay": 0}]
    optimizer = RemoteOptimizer(model, local=torch.optim.AdamW(model.parameters(), lr=1e-2), groups=groups)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for name in saved or ():
        parts[name].load_state_dict(saved[name])
    for step in steps:
        x = (torch.arange(8.0).view(4, 2).double() * (step + 1)).cos()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.clip_grad_norm_(0.5)
        optimizer.step()
        schedule.step()
    state = {name: part.state_dict() for name, part in parts.items()}
    optimizer.close()
    return state

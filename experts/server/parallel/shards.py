"""Loads one rank's shard of an expert."""

from collections.abc import Mapping

import torch
from torch import nn

from experts.server.parallel.plan import Plan, Read, cut, plan_for


def open_whole(modules: Mapping[str, nn.Module], uid: str) -> tuple[nn.Module, Read]:
    """A source with `skeleton` gives the module without its weights, so that a rank reads only its own."""
    skeleton = getattr(modules, "skeleton", None)
    found: tuple[nn.Module, Read] | None = skeleton(uid) if skeleton else None
    if found:
        return found
    whole = dict((module := modules[uid]).named_parameters())
    return module, lambda name, index: whole[name].detach()[index].clone()


def make_shard(uid: str, module: nn.Module, read: Read, rank: int, size: int, device: torch.device) -> Plan:
    """In place. With an empty plan the module stays whole, and only rank 0 needs it."""
    plan = plan_for(uid, module, rank, size)
    if plan.cuts:
        cut(uid, module, plan, read, rank, size)
        module.to(device)
    return plan


def device_of(first: torch.device, rank: int) -> torch.device:
    return torch.device("cuda", (first.index or 0) + rank) if first.type == "cuda" else first

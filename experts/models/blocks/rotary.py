"""Dynamic RoPE and LongRoPE take their frequencies from the longest row of a batch, and may remember it.

Here transformers' own module is asked anew for each length, so that no row or call changes another.
Shapes: B rows, T tokens, E frequencies.
"""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# [B, T]: the last position that each token comes with, if it is not the last one of its row in this call.
given_reach: ContextVar[Tensor | None] = ContextVar("given_reach", default=None)


def isolate_rows(model: nn.Module) -> None:
    """Changes those of its rotary embeddings that depend on the length."""
    for module in model.modules():
        if (forward := isolated(module)) is not module:
            vars(module)["forward"] = forward


def isolated(module: Any) -> Any:
    """What to call in its place."""
    steady = hasattr(module, "rope_type") and steady_length(getattr(module, "config", None))
    return partial(_by_reach, module, steady) if steady else module


def steady_length(config: Any) -> int | None:
    """Up to which the rotary embedding is always the same. None if it never changes."""
    return min((length for _, length in _changing(config)), default=None)


def frequencies_for(config: Any, length: int) -> tuple[int, int | None]:
    """A number that is equal for the lengths that share a rotary embedding, and the longest such length."""
    changing = _changing(config)
    if (steady := steady_length(config)) is None or length <= steady:
        return 0, steady
    return (1, None) if set(changing) == {("longrope", steady)} else (length, length)


def _changing(config: Any) -> list[tuple[str, int]]:
    """Each kind of rotary embedding that depends on the length, and past which length."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [
        (
            kind,
            own["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings,
        )
        for own in (rope, *rope.values())
        if isinstance(own, dict) and ((kind := own.get("rope_type", "")) == "longrope" or "dynamic" in kind)
    ]


def _by_reach(
    module: nn.Module, steady: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if (reach := given_reach.get()) is None:
        reach = position_ids.reshape(-1, *position_ids.shape[-2:])[0].amax(1, keepdim=True)
    reach = reach.clamp(min=steady - 1).expand(position_ids.shape[-2:])
    tables: list[Tensor] = []
    for last in reach.unique().tolist() or [0]:
        fresh = copy.copy(module)
        fresh._buffers = {name: one.clone() for name, one in module.named_buffers(recurse=False)}
        own = position_ids[..., (chosen := reach == last)]
        ids = torch.cat([own, own.new_full((*own.shape[:-1], 1), last)], -1).unsqueeze(-2)
        found = type(module).forward(fresh, x, ids, *args, **kwargs)
        parts = found if isinstance(found, tuple) else (found,)
        tables = tables or [part.new_empty(*reach.shape, *part.shape[2:]) for part in parts]
        for table, part in zip(tables, parts, strict=True):
            table[chosen] = part[0, :-1]
    return tuple(tables) if isinstance(found, tuple) else tables[0]

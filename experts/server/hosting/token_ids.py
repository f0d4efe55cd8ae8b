"""Checks ids before a kernel looks them up: one that is out of range ends a CUDA context for good."""

from typing import Any

import torch
from torch import nn

from experts.server.compute.device import traits

_LOOKUPS = (nn.Embedding.forward, nn.EmbeddingBag.forward)  # a subclass's own may take other things than ids


def check_ids(ids: object, count: int) -> None:
    """Raises IndexError, as the CPU's kernel would."""
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
    if isinstance(ids, torch.Tensor) and is_ids and ids.numel() and not ids.is_nested:
        least, most = torch.stack(ids.aminmax()).tolist()
        if least < 0 or most >= count:
            found = least if least < 0 else most
            raise IndexError(f"index out of range: id {found}, where the embedding has 0 to {count - 1}")


def guard_lookups(module: nn.Module, device: torch.device) -> None:
    """Has its embeddings check their ids. Call it after its identity is known, which counts hooks."""
    for part in () if traits(device).checks_indices else module.modules():
        if type(part).forward in _LOOKUPS:
            part.register_forward_pre_hook(_before_lookup, with_kwargs=True)


def _before_lookup(table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():  # reading a value would break the graph
        check_ids(args[0] if args else kwargs.get("input"), table.weight.shape[0])

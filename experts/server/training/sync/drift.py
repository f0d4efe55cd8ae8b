"""A digest by which replicas compare their weights, cheap enough for the turn of the step that made them.

The device adds up the weights' bits as integers, which is exact in any order and on any hardware, and reads
them once. Only those sums come to the host.
"""

from collections.abc import Iterable

import torch

from experts.server.hosting import identity

_SUMS = 251  # for each tensor: two differences hide each other only if they fall into one sum, and cancel


def drift_digest(tensors: Iterable[torch.Tensor]) -> str:
    sums = list(map(_bit_sums, tensors))
    return identity.checksum([torch.cat([one.to(sums[0].device) for one in sums])] if sums else [])


def _bit_sums(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    raw = dense.resolve_conj().resolve_neg().contiguous().as_strided([dense.numel()], [1]).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) - len(raw) % (8 * _SUMS)
    sums = raw[:whole].view(torch.int64).view(_SUMS, whole // (8 * _SUMS)).sum(1)  # which wrap around
    return torch.cat([sums.view(torch.uint8), raw[whole:]])

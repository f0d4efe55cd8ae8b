"""A digest by which replicas compare their weights, cheap enough for the turn of the step that made them.

The device adds up the weights' bits as integers, which is exact in any order and on any hardware, and reads
them once. Only those sums come to the host.
"""

from collections.abc import Iterable

import torch

from experts.server.hosting import identity

_SUMS = 251  # for each tensor: two differences hide each other only if they fall into one sum, and cancel
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def drift_digest(tensors: Iterable[torch.Tensor]) -> str:
    sums = list(map(_bit_sums, tensors))
    return identity.checksum([torch.cat([one.to(sums[0].device) for one in sums])] if sums else [])


def _bit_sums(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    bits = dense.contiguous().view(-1).view(_INTEGERS[min(8, dense.element_size())])
    whole = len(bits) - len(bits) % _SUMS
    sums = bits[:whole].view(-1, _SUMS).sum(0, dtype=bits.dtype)  # a wider dtype would copy them all
    return torch.cat([sums, bits[whole:]]).long()

"""A digest by which replicas compare their weights, cheap enough for the turn of the step that made them.

The device lays a tensor's 64-bit words out in a table, and adds up each column and each row as integers,
which is exact in any order and on any hardware. The rows' sums make the next table, and only a few sums come
to the host. No two words share all their sums, so a swap of two elements shows as well.
"""

from collections.abc import Iterable

import torch

from experts.server.hosting import identity

_COLUMNS = 251  # prime, so that it matches no layer's width
_BLOCK_ROWS = 8192  # 16 MB, which bounds the scratch memory that float64 needs


def drift_digest(tensors: Iterable[torch.Tensor]) -> str:
    sums = list(map(_bit_sums, tensors))
    return identity.checksum([torch.cat([one.to(sums[0].device) for one in sums])] if sums else [])


def _bit_sums(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    raw = dense.resolve_conj().resolve_neg().contiguous().as_strided([dense.numel()], [1]).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    parts = []
    while whole := len(raw) - len(raw) % (8 * _COLUMNS):
        table = raw[:whole].view(torch.int64).view(-1, _COLUMNS)
        blocks: Iterable[torch.Tensor] = table.split(_BLOCK_ROWS)
        if dense.dtype in (torch.float64, torch.complex128):  # a sign is the top bit, where two would cancel
            blocks = (block ^ (block >> 32 & 0xFFFF_FFFF) for block in blocks)
        columns, rows = zip(*((block.sum(0), block.sum(1)) for block in blocks), strict=True)  # which wrap
        parts += [torch.stack(columns).sum(0).view(torch.uint8), raw[whole:]]
        raw = torch.cat(rows).view(torch.uint8)
    return torch.cat([*parts, raw])

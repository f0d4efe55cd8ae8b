"""Packs an ordinary weight by rounding it. The result is the same on every machine."""

import torch

from experts.packed.layouts import AffineInt4, Int8, Layout, Parts, joined, paired
from experts.packed.products import pieces
from experts.packed.weight import PackedWeight

KINDS = ("int8", "int4")
_GROUP = 32  # the smallest that torch's kernel takes, and so the most exact


def quantize(weight: torch.Tensor, kind: str) -> PackedWeight:
    """`weight` is [..., outputs, inputs]. If its inputs make no whole groups, int4 gives int8."""
    columns = weight.shape[-1]
    grouped = kind == "int4" and not columns % _GROUP
    layout: Layout = AffineInt4(_GROUP) if grouped else Int8()
    stacked = weight.detach().reshape(-1, *weight.shape[-2:])
    parts: Parts = ()
    for index, matrix in enumerate(stacked):
        for rows, (values,) in pieces((matrix,), columns):
            found = (_int4 if grouped else _int8)(values.to(torch.float32, copy=True).contiguous())
            parts = parts or tuple(one.new_empty(*stacked.shape[:2], one.shape[1]) for one in found)
            for part, one in zip(parts, found, strict=True):
                part[index, rows] = one
    parts = tuple(part.view(*weight.shape[:-1], -1) for part in parts)
    return PackedWeight(layout, parts, columns, weight.dtype)


def packed_bytes(shape: torch.Size, kind: str) -> int:
    """What `quantize` makes of a weight of this shape."""
    return quantize(torch.zeros(1, shape[-1], device="cpu"), kind).nbytes * shape[:-1].numel()


def _int8(values: torch.Tensor) -> Parts:
    scales = (values.abs().amax(1, keepdim=True) / 127).bfloat16()
    return _round(values, scales).clamp_(-127, 127).to(torch.int8), scales


def _int4(values: torch.Tensor) -> Parts:
    groups = values.unflatten(1, (-1, _GROUP))
    least, most = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((most - least) / 15).bfloat16()
    offsets = (least + 8 * scales.float()).bfloat16()
    codes = _round(groups.sub_(offsets.float()), scales).add_(8).clamp_(0, 15).to(torch.uint8)
    return joined(codes.flatten(1)), paired(scales[..., 0], offsets[..., 0])


def _round(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values.div_(scales.float().masked_fill_(scales == 0, 1)).round_()

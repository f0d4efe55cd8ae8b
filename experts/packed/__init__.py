"""Quantized weights that stay packed in memory, and act as frozen tensors."""

from experts.packed.quantize import KINDS, packed_bytes, quantize
from experts.packed.weight import PackedWeight, stored, unpacked

__all__ = ["KINDS", "PackedWeight", "packed_bytes", "quantize", "stored", "unpacked"]

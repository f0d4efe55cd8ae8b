"""Makes a quantized checkpoint look like a plain one, whose quantized tensors are read as `PackedWeight`s."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from experts.errors import UsageError
from experts.models.storage.tensors import FileTensor, StoredTensor
from experts.packed import PackedWeight
from experts.packed.layouts import Fp8, Int4, Mxfp4, nibbles

Tensors = Mapping[str, StoredTensor]
_Blocks = list[tuple[int, int]]  # the sizes of FP8 blocks that a config names
_SERVED = "FP8, MXFP4, compressed-tensors' int4 and FP8, GGUF, and plain weights with --quantize"


def split_gguf(name: str) -> tuple[str, str]:
    """The folder or repository, and the GGUF file in it, or "" if `name` is not that of such a file."""
    path = Path(name).expanduser()
    if not name.lower().endswith(".gguf") or path.is_dir():
        return name, ""
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") < 2:
        if not path.exists():
            raise UsageError(f"there is no file {name}. One on the hub is named like OWNER/MODEL/FILE.gguf")
        return str(path.absolute().parent), path.name
    owner, model, file = name.split("/", 2)
    return f"{owner}/{model}", file


def as_plain(config: Any, tensors: Tensors, name: str) -> tuple[Tensors, str]:
    """With the format's name, or "". It takes `quantization_config` out of `config`.

    Raises UsageError, which names the format, for one that cannot be served.
    """
    found = [vars(one).pop("quantization_config", None) for one in (config, config.get_text_config())]
    if not (settings := found[0] or found[1]):
        return tensors, ""
    method = str(settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "?"))
    blocks = [settings.get("weight_block_size")]
    if method == "compressed-tensors":
        schemes = list((settings.get("config_groups") or {}).values())
        if why := _unserved(settings, schemes):
            raise _refusal(name, f"compressed-tensors with {why}")
        blocks = [scheme["weights"].get("block_structure") for scheme in schemes]
    elif method not in ("fp8", "mxfp4"):
        raise _refusal(name, method)
    return _Joined(tensors, method, [(one[0], one[1]) for one in blocks if one], name), method


def _unserved(settings: dict[str, Any], schemes: list[Any]) -> str:
    """What a compressed-tensors config asks for that would change the numbers."""
    for feature in ("transform_config", "kv_cache_scheme"):
        if settings.get(feature):
            return f"a {feature}"
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"{sparse} weights"
    for scheme in schemes:
        if not isinstance(scheme, dict) or not (weights := scheme.get("weights")):
            return f"the scheme {scheme!s:.100}"
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        stored = scheme.get("format") or settings.get("format")
        if (kind, stored) not in (("int4", "pack-quantized"), ("float8", "float-quantized")):
            return f"{kind} weights ({stored})"
        if scheme.get("output_activations") or (kind == "int4" and scheme.get("input_activations")):
            return "quantized activations"
        if weights.get("actorder") in (True, "group", "dynamic"):
            return "groups in activation order"
    return ""


def _refusal(name: str, kind: str) -> UsageError:
    return UsageError(
        f"the model {name} is quantized as {kind}, which cannot be served. These can: {_SERVED}"
    )


class _Packed(StoredTensor):
    """`make` gets the stored tensors, or the same experts of each."""

    dtype = torch.float32

    def __init__(self, make: Callable[..., PackedWeight], sources: list[StoredTensor], *shape: int) -> None:
        self._make, self._sources, self.shape = make, sources, torch.Size(shape)
        self.packed_bytes = sum(one.shape.numel() * one.dtype.itemsize for one in sources)

    def read(self, rows: slice | None = None) -> torch.Tensor:
        if rows is not None and len(self.shape) == 2:
            return self.read()[rows].clone()
        return self._make(*(one.read(rows if one.shape else None) for one in self._sources))

    def parts(self, rows: slice | None = None) -> list[FileTensor]:
        rows = rows if len(self.shape) > 2 else None
        return [part for one in self._sources for part in one.parts(rows if one.shape else None)]


class _Joined(Tensors):
    """Each weight under its plain key, in place of its codes and scales. Listing them opens no file."""

    def __init__(self, stored: Tensors, method: str, blocks: _Blocks, name: str) -> None:
        self._stored, self._blocks, self._name = stored, blocks, name
        self._sources = dict(filter(None, (self._find(key, method) for key in stored)))
        used = {key for keys in self._sources.values() for key in keys}
        self._keys = dict.fromkeys([*(key for key in stored if key not in used), *self._sources])

    def _find(self, key: str, method: str) -> tuple[str, list[str]] | None:
        """The weight whose codes are at `key`, and the keys of all its parts."""
        stem = key.removesuffix(".weight")
        if method == "mxfp4":
            weight = key.removesuffix("_blocks")
            others = [f"{weight}_scales"] * (weight != key)
        elif method == "fp8":
            weight, others = key, [f"{key}_scale_inv", f"{stem}.scale", f"{stem}.qscale_weight"]
        else:
            weight = key.removesuffix("_packed")
            others = [f"{weight}_scale", f"{weight}_zero_point"]
        others = [other for other in others if other in self._stored]
        return (weight, [key, *others]) if others else None

    def __getitem__(self, key: str) -> StoredTensor:
        keys = self._sources.get(key, [key])
        codes, *others = sources = [self._stored[one] for one in keys]
        if not others and not (codes.dtype.is_floating_point and codes.dtype.itemsize == 1):
            return codes
        if others and len(codes.shape) >= 2 and (packed := self._join(keys[0], sources)):
            return packed
        found = ", ".join(
            f"{name} is {one.dtype} {list(one.shape)}" for name, one in zip(keys, sources, strict=True)
        )
        raise UsageError(f"{key} of the model {self._name} lacks the scales that its format needs: {found}")

    def _join(self, key: str, sources: list[StoredTensor]) -> _Packed | None:
        codes, scales, *_ = sources
        *lead, rows, width = codes.shape
        if key.endswith("_blocks"):  # [experts, outputs, groups, 16], of a weight that has its inputs first
            fits = lead and codes.shape == (*scales.shape, 16) and codes.dtype is torch.uint8
            return _Packed(_gpt_oss, sources, *lead[:-1], rows * 32, lead[-1]) if fits else None
        groups = scales.shape[-1] if scales.shape[:-1] == (*lead, rows) else 0
        if codes.dtype is torch.int32 and groups and not width * 8 % groups:
            packed = _Packed(_int4, sources, *lead, rows, width * 8)
            packed.packed_bytes += scales.shape.numel() * 2  # torch's kernel has an offset for each scale
            return packed
        if codes.dtype is torch.int8 and groups * 16 == width and scales.dtype.itemsize == 1:
            return _Packed(_fp4, sources[:2], *lead, rows, width * 2)
        if codes.dtype is not torch.float8_e4m3fn:
            return None
        grid = tuple(scales.shape[-2:]) if len(scales.shape) == len(codes.shape) else (1, 1)
        if scales.shape.numel() != torch.Size([*lead, *grid]).numel() or 0 in grid:
            return None
        # The last block of a row or column may be short, and then only the config tells their size.
        for block in [*self._blocks, (rows // grid[0] or 1, width // grid[1] or 1)]:
            if (-(-rows // block[0]), -(-width // block[1])) == grid:
                packed = _Packed(partial(_fp8, block, grid), sources[:2], *codes.shape)
                packed.packed_bytes += codes.shape[:-1].numel() * grid[1] * scales.dtype.itemsize  # by row
                return packed
        return None

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _fp8(
    block: tuple[int, int], grid: tuple[int, ...], codes: torch.Tensor, scales: torch.Tensor
) -> PackedWeight:
    *lead, rows, columns = codes.shape
    scales = scales.view(torch.uint8) if scales.dtype.itemsize == 1 else scales.float()
    by_row = scales.reshape(*lead, *grid).index_select(-2, torch.arange(rows) // block[0])
    return PackedWeight(Fp8(block[1]), (codes.view(torch.uint8), by_row), columns, torch.float32)


def _fp4(codes: torch.Tensor, exponents: torch.Tensor) -> PackedWeight:
    parts = (codes.view(torch.uint8), exponents.view(torch.uint8))
    return PackedWeight(Mxfp4(), parts, codes.shape[-1] * 2, torch.float32)


def _gpt_oss(codes: torch.Tensor, exponents: torch.Tensor) -> Any:
    return _fp4(codes.flatten(-2), exponents).mT


def _int4(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None) -> PackedWeight:
    *_, rows, width = codes.shape
    parts = [codes.view(torch.uint8), scales]
    if zeros is not None and zeros.dtype is torch.int32:  # packed along the rows
        parts.append(nibbles(zeros.mT.flatten().view(torch.uint8)).view(*zeros.mT.shape[:-1], -1).mT)
        parts[2] = parts[2][..., :rows, :].contiguous()
    elif zeros is not None and zeros.any():
        parts.append((zeros + 8).to(torch.uint8))
    return PackedWeight(Int4(width * 8 // scales.shape[-1]), tuple(parts), width * 8, torch.float32)

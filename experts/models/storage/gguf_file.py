"""A GGUF file's tensors under transformers' names. Its own conversions run on the packed blocks."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.integrations.gguf import dequant
from transformers.integrations.gguf.reader import GgufHeader
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported
from transformers.modeling_gguf_pytorch_utils import (
    TENSOR_PROCESSORS,
    TensorProcessor,
    get_gguf_hf_weights_map,
)

from experts.errors import UsageError, few, one_line
from experts.models.storage.conversion import Recipe, recipes_by
from experts.models.storage.files import DiskFile
from experts.models.storage.tensors import FileTensor, StoredTensor
from experts.packed import PackedWeight, unpacked
from experts.packed.layouts import Layout, Parts

_Type = gguf.GGMLQuantizationType
_PLAIN = {_Type.F32: torch.float32, _Type.F16: torch.float16, _Type.BF16: torch.bfloat16}
_Read = Callable[[str], torch.Tensor]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ggml(Layout):
    """Each row's blocks, as the file has them."""

    kind: gguf.GGMLQuantizationType

    @property
    def name(self) -> str:
        return self.kind.name

    def unpack(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        blocks = parts[0].contiguous()
        if self.kind in dequant.GGML_BLOCK:  # in torch, and so on any device
            return dequant.dequantize(blocks.flatten(), self.kind).view(len(blocks), -1)
        return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), self.kind)).to(blocks.device)


class _Blocks(StoredTensor):
    dtype = torch.float32

    def __init__(
        self, file: DiskFile, offset: int, shape: torch.Size, kind: gguf.GGMLQuantizationType
    ) -> None:
        self.shape, self._layout = shape, Ggml(gguf.GGML_QUANT_SIZES[kind][0], kind)
        self._bytes = FileTensor(
            file, offset, torch.Size(gguf.quant_shape_to_byte_shape(shape, kind)), torch.uint8
        )
        self.packed_bytes = self._bytes.shape.numel()

    def read(self, rows: slice | None = None) -> torch.Tensor:
        blocks = self._bytes.read(rows)
        weight = PackedWeight(self._layout, (torch.atleast_2d(blocks),), self.shape[-1], self.dtype)
        return weight if blocks.ndim > 1 else weight[0]


class _Converted(StoredTensor):
    dtype = torch.float32

    def __init__(
        self, make: Callable[[_Read], torch.Tensor], stored: Mapping[str, StoredTensor], shape: torch.Size
    ) -> None:
        self._make, self._stored, self.shape = make, stored, shape
        self.packed_bytes = sum(one.packed_bytes for one in stored.values())

    def read(self, rows: slice | None = None) -> torch.Tensor:
        if rows is not None and not all("_exps" in key for key in self._stored):
            return self.read()[rows].clone()
        return self._make(lambda key: self._stored[key].read(rows))


class GgufTensors(Mapping[str, StoredTensor]):
    """Raises UsageError if the file is broken, or has tensors that transformers would pass over."""

    def __init__(self, file: DiskFile, config: Any) -> None:
        self._file, self._config = file, config
        self._architecture, self._stored = _read_table(file)
        self.packing = "gguf" * any(isinstance(one, _Blocks) for one in self._stored.values())

    def __getitem__(self, key: str) -> StoredTensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self._config)
        shapes = {name: weight.shape for name, weight in model.state_dict().items()}
        found = (
            self._by_converters() if is_gguf_arch_supported(self._architecture) else self._by_processor(model)
        )
        made = {name: found[name] for name in found if name in shapes}
        used = {key for name in found if name in shapes or name.startswith("mtp.") for key in found[name][1]}
        # Without Llama 3's `rope_freqs`, it would run with wrong numbers. Gemma 4's config says the same.
        used |= (
            {"rope_freqs.weight"}
            if "proportional" in str(getattr(self._config, "rope_parameters", ""))
            else set()
        )
        if left := [key for key in self._stored if key not in used]:
            raise UsageError(f"{self._file.label} has {few(left)}, which transformers does not read")
        return {
            name: _Converted(make, {key: self._stored[key] for key in keys}, shapes[name])
            for name, (make, keys) in made.items()
        }

    def _by_converters(self) -> dict[str, tuple[Any, list[str]]]:
        mapping = get_gguf_conversion_mapping(self._architecture, self._config)
        recipes = recipes_by(mapping, self._stored)
        return {name: (partial(_convert, name, one, self._config), one.keys) for name, one in recipes.items()}

    def _by_processor(self, model: Any) -> dict[str, tuple[Any, list[str]]]:
        kind: Any = TENSOR_PROCESSORS.get(self._architecture, TensorProcessor)
        processor = kind(self._config.to_dict())
        # It would list all of gguf's names anew for each submodule, which takes many seconds.
        base = SimpleNamespace(state_dict=model.base_model.state_dict, named_children=list)
        outline = SimpleNamespace(
            config=self._config,
            state_dict=model.state_dict,
            named_children=lambda: [(model.base_model_prefix, base)],
        )
        names = get_gguf_hf_weights_map(outline, processor)
        sources: dict[str, list[str]] = {}
        for key in self._stored:
            if name := names.get(key) or names.get(key.removesuffix(".weight")):
                sources.setdefault(name, []).append(key)
        return {
            name: (partial(_process, processor, names, name, keys), keys) for name, keys in sources.items()
        }


def _convert(name: str, recipe: Recipe, config: Any, read: _Read) -> torch.Tensor:
    return recipe.make(read, read, config)[name]


def _process(processor: Any, names: dict[str, str], name: str, keys: list[str], read: _Read) -> torch.Tensor:
    """Processors take arrays. Those of matrices only move rows or transpose, so they may be given blocks."""

    def run(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, bool]:
        made: dict[str, Any] = {"tensors": {}}
        for key, tensor in zip(keys, tensors, strict=True):
            array = processor.process(
                weights=tensor.numpy(), name=key, tensor_key_mapping=names, parsed_parameters=made
            ).weights
        if name in made["tensors"]:
            return made["tensors"][name], False
        transposed = array.ndim == 2 and np.isfortran(array)
        return torch.from_numpy(np.ascontiguousarray(array.T if transposed else array)), transposed

    first, *_ = tensors = [read(key) for key in keys]
    if isinstance(first, PackedWeight):
        if alike := [
            one.parts[0] for one in tensors if isinstance(one, PackedWeight) and one.packing == first.packing
        ]:
            with suppress(ValueError):  # also if some are not alike
                blocks, transposed = run(alike)
                return PackedWeight(first.packing, (blocks,), first.columns, first.dtype, transposed)
        logger.warning("%s is kept unpacked, since transformers rearranges its values", name)
    values, transposed = run([unpacked(one).float() for one in tensors])
    return values.T.contiguous() if transposed else values


def _read_table(file: DiskFile) -> tuple[str, dict[str, StoredTensor]]:
    try:
        try:
            header = GgufHeader.from_file(str(file.path))
            architecture = header.architecture
            table = [
                (one.name, one.shape, one.ggml_type, header.data_start + one.offset) for one in header.tensors
            ]
        except ValueError:  # it knows fewer types than gguf's own reader, which is far slower
            reader = gguf.GGUFReader(file.path)
            architecture = reader.fields["general.architecture"].contents()
            table = [
                (one.name, one.shape.tolist()[::-1], one.tensor_type, one.data_offset)
                for one in reader.tensors
            ]
    except (ValueError, KeyError, IndexError) as error:
        raise UsageError(f"{file.label} cannot be read: {one_line(error):.300}") from None
    stored: dict[str, StoredTensor] = {}
    for name, shape, number, offset in table:
        kind, size = _Type(number), torch.Size(shape)
        values, nbytes = gguf.GGML_QUANT_SIZES[kind]
        if offset + size.numel() // values * nbytes > file.size:
            raise UsageError(f"{file.label} is cut short at {file.size:,} bytes")
        if kind in _PLAIN:
            stored[name] = FileTensor(file, offset, size, _PLAIN[kind])
            continue
        try:
            gguf.dequantize(np.zeros(nbytes, np.uint8), kind) if kind not in dequant.GGML_BLOCK else None
        except NotImplementedError:
            raise UsageError(
                f"{name} of {file.label} is of the type {kind.name}, which cannot be served"
            ) from None
        stored[name] = _Blocks(file, offset, size, kind)
    return architecture, stored

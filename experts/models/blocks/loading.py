"""Makes a server's blocks from a checkpoint. Each is built empty, and then filled."""

import copy
import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from experts.errors import UsageError
from experts.models.blocks.anatomy import Anatomy
from experts.models.blocks.links import Block, Embedding, LmHead
from experts.models.blocks.prefixes import default_prefix, ends_prefix
from experts.models.blocks.rotary import isolate_rows
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.loading import empty_model, fill, load, weight_bytes
from experts.server.hosting.loading import OnDemand
from experts.server.parallel.plan import Index, Read

M = TypeVar("M", bound=nn.Module)

_NOT_SETTINGS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")  # copies differ in these


class BlockLoader:
    """Raises UsageError if the model has no chain of blocks, and ExpertsError for a tensor that is wrong."""

    def __init__(self, checkpoint: Checkpoint, dtype: str = "auto") -> None:
        self.checkpoint, self.dtype = checkpoint, checkpoint.dtype(dtype)
        self.model = self._empty_model()
        self.config, self.anatomy = self.model.config, Anatomy(self.model)
        # The file and not the object, whose defaults change with transformers' version.
        stored = {key: value for key, value in checkpoint.stored_config().items() if key not in _NOT_SETTINGS}
        self._settings = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:16]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.model = self._empty_model()

    @property
    def block_bytes(self) -> int:
        """Of the largest block."""
        return max(self.sizes())

    def sizes(self) -> list[int]:
        """Of each block, in bytes."""
        return [
            weight_bytes(
                self.model, self.checkpoint, [self._key(at, name) for name, _ in layer.named_parameters()]
            )
            for at, layer in enumerate(self._layers)
        ]

    @property
    def ends_bytes(self) -> int:
        inside = f"{self.anatomy.shell.layers_path}."
        names = [name for name, _ in self.model.named_parameters() if not name.startswith(inside)]
        return weight_bytes(self.model, self.checkpoint, names)

    def block(self, index: int) -> Block:
        layers, empty = self._layers, self._layers[index]
        layers[index] = layer = self._empty_layer(index)
        try:
            fill(self.model, self.checkpoint, [self._key(index, name) for name in layer.state_dict()])
        finally:
            layers[index] = empty
        return self._block(layer, index)

    def skeleton(self, index: int) -> tuple[Block, Read]:
        """The block without its parameters, and a way to read parts of them."""

        def read(name: str, part: Index) -> torch.Tensor:
            key = self._key(index, name.removeprefix("layer."))
            return load(self.model, self.checkpoint, [key])[key][part].clone()

        layer = self._empty_layer(index)
        stored = layer.state_dict().keys() & dict(layer.named_buffers()).keys()
        layer.load_state_dict({name: read(name, ()) for name in stored}, strict=False, assign=True)
        return self._block(layer, index), read

    def embedding(self) -> Embedding:
        return Embedding(self.anatomy, self.with_ends()).eval()

    def head(self) -> LmHead:
        return LmHead(self.anatomy, self.with_ends()).eval()

    def with_ends(self) -> Any:
        """`model`, once all of its weights outside the layers have been read."""
        inside = f"{self.anatomy.shell.layers_path}."
        names = [
            name
            for name, one in self.model.state_dict().items()
            if one.is_meta and not name.startswith(inside)
        ]
        fill(self.model, self.checkpoint, names)
        return self.model

    @property
    def _layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.model.get_submodule(self.anatomy.shell.layers_path)
        return layers

    def _empty_model(self) -> Any:
        # torch has no grouped product in float64.
        options: Any = {"experts_implementation": "eager"} if self.dtype is torch.float64 else {}
        return empty_model(self.checkpoint, self.dtype, **options)

    def _empty_layer(self, index: int) -> nn.Module:
        return copy.deepcopy(self._layers[index], {id(self.model.config): self.model.config})

    def _key(self, index: int, name: str) -> str:
        return f"{self.anatomy.shell.layers_path}.{index}.{name}"

    def _block(self, layer: nn.Module, index: int) -> Block:
        isolate_rows(layer)
        path = self.anatomy.rotary
        rotary = (
            copy.deepcopy(self.model.get_submodule(path), {id(self.config): self.config}) if path else None
        )
        return Block(layer, rotary, self.anatomy, index, self._settings, self.dtype).eval()


class CheckpointBlocks(OnDemand):
    """The blocks with these `indices` by name, and with `ends` the embedding and the head. Read on demand."""

    def __init__(
        self,
        loader: BlockLoader,
        indices: Sequence[int] | None,
        prefix: str | None = None,
        ends: bool = False,
    ) -> None:
        count = loader.config.num_hidden_layers
        if indices and max(indices) >= count:
            raise UsageError(
                f"--blocks asks for block {max(indices)}, but the model has {count}, from 0 to {count - 1}"
            )
        self.prefix = (prefix or default_prefix(loader.checkpoint)).removesuffix(".")
        self._loader = loader
        self._blocks = {
            f"{self.prefix}.{index}": index for index in (range(count) if indices is None else indices)
        }
        self._ends = [f"{ends_prefix(self.prefix)}{index}" for index in range(2 * ends)]
        self.origin = loader.checkpoint.origin(loader.dtype)._replace(model_size=count)
        super().__init__([*self._blocks, *self._ends], self._read)

    def _read(self, uid: str) -> nn.Module:
        if uid in self._ends:
            end = self._loader.head() if self._ends.index(uid) else self._loader.embedding()
            return self._signed(end, model_size=len(self._ends))
        return self._signed(self._loader.block(self._blocks[uid]))

    def skeleton(self, uid: str) -> tuple[Block, Read] | None:
        if uid not in self._blocks:
            return None
        block, read = self._loader.skeleton(self._blocks[uid])
        return self._signed(block), read

    def _signed(self, module: M, **own: Any) -> M:
        vars(module)["origin"] = self.origin._replace(**own)
        return module

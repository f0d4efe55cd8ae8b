"""Chooses a server's blocks, and makes them from a checkpoint. Each is built empty, and then filled."""

import copy
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from balancer.route import weakest_span
from experts.allocator import empty_weights
from experts.errors import UsageError
from experts.models.blocks import Block, Embedding, LmHead
from experts.models.checkpoint import Checkpoint
from experts.models.families import base_key, default_prefix, dense_family, ends_prefix, find_in_transformers
from experts.server.hosting.loading import OnDemand
from experts.server.parallel.plan import Index, Read
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

M = TypeVar("M", bound=nn.Module)

_NOT_SETTINGS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")  # copies differ in these

logger = logging.getLogger(__name__)


class BlockLoader:
    """Raises UsageError for an unsupported architecture, and ExpertsError for a tensor that does not fit."""

    def __init__(self, checkpoint: Checkpoint, dtype: str = "auto") -> None:
        self.checkpoint, self._family = checkpoint, dense_family(checkpoint.config)
        self.dtype = checkpoint.dtype(dtype)
        self.config = copy.deepcopy(checkpoint.config)
        self.config._attn_implementation = "eager" if self._family.alibi else "sdpa"
        # The file and not the object, whose defaults change with transformers' version.
        stored = {key: value for key, value in checkpoint.stored_config().items() if key not in _NOT_SETTINGS}
        self._settings = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize * sum(weight.numel() for weight in self.empty_layer(0).parameters())

    @property
    def ends_bytes(self) -> int:
        copies = 1 if self.config.tie_word_embeddings else 2
        return int(copies * self.dtype.itemsize * self.config.vocab_size * self.config.hidden_size)

    def empty_model(self) -> Any:
        whole: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        with torch.device("meta"):
            return whole(self.config)

    def empty_layer(self, index: int) -> nn.Module:
        with torch.device("meta"):
            layer: nn.Module = find_in_transformers(self.config, self._family.layer)(
                self.config, layer_idx=index
            )
        return layer

    def block(self, index: int) -> Block:
        layer = self._load(lambda: self.empty_layer(index), self._layer_key(index))
        return Block(layer, self.config, index, self._settings).eval()

    def skeleton(self, index: int) -> tuple[Block, Read]:
        """The block without its weights, and a way to read parts of them."""

        def read(name: str, part: Index) -> torch.Tensor:
            return self.checkpoint.read(
                self._layer_key(index) + name.removeprefix("layer"), self.dtype, part or None
            )

        return Block(self.empty_layer(index).to(self.dtype), self.config, index, self._settings).eval(), read

    def embedding(self) -> Embedding:
        config, family, positions = self.config, self._family, None
        if family.positions:
            shape = (config.max_position_embeddings, config.hidden_size)
            positions = self._load(lambda: nn.Embedding(*shape), base_key(self.checkpoint, family.positions))
        after = (
            self._norm(family.tokens_norm)
            if family.tokens_norm
            else nn.Dropout(getattr(config, "embd_pdrop", 0))
        )
        return Embedding(
            self._tokens, positions, after, self.empty_model().get_input_embeddings().padding_idx
        ).eval()

    def head(self) -> LmHead:
        with torch.device("meta"):
            linear = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        if self.config.tie_word_embeddings:
            linear.weight = self._tokens.weight
        else:
            self._load(lambda: linear, "lm_head")
        return LmHead(self._norm(self._family.norm), linear).eval()

    def fill(self, model: nn.Module) -> None:
        """Reads the weights of transformers' own model, as far as it has any. Tie them afterwards."""
        weights = empty_weights({name: one.shape for name, one in model.named_parameters()}, self.dtype)
        for name, weight in weights.items():
            within = name.removeprefix(f"{self._family.base}.")
            self.checkpoint.read_into(name if within == name else base_key(self.checkpoint, within), weight)
        model.load_state_dict(weights, strict=False, assign=True)

    def _layer_key(self, index: int) -> str:
        return base_key(self.checkpoint, f"{self._family.layers}.{index}")

    @cached_property
    def _tokens(self) -> nn.Embedding:
        shape = (self.config.vocab_size, self.config.hidden_size)
        return self._load(lambda: nn.Embedding(*shape), base_key(self.checkpoint, self._family.tokens))

    def _norm(self, key: str) -> nn.Module:
        config, name = self.config, self._family.rms_norm
        kind, eps = (
            (find_in_transformers(config, name), config.rms_norm_eps)
            if name
            else (nn.LayerNorm, config.layer_norm_epsilon)
        )
        norm: nn.Module = self._load(
            lambda: kind(config.hidden_size, eps=eps), base_key(self.checkpoint, key)
        )
        return norm

    def _load(self, build: Callable[[], M], key: str) -> M:
        with torch.device("meta"):
            module = build()
        weights = empty_weights({name: one.shape for name, one in module.state_dict().items()}, self.dtype)
        for name, weight in weights.items():
            self.checkpoint.read_into(f"{key}.{name}", weight)
        module.load_state_dict(weights, assign=True)
        return module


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
        self.origin = loader.checkpoint.origin(loader.dtype)
        super().__init__([*self._blocks, *self._ends], self._read)

    def _read(self, uid: str) -> nn.Module:
        if uid in self._ends:
            return self._signed(self._loader.head() if self._ends.index(uid) else self._loader.embedding())
        return self._signed(self._loader.block(self._blocks[uid]))

    def skeleton(self, uid: str) -> tuple[Block, Read] | None:
        if uid not in self._blocks:
            return None
        block, read = self._loader.skeleton(self._blocks[uid])
        return self._signed(block), read

    def _signed(self, module: M) -> M:
        vars(module)["origin"] = self.origin
        return module


def choose_blocks(dht: DHT, loader: BlockLoader, prefix: str, budget_bytes: int, ends: bool) -> range:
    """`--blocks auto`: as many as fit, where the swarm is weakest. Raises UsageError or SwarmError."""
    reserved = loader.ends_bytes if ends else 0
    if (length := (budget_bytes - reserved) // loader.block_bytes) < 1:
        raise UsageError(
            f"--memory is {budget_bytes:,} bytes, but one block takes {loader.block_bytes:,}"
            + f", and the embedding and head {reserved:,}" * ends
        )
    listed, count = Directory.of(dht).pools(), loader.config.num_hidden_layers
    ours = loader.checkpoint.origin(loader.dtype)
    pools = [
        [
            record
            for record in listed.get(f"{prefix.removesuffix('.')}.{index}", ())
            if record.state == "serving" and (record.model, record.dtype) == (ours.model, ours.dtype)
        ]
        for index in range(count)
    ]
    # A token passes all of a server's blocks, so each gets a share of its device.
    hosted = Counter(record.id for pool in pools for record in pool)
    span = weakest_span([sum((r.capacity or 0.0) / hosted[r.id] for r in pool) for pool in pools], length)
    logger.warning("taking blocks %d:%d of %d", span.start, span.stop, count)
    return span

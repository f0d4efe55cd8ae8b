"""The supported architectures, dense and MoE: their classes, their checkpoints' keys, and their names."""

import hashlib
import importlib
from typing import Any, NamedTuple

import torch

from experts.errors import ExpertsError, UsageError
from experts.models.checkpoint import Checkpoint
from experts.models.expert_loading import why_not_by_experts


class DenseFamily(NamedTuple):
    """Classes in transformers' module for the architecture, and keys within the checkpoint's base model."""

    layer: str
    base: str = "model"
    layers: str = "layers"
    tokens: str = "embed_tokens"
    norm: str = "norm"
    rms_norm: str | None = None  # else LayerNorm
    rotary: str | None = None
    positions: str | None = None  # a learned embedding of them
    tokens_norm: str | None = None
    alibi: bool = False


def _like_llama(name: str) -> DenseFamily:
    return DenseFamily(f"{name}DecoderLayer", rms_norm=f"{name}RMSNorm", rotary=f"{name}RotaryEmbedding")


DENSE_FAMILIES = {
    "bloom": DenseFamily(
        "BloomBlock",
        "transformer",
        "h",
        "word_embeddings",
        "ln_f",
        tokens_norm="word_embeddings_layernorm",
        alibi=True,
    ),
    "gpt2": DenseFamily("GPT2Block", "transformer", "h", "wte", "ln_f", positions="wpe"),
    "llama": _like_llama("Llama"),
    "mistral": _like_llama("Mistral"),
    "qwen2": _like_llama("Qwen2"),
    "qwen3": _like_llama("Qwen3"),
}


def dense_family(config: Any) -> DenseFamily:
    if config.model_type not in DENSE_FAMILIES:
        raise UsageError(
            f"the architecture {config.model_type} cannot be served as blocks; those that can are: "
            + ", ".join(DENSE_FAMILIES)
        )
    return DENSE_FAMILIES[config.model_type]


def is_moe(config: Any) -> bool:
    """Whether it is served by its experts, and not as blocks. Raises UsageError if it can be neither."""
    if (why := why_not_by_experts(config)) and config.model_type not in DENSE_FAMILIES:
        raise UsageError(
            f"the architecture {config.model_type} is not supported. As blocks: {', '.join(DENSE_FAMILIES)}. "
            f"By its experts: {why}"
        )
    return not why


def find_in_transformers(config: Any, name: str) -> Any:
    kind = config.model_type
    return getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)


def base_key(checkpoint: Checkpoint, key: str) -> str:
    """Some checkpoints hold the base model alone, and its keys have no prefix."""
    family = dense_family(checkpoint.config)
    return f"{family.base}.{key}" if f"{family.base}.{family.norm}.weight" in checkpoint else key


def default_prefix(checkpoint: Checkpoint) -> str:
    """Names a model by the first row of each tensor in its last block, which almost any tuning changes."""
    config = checkpoint.config
    start = base_key(checkpoint, f"{dense_family(config).layers}.{config.num_hidden_layers - 1}.")
    keys = sorted(key for key in checkpoint if key.startswith(start) and key.endswith(".weight"))
    if not keys:
        raise ExpertsError(f"the model {checkpoint.name} has no tensor under {start}")
    digest = hashlib.sha256()
    for key in keys:
        digest.update(checkpoint.read(key, torch.float32, 0).numpy().tobytes())
    return f"{config.model_type}-{digest.hexdigest()[:8]}"


def ends_prefix(prefix: str) -> str:
    """Of the embedding, which is number 0, and the head, which is number 1."""
    return f"{prefix.removesuffix('.')}.ends."

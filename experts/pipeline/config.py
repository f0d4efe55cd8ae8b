"""What a chain reads from its `config`: a transformers config, a dict, any object, or a plain count."""

from collections.abc import Mapping
from typing import Any

from experts.errors import UsageError


def setting(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


def count_blocks(config: Any) -> int:
    names = ("num_hidden_layers", "n_layer")
    count = next(
        (one for one in (*(setting(config, name) for name in names), config) if type(one) is int), -1
    )
    if count < 0:
        raise UsageError(f"config should be a count of blocks, or have {' or '.join(names)}: {config!r:.100}")
    return count


def context_of(config: Any) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    if not (most := setting(config, "max_position_embeddings")):
        return None
    rope = setting(config, "rope_parameters") or {}
    scaled = [  # such a config often keeps the unscaled limit
        (own.get("factor") or 1) * (own.get("original_max_position_embeddings") or most)
        for own in (rope, *rope.values())
        if isinstance(own, Mapping) and own.get("rope_type") in ("linear", "yarn", "dynamic")
    ]
    return int(max([most, *scaled]))


def check_context(tokens: int, context: int | None) -> None:
    if context is not None and tokens > context:
        raise UsageError(f"a context of {tokens} tokens is past the model's limit of {context}")

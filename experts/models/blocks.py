"""The three kinds of link in a language model's chain, around transformers' own layers.

Each takes the output of the one before, an attention mask and position ids, and can decode from a cache.
Shapes: B rows, T new tokens, L tokens in all, D features.
"""

from typing import Any

import torch
from torch import Tensor, nn

from experts.errors import UsageError
from experts.kv_cache import Step
from experts.models.families import dense_family, find_in_transformers
from experts.server.parallel.plan import ShardPlan


class Block(nn.Module):
    """`settings` stands for the config in the block's identity."""

    def __init__(self, layer: nn.Module, config: Any, index: int, settings: str) -> None:
        super().__init__()
        family = dense_family(config)
        self.layer = layer
        self.rotary = find_in_transformers(config, family.rotary)(config) if family.rotary else None
        self.dtype = next(layer.parameters()).dtype
        self._config, self._alibi, self._settings = config, family.alibi, settings
        self._window, self._shard = window_of(config, index), (0, 1)  # the rank, and how many there are
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.token_bytes = 2 * heads * head_size * self.dtype.itemsize

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """[B, T, D] to [B, T, D]."""
        self._check(hidden)
        (rows, tokens), x = hidden.shape[:2], hidden.to(self.dtype)
        slots = torch.arange(tokens, device=x.device).expand(rows, tokens)
        real = None if attention_mask is None else attention_mask != 0
        mask = visible(slots, tokens, self._window) if real is not None or self._needs_mask(tokens) else None
        if mask is not None and real is not None:
            mask = mask & real[:, None, None, :]
        context = self._context(x, slots if position_ids is None else position_ids, mask, real)
        return self._run(x, context, None).to(hidden.dtype)

    def forward_cached(self, hidden: Tensor, step: Step) -> Tensor:
        if hidden.dtype is not self.dtype:
            return self.forward_cached(hidden.to(self.dtype), step).to(hidden.dtype)
        x, key = hidden, (self._settings, self._window, self.dtype)
        if key not in step.shared:
            self._check(hidden)
            # Without a mask, attention is causal from the first token, or sees everything if T is 1.
            plain = step.even and hidden.shape[1] in (1, step.length) and not self._needs_mask(step.length)
            mask = None if plain else visible(step.slots, step.length, self._window)
            step.shared[key] = self._context(x, step.positions.clamp(min=0), mask, None)
        return self._run(x, step.shared[key], _Cache(step))

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, 1, self._config.hidden_size, dtype=self.dtype),)

    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        self._shard = (rank, size)
        return _shard_layer(self.layer, self._config, size)

    def extra_repr(self) -> str:
        return f"settings={self._settings}, window={self._window}"

    def _check(self, hidden: Tensor) -> None:
        if hidden.ndim != 3 or hidden.shape[2] != self._config.hidden_size:
            raise ValueError(
                f"a block takes [rows, tokens, {self._config.hidden_size}], not {list(hidden.shape)}"
            )

    def _needs_mask(self, length: int) -> bool:
        return self._alibi or length > (self._window or length)

    def _context(
        self, x: Tensor, positions: Tensor, mask: Tensor | None, real: Tensor | None
    ) -> dict[str, Any]:
        """The layer's arguments that are the same for every block."""
        if self.rotary is not None:
            return {"attention_mask": mask, "position_embeddings": self.rotary(x, positions)}
        if not self._alibi:
            return {"attention_mask": mask}
        assert mask is not None
        counted = mask.new_ones(len(x), mask.shape[-1]) if real is None else real
        build = find_in_transformers(self._config, "build_alibi_tensor")
        alibi, (rank, size) = build(counted.long(), self._config.num_attention_heads, x.dtype), self._shard
        by_rank = alibi.unflatten(0, (len(x), size, self._config.num_attention_heads // size))
        return {
            "attention_mask": x.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(x.dtype).min),
            "alibi": by_rank[:, rank].flatten(0, 1),
        }

    def _run(self, x: Tensor, context: dict[str, Any], cache: Any) -> Tensor:
        y: Tensor = (
            self.layer(x, layer_past=cache, **context)[0]
            if self._alibi
            else self.layer(x, cache=cache, **context)
        )
        return y


class _End(nn.Module):
    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        return ShardPlan()  # it stays whole


class Embedding(_End):
    """Tokens [B, T], or their embeddings [B, T, D], to the first block's input."""

    def __init__(
        self,
        tokens: nn.Embedding,
        positions: nn.Embedding | None,
        after: nn.Module,
        padding: int | None = None,
    ) -> None:
        """`padding` gets no gradient. As `tokens.padding_idx`, it would change the expert's identity."""
        super().__init__()
        self._padding = padding
        self.tokens, self.positions, self.after = tokens, positions, after

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        given, x = x, x.to(self.tokens.weight.dtype) if x.is_floating_point() else self.tokens(x)
        if self._padding is not None and x.requires_grad and not given.is_floating_point():
            x = torch.where((given == self._padding)[..., None], x.detach(), x)
        if self.positions is not None:
            ids = torch.arange(x.shape[1], device=x.device) if position_ids is None else position_ids
            if ids.numel() and int(ids.max()) >= (most := self.positions.num_embeddings):
                raise ValueError(
                    f"position {int(ids.max())} is past the {most} tokens that this model can take"
                )
            x = x + self.positions(ids)
        y: Tensor = self.after(x)
        return y

    def forward_cached(self, x: Tensor, step: Step) -> Tensor:
        return self.forward(x, None, step.positions.clamp(min=0))

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.arange(rows)[:, None] % self.tokens.num_embeddings,)


class LmHead(_End):
    """The last block's output to logits."""

    def __init__(self, norm: nn.Module, linear: nn.Linear) -> None:
        super().__init__()
        self.norm, self.linear = norm, linear

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        logits: Tensor = self.linear(self.norm(x.to(self.linear.weight.dtype)))
        return logits

    def forward_cached(self, x: Tensor, step: Step) -> Tensor:
        return self.forward(x if step.tail is None else x[:, max(0, x.shape[1] - step.tail) :])

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, 1, self.linear.in_features, dtype=self.linear.weight.dtype),)


LmHead.__name__ = "Head"  # an identity includes class names, and server checkpoints store identities


def _shard_layer(layer: Any, config: Any, size: int) -> ShardPlan:
    """Cuts by heads and by feed-forward features, and shrinks the sizes that the layer itself stores."""
    heads = config.num_attention_heads
    for count, kind in ((heads, "heads"), (getattr(config, "num_key_value_heads", heads), "key-value heads")):
        if count % size:
            raise UsageError(f"the model's {count} {kind} do not divide among {size} ranks")
    # transformers has plans for the Llama-like families, but none for these two, whose q, k and v are fused.
    if config.model_type == "gpt2":
        ups, downs = ["attn.c_attn", "mlp.c_fc"], ["attn.c_proj", "mlp.c_proj"]
        layer.attn.split_size //= size
        layer.attn.c_attn.nf //= size
        layer.mlp.c_fc.nf //= size
    elif config.model_type == "bloom":
        ups, downs = (
            ["self_attention.query_key_value", "mlp.dense_h_to_4h"],
            ["self_attention.dense", "mlp.dense_4h_to_h"],
        )
        layer.self_attention.num_heads //= size
        layer.self_attention.slow_but_exact = layer.mlp.slow_but_exact = False  # it would bypass the sums
    else:
        styles = {name.removeprefix("layers.*."): style for name, style in config.base_model_tp_plan.items()}
        ups, downs = ([name for name in styles if styles[name] == style] for style in ("colwise", "rowwise"))
    plan = ShardPlan()
    for name in [*ups, *downs]:
        fused = 3 if name == "attn.c_attn" else 1  # BLOOM's lie head by head, and need no care
        plan.add(f"layer.{name}", layer.get_submodule(name), "colwise" if name in ups else "rowwise", fused)
    return plan


class _Cache:
    """Has the one method of transformers' `Cache` that a layer calls."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[B, H, T, E] in, [B, H, L, E] out."""
        all_keys = self._step.extend(("keys", layer), keys.transpose(1, 2))
        all_values = self._step.extend(("values", layer), values.transpose(1, 2))
        return all_keys.transpose(1, 2), all_values.transpose(1, 2)


def visible(slots: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    """[B, 1, T, L]: which tokens are seen from each of `slots` [B, T]."""
    distance = slots[:, None, :, None] - torch.arange(length, device=slots.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def window_of(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return None if kinds and kinds[layer] != "sliding_attention" else getattr(config, "sliding_window", None)

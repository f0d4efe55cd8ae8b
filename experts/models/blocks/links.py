"""The three kinds of link in a language model's chain, around transformers' own modules.

Each takes the output of the one before, an attention mask and position ids, and can decode from a cache.
Shapes: B rows, T new tokens, D features.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from experts.errors import UsageError, one_line
from experts.kv_cache import KVCache, Step, shared_in_call
from experts.models.blocks.anatomy import Anatomy
from experts.models.blocks.attention import StepCache, is_causal, step_caches
from experts.models.blocks.rotary import isolated
from experts.models.blocks.shards import shard_layer
from experts.models.blocks.shell import LayerCall
from experts.models.kernels.layer import SessionLayer
from experts.packed import PackedWeight
from experts.server.compute.device_errors import is_out_of_memory
from experts.server.hosting.token_ids import check_ids
from experts.server.parallel.plan import ShardPlan

_Runs = list[tuple[StepCache, list[LayerCall]]]

# Not in the block, whose attributes are copied, pickled and watched for changes.
_session_layers: "WeakKeyDictionary[Block, SessionLayer | None]" = WeakKeyDictionary()


class _CacheUse(NamedTuple):
    token_bytes: int
    row_bytes: int = 0
    counts_padding: bool = False


class Block(nn.Module):
    """`settings` stands for the config in the block's identity."""

    def __init__(
        self,
        layer: nn.Module,
        rotary: nn.Module | None,
        anatomy: Anatomy,
        index: int,
        settings: str,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.layer, self.rotary, self.dtype = layer, rotary, dtype
        self._anatomy, self._index, self._settings = anatomy, index, settings
        self._config, self._shard = anatomy.shell.config, (0, 1)  # the rank, and how many there are

    @property
    def token_bytes(self) -> int:
        return self._cache_use.token_bytes

    @property
    def row_bytes(self) -> int:
        return self._cache_use.row_bytes

    @property
    def keeps_rows_in_order(self) -> bool:
        """Whether its layer gets all of a step's rows at once, so that they may differ in adapters."""
        return not (any(self._anatomy.needs.states) or self._cache_use.counts_padding)

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """[B, T, D] to [B, T, D]. Given features for the routers' logits too, it fills in its own."""
        routers, width = self._anatomy.routers, self._anatomy.chain_width
        if routers.width and hidden.shape[2:] == (width + routers.width,):
            with routers.recording(self.layer, self._index, logits := hidden[..., width:].clone()):
                y = self.forward(hidden[..., :width].contiguous(), attention_mask, position_ids)
            return torch.cat([y, logits], -1)
        self._check(hidden)
        if not hidden.numel():
            return hidden.clone()
        x, shared = hidden.to(self.dtype), shared_in_call.get()
        key = (self._settings, self.dtype, x.shape, id(attention_mask), id(position_ids))
        if shared is None or key not in shared:
            calls = self._record(x, attention_mask=attention_mask, position_ids=position_ids)
            if shared is not None:
                shared[key] = (calls, attention_mask, position_ids)  # while they live, their ids are theirs
        else:
            calls = shared[key][0]
        return self._run(self.layer, x, calls).to(hidden.dtype)

    def forward_cached(self, hidden: Tensor, step: Step) -> Tensor:
        if hidden.dtype is not self.dtype:
            return self.forward_cached(hidden.to(self.dtype), step).to(hidden.dtype)
        unpadded = not step.even and self._cache_use.counts_padding
        if (runs := step.shared.get(key := (self._settings, self.dtype, unpadded))) is None:
            runs = step.shared[key] = self._plan(hidden, step, unpadded)
        output, quick = None, hidden.is_cpu and self._session_layer()
        layer = partial(quick, step.shared) if quick else self.layer
        for cache, calls in runs:
            y = self._run(layer, hidden if cache.is_whole else cache.take(hidden), calls)
            if cache.layers.loaded:
                cache.keep()
            if cache.is_whole:
                return y
            cache.put(output := hidden.clone() if output is None else output, y.to(hidden.dtype))
        return hidden if output is None else output

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, 1, self._anatomy.chain_width, dtype=self.dtype),)

    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        config, self._shard = self._config, (rank, size)
        plan = shard_layer(self.layer, config, size)
        # One rank cannot try the layer alone, but only plain attention is sharded.
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._cache_use = _CacheUse(2 * heads * head_size * self.dtype.itemsize)
        return plan

    def extra_repr(self) -> str:
        """Server checkpoints store an identity, which includes this."""
        kinds, window = (getattr(self._config, name, None) for name in ("layer_types", "sliding_window"))
        slides = not kinds or kinds[self._index] == "sliding_attention"
        return f"settings={self._settings}, window={window if slides else None}"

    def _check(self, hidden: Tensor) -> None:
        if hidden.ndim != 3 or hidden.shape[2] != self._anatomy.chain_width:
            raise ValueError(
                f"a block takes [rows, tokens, {self._anatomy.chain_width}], not {list(hidden.shape)}"
            )

    def _record(self, x: Tensor, **inputs: Any) -> list[LayerCall]:
        path = self._anatomy.rotary
        return self._anatomy.shell.record(x, {path: isolated(self.rotary)} if path else {}, **inputs)

    def _plan(self, hidden: Tensor, step: Step, unpadded: bool) -> _Runs:
        self._check(hidden)
        if step.reach is not None and not self._is_causal:
            raise ValueError(
                "its attention is not causal, so its cache cannot be rebuilt, or filled in pieces"
            )
        runs = []
        for cache in step_caches(step, self._anatomy.needs, unpadded):
            inputs = {"attention_mask": cache.attention_mask, "position_ids": cache.position_ids}
            with nullcontext() if step.reach is None else cache.reaching():
                x = cache.take(hidden)
                runs.append(
                    (cache, self._lone_calls(x, step, cache) or self._record(x, cache=cache, **inputs))
                )
            cache.was_measured = False
        return runs

    def _lone_calls(self, x: Tensor, step: Step, cache: StepCache) -> list[LayerCall] | None:
        """For a token that sees all before it. Recording them would take as long as a compiled layer does."""
        quick, window = _session_layers.get(self), getattr(self._config, "sliding_window", None)
        is_masked = window and step.length >= window  # as transformers has it, since a mask picks the kernel
        if is_masked or not (quick and quick.is_compiled and x.shape[:2] == (1, 1)):
            return None
        tables = isolated(self.rotary)(x, cache.position_ids)
        call = LayerCall(x, (), {"attention_mask": None, "position_embeddings": tables, "cache": cache})
        return [call] * self._anatomy.shell.count

    def _session_layer(self) -> SessionLayer | None:
        """None where transformers' own kernels are the ones to use."""
        if self not in _session_layers:
            fits = self.dtype in (torch.bfloat16, torch.float32) and next(self.layer.parameters()).is_cpu
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                _session_layers[self] = (
                    SessionLayer(self.layer, self._anatomy.width, self.dtype) if fits else None
                )
        return _session_layers[self]

    def _run(self, layer: Callable[..., Any], x: Tensor, calls: list[LayerCall]) -> Tensor:
        anatomy, call, rest = self._anatomy, calls[self._index], None
        if anatomy.chain_width > anatomy.width:
            call = call.changed({slot: x[..., own] for slot, own in anatomy.carried[self._index].items()})
            x, rest = x[..., : anatomy.width].contiguous(), x[..., anatomy.width :]
        if self._shard[1] > 1 and (alibi := call.kwargs.get("alibi")) is not None:
            by_rank = alibi.unflatten(0, (len(x), self._shard[1], -1))
            call = call.changed({"alibi": by_rank[:, self._shard[0]].flatten(0, 1)})
        output = layer(x, *call.args, **call.kwargs)
        y: Tensor = output[0] if anatomy.shell.extra_outputs else output
        return y if rest is None else torch.cat([y, rest], -1)

    @property
    def _is_causal(self) -> bool:
        return is_causal(self._config, self.layer)

    @cached_property
    def _cache_use(self) -> _CacheUse:
        """Decodes a few tokens. Raises UsageError if that fails, or differs from a forward over them all."""
        device, store = next(self.layer.parameters()).device, KVCache()
        x = torch.randn(2, 5, self._anatomy.chain_width, generator=torch.Generator().manual_seed(0))
        x, positions = x.to(device, self.dtype), torch.arange(5, device=device).expand(2, 5)
        refusal = f"{self._config.model_type} cannot be served by blocks: its layer {self._index}"
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.no_grad():
                self.eval()
                for own in (slice(0, 2), slice(2, 3), slice(3, 5)):
                    step = store.begin(2, 0, [own.start] * 2, positions[:, own])
                    ((cache, calls),) = self._plan(x[:, own], step, False)
                    y = self._run(self.layer, x[:, own].contiguous(), calls)
                    cache.keep()
                    step.finish()
                # With fewer bits, rounding alone may change a token's experts.
                packed = any(isinstance(weight, PackedWeight) for weight in self.parameters())
                exact = self.dtype.itemsize > 2 and not packed
                whole = self.forward(x)[:, 3:] if exact and self._is_causal else y
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(f"{refusal} fails in a session ({one_line(error):.200})") from error
        finally:
            for module, mode in modes.items():
                module.training = mode
        if (y - whole).norm() > 0.01 * whole.norm():
            raise UsageError(f"{refusal} gives other numbers from a session's cache than without one")
        self._session_layer()  # so that no step waits for it
        row_bytes, token_bytes = store.unit_bytes()
        return _CacheUse(token_bytes, row_bytes, cache.was_measured)


class _End(nn.Module):
    """`paths` has each part's path in the model, by its name here."""

    def __init__(self, anatomy: Anatomy, paths: Mapping[str, str], model: nn.Module) -> None:
        super().__init__()
        self._anatomy, self._paths = anatomy, paths
        for name, path in paths.items():
            self.add_module(name, model.get_submodule(path))

    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        return ShardPlan()  # it stays whole

    def _parts(self) -> dict[str, Any]:
        return {path: self._modules[name] for name, path in self._paths.items()}


class Embedding(_End):
    """Tokens [B, T], or their embeddings [B, T, D], to the first block's input."""

    tokens: nn.Embedding

    def __init__(self, anatomy: Anatomy, model: nn.Module) -> None:
        super().__init__(anatomy, anatomy.embedding, model)
        # Server checkpoints store an identity, which has an `after`, and no `padding_idx`.
        self._padding, self.tokens = self.tokens.padding_idx, _with_padding(self.tokens, None)
        if "after" not in anatomy.embedding:
            self.after = nn.Dropout(0)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        if isinstance(table := self._modules.get("positions"), nn.Embedding) and x.numel():
            last = x.shape[1] - 1 if position_ids is None else int(position_ids.max())
            if last >= table.num_embeddings:
                raise ValueError(
                    f"position {last} is past the {table.num_embeddings} tokens that this model can take"
                )
        check_ids(x, self.tokens.num_embeddings)
        dtype, parts = self.tokens.weight.dtype, self._parts()
        if self._padding is not None and torch.is_grad_enabled():
            parts[self._paths["tokens"]] = _with_padding(self.tokens, self._padding)
        given = {"inputs_embeds": x.to(dtype)} if x.is_floating_point() else {"input_ids": x}
        calls = self._anatomy.shell.enter(
            x.new_empty((*x.shape[:2], 0), dtype=dtype),
            parts,
            self.training,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **given,
        )
        return self._anatomy.pack(calls)

    def forward_cached(self, x: Tensor, step: Step) -> Tensor:
        return self.forward(x, None, step.positions.clamp(min=0))

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.arange(rows)[:, None] % self.tokens.num_embeddings,)


class LmHead(_End):
    """The last block's output to logits."""

    linear: nn.Linear

    def __init__(self, anatomy: Anatomy, model: nn.Module) -> None:
        super().__init__(anatomy, anatomy.head, model)

    def forward(
        self, x: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        if x.ndim != 3:
            return self.forward(x.reshape(1, -1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        if x.shape[2] != self._anatomy.chain_width:
            raise ValueError(
                f"the head takes [rows, tokens, {self._anatomy.chain_width}], not {list(x.shape)}"
            )
        y = x[..., : self._anatomy.width].to(self.linear.weight.dtype)
        tokens = x.new_zeros(x.shape[:2], dtype=torch.long)
        return self._anatomy.shell.around(y, self._parts(), self.training, lambda _: y, input_ids=tokens)

    def forward_cached(self, x: Tensor, step: Step) -> Tensor:
        if step.tail == 0:
            return self.forward(x[:, -1:])[:, :0]
        return self.forward(x if step.tail is None else x[:, -step.tail :])

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.randn(rows, 1, self._anatomy.chain_width, dtype=self.linear.weight.dtype),)


LmHead.__name__ = "Head"  # an identity includes class names, and server checkpoints store identities


def _with_padding(tokens: nn.Embedding, padding: int | None) -> nn.Embedding:
    """It shares the weight."""
    twin = copy.copy(tokens)
    twin.padding_idx = padding
    return twin

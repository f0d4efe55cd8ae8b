"""Shows a session's step to transformers as what it knows: a batch padded on the left, and a `Cache`.

Its own code then makes the masks. Shapes: B rows, T new tokens, L tokens in all, H heads of size E.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils

from experts.errors import UsageError
from experts.kv_cache import Step
from experts.models.blocks.rotary import given_reach

_MAX_PADDING = 8192  # tokens of keys that cost about as much to attend to as a layer's weights do to read
_KEYS_ONLY = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)
_WITH_STATES = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class CacheNeeds(NamedTuple):
    states: list[int]  # how many each layer keeps of a row
    has_keys: bool
    scans_afresh: bool  # several tokens at once would pass over the state that the earlier ones left


def cache_needs(config: Any) -> CacheNeeds:
    """Raises UsageError if a session cannot keep the model's cache."""
    kinds, options = cache_utils.get_layer_types_and_kwargs(config)
    classes = [cache_utils.DYNAMIC_LAYER_TYPE_MAPPING.get(kind) for kind in kinds]
    for kind, found in zip(kinds, classes, strict=True):
        if found not in (*_KEYS_ONLY, *_WITH_STATES):
            raise UsageError(f"a session cannot keep the cache of its {kind} layers")
    code = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    scans_afresh = hasattr(code, "mamba_selective_scan")  # the first Mamba's
    if scans_afresh and not hasattr(code, "mamba_scan_forward"):  # which can take tokens one by one
        raise UsageError("its state-space layers forget their state when they are given several tokens")
    return CacheNeeds(
        [
            own.get("number_of_states", 1) * (one in _WITH_STATES)
            for one, own in zip(classes, options, strict=True)
        ],
        any(one not in (cache_utils.LinearAttentionLayer, cache_utils.DummyLayer) for one in classes),
        scans_afresh,
    )


def is_causal(config: Any, layers: nn.Module) -> bool:
    """Whether no token's keys depend on later tokens."""
    return all(getattr(one, "is_causal", None) is not False for one in (config, *layers.modules()))


class StepCache(transformers.Cache):
    """For some `rows` of a step, or all. Give the model `take` of its inputs, `attention_mask` and
    `position_ids`, and call `keep` when it has run.
    """

    # Every layer is given all of its keys, so one entry answers for all.
    is_sliding = is_linear = is_dummy = (False,)  # type: ignore[assignment]
    is_compileable = False

    def __init__(self, step: Step, needs: CacheNeeds, rows: Sequence[int] | None = None) -> None:
        self._step, self._own = step, range(len(step.starts)) if rows is None else rows
        self.layers: Any = _States(step, needs.states, self._own)
        self._needs = needs
        self.was_measured = False  # whether the model has asked for the length, which padding adds to
        self.attention_mask: Tensor | None = None
        self._taken: tuple[Tensor, Tensor] | None = None
        self._read: Tensor | None = None
        if step.spacing:
            self.position_ids, self._length = step.positions, step.length
            self._spacing, self._offset = step.spacing, step.extents[0].offset
        else:
            self._align()
        self._past = self._length - self.position_ids.shape[1]

    @property
    def is_whole(self) -> bool:
        """Whether it has all of the step's tokens, in their places."""
        return self._taken is None

    def take(self, x: Tensor) -> Tensor:
        """Its share of the step's `x` [B, T, ...]."""
        return x if self._taken is None else x[self._taken]

    def put(self, whole: Tensor, own: Tensor) -> None:
        """The reverse of `take`."""
        whole[self._taken or ...] = own

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Within it, rotary embeddings go by the step's `reach`."""
        outer = given_reach.set(None if self._step.reach is None else self.take(self._step.reach))
        try:
            yield
        finally:
            given_reach.reset(outer)

    def keep(self) -> None:
        """Stores the states of the layers that have run."""
        if self.layers.loaded:
            self.layers.store()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """[B, H, T, E] in, [B, H, L, E] out."""
        return self._extend(("keys", layer_idx), key_states), self._extend(
            ("values", layer_idx), value_states
        )

    def in_place(self, layer_idx: int, entry: torch.Size, like: Tensor) -> tuple[Tensor, Tensor, range]:
        """For a lone row, instead of `update`: all keys and values, [N, *entry], and which are its own."""
        store, names = self._step.store, (("keys", layer_idx), ("values", layer_idx))
        if names[1] not in store.buffers:
            for name in names:
                store.buffer(name, like.new_empty(0, 0, *entry))
        first = self._step.extents[self._own[0]].offset
        return store.buffers[names[0]], store.buffers[names[1]], range(first, first + self._length)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_measured = True
        return self._past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        if layer_idx is None:
            return self._step.starts[self._own[0]] > 0
        return super().has_previous_state(layer_idx, state_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A layer takes this many tokens one by one."""
        return self.position_ids.shape[1] if self._needs.scans_afresh and self.has_previous_state() else 0

    def _align(self) -> None:
        """Each row's tokens, old and new, move to the right, with no padding between them."""
        step, positions = self._step, self._step.positions
        ends = [step.ends[row] for row in self._own]
        counts = [step.ends[row] - step.starts[row] for row in self._own]
        rows, width = positions.new_tensor(self._own)[:, None], max(counts)
        if len(ends) < len(positions) or min(counts) < positions.shape[1]:
            self._taken = (rows, (positions[rows[:, 0]] >= 0).byte().argsort(dim=1, stable=True)[:, -width:])
        own, self._length = self.take(positions), max(ends)
        self.position_ids = own.clamp(min=0)
        slots = torch.arange(-self._length, 0, device=own.device) + own.new_tensor(ends)[:, None]
        if min(ends) < self._length and self._needs.has_keys:
            self.attention_mask = slots >= 0
        offsets = own.new_tensor([step.extents[row].offset for row in self._own])
        places = slots.clamp(min=0) + offsets[:, None]
        self._read, self._written = places.flatten(), places[:, -width:].flatten()
        self._real = None
        if min(counts) < width:  # not `nonzero`, which waits for the device
            self._real = (own.flatten() < 0).byte().argsort(stable=True)[: sum(counts)]
            self._written = self._written[self._real]

    def _extend(self, name: Any, new: Tensor) -> Tensor:
        """As `Step.extend`, in fewer calls: this runs twice in each block for each token."""
        step, (rows, heads, tokens, size) = self._step, new.shape
        if (buffer := step.store.buffers.get(name)) is None:
            buffer = step.store.buffer(name, new.transpose(1, 2))
        shape, token = (rows, heads, self._length, size), heads * size
        if self._read is None:
            own = buffer.as_strided(shape, (self._spacing * token, size, token, 1), self._offset * token)
            own.narrow(2, self._past, tokens).copy_(new)
            return own
        flat = buffer.view(-1, token)
        new = (new if tokens == 1 else new.transpose(1, 2)).reshape(-1, token)
        if new.dtype is not flat.dtype:
            new = new.to(flat.dtype)
        flat.index_copy_(0, self._written, new if self._real is None else new[self._real])
        return flat.index_select(0, self._read).as_strided(shape, (self._length * token, size, token, 1))


class _States:
    """transformers' cache layers for linear attention, each filled from the store when it is asked for."""

    def __init__(self, step: Step, counts: Sequence[int], rows: Sequence[int]) -> None:
        self._step, self._counts, self._own = step, counts, rows
        self.loaded: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def __getitem__(self, index: int) -> Any:
        if index not in self.loaded and self._counts[index]:
            layer = self.loaded[index] = cache_utils.LinearAttentionLayer(self._counts[index])
            if self._step.starts[self._own[0]]:
                rows, sides = self._places()
                for at in range(self._counts[index]):
                    if (state := self._step.store.states.get(("conv", index, at))) is not None:
                        layer.update_conv_state(state[rows, sides], at)
                    if (state := self._step.store.states.get(("recurrent", index, at))) is not None:
                        layer.update_recurrent_state(state[rows, sides], at)
                    layer.has_previous_state[at] = True
        return self.loaded.get(index)

    def store(self) -> None:
        rows, sides = self._places()
        for index, layer in self.loaded.items():
            for kind, states in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                for at, state in states.items():
                    if state is not None:
                        self._step.store.state((kind, index, at), state)[rows, [1 - s for s in sides]] = state
        self.loaded = {}

    def _places(self) -> tuple[list[int], list[int]]:
        seats = [self._step.extents[row].seat for row in self._own]
        return seats, self._step.sides([self._step.first + row for row in self._own])


def step_caches(step: Step, needs: CacheNeeds, unpadded: bool = False) -> list[StepCache]:
    """One for each group of rows that can run together.

    Padding would enter a state, so with states only rows that bring equally many tokens are together.
    With `unpadded`, they must also have had equally many. Rows that are far shorter than others run apart.
    """
    if step.even:
        return [StepCache(step, needs)]
    groups: dict[object, list[int]] = {}
    has_states = any(needs.states)
    for row, (start, end) in enumerate(zip(step.starts, step.ends, strict=True)):
        if end > start:
            key = (start, end) if unpadded else has_states and (end - start, start > 0)
            groups.setdefault(key, []).append(row)
    return [StepCache(step, needs, own) for rows in groups.values() for own in _by_length(step, rows)]


def _by_length(step: Step, rows: list[int]) -> list[list[int]]:
    """Each group is padded to its longest row."""
    if step.mixes_adapters:
        return [rows]
    groups: list[list[int]] = []
    for at, row in enumerate(sorted(rows, key=step.ends.__getitem__, reverse=True)):
        if not groups or (step.ends[groups[-1][0]] - step.ends[row]) * (len(rows) - at) > _MAX_PADDING:
            groups.append([])
        groups[-1].append(row)
    return list(map(sorted, groups))


def next_logits(model: Any, step: Step, needs: CacheNeeds, **inputs: Tensor) -> Tensor:
    """[B, 1, V]: runs a whole model on a step in which each row has a token. `inputs` are [B, T, ...]."""
    found: list[Tensor] = []
    caches = step_caches(step, needs)
    for cache in caches:
        with cache.reaching():
            output = model(
                **{name: cache.take(value) for name, value in inputs.items()},
                attention_mask=cache.attention_mask,
                position_ids=cache.position_ids,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
                output_router_logits=False,
            )
        found.append(output.logits[:, -1:])
        cache.keep()
    if len(found) == 1:
        return found[0]
    return torch.cat(found)[torch.tensor([row for cache in caches for row in cache._own]).argsort()]

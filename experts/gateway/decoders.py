"""A model as rows of text that each have a length of their own, over blocks or over MoE experts.

Shapes: a step brings T tokens for each of B neighbouring rows; the vocabulary has V.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from experts.client.expert import BalancedRemoteExpert, experts_in
from experts.errors import NoReplicaError, UsageError
from experts.gateway.adapter import DEFAULT, ServedAdapters
from experts.gateway.overlap import Overlap
from experts.kv_cache import KVCache, Step
from experts.models.blocks.attention import cache_needs, next_logits
from experts.models.blocks.causal import ChainForCausalLM
from experts.models.blocks.rotary import isolate_rows, steady_length
from experts.models.stand_ins import StandIn
from experts.row_groups import runs_of


class CacheFull(Exception):
    """No server has room for a step with this many rows. It changed nothing."""


class Decoder(ABC):
    reads_in_parts = True  # whether a row that has tokens may be given several more at once
    _mixes_rows = True  # whether its layers get all of a step's rows at once, so that adapters may differ

    def __init__(self, model: Any, adapters: ServedAdapters) -> None:
        self._model, self.adapters, self._device = model, adapters, model.device
        self._virtual = None if adapters.virtual is None else adapters.virtual.to(self._device)
        self._pools = list(dict.fromkeys(expert._pool for expert in experts_in(model)))
        # Phi-3 reads its text anew when that grows past this length, because all of its keys change.
        self.rereads_past = steady_length(model.config) and getattr(
            model.config, "original_max_position_embeddings", None
        )

    def missing(self) -> list[str]:
        """The blocks or experts that no reachable server has. Any thread may ask."""
        return [pool.uid for pool in self._pools if not pool.membership.alive]

    def await_lookup(self) -> None:
        for pool in self._pools:
            pool.membership.await_alive()

    @abstractmethod
    def arrange(self, order: Sequence[int]) -> None:
        """Row i becomes what row `order[i]` was, or empty for -1. With no rows, the caches are freed."""

    def close(self) -> None:
        self.arrange([])

    def step(
        self, first: int, texts: Sequence[Sequence[int]], ahead: int = 0, adapters: Sequence[str] = ()
    ) -> torch.Tensor:
        """Adds tokens to the rows from `first` on, and returns each one's next logits, [B, V].

        `adapters` names each one's. `ahead` more tokens of the same prompt are yet to come.
        Raises CacheFull, NoReplicaError or RemoteExpertError.
        """
        if not self._mixes_rows and len(set(adapters)) > 1:
            runs = [rows for _, rows in runs_of(adapters)]
            return torch.cat([self.step(first + r.start, texts[r], ahead, adapters[r]) for r in runs])
        width, starts = max(map(len, texts)), self._lengths()[first : first + len(texts)]
        tokens = torch.tensor([[0] * (width - len(text)) + list(text) for text in texts])
        offsets = torch.arange(width) - torch.tensor([[width - len(text)] for text in texts])
        positions = (offsets + torch.tensor(starts)[:, None]).masked_fill(offsets < 0, -1)
        if ahead:
            positions = torch.stack([positions, positions[:, -1:].expand_as(positions) + ahead], 2)
        tokens, positions = tokens.to(self._device), positions.to(self._device)
        with self.adapters.on_rows(adapters or [DEFAULT] * len(texts)):
            return self._run(first, starts, tokens, positions)[:, -1].cpu()

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded: torch.Tensor = self._model.get_input_embeddings()(tokens.clamp(min=0))
        if self._virtual is not None:
            embedded[tokens < 0] = self._virtual[tokens[tokens < 0]].to(embedded.dtype)
        return embedded

    def _inputs(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"input_ids": tokens} if self._virtual is None else {"inputs_embeds": self._embed(tokens)}

    @abstractmethod
    def _lengths(self) -> list[int]: ...

    @abstractmethod
    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor: ...


class ChainDecoder(Decoder):
    """The caches are on the block servers."""

    def __init__(self, model: ChainForCausalLM, adapters: ServedAdapters) -> None:
        super().__init__(model, adapters)
        self._stages = model.chain.stages()

    def arrange(self, order: Sequence[int]) -> None:
        if order:
            self._stages.arrange(order)
        else:
            self._stages.clear()

    def _lengths(self) -> list[int]:
        return self._stages.lengths

    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        logits: torch.Tensor = self._model.around_blocks(
            tokens if self._virtual is None else self._embed(tokens),
            lambda hidden: self._pass(hidden, positions, first).to(self._device),
            1,
            position_ids=(positions if positions.ndim == 2 else positions[..., 0]).clamp(min=0),
        )
        return logits

    def _pass(self, x: torch.Tensor, positions: torch.Tensor, first: int) -> torch.Tensor:
        # The batch itself may be what fills a server, and then waiting frees nothing.
        if len(self._stages.lengths) > 1:
            try:
                return self._stages.step(x, positions, first, tail=1, wait=False)
            except NoReplicaError:
                if not self.missing():
                    raise CacheFull from None
        return self._stages.step(x, positions, first, tail=1)


class MoeDecoder(Decoder):
    """Attention and its cache are here, and only the experts are remote."""

    def __init__(self, model: Any, adapters: ServedAdapters) -> None:
        super().__init__(model, adapters)
        self._store, self._needs = KVCache(), cache_needs(model.config.get_text_config())
        self._mixes_rows = not any(self._needs.states)
        self._overlap = Overlap(model)
        isolate_rows(model)

    def arrange(self, order: Sequence[int]) -> None:
        if order:
            self._store.arrange(order)
        else:
            self._store = KVCache()

    def close(self) -> None:
        super().close()
        self._overlap.close()

    def _lengths(self) -> list[int]:
        return self._store.lengths

    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        store, steps = self._store, list[Step]()

        def run(step: Step, rows: slice) -> torch.Tensor:
            with self.adapters.on_some(rows):
                return next_logits(self._model, step, self._needs, **self._inputs(tokens[rows]))

        def prepare(parts: Sequence[slice]) -> list[Callable[[], torch.Tensor]]:
            # All begin before any runs, since beginning may move the cache.
            for rows in parts:
                steps.append(
                    store.begin(len(store.lengths), first + rows.start, starts[rows], positions[rows])
                )
            return [partial(run, *pair) for pair in zip(steps, parts, strict=True)]

        if tokens.shape[1] == 1:
            logits = self._overlap.step(len(tokens), prepare)
        else:
            logits = prepare([slice(0, len(tokens))])[0]()
        for step in steps:
            step.finish()
        return logits


class RowDecoder(Decoder):
    """An MoE whose rows cannot share a cache. Each has transformers' own, and runs alone as in `generate`."""

    reads_in_parts = _mixes_rows = False

    def __init__(self, model: Any, adapters: ServedAdapters) -> None:
        super().__init__(model, adapters)
        self._rows: list[tuple[int, Any]] = []  # each one's length and cache
        isolate_rows(model)

    def arrange(self, order: Sequence[int]) -> None:
        self._rows = [self._rows[row] if row >= 0 else (0, None) for row in order]

    def _lengths(self) -> list[int]:
        return [length for length, _ in self._rows]

    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        logits = []
        for row, (own, places) in enumerate(zip(tokens, positions, strict=True), first):
            output = self._model(
                **self._inputs(own[None, places >= 0]),
                position_ids=places[None, places >= 0],
                cache=self._rows[row][1],
                use_cache=True,
                logits_to_keep=1,
                output_router_logits=False,
            )
            self._rows[row] = (int(places[-1]) + 1, output.cache)
            logits.append(output.logits[:, -1:])
        return torch.cat(logits)


def decoder_for(model: Any, adapters: ServedAdapters) -> Decoder:
    """Raises UsageError if the model cannot take the tuned prompt."""
    is_chain = isinstance(model, ChainForCausalLM)
    if (
        adapters.virtual is not None
        and (not is_chain or any(model._anatomy.carried))
        and (table := _table_by_token(model))
    ):
        raise UsageError(f"--adapter: this model looks each token up in {table}, so it takes no tuned prompt")
    if is_chain:
        return ChainDecoder(model, adapters)
    return (MoeDecoder if _shares_a_cache(model) else RowDecoder)(model, adapters)


def _shares_a_cache(model: Any) -> bool:
    try:
        cache_needs(model.config.get_text_config())
    except UsageError:
        return False
    return bool(model._supports_default_dynamic_cache())


def _table_by_token(model: Any) -> str | None:
    """Besides the embedding and the head."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for path, module in model.named_modules():
        if module not in ends and not isinstance(module, StandIn | BalancedRemoteExpert):
            tables = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if any(table.ndim == 2 and len(table) == ends[0].num_embeddings for table in tables):
                return str(path)
    return None

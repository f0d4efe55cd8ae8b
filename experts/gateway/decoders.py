"""A model as rows of text that each have a length of their own, over blocks or over MoE experts.

Shapes: a step brings T tokens for each of B neighbouring rows; the vocabulary has V.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from experts.client import transfer
from experts.client.expert import BalancedRemoteExpert, experts_in
from experts.errors import NoReplicaError, UsageError
from experts.gateway.adapter import DEFAULT, ServedAdapters
from experts.gateway.overlap import Overlap
from experts.gateway.prefixes import CachedPrefix
from experts.kv_cache import KVCache, Step
from experts.models.blocks.attention import cache_needs, is_causal, next_logits
from experts.models.blocks.causal import ChainForCausalLM
from experts.models.blocks.rotary import isolate_rows, steady_length
from experts.models.stand_ins import StandIn
from experts.pipeline.routes import count_routes
from experts.row_groups import runs_of
from experts.server.compute.device import memory_bytes


class CacheFull(Exception):
    """There is no room for a step with this many rows. It changed nothing."""


class Decoder(ABC):
    """For one thread, except where a method says otherwise."""

    rewinds = True  # whether a row can be cut short: a recurrent state cannot
    _is_causal = False  # if not known to be, no row's tokens serve another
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

    def reuses_prefixes(self) -> bool:
        """Not while weights are trained: each prompt is then read with those of the moment."""
        return self._is_causal and all(pool.membership.train == "frozen" for pool in self._pools)

    def prefix_of(self, adapter: str, tokens: Sequence[int]) -> CachedPrefix:
        """For a row that is to read these tokens. Any thread may ask."""
        config = self._model.config.get_text_config()
        return CachedPrefix.of(config, adapter, len(self.adapters.leads[adapter]), tokens)

    def count_routes(self) -> int:
        """How many decoders could work at once, each with servers of its own. Any thread may ask."""
        return 1

    def another(self) -> "Decoder":
        """With no rows, for another thread, if `count_routes` is above 1."""
        raise NotImplementedError

    def step_s(self) -> float | None:
        """As predicted for one token, if that differs between decoders."""
        return None

    def shares_route(self) -> bool:
        """Whether it mostly uses the servers of an earlier decoder. Any thread may ask."""
        return False

    @abstractmethod
    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None, idle: int = 0) -> None:
        """Row i becomes what row `order[i]` was, up to `lengths[i]`, or empty for -1.

        The last `idle` rows may become empty at any time. With no rows, the caches are freed.
        """

    @abstractmethod
    def lengths(self) -> list[int]: ...

    def ready(self, row: int) -> int:
        """The tokens of a row that are not waiting to be rebuilt."""
        return self.lengths()[row]

    def unit_bytes(self) -> tuple[int, int]:
        """What it keeps here for each row, and for each token."""
        return 0, 0

    def spread(self) -> None:  # noqa: B027
        """Moves to servers that have come, if it shares its own with another decoder."""

    def tend(self) -> bool:
        """While every row is idle: does a little to keep them ready. True if there is more to do."""
        return False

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
        width, starts = max(map(len, texts)), self.lengths()[first : first + len(texts)]
        tokens = torch.tensor([[0] * (width - len(text)) + list(text) for text in texts], device="cpu")
        offsets = torch.arange(width, device="cpu") - tokens.new_tensor(
            [[width - len(text)] for text in texts]
        )
        positions = (offsets + tokens.new_tensor(starts)[:, None]).masked_fill(offsets < 0, -1)
        if ahead:
            positions = torch.stack([positions, positions[:, -1:].expand_as(positions) + ahead], 2)
        tokens, positions = transfer.move([tokens, positions], [self._device] * 2)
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
    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor: ...


class ChainDecoder(Decoder):
    """The caches are on the block servers."""

    def __init__(self, model: ChainForCausalLM, adapters: ServedAdapters) -> None:
        super().__init__(model, adapters)
        self._stages, self._busy = model.chain.stages(), 0
        self._stages.rivals = self._rivals = [self._stages]
        self.rewinds, self._is_causal = not any(model._anatomy.needs.states), model._anatomy.is_causal

    def count_routes(self) -> int:
        return count_routes(self._pools)

    def another(self) -> Decoder:
        other = ChainDecoder(self._model, self.adapters)
        other._stages.rivals = other._rivals = self._rivals
        self._rivals.append(other._stages)
        return other

    def step_s(self) -> float | None:
        return self._stages.step_s()

    def shares_route(self) -> bool:
        return self._stages.shares_route()

    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None, idle: int = 0) -> None:
        self._busy = len(order) - idle
        if order:
            self._stages.arrange(order, lengths, idle)
        else:
            self._stages.clear()

    def lengths(self) -> list[int]:
        return self._stages.lengths

    def ready(self, row: int) -> int:
        held = self._stages.ready(row)
        return held if self.rewinds or held == self.lengths()[row] else 0

    def unit_bytes(self) -> tuple[int, int]:
        return self._stages.unit_bytes

    def spread(self) -> None:
        self._stages.spread()

    def tend(self) -> bool:
        self._stages.park()
        self._stages.take_faster_route()
        try:
            return not self.missing() and self._stages.restore()
        except NoReplicaError:
            if not self.missing():  # the servers are there, and have no room
                self._stages.truncate([0] * len(self.lengths()))
            return False

    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        logits: torch.Tensor = self._model.around_blocks(
            tokens if self._virtual is None else self._embed(tokens),
            lambda hidden: self._pass(hidden, positions, first),
            1,
            position_ids=(positions if positions.ndim == 2 else positions[..., 0]).clamp(min=0),
        )
        return logits

    def _pass(self, x: torch.Tensor, positions: torch.Tensor, first: int) -> torch.Tensor:
        # The batch itself may be what fills a server, and then waiting frees nothing.
        if self._busy > 1:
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
        self.rewinds = self._mixes_rows
        self._is_causal = is_causal(model.config.get_text_config(), model.get_decoder())
        self._busy, self._budget_bytes = 0, memory_bytes(model.device) // 4  # as a server's default
        self._overlap = Overlap(model)
        isolate_rows(model)

    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None, idle: int = 0) -> None:
        self._busy = len(order) - idle
        if order:
            self._store.arrange(order, lengths)
        else:
            self._store = KVCache()

    def unit_bytes(self) -> tuple[int, int]:
        return self._store.unit_bytes()

    def close(self) -> None:
        super().close()
        self._overlap.close()

    def lengths(self) -> list[int]:
        return self._store.lengths

    def _run(
        self, first: int, starts: list[int], tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        store, steps, size = self._store, list[Step](), self._store.size
        whole = store.begin(len(store.lengths), first, starts, positions)
        if self._busy > 1 and store.size[1] > size[1]:
            row_bytes, token_bytes = store.unit_bytes()
            slots = sum(extent.room for extent in store.extents[: self._busy])
            if self._busy * row_bytes + slots * token_bytes > self._budget_bytes:
                raise CacheFull

        def run(step: Step, rows: slice) -> torch.Tensor:
            with self.adapters.on_some(rows):
                step.mixes_adapters = self.adapters.differ()
                return next_logits(self._model, step, self._needs, **self._inputs(tokens[rows]))

        def prepare(parts: Sequence[slice]) -> list[Callable[[], torch.Tensor]]:
            for rows in parts:
                own = (first + rows.start, starts[rows], positions[rows])
                steps.append(Step(store, *own) if len(parts) > 1 else whole)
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

    def arrange(self, order: Sequence[int], lengths: Sequence[int] | None = None, idle: int = 0) -> None:
        self._rows = [self._rows[row] if row >= 0 else (0, None) for row in order]

    def lengths(self) -> list[int]:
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

"""A language model whose blocks are on the swarm, with transformers' `forward` and `generate`.

Shapes: B rows, T tokens, D features.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError
from experts.models.blocks import Embedding, LmHead
from experts.pipeline.config import check_context
from experts.pipeline.sequential import Chain, RemoteSequential
from experts.pipeline.session import InferenceSession


class RemoteCache(transformers.Cache):
    """Stands for the caches that the servers keep for one session."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__(layers=[])
        self.session = session

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.session.position

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.session.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.session.reorder(torch.arange(self.session.rows)[indices.cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.session.rows:
            self.session.reorder(torch.arange(self.session.rows).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: a negative number of tokens are removed, and a positive number kept."""
        position, amount = self.session.position, int(tokens_to_remove)
        self.session.rewind(min(amount, position) if amount > 0 else max(0, position + amount))

    def reset(self) -> None:
        self.session.reset()


class ChainForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """`blocks` is its RemoteSequential. A thin one has remote `ends`, and no weights of its own."""

    base_model_prefix = ""
    _supports_sdpa = True

    def __init__(
        self,
        config: Any,
        blocks: RemoteSequential,
        ends: tuple[Embedding, LmHead] | Sequence[BalancedRemoteExpert],
    ) -> None:
        super().__init__(config)
        first, last = ends
        self.embedding: Embedding | None = first if isinstance(first, Embedding) else None
        self.blocks = blocks
        self.head: LmHead | None = last if isinstance(last, LmHead) else None
        self.chain: Chain = blocks
        if isinstance(first, BalancedRemoteExpert) and isinstance(last, BalancedRemoteExpert):
            self.chain = Chain([first, *blocks.children(), last], blocks.micro_batches, blocks.context)  # type: ignore[list-item]
            self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)  # gives the model a device
        self.loss_type = "ForCausalLM"

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: RemoteCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        """With a `cache`, or `use_cache=True`, it is a step of a session, and no gradient passes the blocks.

        Raises RemoteExpertError or NoReplicaError, and UsageError for what servers do not send back.
        """
        cache, as_dict = kwargs.pop("past_key_values", cache), kwargs.pop("return_dict", None)
        loss_options = {
            key: kwargs.pop(key) for key in ("num_items_in_batch", "shift_labels") if key in kwargs
        }
        if refused := [key for key, value in kwargs.items() if value is not None and value is not False]:
            raise UsageError(f"a model of remote blocks does not take {refused[0]}")
        if (x := input_ids if inputs_embeds is None else inputs_embeds) is None or (
            input_ids is not None and inputs_embeds is not None
        ):
            raise UsageError("give either input_ids or inputs_embeds")
        if attention_mask is not None and attention_mask.ndim != 2:
            raise UsageError(f"attention_mask should be [rows, tokens], not {list(attention_mask.shape)}")
        if cache is None and use_cache and labels is None and not x.requires_grad:
            cache = self.new_cache()
        if cache is not None and not isinstance(cache, RemoteCache):
            raise UsageError(f"the cache should come from model.new_cache(), not be a {type(cache).__name__}")
        if position_ids is None:
            past = 0 if cache is None else cache.session.position
            position_ids = torch.arange(past, past + x.shape[1], device=x.device)[None]
        if position_ids.numel():
            check_context(int(position_ids.max()) + 1, self.blocks.context)
        if self.embedding is not None:
            x = self.embedding(x, None, position_ids)
        tail = logits_to_keep if isinstance(logits_to_keep, int) else 0
        if cache is None:
            x = self.chain(x, attention_mask=attention_mask, position_ids=position_ids)[:, -tail:]
        else:
            x = cache.session.step(x, attention_mask, position_ids, tail=tail or None)
        if isinstance(logits_to_keep, Tensor):
            x = x[:, logits_to_keep]
        logits = x if self.head is None else self.head(x)
        loss = (
            None
            if labels is None
            else self.loss_function(logits, labels, self.config.vocab_size, **loss_options)
        )
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if as_dict is False else output

    def generate(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' own, in a session that ends with it, unless its cache is returned."""
        if (
            kwargs.get("cache") is not None
            or kwargs.get("past_key_values") is not None
            or kwargs.get("use_cache") is False
        ):
            return super().generate(inputs, generation_config, *args, **kwargs)
        if self.embedding is None and kwargs.get("inputs_embeds") is not None:  # tokens could not follow them
            raise UsageError("a thin model cannot generate from inputs_embeds: load it without thin=True")
        forced = {"use_cache": True, "cache_implementation": None}  # the servers have one kind
        if generation_config is None:
            kwargs |= forced
        else:  # transformers deprecates settings beside a config
            vars(generation_config := copy.copy(generation_config)).update(forced)
        cache, result = self.new_cache(), None
        try:
            result = super().generate(inputs, generation_config, *args, **{**kwargs, "cache": cache})
            return result
        finally:
            if getattr(result, "cache", None) is not cache:
                cache.session.close()

    def new_cache(self) -> RemoteCache:
        """To carry a conversation over several calls of `forward` or `generate`."""
        return RemoteCache(self.chain.inference_session())

    def get_input_embeddings(self) -> nn.Module:
        if self.embedding is None:
            raise UsageError("a thin model has no embedding of its own: load it without thin=True")
        return self.embedding.tokens

    def get_output_embeddings(self) -> nn.Module | None:
        return None if self.head is None else self.head.linear

    def close(self) -> None:
        for block in self.chain.children():
            assert isinstance(block, BalancedRemoteExpert)
            block.close()

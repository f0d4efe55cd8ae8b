"""A language model whose blocks are on the swarm, with transformers' `forward` and `generate`.

Shapes: B rows, T tokens, D features.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast

from experts.client.expert import BalancedRemoteExpert, Resettable
from experts.errors import UsageError
from experts.models.adapters.mixed import MixedSession, by_adapter, rows_of
from experts.models.adapters.skeleton import adapter_names_of, give_block_skeleton
from experts.models.blocks.anatomy import Anatomy
from experts.models.blocks.links import Embedding, LmHead
from experts.models.blocks.loading import BlockLoader
from experts.models.blocks.shell import LayerCall
from experts.models.kernels.linear import use_kernels
from experts.models.stand_ins import LAYER, end_part, show_layer
from experts.pipeline.config import check_context
from experts.pipeline.sequential import Chain, RemoteSequential
from experts.pipeline.session import InferenceSession

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # of documents


class RemoteCache(transformers.Cache):
    """Stands for the caches that the servers keep for one session."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__(layers=[])
        self.session: InferenceSession | MixedSession = session

    def _fit(self, chain: Chain, names: Sequence[str] | None) -> None:
        """To the adapters of a step's rows."""
        had = self.session.names if isinstance(self.session, MixedSession) else None
        if had == (names and list(names)):
            return
        if self.session.position:
            raise UsageError(f"this cache's rows have had adapter_names={had}, and cannot go on with {names}")
        self.session.close()
        self.session = MixedSession(chain, names) if names else chain.inference_session()

    def __bool__(self) -> bool:
        return True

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


class ChainForCausalLM(Resettable, transformers.PreTrainedModel, transformers.GenerationMixin):
    """Is mixed into transformers' own class, `whole_class`, whose layers are then the chain `blocks`.

    A thin one's `chain` also has the embedding and the head, and it has no weights of its own.
    """

    whole_class: Any
    chain: Chain
    _anatomy: Anatomy
    _anchor: Tensor  # gives a thin model a device and a dtype
    _ends: dict[str, str]  # the path here of each module of the embedding and the head

    gradient_checkpointing = False  # may be turned on, though servers decide that by their memory

    @classmethod
    def is_custom_code(cls) -> bool:
        """peft converts older adapters' keys only for transformers' own classes."""
        return False

    def enable_input_require_grads(self) -> None:
        if not self.is_thin:
            self.whole_class.enable_input_require_grads(self)

    @property
    def blocks(self) -> RemoteSequential:
        blocks: RemoteSequential = self._part(self._anatomy.shell.layers_path)
        return blocks

    @property
    def is_thin(self) -> bool:
        return self.chain is not self.blocks

    @property
    def embedding(self) -> Embedding | None:
        return None if self.is_thin else Embedding(self._anatomy, self)

    @property
    def head(self) -> LmHead | None:
        return None if self.is_thin else LmHead(self._anatomy, self)

    @property
    def device(self) -> torch.device:
        return self._anchor.device if self.is_thin else super().device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype if self.is_thin else super().dtype

    def _check_ends_frozen(self, grad: Tensor) -> None:
        ends = [self._end(name) for name in ("embedding.tokens", "head.linear")]
        if any(weight.requires_grad for end in ends for weight in end.parameters()):
            raise UsageError(
                "this model's embedding and head are one tensor, and servers would train a copy for each: "
                "load it without thin=True, or call requires_grad_(False) on both"
            )

    def _check_loss(self, asked: bool | None) -> None:
        if getattr(self.config, "output_router_logits", False) if asked is None else asked:
            raise UsageError(
                "a model of remote blocks cannot add the routers' auxiliary loss, as they are on servers: "
                "give output_router_logits=False, or serve it by its experts"
            )
        if not _has_usual_loss(self.whole_class):
            raise UsageError(f"{self.whole_class.__name__} has a loss of its own: compute it from the logits")
        if getattr(self.config, "z_loss_coefficient", 0):
            raise UsageError("a model of remote blocks cannot add a z-loss: set z_loss_coefficient to 0")

    def _end(self, name: str) -> Any:
        return self._part(self._ends[name])

    def _part(self, path: str) -> Any:
        module: Any = self
        for name in path.split("."):
            module = module._modules[name]
        return module

    def _end_parts(self) -> dict[str, Any]:
        anatomy = self._anatomy
        return {path: self._part(path) for path in (*anatomy.embedding.values(), *anatomy.head.values())}

    def around_blocks(
        self, x: Tensor, cross: Callable[[Tensor], Tensor], logits_to_keep: int | Tensor, **inputs: Any
    ) -> Tensor:
        """The logits for tokens or embeddings `x`. `cross` runs `chain`, for its last outputs or all."""
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if self.is_thin:
            return cross(x)[:, kept]
        anatomy = self._anatomy
        # transformers' wrappers cost as much as a small layer. Only some scale embeddings that are given.
        if anatomy.is_plain and not (self.training or x.is_floating_point()):
            tokens, norm, linear = map(self._part, (*anatomy.embedding.values(), *anatomy.head.values()))
            (multiplier, divisor), x = anatomy.scales, tokens(x)
            logits: Tensor = linear(norm(cross(x if multiplier == 1 else x * multiplier)[:, kept]))
            return logits if divisor == 1 else logits / divisor

        def layers(calls: list[LayerCall]) -> Tensor:
            y = cross(anatomy.pack(calls))[..., : anatomy.width]
            return y if y.shape[1] == x.shape[1] else nn.functional.pad(y, (0, 0, x.shape[1] - y.shape[1], 0))

        parts = self._end_parts()
        inputs["inputs_embeds" if x.is_floating_point() else "input_ids"] = x
        if _keeps_logits(self.whole_class):
            return anatomy.shell.around(
                x, parts, self.training, layers, logits_to_keep=logits_to_keep, **inputs
            )
        return anatomy.shell.around(x, parts, self.training, layers, **inputs)[:, kept]

    def prepare_inputs_for_generation(self, *args: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        """An architecture's own may drop the cache, as Phi-3's does when its LongRoPE changes."""
        inputs = super().prepare_inputs_for_generation(*args, inputs_embeds=inputs_embeds, **kwargs)
        if isinstance(cache := kwargs.get("cache"), RemoteCache) and inputs.get("cache") is not cache:
            cache.reset()
            inputs["cache"] = cache
        return inputs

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
        if labels is not None:
            self._check_loss(kwargs.get("output_router_logits"))
        x = self._input_of(input_ids, inputs_embeds, attention_mask, position_ids, kwargs)
        if cache is None and use_cache and labels is None and not x.requires_grad:
            cache = self.new_cache()
        if cache is not None and not isinstance(cache, RemoteCache):
            raise UsageError(f"the cache should come from model.new_cache(), not be a {type(cache).__name__}")
        if position_ids is None and cache is not None:
            past = cache.session.position
            position_ids = torch.arange(past, past + x.shape[1], device=x.device)[None]
        self._check_context(x, position_ids)
        if self.is_thin and torch.is_grad_enabled():  # a call makes those of only one part of each end
            for name in self._ends:
                self._end(name).make_handles(wait=False)
        if cache is None:
            inputs: dict[str, Any] = {"attention_mask": attention_mask, "position_ids": position_ids}
            logits = self.around_blocks(x, functools.partial(self._cross, **inputs), logits_to_keep, **inputs)
        else:
            cache._fit(self.chain, adapter_names_of(self.blocks._blocks))
            step, tail = cache.session.step, logits_to_keep if isinstance(logits_to_keep, int) else 0
            logits = self.around_blocks(
                x,
                lambda hidden: step(hidden, attention_mask, position_ids, tail=tail or None),
                logits_to_keep,
                position_ids=position_ids,
            )
        if self.is_thin and self.config.tie_word_embeddings and logits.requires_grad:
            logits.register_hook(self._check_ends_frozen)
        loss = (
            None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **loss_options)
        )
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if as_dict is False else output

    def _forward_base(
        self,
        base: str,
        /,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """The `forward` of the model without its head, which has the path `base`. It keeps no cache."""
        if self.is_thin:
            raise UsageError("a thin model has no last hidden state here: load it without thin=True")
        x = self._input_of(input_ids, inputs_embeds, attention_mask, position_ids, kwargs)
        self._check_context(x, position_ids)
        anatomy, inputs = self._anatomy, {"attention_mask": attention_mask, "position_ids": position_ids}
        if output_router_logits is None:
            output_router_logits = getattr(self.config, "output_router_logits", False)
        extra, routed = anatomy.routers.width if output_router_logits else 0, list[Tensor]()

        def layers(calls: list[LayerCall]) -> Tensor:
            y = self._cross(nn.functional.pad(anatomy.pack(calls), (0, extra)), **inputs)
            routed.append(y[..., anatomy.chain_width :])
            return y[..., : anatomy.width]

        given = {"inputs_embeds" if x.is_floating_point() else "input_ids": x, **inputs}
        last = anatomy.shell.around(x, self._end_parts(), self.training, layers, base=base, **given)
        logits: Any = anatomy.routers.split(routed[0]) if output_router_logits else None
        output = MoeModelOutputWithPast(last_hidden_state=last, router_logits=logits)
        return output.to_tuple() if return_dict is False else output

    def _input_of(
        self, ids: Tensor | None, embeds: Tensor | None, mask: Any, positions: Any, others: dict[str, Any]
    ) -> Tensor:
        # Collators say again where packed documents begin. Attention goes by the positions alone.
        said = _BOUNDARIES if positions is not None and not any(self._anatomy.needs.states) else ()
        for key, value in others.items():
            if value is not None and value is not False and key not in said:
                raise UsageError(f"a model of remote blocks does not take {key}")
        if (x := ids if embeds is None else embeds) is None or (ids is not None and embeds is not None):
            raise UsageError("give either input_ids or inputs_embeds")
        if mask is not None and mask.ndim != 2:
            raise UsageError(f"attention_mask should be [rows, tokens], not {list(mask.shape)}")
        return x

    def _check_context(self, x: Tensor, position_ids: Tensor | None) -> None:
        if x.numel():
            tokens = x.shape[1] if position_ids is None else int(position_ids.max()) + 1
            check_context(tokens, self.blocks.context)

    def _cross(self, hidden: Tensor, **per_row: Tensor | None) -> Tensor:
        def run(_: str, rows: Tensor) -> Any:
            return self.chain(hidden[rows], **{key: rows_of(one, rows) for key, one in per_row.items()})

        names = adapter_names_of(self.blocks._blocks)
        return self.chain(hidden, **per_row) if names is None else by_adapter(names, len(hidden), run)

    def generate(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' own, in a session that ends with it, unless its cache is returned."""
        if (
            kwargs.get("cache") is not None
            or kwargs.get("past_key_values") is not None
            or kwargs.get("use_cache") is False
        ):
            return super().generate(inputs, generation_config, *args, **kwargs)
        if self.is_thin and kwargs.get("inputs_embeds") is not None:  # tokens could not follow them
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

    def get_input_embeddings(self) -> Any:
        if self.is_thin:
            raise UsageError("a thin model has no embedding of its own: load it without thin=True")
        return self._end("embedding.tokens")

    def get_output_embeddings(self) -> Any:
        return None if self.is_thin else self._end("head.linear")

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_thin:
            super().tie_weights(*args, **kwargs)

    def close(self) -> None:
        for block in self.chain.children():
            assert isinstance(block, BalancedRemoteExpert)
            block.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.whole_class,), vars(self)


def chain_model(
    loader: BlockLoader, blocks: RemoteSequential, ends: Sequence[BalancedRemoteExpert]
) -> ChainForCausalLM:
    """It is thin if it is given `ends`, the embedding and the head. It takes over the loader's model."""
    model, anatomy = loader.model if ends else loader.with_ends(), loader.anatomy
    paths = {
        f"{end}.{name}": path
        for end, own in (("embedding", anatomy.embedding), ("head", anatomy.head))
        for name, path in own.items()
        if path in anatomy.shell.weighted
    }
    if ends:
        for name, path in paths.items():
            end, _, own = name.partition(".")
            model.set_submodule(path, end_part(model.get_submodule(path), ends[end == "head"], own))
        model.register_buffer("_anchor", torch.empty(0, dtype=loader.dtype), persistent=False)
    else:
        use_kernels(model.get_output_embeddings())
    for block, layer in zip(blocks._blocks, model.get_submodule(anatomy.shell.layers_path), strict=True):
        show_layer(block)
        give_block_skeleton(block, layer, loader.dtype)
    model.set_submodule(anatomy.shell.layers_path, blocks)
    links = [*ends[:1], *blocks._blocks, *ends[1:]]
    chain = Chain(links, blocks.micro_batches, blocks.context) if ends else blocks
    vars(model).update(chain=chain, _ends=paths, _anatomy=anatomy)
    base = anatomy.shell.layers_path
    while base := base.rpartition(".")[0]:
        forward = functools.partial(ChainForCausalLM._forward_base, model, base)
        vars(model.get_submodule(base))["forward"] = forward
    whole: Any = type(model)
    model.__class__ = _chained(whole)
    model.register_load_state_dict_pre_hook(_rename_first_release)
    chained: ChainForCausalLM = model
    return chained


@functools.cache
def _chained(whole: Any) -> Any:
    return type(whole.__name__, (ChainForCausalLM, whole), {"whole_class": whole, "__module__": __name__})


@functools.cache
def _keeps_logits(whole: Any) -> bool:
    return "logits_to_keep" in inspect.signature(whole.forward).parameters


@functools.cache
def _has_usual_loss(whole: Any) -> bool:
    """Whisper's, for one, does not shift the labels."""
    return "loss_function" in inspect.unwrap(whole.forward).__code__.co_names


def _blank(whole: Any) -> Any:
    return object.__new__(_chained(whole))


def _rename_first_release(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Release 0.1.0 saved `embedding`, `blocks` and `head`, and all that was remote again under `chain`."""
    count = len(model.blocks)
    layers = [f"{model._anatomy.shell.layers_path}.{at}" for at in range(count)]
    paths = {**model._ends, **{f"blocks.{at}.{LAYER}": path for at, path in enumerate(layers)}}
    was_thin = state_dict.pop(f"{prefix}anchor", None) is not None
    links = ["embedding"] * was_thin + [f"blocks.{at}" for at in range(count)] + ["head"] * was_thin
    for key in [key for key in state_dict if key.startswith(prefix)]:
        words = key.removeprefix(prefix).split(".")
        if words[0] == "chain" and words[1].isdigit() and int(words[1]) < len(links):
            words[:2] = links[int(words[1])].split(".")
        for length in (2, 3):
            if path := paths.get(".".join(words[:length])):
                state_dict[prefix + ".".join([path, *words[length:]])] = state_dict.pop(key)

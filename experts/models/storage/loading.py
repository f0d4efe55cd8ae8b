"""transformers' model for a checkpoint, and any of its weights as `from_pretrained` would make them."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import build_glob_alternation
from transformers.initialization import meta_device_safe_creation_ops

from experts.allocator import empty_weights
from experts.errors import ExpertsError, UsageError, few, one_line
from experts.models.storage.adapter import Adapter
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.conversion import Recipe, find_recipes
from experts.models.storage.packing import ENDS_KIND, pack, packable, packable_ends
from experts.models.storage.tensors import FileTensor, fetch
from experts.packed import PackedWeight, packed_bytes

_readers: WeakKeyDictionary[nn.Module, "_Reader"] = WeakKeyDictionary()


def empty_model(
    checkpoint: Checkpoint, dtype: torch.dtype | str = "auto", or_whole: bool = False, **options: Any
) -> Any:
    """Its weights are on the meta device, in the dtypes that they will have, and computed buffers are real.

    Of a multimodal checkpoint, it is the text model. `options` are `from_config`'s, such as
    `attn_implementation`. Raises UsageError if transformers has no causal language model for it, unless
    `or_whole` allows the multimodal model itself then.
    """
    dtype = checkpoint.dtype(dtype) if isinstance(dtype, str) else dtype
    config = copy.deepcopy(checkpoint.config)
    text, causal = config.get_text_config(decoder=True), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in causal:
        model = whole = _build(transformers.AutoModelForCausalLM, config, dtype, options)
    elif (or_whole or type(text) in causal) and type(
        config
    ) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        model = whole = _build(transformers.AutoModelForImageTextToText, config, dtype, options)
    else:
        raise UsageError(f"transformers has no causal language model of the type {config.model_type}")
    if "text_config" in whole.config.sub_configs and type(text) in causal:
        text.tie_word_embeddings = whole.get_output_embeddings().weight is whole.get_input_embeddings().weight
        text.name_or_path = config.name_or_path
        model = _build(transformers.AutoModelForCausalLM, text, dtype, options)
    _compute_buffers(model)
    _readers[model] = _Reader(model, checkpoint, whole)
    return model.eval()


def empty_text_model(config: Any) -> Any:
    """Like `empty_model`, from a config alone, so nothing can be loaded into it."""
    text = config.get_text_config(decoder=True)
    config = copy.deepcopy(text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config)
    _compute_buffers(model := _build(transformers.AutoModelForCausalLM, config, torch.float32, {}))
    return model.eval()


def load(
    model: Any, checkpoint: Checkpoint, names: Iterable[str], experts: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """Those of `empty_model`'s `state_dict` keys. It reads no other tensor, and leaves the model as it is.

    With `experts`, stacked experts' tensors hold only those. Tied weights are one tensor. Without `experts`,
    plain weights of one call share a block of memory, which is freed with the last of them.
    Raises ExpertsError for a tensor that is missing or does not fit.
    """
    return _reader(model, checkpoint).load(list(names), experts)


def load_unrounded(
    model: Any, checkpoint: Checkpoint, names: Iterable[str], expert: int
) -> dict[str, Tensor]:
    """`load` for one expert, before `--quantize` rounds it. `packed` does the rest."""
    return _reader(model, checkpoint).unrounded().load(list(names), [expert])


def packed(model: Any, checkpoint: Checkpoint, name: str, weight: Tensor) -> Tensor:
    reader = _reader(model, checkpoint)
    return reader.pack(reader.names[name], weight)


def weight_bytes(model: Any, checkpoint: Checkpoint, names: Iterable[str]) -> int:
    """The memory that these weights will take. It reads only the files' headers."""
    return sum(map(_reader(model, checkpoint).nbytes, names))


def fill(model: Any, checkpoint: Checkpoint, names: Iterable[str] | None = None) -> None:
    """Loads these weights into the model, tied as transformers would. By default, all that it still lacks."""
    if names is None:
        own = _reader(model, checkpoint).empty
        names = [name for name, one in model.state_dict().items() if one.is_meta and name in own]
    weights, parameters = load(model, checkpoint, names), dict[int, nn.Parameter]()
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(old := getattr(owner, attribute), nn.Parameter):
            trains = old.requires_grad and type(weight) is Tensor and weight.is_floating_point()
            weight = parameters.setdefault(id(weight), nn.Parameter(weight, trains))
        setattr(owner, attribute, weight)
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in weights and source in weights and weights[target] is not weights[source]:
            del model.all_tied_weights_keys[target]


def _reader(model: Any, checkpoint: Checkpoint) -> "_Reader":
    if model not in _readers or _readers[model].tensors is not checkpoint.tensors:
        twin = empty_model(checkpoint, model.dtype)
        _readers[model] = _readers[twin]
    return _readers[model]


def _build(auto: Any, config: Any, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    except (ValueError, TypeError, KeyError, ImportError) as error:
        why = f"its config names the unknown {error}" if isinstance(error, KeyError) else one_line(error)
        raise UsageError(f"transformers cannot build this {config.model_type}: {why:.300}") from None
    if not all(weight.is_meta for weight in model.state_dict().values()):  # torch.normal ignores the device
        model.to("meta").tie_weights()
    if plan := model._get_dtype_plan(dtype):  # some weights stay in float32
        pattern, globs, _ = build_glob_alternation(list(plan))
        for name, weight in model.state_dict(keep_vars=True).items():
            if match := pattern.search(name):
                weight.data = weight.data.to(plan[globs[match.lastgroup or ""]])
    return model


def _compute_buffers(model: Any) -> None:
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    for weight in model.state_dict(keep_vars=True).values():
        weight._is_hf_initialized = True
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


class _Reader:
    """All that takes a pass over the model or the checkpoint, done once. It does not keep the model alive."""

    def __init__(self, model: Any, checkpoint: Checkpoint, whole: Any) -> None:
        self.tensors, self._label, self._config = checkpoint.tensors, checkpoint.name, whole.config
        self.empty: dict[str, Tensor] = model.state_dict()
        self._whole: dict[str, Tensor] = self.empty if whole is model else whole.state_dict()
        self.names = _names_in(whole, model)
        self._recipes = find_recipes(whole, self.tensors, self._whole)
        self._stacked = {
            f"{path}.{name}"
            for path, module in model.named_modules()
            if hasattr(module, "is_transposed") or "Experts" in type(module).__name__
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        }
        self._quantize, self._stored_packed = checkpoint.quantize, checkpoint.packing != checkpoint.quantize
        found = packable(model, self._stacked) if checkpoint.packing else {}
        self._packable = {self.names[name]: found[name] for name in found if name in self.names}
        self._ends = [self.names[name] for name in packable_ends(model)] if checkpoint.packs_ends else []
        self._packable |= dict.fromkeys(self._ends, False)
        self._adapter = checkpoint.adapter and Adapter(checkpoint.adapter, copy.deepcopy(whole))
        self._ties: dict[str, list[str]] = {}
        for target, source in whole.all_tied_weights_keys.items():
            self._ties[target] = self._ties.setdefault(source, [source])
            self._ties[target].append(target)

    def load(self, names: list[str], experts: Sequence[int] | None) -> dict[str, Tensor]:
        if not (adapter := self._adapter):
            return self._load(names, experts)
        weights = self._load([one for one in names if not adapter.changes(self.names.get(one, ""))], experts)
        for name in [name for name in names if name not in weights]:
            own, cut = self.names[name], experts if name in self._stacked else None
            merged = adapter.merge(own, self.unrounded()._load([name], cut)[name], cut)
            weights[name] = self.pack(own, merged)
        return weights

    def _load(self, names: list[str], experts: Sequence[int] | None) -> dict[str, Tensor]:
        stored = {name: self._stored_as(name) for name in names}
        if missing := [name for name, found in stored.items() if not found]:
            raise ExpertsError(f"the model {self._label} has no tensor for {few(missing)}")
        cuts = {name: experts if name in self._stacked else None for name in names}
        fetch(part for name in names for part in self._parts(self._recipes[stored[name]], cuts[name]))
        made: dict[str, Tensor] = {}
        for name, cut in cuts.items():
            if cut is not None and stored[name] not in made:
                made |= self._make_experts(self._recipes[stored[name]], cut)
        rest = [name for name in dict.fromkeys(stored.values()) if name not in made]
        room = self._reserve(rest)
        for name in rest:
            if name not in made:
                made |= self._make(self._recipes[name], room)
        for name in rest:  # a stored copy of a tied weight, which may also differ from it
            source = self._ties.get(name, [name])[0]
            if source != name and source in made and _equal(made[source], made[name]):
                made[name] = made[source]
        return {name: made[stored[name]] for name in names}

    def _parts(self, recipe: Recipe, experts: Sequence[int] | None) -> list[FileTensor]:
        if experts is None or not recipe.keeps_experts_apart:
            return [part for key in recipe.keys for part in self.tensors[key].parts()]
        self._check_experts(recipe, experts)
        return [
            part
            for keys in recipe.sources.values()
            for at in experts
            for part in (
                self.tensors[keys[at]].parts()
                if recipe.stacks
                else self.tensors[keys[0]].parts(slice(at, at + 1))
            )
        ]

    def unrounded(self) -> "_Reader":
        plain = copy.copy(self)
        plain._packable = {}
        return plain

    def pack(self, name: str, weight: Tensor) -> Tensor:
        return pack(weight, self._kind(name), self._packable.get(name))

    def _kind(self, name: str) -> str:
        return ENDS_KIND if name in self._ends else self._quantize

    def nbytes(self, name: str) -> int:
        like = self._whole[stored := self._stored_as(name) or self.names[name]]
        if self._quantize and stored in self._packable:
            return packed_bytes(like.mT.shape if self._packable[stored] else like.shape, self._kind(stored))
        keys = self._recipes[stored].keys if self._stored_packed and stored in self._recipes else []
        sources = [self.tensors[key] for key in keys]
        if not sources or not all(one.packed_bytes for one in sources):
            return like.nbytes
        values = sum(one.shape.numel() for one in sources)  # a recipe may make several weights
        return sum(one.packed_bytes for one in sources) * like.numel() // values

    def _stored_as(self, name: str) -> str:
        own = self.names.get(name, "")
        return next((one for one in [own, *self._ties.get(own, ())] if one in self._recipes), "")

    def _reserve(self, names: list[str]) -> dict[str, Tensor]:
        shapes: dict[torch.dtype, dict[str, torch.Size]] = {}
        for name in names:
            plain = all(isinstance(self.tensors[key], FileTensor) for key in self._recipes[name].keys)
            plain &= not (self._quantize and name in self._packable)
            # A copy of a tied weight may be dropped.
            if plain and self._ties.get(name, [name])[0] == name:
                shapes.setdefault(self._whole[name].dtype, {})[name] = self._whole[name].shape
        return {name: one for dtype in shapes for name, one in empty_weights(shapes[dtype], dtype).items()}

    def _make(self, recipe: Recipe, room: dict[str, Tensor]) -> dict[str, Tensor]:
        like = self._whole[recipe.first]
        stacked = recipe.stacks or (recipe.first in self._packable and like.ndim == 3)
        if stacked and recipe.keeps_experts_apart:  # one at a time, so that no second copy is held
            return self._make_experts(recipe, range(len(like)), room)
        if not recipe.converter and isinstance(stored := self.tensors[recipe.keys[0]], FileTensor):
            self._check(recipe.first, stored.shape, like.shape)
            target = room[recipe.first] if recipe.first in room else torch.empty_like(like, device="cpu")
            return {recipe.first: self.pack(recipe.first, stored.read_into(target))}
        made = recipe.make(
            lambda key: self.tensors[key].read().to(like.dtype), self._whole.__getitem__, self._config
        )
        for name, one in made.items():
            self._check(name, one.shape, self._whole[name].shape)
        return {
            name: room[name].copy_(one) if name in room else self.pack(name, one)
            for name, one in made.items()
        }

    def _make_experts(
        self, recipe: Recipe, experts: Sequence[int], room: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        if not recipe.keeps_experts_apart:
            return {name: one[list(experts)] for name, one in self._make(recipe, {}).items()}
        self._check_experts(recipe, experts)
        if len(experts) == 1:
            return self._make_expert(recipe, experts[0])
        made: dict[str, Tensor] = {}
        for at, expert in enumerate(experts):
            for name, one in self._make_expert(recipe, expert).items():
                if isinstance(one, PackedWeight) and name not in made:
                    made[name] = one.repeated(len(experts))
                if isinstance(stack := made.get(name), PackedWeight):
                    if not stack.fill_at(at, one):
                        raise UsageError(f"the experts of {name} of the model {self._label} differ in format")
                    continue
                if name not in made:
                    shape = (len(experts), *one.shape[1:])
                    made[name] = room[name] if room and name in room else one.new_empty(shape)
                made[name][at : at + 1] = one
        return made

    def _make_expert(self, recipe: Recipe, expert: int) -> dict[str, Tensor]:
        dtype, rows = self._whole[recipe.first].dtype, None if recipe.stacks else slice(expert, expert + 1)
        made = recipe.make(
            lambda key: self.tensors[key].read(rows).to(dtype),
            lambda name: self._whole[name][:1],
            self._config,
            expert if recipe.stacks else None,
        )
        for name, one in made.items():
            self._check(f"an expert of {name}", one.shape[1:], self._whole[name].shape[1:])
        return {name: self.pack(name, one) for name, one in made.items()}

    def _check_experts(self, recipe: Recipe, experts: Sequence[int]) -> None:
        count = len(self._whole[recipe.first])
        if wrong := [expert for expert in experts if not 0 <= expert < count]:
            raise UsageError(f"{recipe.first} has {count} experts, and so no expert {wrong[0]}")
        for keys in recipe.sources.values():
            if (found := len(keys) if recipe.stacks else self.tensors[keys[0]].shape[0]) != count:
                raise ExpertsError(
                    f"the model {self._label} has {found} experts like {keys[0]}, and needs {count}"
                )

    def _check(self, name: str, found: torch.Size, due: torch.Size) -> None:
        if found != due:
            raise ExpertsError(
                f"{name} of the model {self._label} has shape {list(found)}, but its config needs {list(due)}"
            )


def _equal(one: Tensor, other: Tensor) -> bool:
    return type(one) is type(other) is Tensor and torch.equal(one, other)


def _names_in(whole: Any, model: Any) -> dict[str, str]:
    """What a multimodal model calls each weight of its text model."""
    if whole is model:
        return {name: name for name in model.state_dict()}
    own, theirs = ({module: path for path, module in one.named_modules()} for one in (model, whole))
    return {
        f"{own[part]}.{name}": f"{theirs[same]}.{name}"
        for part, same in [
            (model.base_model, whole.get_decoder().base_model),
            (model.get_output_embeddings(), whole.get_output_embeddings()),
        ]
        for name in part.state_dict()
    }

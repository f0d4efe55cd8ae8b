"""Finds out how a model can be cut into a chain, or why not, by running its `forward` on made-up values.

Shapes: B rows, T tokens, D features.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from experts.errors import UsageError, one_line
from experts.kv_cache import KVCache
from experts.models.blocks.attention import StepCache, cache_needs, is_causal
from experts.models.blocks.routers import Routers
from experts.models.blocks.shell import Inert, LayerCall, Shell, Slot
from experts.models.storage.loading import empty_text_model

_POSITIONS = torch.arange(4, 7).expand(2, 3)


class _Probe(NamedTuple):
    calls: list[LayerCall]
    order: list[int]  # of the layers that ran
    outputs: list[Tensor]
    used: dict[str, tuple[int, list[Any]]]  # by part: how many layers had run before it, and its arguments
    tokens: Tensor
    made: dict[str, Tensor]  # what each part with weights gave, and under "" the logits


class _Watched:
    """A part whose calls go to `watch`."""

    def __init__(self, part: Any, watch: Callable[..., Any]) -> None:
        self._part, self._watch = part, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._part, *args, **kwargs)


class Anatomy:
    """Raises UsageError, with the reason, if the model cannot be served by blocks.

    Some layers take more of a token than its hidden state, such as an embedding of their own. That travels
    along the chain as further features.
    """

    def __init__(self, model: Any) -> None:
        self.carried: list[dict[Slot, slice]] = []  # for each layer: the features that its arguments are
        try:
            self.needs, self.shell = cache_needs(model.config), Shell(model)
            self.is_causal = is_causal(model.config, model.get_submodule(self.shell.layers_path))
            self.routers = Routers(model, self.shell.layers_path)
            for module in model.get_submodule(self.shell.layers_path).modules():
                if any(
                    one is None and name.endswith(("_state", "_states")) for name, one in vars(module).items()
                ):
                    raise UsageError("its layers keep states outside transformers' usual cache")
            ends = {model.get_input_embeddings(), model.get_output_embeddings()}
            if ends - set(map(model.get_submodule, self.shell.weighted)):
                raise UsageError("its embedding or its head is inside another module")
            with torch.no_grad(), torch.random.fork_rng([]):
                first = self._find_outputs()
                self.width = self.chain_width = first.calls[0].hidden.shape[-1]
                self._find_carried(first)
                self._check_cache()
                try:
                    self._probe(masks=False)
                except Exception:
                    self.shell.needs_masks = True
                self._find_ends(model, first)
        except Exception as error:  # transformers' code may raise anything on a stand-in
            why = (
                error
                if isinstance(error, UsageError)
                else f"it does not run without its layers ({one_line(error):.200})"
            )
            raise UsageError(f"{model.config.model_type} cannot be served by blocks: {why}") from error

    def __deepcopy__(self, memo: Any) -> "Anatomy":
        return self

    def pack(self, calls: list[LayerCall]) -> Tensor:
        """The first block's input."""
        if self.chain_width == self.width:
            return calls[0].hidden
        found = {
            features.start: call.by_slot()[slot]
            for call, own in zip(calls, self.carried, strict=True)
            for slot, features in own.items()
        }
        return torch.cat([calls[0].hidden, *found.values()], -1)

    def _probe(self, parts_seed: int = 0, layers_seed: int = 1, masks: bool = True, **inputs: Any) -> _Probe:
        shell, drawn = self.shell, [torch.Generator().manual_seed(seed) for seed in (parts_seed, layers_seed)]
        found = _Probe([], [], [], {}, torch.randint(7, 40, _POSITIONS.shape, generator=drawn[0]), {})
        like = torch.zeros(_POSITIONS.shape, dtype=torch.float64)

        def layer(index: int, call: LayerCall) -> Any:
            ys = [_draw(call.hidden, drawn[1]) for _ in range(1 + shell.extra_outputs)]
            found.calls.append(call)
            found.order.append(index)
            found.outputs.append(ys[0].clone())
            return tuple(ys) if shell.extra_outputs else ys[0]

        def part(path: str, run: Any, *args: Any, **kwargs: Any) -> Any:
            first, _ = found.used.setdefault(path, (len(found.calls), [*args, *kwargs.values()]))
            if path not in shell.weighted:
                return run(*args, **kwargs)
            if first != len(found.calls):
                raise UsageError(f"its {path} runs more than once among its layers")
            found.made[path] = _draw(run(*args, **kwargs), drawn[0])
            return found.made[path].clone()

        parts = {
            path: _Watched(one, partial(part, path))
            for path, one in {
                **{p: Inert(w, like) for p, w in shell.weighted.items()},
                **shell.weightless,
            }.items()
            if not isinstance(one, nn.ModuleList | nn.ModuleDict)
        }
        found.made[""] = shell.run(
            like, parts, False, layer, masks, input_ids=found.tokens, position_ids=_POSITIONS, **inputs
        )
        return found

    def _find_outputs(self) -> _Probe:
        """Tries a tensor and then tuples, until each layer is given what the one before it returned."""
        errors: list[Exception] = []
        for self.shell.extra_outputs in range(4):
            try:
                probe = self._probe()
            except Exception as error:
                errors.append(error)
                continue
            if probe.order != list(range(self.shell.count)):
                raise UsageError("its layers do not each run once, in order")
            if (shape := probe.calls[0].hidden.shape)[:-1] != _POSITIONS.shape:
                raise UsageError(
                    f"its hidden state has {len(shape)} dimensions, and is not [rows, tokens, features]"
                )
            if all(_same(call.hidden, y) for call, y in zip(probe.calls[1:], probe.outputs, strict=False)):
                return probe
            errors.insert(0, UsageError("it changes the hidden state between its layers"))
        raise errors[0]

    def _find_carried(self, first: _Probe) -> None:
        sharing = getattr(self.shell.config, "kv_sharing_modes", None)
        if "reuse" in (sharing or ()):
            raise UsageError("some of its layers use the keys and values of others")
        places: dict[int, slice] = {}
        others = (self._probe(parts_seed=2).calls, self._probe(layers_seed=3).calls)
        for calls in zip(first.calls, *others, strict=True):
            own, of_other_tokens, after_other_layers = (call.by_slot() for call in calls)
            self.carried.append(carried := {})
            for slot, value in own.items():
                name = slot if isinstance(slot, str) else f"argument {slot + 2}"
                opaque = not all(isinstance(one, Tensor | str | int | float | None) for one in _leaves(value))
                if (opaque and not sharing) or not (opaque or _same(value, after_other_layers[slot])):
                    raise UsageError(f"its layers pass {name} to each other, besides the hidden state")
                if opaque or _same(value, of_other_tokens[slot]):
                    continue
                if not (
                    isinstance(value, Tensor)
                    and value.is_floating_point()
                    and value.shape[:-1] == _POSITIONS.shape
                ):
                    raise UsageError(f"its layers take {name}, which cannot travel with the hidden state")
                if id(value) not in places:
                    places[id(value)] = slice(self.chain_width, self.chain_width + value.shape[-1])
                    self.chain_width += value.shape[-1]
                carried[slot] = places[id(value)]

    def _check_cache(self) -> None:
        rows = len(_POSITIONS)
        cache = StepCache(KVCache().begin(rows, 0, [0] * rows, _POSITIONS), self.needs)
        try:
            calls = self._probe(cache=cache).calls
        except Exception:
            calls = []
        if not any(value is cache for call in calls for value in call.by_slot().values()):
            raise UsageError("its layers do not take transformers' usual cache")

    def _find_ends(self, model: Any, probe: _Probe) -> None:
        """`embedding` and `head` have the path of each of their parts, by its name in them."""
        self.embedding: dict[str, str] = {}
        self.head: dict[str, str] = {}
        self.rotary: str | None = None
        for path in dict.fromkeys([*probe.used, *self.shell.weighted]):
            part, (at, given) = model.get_submodule(path), probe.used.get(path, (self.shell.count, []))
            is_table = path not in self.shell.weighted and any(True for _ in part.buffers())
            if 0 < at < self.shell.count and path in self.shell.weighted:
                raise UsageError(f"its {path} runs between its layers")
            tensors = [one for one in given if isinstance(one, Tensor)]
            placed = any(
                one.shape[-2:] == _POSITIONS.shape and bool((one == _POSITIONS).all()) for one in tensors
            )
            by_token = any(_same(one, probe.tokens) for one in tensors)
            counts = is_table or (isinstance(part, nn.Embedding) and not (by_token and len(given) == 1))
            if not at and counts and not placed:
                raise UsageError(f"its {path} does not go by position_ids")
            if is_table:
                self.rotary = self.rotary or path
                continue
            end, usual = (self.head, "norm") if at else (self.embedding, "positions" if placed else "after")
            if part is model.get_input_embeddings():
                usual = "tokens"
            elif part is model.get_output_embeddings():
                usual = "linear"
            end[path.replace(".", "_") if usual in end else usual] = path
        if "tokens" not in self.embedding or "linear" not in self.head:
            raise UsageError("it does not run its embedding before its layers, and its head after them")
        self.scales = [
            getattr(model.config, key, None) or 1 for key in ("embedding_multiplier", "logits_scaling")
        ]
        self.is_plain = self._has_plain_ends(probe)

    def _has_plain_ends(self, probe: _Probe) -> bool:
        """Whether in eval mode the model only calls its embedding, its layers, a norm and its head.

        It may multiply the embeddings by the first of `scales`, and divide the logits by the second.
        """
        if [*self.embedding, *self.head] != ["tokens", "norm", "linear"] or self.chain_width > self.width:
            return False
        tokens, norm, linear = *self.embedding.values(), *self.head.values()
        taken = [
            probe.calls[0].hidden,
            *(one for path in (norm, linear) for one in probe.used[path][1]),
            probe.made[""],
        ]
        first, last = probe.made[tokens] * self.scales[0], probe.made[linear] / self.scales[1]
        given = [first, probe.outputs[-1], probe.made.get(norm), last]
        return len(taken) == len(given) and _same(tuple(taken), tuple(given))


def why_not_by_blocks(config: transformers.PreTrainedConfig) -> str | None:
    """None if a model with this config can be served by blocks. It needs no weights."""
    try:
        Anatomy(empty_text_model(config))
    except Exception as error:  # a constructor may raise anything
        return str(error).partition("cannot be served by blocks: ")[2] or one_line(error)
    return None


def _draw(like: Tensor, generator: torch.Generator) -> Tensor:
    """Wide and exact enough to show any cap or cast."""
    return torch.randn(like.shape, generator=generator, dtype=torch.float64) * 1e6


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for one in value:
            yield from _leaves(one)
    else:
        yield value


def _same(one: Any, other: Any) -> bool:
    return all(
        isinstance(b, Tensor) and torch.equal(a, b)
        if isinstance(a, Tensor)
        else not isinstance(b, Tensor) and a == b
        for a, b in zip(_leaves(one), _leaves(other), strict=True)
    )

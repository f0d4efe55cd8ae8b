"""transformers' own `forward` without its weights, run around stand-ins for its layers.

That gives the first layer's input, each layer's masks and rotary tables, and the logits of the last one's
output. Shapes: B rows, T tokens, D features.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from experts.errors import UsageError
from experts.models.blocks.rotary import isolate_rows

Slot = int | str  # of a layer's argument: its place after the hidden state, or its name
Parts = Mapping[str, Any]  # modules, by their paths in the model


class LayerCall(NamedTuple):
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def by_slot(self) -> dict[Slot, Any]:
        return {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]

    def changed(self, values: Mapping[Slot, Any]) -> "LayerCall":
        args = tuple(values.get(at, one) for at, one in enumerate(self.args))
        return LayerCall(
            self.hidden, args, {name: values.get(name, one) for name, one in self.kwargs.items()}
        )


class _Done(Exception):
    """What follows the layers is not needed."""


class Shell:
    """The parts of a model are the modules beside its layers, and beside the modules that hold those."""

    def __init__(self, model: Any) -> None:
        """Raises UsageError if the model has no one list of layers."""
        self.config = copy.deepcopy(model.config)
        self.config.update(
            {f"output_{name}": False for name in ("attentions", "hidden_states", "router_logits")}
        )
        self.count: int = getattr(self.config, "num_hidden_layers", 0)
        lists = [
            path
            for path, one in model.named_modules()
            if isinstance(one, nn.ModuleList)
            and len(one) == self.count
            and not any(map(str.isdigit, path.split(".")))
        ]
        if len(lists) != 1:
            raise UsageError(f"it has {len(lists)} lists of {self.count} layers, and a chain needs one")
        self.layers_path = lists[0]
        self.extra_outputs = 0  # after the hidden state, if a layer returns a tuple
        self.needs_masks = False  # also where no layer runs
        self._layers = [_plain(layer) for layer in model.get_submodule(self.layers_path)]
        self.weighted: dict[str, int | None] = {}  # each such part's output features, if not its input's
        self._weightless: dict[torch.device, dict[str, nn.Module]] = {}
        self._trunk: list[tuple[str, Any]] = []
        self._copy_trunk(model)
        self._unmasked = copy.deepcopy(self.config)
        self._unmasked._attn_implementation = (
            "none"  # transformers makes no masks for one that it does not know
        )

    def __deepcopy__(self, memo: Any) -> "Shell":
        return self

    def record(self, like: Tensor, parts: Parts, **inputs: Any) -> list[LayerCall]:
        """The arguments of each layer, for hidden states such as `like`."""
        tokens = like.new_zeros(like.shape[:2], dtype=torch.long)
        return self.enter(like, parts, False, masks=True, input_ids=tokens, **inputs)

    def enter(self, like: Tensor, parts: Parts, training: bool, **inputs: Any) -> list[LayerCall]:
        """Runs up to the last layer. Those before it do nothing."""
        found: list[LayerCall] = []

        def stop(calls: list[LayerCall]) -> Tensor:
            found.extend(calls)
            raise _Done

        with suppress(_Done):
            self.around(like, parts, training, stop, **inputs)
        return found

    def around(
        self,
        like: Tensor,
        parts: Parts,
        training: bool,
        cross: Callable[[list[LayerCall]], Tensor],
        **inputs: Any,
    ) -> Tensor:
        """The logits, with `cross` for all of the layers at once."""
        calls: list[LayerCall] = []

        def layer(index: int, call: LayerCall) -> Any:
            calls.append(call)
            y = cross(calls) if index == self.count - 1 else call.hidden
            return (y, *[None] * self.extra_outputs) if self.extra_outputs else y

        return self.run(like, parts, training, layer, **inputs)

    def run(
        self,
        like: Tensor,
        parts: Parts,
        training: bool,
        layer: Callable[[int, LayerCall], Any],
        masks: bool = False,
        base: str = "",
        **inputs: Any,
    ) -> Tensor:
        """A part with weights that is not among `parts` gives zeros, with the rows and tokens of `like`.

        With the path of a `base` model, it gives that one's last hidden state, and not the logits.
        """
        own: dict[str, Any] = {
            path: Inert(width, like) for path, width in self.weighted.items() if path not in parts
        }
        own |= self._weightless_on(like.device)
        own |= parts
        own[self.layers_path] = [_StandInLayer(at, plain, layer) for at, plain in enumerate(self._layers)]
        shared = {
            "config": self.config if masks or self.needs_masks else self._unmasked,
            "training": training,
        }
        trunk = {path: _shallow_copy(module, shared) for path, module in self._trunk}
        for path, part in (*own.items(), *trunk.items()):
            if path:
                owner, _, name = path.rpartition(".")
                vars(trunk[owner])[name] = part
        cached = inputs.get("cache") is not None
        output = trunk[base].forward(**inputs, use_cache=cached, return_dict=True)
        y: Tensor = output.last_hidden_state if base else output.logits
        return y

    @property
    def weightless(self) -> dict[str, nn.Module]:
        """Such as a rotary embedding, or dropout."""
        return self._weightless_on(torch.device("cpu"))

    def _weightless_on(self, device: torch.device) -> dict[str, nn.Module]:
        if device not in self._weightless:
            self._weightless[device] = {
                path: copy.deepcopy(one).to(device) for path, one in self.weightless.items()
            }
        return self._weightless[device]

    def _copy_trunk(self, model: Any) -> None:
        words, weightless = self.layers_path.split("."), dict[str, nn.Module]()
        for depth, onward in enumerate(words):
            module = model.get_submodule(owner := ".".join(words[:depth]))
            if loose := [name for name in module.state_dict() if "." not in name]:
                raise UsageError(f"its weight {loose[0]} is in no module of its own")
            self._trunk.append((owner, _shallow_copy(module, {"_modules": {}, "config": None})))
            for name, part in module.named_children():
                path = f"{owner}.{name}".removeprefix(".")
                if name != onward and part.state_dict():
                    self.weighted[path] = getattr(part, "embedding_dim", getattr(part, "out_features", None))
                elif name != onward:
                    isolate_rows(weightless.setdefault(path, copy.deepcopy(part).eval()))
        self._weightless[torch.device("cpu")] = weightless


class Inert:
    """Stands for a part whose weights are elsewhere, and whose output is not used."""

    def __init__(self, width: int | None, like: Tensor) -> None:
        self._width, self._like = width, like

    @property
    def weight(self) -> Tensor:
        """Models ask it for a device or a dtype."""
        return self._like.new_empty(0)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._width is None:
            x: Tensor = args[0]
            return x
        return self._like.new_zeros(*self._like.shape[:2], self._width)


class _StandInLayer:
    __slots__ = ("_index", "_plain", "_run")

    def __init__(self, index: int, plain: dict[str, Any], run: Callable[[int, LayerCall], Any]) -> None:
        self._index, self._plain, self._run = index, plain, run

    def __getattr__(self, name: str) -> Any:
        if name not in self._plain:
            raise AttributeError(f"the model uses {name} of a layer from outside it")
        return self._plain[name]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._index, LayerCall(hidden_states, args, kwargs))


def _plain(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in {**vars(type(layer)), **vars(layer)}.items()
        if isinstance(value, str | int | float)
    }


def _shallow_copy(module: nn.Module, changes: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin

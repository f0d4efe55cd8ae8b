"""`--adapter`: peft's adapters, of which each row of a batch has its own, or none."""

import copy
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experts.client.call.adapters import States, adapters_by_row, states_now
from experts.client.expert import experts_in
from experts.errors import UsageError, few, one_line
from experts.row_groups import by_groups

DEFAULT = ""  # the name of `--adapter PATH`, or without that of the model itself

_names_by_row: ContextVar[Sequence[str]] = ContextVar("names_by_row", default=())


def read_flags(flags: Sequence[str]) -> dict[str, Path]:
    """Each folder by its name. Raises UsageError."""
    folders: dict[str, Path] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not path or Path(flag).expanduser().is_dir():
            name, path = DEFAULT, flag
        if name in folders:
            raise UsageError(
                f"--adapter: two have {f'the name {name}' if name else 'no name'}: give NAME=PATH"
            )
        folders[name] = Path(path).expanduser()
        if not (file := folders[name] / "adapter_model.safetensors").is_file():
            raise UsageError(f"--adapter: there is no {file}")
    return folders


class ServedAdapters:
    """Changes the model in place. Raises UsageError.

    `virtual` holds the embeddings of all tuned prompts, and the tokens from -len(virtual) to -1 stand for
    them. `leads` has the tokens that come before each adapter's prompts.
    """

    def __init__(self, model: Any, folders: Mapping[str, Path]) -> None:
        self.leads: dict[str, list[int]] = {name: [] for name in (DEFAULT, *folders)}
        self.virtual: torch.Tensor | None = None
        self._states: dict[str, States] = {name: {} for name in self.leads}
        layered = {name: folder for name, folder in folders.items() if not self._prompt(model, name, folder)}
        if layered:
            self._load(model, layered)

    @contextmanager
    def on_rows(self, names: Sequence[str]) -> Iterator[None]:
        """The model's calls are of as many rows meanwhile, on this thread."""
        outer_names = _names_by_row.set(names)
        outer = adapters_by_row.set([self._states[name] for name in names])
        try:
            yield
        finally:
            adapters_by_row.reset(outer)
            _names_by_row.reset(outer_names)

    def on_some(self, rows: slice) -> AbstractContextManager[None]:
        """Within `on_rows`, for calls of only these."""
        return self.on_rows(_names_by_row.get()[rows])

    def differ(self) -> bool:
        """Within `on_rows`: whether the rows have several."""
        return len(set(_names_by_row.get())) > 1

    def _prompt(self, model: Any, name: str, folder: Path) -> bool:
        """Takes it if it is a tuned prompt."""
        import peft  # it takes seconds

        with _reading(folder):
            config = peft.PeftConfig.from_pretrained(str(folder))
            if not config.is_prompt_learning:
                return False
            if config.peft_type not in (peft.PeftType.PROMPT_TUNING, peft.PeftType.P_TUNING):
                raise UsageError(
                    f"--adapter: {config.peft_type} cannot be served; prompt tuning and LoRA can"
                )
            own = peft.load_peft_weights(str(folder), device="cpu")["prompt_embeddings"]
        if own.shape[1] != (width := model.get_input_embeddings().embedding_dim):
            raise UsageError(f"--adapter: its prompt is {own.shape[1]} wide, and this model {width}")
        self.virtual = own if self.virtual is None else torch.cat([own, self.virtual])
        self.leads[name] = list(range(-len(self.virtual), len(own) - len(self.virtual)))
        return True

    def _load(self, model: Any, folders: Mapping[str, Path]) -> None:
        """Switches to each adapter once, and keeps what servers and the layers here then make of it."""
        import peft
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        from experts.models.adapters.layers import RemoteLora

        inner = {name: f"served{at}" for at, name in enumerate(folders)}  # peft's names cannot have dots
        shared = _digests(model) if len(self.leads) > 1 else {}
        tuned: Any = None
        for name, folder in folders.items():
            options: Any = {"torch_device": "cpu", "strict_adapter_check": "error"}
            with _reading(folder):
                if tuned is None:
                    tuned = peft.PeftModel.from_pretrained(model, str(folder), inner[name], **options)
                else:
                    tuned.load_adapter(str(folder), inner[name], **options)
        if changed := [label for (label, module, key), was in shared.items() if _digest(module, key) != was]:
            raise UsageError(
                f"--adapter: one of them changes the model's own {few(changed)}, which the others share: "
                "serve it alone, as --adapter PATH"
            )
        kinds, pools = (BaseTunerLayer, AuxiliaryTrainingWrapper), [one._pool for one in experts_in(model)]
        local = [one for one in _outermost(model, kinds) if not isinstance(one, RemoteLora)]
        switched: list[dict[str, nn.Module]] = [{} for _ in local]
        for name in self.leads:
            with _switched_to(tuned.eval(), inner.get(name)):
                self._states[name] = states_now(pools)
                for layer, own in zip(local, switched, strict=True):
                    own[name] = _as_it_is(layer, kinds)
        for layer, own in zip(local, switched, strict=True):
            vars(layer)["forward"] = partial(self._forward, own)

    def _forward(self, layers: Mapping[str, nn.Module], /, *args: Any, **kwargs: Any) -> Any:
        return by_groups(
            _names_by_row.get(), lambda name, /, *a, **k: layers[name].forward(*a, **k), *args, **kwargs
        )


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # json, safetensors and peft each have their own
        raise UsageError(f"--adapter: {folder} cannot be used: {one_line(error):.600}") from None


@contextmanager
def _switched_to(tuned: Any, name: str | None) -> Iterator[None]:
    if name is None:
        with tuned.disable_adapter():
            yield
    else:
        tuned.set_adapter(name, inference_mode=True)
        yield


def _outermost(module: nn.Module, kinds: Any) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, kinds) else _outermost(child, kinds)


def _as_it_is(layer: nn.Module, kinds: Any) -> nn.Module:
    """It shares the weights, and keeps the adapter that is active now."""
    twin = copy.copy(layer)
    twin._modules = {
        name: _as_it_is(one, kinds) if one is not None and isinstance(one, kinds) else one
        for name, one in layer._modules.items()
    }
    return twin


def _digests(model: nn.Module) -> dict[tuple[str, nn.Module, str], int]:
    """Of the plain weights here. Trained biases, saved embeddings and PiSSA each write to those."""
    return {
        (f"{path}.{key}", module, key): _digest(module, key)
        for path, module in model.named_modules()
        for key, weight in vars(module).get("_parameters", {}).items()
        if type(weight) is nn.Parameter
    }


def _digest(module: nn.Module, key: str) -> int:
    return zlib.crc32(getattr(module, key).detach().cpu().reshape(-1).view(torch.uint8).numpy())

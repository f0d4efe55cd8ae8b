"""An MoE's router logits, which cross the chain as further features of the hidden state when asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Router(NamedTuple):
    layer: int
    path: str  # in its layer
    output: int  # which of them is the logits
    features: slice


class Routers:
    """Those that transformers records for `output_router_logits`. Together they take `width` features."""

    def __init__(self, model: Any, layers_path: str) -> None:
        self.width, self._routers = 0, list[_Router]()
        base = model.get_submodule(layers_path.rpartition(".")[0])
        recorder: Any = (getattr(base, "_can_record_outputs", None) or {}).get("router_logits")
        if not getattr(recorder, "target_class", None):
            return
        named = f".{recorder.layer_name.strip('.')}." if recorder.layer_name else ""
        for at, layer in enumerate(model.get_submodule(layers_path)):
            for path, module in layer.named_modules():
                if isinstance(module, recorder.target_class) and named in f".{path}.":
                    count = next((len(one) for one in module.parameters() if one.ndim == 2), 0)
                    count = getattr(module, "num_experts", None) or count
                    features = slice(self.width, self.width + count)
                    self._routers.append(_Router(at, path, recorder.index, features))
                    self.width += count

    @contextmanager
    def recording(self, layer: nn.Module, index: int, logits: Tensor) -> Iterator[None]:
        """While the `layer` runs, its routers write their own features of `logits` [B, T, width]."""

        def record(router: _Router, _: nn.Module, args: Any, output: Any) -> None:
            own = output[router.output] if isinstance(output, tuple) else output
            logits[..., router.features] = own.reshape(logits[..., router.features].shape)

        with ExitStack() as hooks:
            for router in self._routers:
                if router.layer == index:
                    module = layer.get_submodule(router.path)
                    hooks.enter_context(module.register_forward_hook(partial(record, router)))
            yield

    def split(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Each router's, with a row for each token."""
        flat = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        return tuple(flat[:, router.features] for router in self._routers)

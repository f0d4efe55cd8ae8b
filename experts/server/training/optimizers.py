"""From `--optimizer`, `--lr` and `--optimizer-arg` to a function that makes one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from experts.errors import UsageError
from experts.server.hosting import loading
from experts.server.options import ServerOptions
from experts.server.training.state import MakeOptimizer
from experts.stepping import OPTIMIZERS

_BUILT_IN = {name.lower(): kind for name, kind in OPTIMIZERS.items()}


def optimizer_maker(options: ServerOptions) -> MakeOptimizer:
    factory = _find(options.optimizer or "adamw")
    arguments = {**(options.optimizer_args or {}), **({} if options.lr is None else {"lr": options.lr})}

    def make(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        try:
            optimizer = factory(parameters, **arguments)
        except Exception as error:
            raise UsageError(f"the optimizer cannot be made with {arguments}: {error}") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                f"--optimizer returned a {type(optimizer).__name__}, not a torch.optim.Optimizer"
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UsageError(
                f"{type(optimizer).__name__} reruns the model in each step, which a server cannot do"
            )
        return optimizer

    return make


def given_flags(options: ServerOptions) -> list[str]:
    """What a trainer's RemoteOptimizer must take from this server, and not from its local optimizer."""
    arguments = set(options.optimizer_args or ())
    named = {
        "optimizer": options.optimizer or arguments - {"lr"},
        "lr": options.lr is not None or "lr" in arguments,
    }
    return [name for name, given in named.items() if given]


def _find(spec: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(spec):
        return spec
    if ":" in spec:
        return loading.find_callable(spec, "--optimizer")
    if spec.lower() not in _BUILT_IN:
        raise UsageError(
            f"--optimizer {spec} is not module:callable or one of: {', '.join(sorted(_BUILT_IN))}"
        )
    return _BUILT_IN[spec.lower()]

"""What a trainer is told of a `sync` expert's submodules and weights, to build its handles from."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from experts.wire.frames import DTYPE_NAMES, Header

_MAX_TEXT = 200  # an attribute that is longer is data, and not a setting


def describe_layout(module: nn.Module, trained: Sequence[nn.Parameter]) -> Header:
    """`modules` has each one's path, class, nearest class in torch.nn and plain attributes.

    `tensors` has each weight's key, the first key of the same tensor, its shape and dtype, whether it is a
    parameter, and its place among the `trained` ones.
    """
    saved, slots = module.state_dict(), {id(weight): slot for slot, weight in enumerate(trained)}
    named = [
        *module.named_parameters(remove_duplicate=False),
        *((key, buffer) for key, buffer in module.named_buffers(remove_duplicate=False) if key in saved),
    ]
    first = {id(tensor): key for key, tensor in reversed(named)}
    return {
        "modules": [
            [path, type(part).__name__, _torch_class(part), _settings(part)]
            for path, part in module.named_modules(remove_duplicate=False)
        ],
        "tensors": [
            [
                key,
                first[id(one)],
                list(one.shape),
                DTYPE_NAMES[one.dtype],
                isinstance(one, nn.Parameter),
                slots.get(id(one)),
            ]
            for key, one in named
        ],
        "keys": list(saved),
        "slots": len(trained),
    }


def _torch_class(module: nn.Module) -> str:
    return str(next(kind.__name__ for kind in type(module).__mro__ if vars(nn).get(kind.__name__) is kind))


def _settings(module: nn.Module) -> dict[str, Any]:
    # Not by getattr: a parametrized weight would be computed, which may move buffers.
    absent = {name: None for name, weight in module._parameters.items() if weight is None}
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
    return absent | {name: value for name, value in public.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _MAX_TEXT and all(type(part) is int and _is_plain(part) for part in value)
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or type(value) in (bool, float) or (type(value) is str and len(value) <= _MAX_TEXT)

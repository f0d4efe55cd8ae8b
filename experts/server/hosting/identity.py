"""What makes two replicas the same expert: factory, arguments, code, attributes and first weights."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from experts.errors import UsageError
from experts.packed import stored
from experts.server.hosting import attributes, user_code
from experts.wire import frames

# torch's attention layers leave these out of `extra_repr`, and they change the numbers.
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_ATTENTION_SETTINGS = ("num_heads", "batch_first", "norm_first", "dropout", "add_zero_attn")


class Identified(NamedTuple):
    architecture: str
    identity: str
    former: str  # what checkpoints of release 0.1.0 know it by
    aspects: dict[str, str]  # a digest of each thing that counts, by name, to say how two replicas differ


def describe_factory(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """The same on every host, wherever the factory's file lies."""
    return "\n".join(
        [*user_code.describe(factory, set()), json.dumps(arguments, sort_keys=True, default=repr)]
    )


def examine(
    module: nn.Module,
    factory: str = "",
    values: Iterable[torch.Tensor] | None = None,
    memo: attributes.Memo | None = None,
) -> Identified:
    """`values` stand in for its weights. Modules that are examined together may share a `memo`."""
    current, former = _architectures(module, factory)
    found = _examine(module, current, values, memo)
    return found if current == former else found._replace(former=checksum(_values(module), former))


def identify(module: nn.Module, architecture_digest: str) -> str:
    return _examine(module, architecture_digest).identity


def digest_weights(module: nn.Module, architecture_digest: str) -> str:
    """The aspect "weights"."""
    return checksum(_values(module), architecture_digest)


def _examine(
    module: nn.Module,
    architecture_digest: str,
    values: Iterable[torch.Tensor] | None = None,
    memo: attributes.Memo | None = None,
) -> Identified:
    former = identity = checksum(_values(module) if values is None else values, architecture_digest)
    aspects = {"code, arguments or shapes": architecture_digest[:16], "weights": former}
    if user_code.package(type(module)) != "experts":  # ours say in `extra_repr` what counts
        aspects |= attributes.describe(module, _digest, {} if memo is None else memo)
        identity = checksum((), json.dumps(aspects, sort_keys=True))
    return Identified(architecture_digest, identity, former, aspects)


def architecture(module: nn.Module, factory: str = "") -> str:
    """A digest of everything but the values of weights, attributes and globals."""
    return _architectures(module, factory)[0]


def _architectures(module: nn.Module, factory: str) -> list[str]:
    if lazy := [name for name, tensor in weights(module).items() if nn.parameter.is_lazy(tensor)]:
        raise UsageError(f"{lazy[0]} is lazy and has no values yet: call the module once before serving it")
    lines = [factory]
    seen: set[object] = set()
    for name, part in module.named_modules(remove_duplicate=False):
        lines.append(f"{name} {type(part).__name__} {user_code.without_addresses(part.extra_repr())}")
        if isinstance(part, _ATTENTION):
            lines.extend(repr(vars(part).get(setting)) for setting in _ATTENTION_SETTINGS)
        for kind in type(part).__mro__:
            lines.extend(user_code.describe(kind, seen))
        for attribute, value in sorted(vars(part).items()):
            for function in user_code.callables(value):
                lines.extend([attribute, *user_code.describe(function, seen)])
    lines.extend(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in weights(module).items())
    texts = user_code.current_and_former("\n".join(lines))
    return [hashlib.sha256(text.encode(errors="replace")).hexdigest() for text in texts]


def _values(module: nn.Module) -> list[torch.Tensor]:
    return [*weights(module).values(), *_packed_weights(module)]


def _digest(held: torch.Tensor | nn.Module) -> str:
    """Of a tensor or a module that torch does not know to be part of the expert."""
    if isinstance(held, nn.Module):
        return checksum([value for value in _values(held) if not value.is_meta], architecture(held))
    values = [] if held.is_meta else [held.dequantize() if held.is_quantized else held]
    return checksum(values, f"{held.dtype} {list(held.shape)}")


def _packed_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """torch's quantized layers keep theirs behind methods, and not as parameters."""
    for part in module.modules():
        if user_code.home(part).startswith("torch.ao."):
            for getter in (getattr(part, name, None) for name in ("weight", "bias")):
                if inspect.ismethod(getter) and (tensor := getter()) is not None:
                    yield tensor.dequantize()


def weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def checksum(values: Iterable[torch.Tensor], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for value in (part for whole in values for part in stored(whole)):
        dense = value.detach() if value.layout is torch.strided else value.detach().to_dense()
        _, owner, nbytes = frames.describe(dense.contiguous())
        if nbytes:
            digest.update(frames.memory(owner, nbytes))
    return digest.hexdigest()[:16]

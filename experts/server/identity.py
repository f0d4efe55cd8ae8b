"""What makes two replicas the same expert: factory, arguments, code, structure and first weights."""

import ast
import hashlib
import inspect
import json
import re
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from experts.wire import tensors

# Their layers count by name, so that upgrading a library host by host does not split a pool.
_LIBRARIES = frozenset({"torch", "transformers", "builtins", "typing", "abc"})
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe_factory(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """The same on every host, wherever the factory's file lies."""
    return "\n".join([*_code(factory, set()), json.dumps(arguments, sort_keys=True, default=repr)])


def architecture(module: nn.Module, factory: str = "") -> str:
    """A digest of everything but the weights' values.

    Plain attributes are left out, since they often hold paths, ranks or counters. A setting that
    changes the numbers belongs in the factory's arguments or in `extra_repr`.
    """
    lines = [factory]
    seen: set[object] = set()
    for name, part in module.named_modules(remove_duplicate=False):
        lines.append(f"{name} {type(part).__name__} {_without_addresses(part.extra_repr())}")
        for kind in type(part).__mro__:
            lines.extend(_code(kind, seen))
        for attribute, value in sorted(vars(part).items()):
            if inspect.isroutine(value) or isinstance(value, partial):
                lines.extend([attribute, *_code(value, seen)])
    lines.extend(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in weights(module).items())
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()


def identify(module: nn.Module, architecture_digest: str) -> str:
    return checksum(weights(module).values(), architecture_digest)


def weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def checksum(values: Iterable[torch.Tensor], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for value in values:
        dense = value.detach() if value.layout is torch.strided else value.detach().to_dense()
        _, owner, nbytes = tensors.describe(dense.contiguous())
        if nbytes:
            digest.update(tensors.memory(owner, nbytes))
    return digest.hexdigest()[:16]


def _code(thing: Any, seen: set[object]) -> Iterator[str]:
    """The name of a class or function, its code if it is the user's, and that of the helpers it uses."""
    if isinstance(thing, partial):
        yield _without_addresses(repr((thing.args, sorted(thing.keywords.items()))))
        thing = thing.func
    thing = inspect.unwrap(getattr(thing, "__func__", thing))
    yield getattr(thing, "__name__", type(thing).__name__)
    home = getattr(thing, "__module__", None) or "builtins"
    if home.partition(".")[0] in _LIBRARIES or id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, type):
        for name, member in sorted(vars(thing).items()):
            if (
                isinstance(member, types.FunctionType | staticmethod | classmethod)
                and name != "example_inputs"
            ):
                yield from _code(member, seen)
    elif isinstance(thing, types.FunctionType):
        yield _source(thing.__code__)
        used = [thing.__globals__.get(name) for name in _names(thing.__code__)]
        for helper in [*used, *_enclosed(thing)]:
            if inspect.isroutine(helper) or isinstance(helper, type):
                near = getattr(helper, "__module__", None) == home
                yield from _code(helper, seen) if near else [getattr(helper, "__name__", "")]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return sorted({*code.co_names, *inner})


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@lru_cache(maxsize=1024)
def _source(code: types.CodeType) -> str:
    """Source without comments or layout. Bytecode, which varies with Python, only when there is none."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):
        constants = [_source(c) if isinstance(c, types.CodeType) else _stable(c) for c in code.co_consts]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


def _stable(constant: object) -> str:
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)

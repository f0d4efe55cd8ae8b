"""What makes two replicas the same expert: factory, arguments, code, structure and first weights."""

import ast
import hashlib
import inspect
import json
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from experts.errors import UsageError
from experts.wire import frames

# Their layers count by name, so that upgrading a library host by host does not split a pool.
_LIBRARIES = frozenset({"torch", "transformers", "experts", "builtins", "typing", "abc"})
# torch's attention layers leave these out of `extra_repr`, and they change the numbers.
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_ATTENTION_SETTINGS = ("num_heads", "batch_first", "norm_first", "dropout", "add_zero_attn")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe_factory(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """The same on every host, wherever the factory's file lies."""
    return "\n".join([*_code(factory, set()), json.dumps(arguments, sort_keys=True, default=repr)])


def architecture(module: nn.Module, factory: str = "") -> str:
    """A digest of everything but the weights' values.

    Plain attributes and globals are left out, since they often hold paths, ranks or counters. A setting that
    changes the numbers belongs in the factory's arguments or in `extra_repr`.
    """
    if lazy := [name for name, tensor in weights(module).items() if nn.parameter.is_lazy(tensor)]:
        raise UsageError(f"{lazy[0]} is lazy and has no values yet: call the module once before serving it")
    lines = [factory]
    seen: set[object] = set()
    for name, part in module.named_modules(remove_duplicate=False):
        lines.append(f"{name} {type(part).__name__} {_without_addresses(part.extra_repr())}")
        if isinstance(part, _ATTENTION):
            lines.extend(repr(vars(part).get(setting)) for setting in _ATTENTION_SETTINGS)
        for kind in type(part).__mro__:
            lines.extend(_code(kind, seen))
        for attribute, value in sorted(vars(part).items()):
            for function in _callables(value):
                lines.extend([attribute, *_code(function, seen)])
    lines.extend(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in weights(module).items())
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()


def identify(module: nn.Module, architecture_digest: str) -> str:
    return checksum([*weights(module).values(), *_packed_weights(module)], architecture_digest)


def _packed_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """torch's quantized layers keep theirs behind methods, and not as parameters."""
    for part in module.modules():
        if _home(part).startswith("torch.ao."):
            for getter in (getattr(part, name, None) for name in ("weight", "bias")):
                if inspect.ismethod(getter) and (tensor := getter()) is not None:
                    yield tensor.dequantize()


def weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def checksum(values: Iterable[torch.Tensor], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for value in values:
        dense = value.detach() if value.layout is torch.strided else value.detach().to_dense()
        _, owner, nbytes = frames.describe(dense.contiguous())
        if nbytes:
            digest.update(frames.memory(owner, nbytes))
    return digest.hexdigest()[:16]


def _code(thing: Any, seen: set[object]) -> Iterator[str]:
    """The name of a class or function, its code if it is the user's, and that of the helpers it uses."""
    if isinstance(thing, partial):
        yield _without_addresses(repr((thing.args, sorted(thing.keywords.items()))))
        thing = thing.func
    if isinstance(owner := getattr(thing, "__self__", None), type):  # as in SomeFunction.apply
        yield from _code(owner, seen)
    thing = inspect.unwrap(getattr(thing, "__func__", thing))
    if not hasattr(thing, "__name__"):  # an object with __call__
        thing = type(thing)
    yield thing.__name__
    if _package(thing) in _LIBRARIES or id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, type):
        for name, member in sorted(vars(thing).items()):
            if isinstance(member, property | classmethod):
                member = member.fget if isinstance(member, property) else member.__func__
            if name != "example_inputs":
                for function in _callables(member):
                    yield from _code(function, seen)
    elif isinstance(thing, types.FunctionType):
        yield _source(thing.__code__, thing.__code__.co_filename)
        for helper in _helpers(thing):
            if isinstance(helper, partial) or _is_near(helper, thing):
                yield from _code(helper, seen)
            else:
                yield getattr(helper, "__name__", type(helper).__name__)


def _callables(value: Any) -> list[Any]:
    """`value` or its items, such as hooks, if they can be called. Submodules are counted on their own."""
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return [item for item in items if callable(item) and not isinstance(item, nn.Module)]


def _helpers(function: types.FunctionType) -> list[Any]:
    """What it can call by name. Not the contents of containers, which other imports may add to."""
    names = _names(function.__code__)
    used = [*map(function.__globals__.get, names), *_enclosed(function), *(function.__defaults__ or ())]
    modules = [value for value in used if isinstance(value, types.ModuleType) and _is_near(value, function)]
    used += [vars(module).get(name) for module in modules for name in names]
    return [value for value in used if callable(value)]


def _is_near(thing: Any, function: types.FunctionType) -> bool:
    """Whether it is from the function's package or folder, and so moves from host to host with it."""
    file = getattr(sys.modules.get(_home(thing)), "__file__", None)
    beside = file is not None and os.path.dirname(file) == os.path.dirname(function.__code__.co_filename)
    return beside or _package(thing) == _package(function)


def _home(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return name or "builtins"


def _package(thing: Any) -> str:
    return _home(thing).partition(".")[0]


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
def _source(code: types.CodeType, file: str) -> str:
    """Source without comments or layout. Bytecode, which varies with Python, only when there is none.

    `file` is for the cache: code objects from two files can be equal while their sources differ.
    """
    try:
        # An `if` and not dedent, which a comment or a string at the margin defeats.
        text = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{text}" if text[:1].isspace() else text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.unparse(tree)
    except (OSError, SyntaxError):
        constants = [
            _source(c, file) if isinstance(c, types.CodeType) else _stable(c) for c in code.co_consts
        ]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


def _stable(constant: object) -> str:
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)

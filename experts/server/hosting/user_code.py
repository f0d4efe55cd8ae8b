"""The user's code as text that is the same on every host. Checkpoints depend on its exact form."""

import ast
import dataclasses
import enum
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from torch import nn

# Their layers count by name, so that upgrading a library host by host does not split a pool.
LIBRARIES = frozenset({"torch", "transformers", "experts", "builtins", "typing", "abc"})
_GENERATORS = ("enum", "collections", "dataclasses", "typing")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_FORMER = re.compile("\n\0[^\1]*\1")  # lines that only the identity of release 0.1.0 covers


def describe(thing: Any, seen: set[object]) -> Iterator[str]:
    """The name of a class or function, its code if it is the user's, and that of the helpers it uses."""
    if isinstance(thing, partial):
        yield without_addresses(repr((thing.args, sorted(thing.keywords.items()))))
        thing = thing.func
    if isinstance(owner := getattr(thing, "__self__", None), type):  # as in SomeFunction.apply
        yield from describe(owner, seen)
    thing = inspect.unwrap(getattr(thing, "__func__", thing))
    if not hasattr(thing, "__name__"):  # an object with __call__
        thing = type(thing)
    yield thing.__name__
    if package(thing) in LIBRARIES or id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, type):
        for name, member in sorted(vars(thing).items()):
            if isinstance(member, property | classmethod):
                member = member.fget if isinstance(member, property) else member.__func__
            if name != "example_inputs":
                for function in callables(member):
                    lines = describe(function, seen)
                    if _is_pythons(thing, name, function):
                        yield "\0" + current_and_former("\n".join(lines))[1] + "\1"
                    else:
                        yield from lines
    elif isinstance(thing, types.FunctionType):
        yield source(thing.__code__, thing.__code__.co_filename)
        for helper in _helpers(thing):
            if isinstance(helper, partial) or is_near(helper, thing):
                yield from describe(helper, seen)
            else:
                yield getattr(helper, "__name__", type(helper).__name__)


def current_and_former(text: str) -> tuple[str, str]:
    """Lines from `describe` as they count now, and as they did in release 0.1.0."""
    return _FORMER.sub("", text), _FORMER.sub(lambda found: f"\n{found[0][2:-1]}", text)


def _is_pythons(kind: type, name: str, member: Any) -> bool:
    """What Python adds to an enum, a dataclass or a named tuple varies with its version."""
    made = isinstance(kind, enum.EnumMeta) or dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    if not made or not name.startswith("_") or name == "__call__":
        return False
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not isinstance(function, types.FunctionType):
        return True
    return is_generated(function)


def is_generated(function: types.FunctionType) -> bool:
    """Whether a method may be one that Python has written for its class."""
    file = function.__code__.co_filename
    return file == "<string>" or function.__globals__.get("__name__") in _GENERATORS


def callables(value: Any) -> list[Any]:
    """`value` or its items, such as hooks, if they can be called. Submodules are counted on their own."""
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return [item for item in items if callable(item) and not isinstance(item, nn.Module)]


def _helpers(function: types.FunctionType) -> list[Any]:
    """What it can call by name. Not the contents of containers, which other imports may add to."""
    names = names_in(function.__code__)
    used = [*map(function.__globals__.get, names), *_enclosed(function), *(function.__defaults__ or ())]
    modules = [value for value in used if isinstance(value, types.ModuleType) and is_near(value, function)]
    used += [vars(module).get(name) for module in modules for name in names]
    return [value for value in used if callable(value)]


def is_near(thing: Any, function: types.FunctionType) -> bool:
    """Whether it is from the function's package or folder, and so moves from host to host with it."""
    file = getattr(sys.modules.get(home(thing)), "__file__", None)
    beside = file is not None and os.path.dirname(file) == os.path.dirname(function.__code__.co_filename)
    return beside or package(thing) == package(function)


def home(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return name or "builtins"


def package(thing: Any) -> str:
    return home(thing).partition(".")[0]


def names_in(code: types.CodeType) -> list[str]:
    inner = [
        name for const in code.co_consts if isinstance(const, types.CodeType) for name in names_in(const)
    ]
    return sorted({*code.co_names, *inner})


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@lru_cache(maxsize=1024)
def source(code: types.CodeType, file: str) -> str:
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
        constants = [source(c, file) if isinstance(c, types.CodeType) else _stable(c) for c in code.co_consts]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


def _stable(constant: object) -> str:
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)

"""The values that a module's numbers may depend on besides its weights: attributes, closures and globals.

What its own calls change is state and not a setting, so counters and caches are left out.
"""

import argparse
import array
import datetime
import dis
import enum
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial, partialmethod, reduce
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.distributions.utils import lazy_property

from experts.errors import UsageError
from experts.server.hosting import user_code
from experts.server.hosting.accesses import Dotted, accesses, mutates

Skipped = frozenset[Dotted]
Names = frozenset[str]
Memo = dict[tuple[int, Skipped], tuple[Any, str]]  # it holds each value, so that its id stays its own

_SCALARS = frozenset({type(None), bool, int, float, complex, bytes})
_BY_REPR = (numbers.Number, bytes, bytearray, range, slice, array.array, datetime.date, datetime.timedelta)
_BY_STR = (PurePath, numpy.generic, numpy.dtype, torch.dtype, torch.layout, torch.memory_format, torch.finfo)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, torch.distributions.Distribution)
_TORCH_STATE = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_is_hf_initialized", "_hf_hook"})
_CALLED = frozenset({"forward", "forward_cached", "backward", "setup_context", "train", "_apply"})
_NEVER_CALLED = re.compile("__(init|post_init|new|repr|str|[gs]etstate|setattr)__|extra_repr|example_inputs")
_HIDDEN_WRITES = frozenset({"data", "next", "setattr", "globals", "vars", "__dict__"})
# Code that uses only these packages, and none of these names, depends on nothing outside the module.
_CLOSED = user_code.LIBRARIES.union(
    ("numpy", "math", "operator", "_operator", "functools", "itertools", "collections", "contextlib"),
    ("dataclasses", "enum", "types", "argparse", "copy", "re", "logging", "warnings"),
)
_OPENING = re.compile(
    "open|load.*|read_.*|.*from_?(file|txt|pretrained)|memmap|eval|exec|__import__|distributed|datetime64|mem_get_info"
)
_UNAUDITED = frozenset({"safe_open", "load_file", "from_file", "h5py"})  # compiled code opens their files
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_MAX_DEPTH = 24  # what lies deeper waits its turn, and so takes no stack
_NONE: frozenset[Any] = frozenset()


def describe(
    module: nn.Module, digest: Callable[[torch.Tensor | nn.Module], str], memo: Memo
) -> dict[str, str]:
    """A digest of each, by a name for people. The cost is linear in what the module holds."""
    walk = _Traversal(digest, memo)
    walk.module(module, "", _NONE, _NONE)
    walk.finish()
    return {sys.intern(label): _hash(repr(texts)) for label, texts in walk.found.items()}


def may_write(module: nn.Module) -> bool:
    """Whether any code that its calls reach looks as if it changed something that outlasts the call."""
    walk = _WriteSearch(lambda held: "", {})
    for part in module.modules():
        walk.module(part, "", _NONE, _NONE)
    walk.finish()
    return walk.writes


class Outside(NamedTuple):
    """What a module's code names outside itself."""

    variables: list[str]  # of the environment
    paths: list[str]  # that it may open without Python's knowledge
    ignored: set[str]  # the names in `identity_ignores`, and the text and paths that they hold


def outside(module: nn.Module) -> Outside | None:
    """None if its calls reach no file, clock or other state outside the module."""
    walk = _OutsideSearch()
    for part in module.modules():
        walk.module(part, "", _NONE, _NONE)
    walk.finish()
    texts = walk.texts - walk.ignored
    named = texts & os.environ.keys() if walk.names & {"environ", "getenv"} else ()
    # Of a path, what is read there counts.
    variables = [name for name in named if not (os.sep in (at := os.environ[name]) and os.path.exists(at))]
    paths = list(texts) if walk.names & _UNAUDITED else []
    return Outside(variables, paths, walk.ignored) if walk.reaches else None


class _Methods(NamedTuple):
    """Those of a class that a call may reach."""

    functions: tuple[Any, ...]
    names: Names  # that they or their callers mention
    changed: Skipped
    exist: bool  # whether the class has any, reached or not


class _Traversal:
    def __init__(self, digest: Callable[[torch.Tensor | nn.Module], str], memo: Memo) -> None:
        self.found: dict[str, list[str]] = {}
        self._digest, self._shared = digest, memo
        self._seen: Memo = {}
        self._entangled = 0  # counts the texts that hold only within this module
        self._paths: dict[int, str] = {}  # of the modules
        self._outer_skipped: set[Dotted] = set()
        self._waiting: deque[tuple[str, Dotted, Any, Skipped, Names]] = deque()
        self._label, self._depth = "", 0

    def module(self, module: nn.Module, path: str, skipped: Skipped, names: Names) -> None:
        kind: type = type(module)
        if id(module) in self._paths or user_code.package(kind) == "experts":
            return
        self._paths[id(module)] = path
        methods = _methods(kind, names)
        skipped, names = skipped | methods.changed | self._ignored(module), methods.names
        if any(user_code.package(base) == "transformers" for base in kind.__mro__):
            skipped |= {("name_or_path",)}  # where it was loaded from
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for hook in hooks:
            if isinstance(hook, types.FunctionType):
                found = accesses(hook.__code__)
                skipped, names = skipped | found.own_changed, names | found.names
        self._label = f"attribute {path}forward"
        self._add(self._code([*methods.functions, *hooks], names) if methods.functions or hooks else "")
        theirs, constants = _library_names(kind), getattr(kind, "__constants__", ())
        for name, value in _fields(module):
            if name in names or (name in constants and value is not False) or not theirs(name):
                self._label = f"attribute {path}{name}"
                self._add(self._field(name, value, skipped, names))
        for name, child in module._modules.items():
            if child is not None and (name,) not in skipped:
                self.module(child, f"{path}{name}.", _below(skipped, name), names)

    def finish(self) -> None:
        """Globals come last, when it is known which of them any of the code changes."""
        while self._waiting:
            self._label, path, value, skipped, names = self._waiting.popleft()
            if isinstance(value, nn.Module) and not path:
                self.module(value, f"{self._label.partition(' ')[2]}.", skipped, names)
            elif not path:
                self._add(self._text(value, skipped, names))
            elif not any(path[: len(other)] == other for other in self._outer_skipped):
                skipped = reduce(_below, path[:-1], frozenset(self._outer_skipped))
                self._add(self._field(path[-1], value, skipped, names))

    def _add(self, text: str) -> None:
        if text:
            self.found.setdefault(self._label, []).append(text)

    def _ignored(self, owner: Any) -> Skipped:
        ignored = _declared(type(owner)) | _dotted(getattr(owner, "__dict__", {}))
        if ignored:
            self._entangled += 1
            self._outer_skipped |= ignored
        return ignored

    def _field(self, name: str, value: Any, skipped: Skipped, names: Names) -> str:
        if (name,) in skipped or (isinstance(value, dict) and name.lower().endswith("cache")):
            return ""
        return self._text(value, _below(skipped, name), names)

    def _text(self, value: Any, skipped: Skipped, names: Names) -> str:
        """Empty for what does not count."""
        if type(value) in _SCALARS:
            return "" if value is None else hex(value) if type(value) is int else repr(value)
        if type(value) is str:
            return "" if _DEVICE.fullmatch(value) else repr(value)
        key = id(value), skipped
        if known := self._shared.get(key):
            return known[1]
        if known := self._seen.get(key):
            self._entangled += 1
            return known[1]
        if self._depth == _MAX_DEPTH:
            return self._later(self._label, (), value, skipped, names)
        self._seen[key], entangled = (value, "cycle"), self._entangled
        self._depth += 1
        try:
            text = self._contents(value, skipped, names)
        except (UsageError, MemoryError):
            raise
        except Exception:  # a proxy or a lazy value, which cannot be read yet
            text = type(value).__name__
        self._depth -= 1
        self._seen[key] = value, text and _hash(text)
        if entangled == self._entangled:
            self._shared[key] = self._seen[key]
        return self._seen[key][1]

    def _later(self, label: str, path: Dotted, value: Any, skipped: Skipped, names: Names) -> str:
        self._entangled += 1
        self._waiting.append((label, path, value, skipped, names))
        return "later"

    def _contents(self, value: Any, skipped: Skipped, names: Names) -> str:
        kind, text = type(value), partial(self._text, skipped=_NONE, names=names)
        if isinstance(value, enum.Enum):
            return f"{kind.__name__} {value.name} {text(value.value)}"
        if isinstance(value, (str, *_BY_STR)):
            return f"{kind.__name__} {value}"
        if isinstance(value, _BY_REPR):
            return repr(value)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if isinstance(value, torch.Generator):
            return str(value.initial_seed())
        if isinstance(value, nn.Module):
            self._entangled += 1
            if id(value) in self._paths:
                return f"module {self._paths[id(value)]}"
            return self._later(self._label, (), value, skipped, names) + self._digest(value)
        if isinstance(value, torch.Tensor | numpy.ndarray | list | tuple | deque | set | frozenset | Mapping):
            if any(len(path) == 1 and mutates(path[0]) for path in skipped):
                return ""
            return self._collection(value, skipped, names)
        if isinstance(value, partial | partialmethod):
            return repr([text(value.func), text(value.args), self._text(value.keywords, skipped, names)])
        if isinstance(value, types.MethodType):
            owner = self._text(value.__self__, skipped, names | {value.__name__})
            return owner and owner + text(value.__func__)
        if isinstance(value, types.FunctionType):
            return self._function(value, names)
        if isinstance(value, enum.EnumMeta):  # what else it holds varies with Python
            return f"{value.__name__} {self._items(value.__members__.items(), _NONE, names)}"
        if isinstance(value, type):
            methods = _methods(value, names | {"__init__"})
            self._entangled += methods.exist
            fields = self._items(_class_fields(value).items(), skipped | methods.changed, names)
            return f"{value.__name__} {fields} {self._code(methods.functions, methods.names)}"
        if callable(value) and hasattr(value, "__wrapped__"):  # as by lru_cache
            return text(value.__wrapped__)
        if inspect.isroutine(value) or isinstance(value, numpy.ufunc):
            return str(value.__name__)
        if user_code.package(kind) == "operator":  # itemgetter and the like
            return text(value.__reduce__())
        return self._object(value, skipped, names)

    def _collection(self, value: Any, skipped: Skipped, names: Names) -> str:
        if isinstance(value, torch.Tensor):
            return self._digest(value)
        if isinstance(value, numpy.ndarray):
            if value.dtype.hasobject:
                return self._text(value.tolist(), _NONE, names)
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, Mapping):
            plain = isinstance(value, dict | types.MappingProxyType | ChainMap | UserDict)
            if not plain and _is_foreign(type(value)):
                return ""  # such as os.environ, or a weak dictionary
            items = self._items(value.items(), skipped, names)
            # A dict made from a set has another order in each process, but steps are applied in theirs.
            ordered = isinstance(value, OrderedDict) or any(map(callable, value.values()))
            return f"dict {items if ordered else sorted(items)}"
        if hasattr(value, "_fields"):
            return f"tuple {self._items(zip(value._fields, value, strict=True), skipped, names)}"
        if isinstance(value, list | tuple) and set(map(type, value)) <= _SCALARS:
            return f"{type(value).__name__} {value!r}"
        texts = [self._text(item, _NONE, names) for item in value]
        if texts and not any(texts):  # such as the handles of hooks
            return ""
        return f"{type(value).__name__} {sorted(texts) if isinstance(value, set | frozenset) else texts}"

    def _items(self, items: Any, skipped: Skipped, names: Names) -> list[tuple[str, str]]:
        texts = (
            (repr(key), self._field(key, item, skipped, names) or "None" * (item is None))
            if type(key) is str
            else (self._text(key, _NONE, names), self._text(item, _NONE, names) or "None" * (item is None))
            for key, item in list(items)
            if type(key) is not str or (key,) not in skipped
        )
        return [pair for pair in texts if pair[1]]

    def _object(self, value: Any, skipped: Skipped, names: Names) -> str:
        kind: type = type(value)
        if any(base.__module__ == "transformers.configuration_utils" for base in kind.__mro__):
            # These say where it came from, and which release read it.
            skipped |= {("transformers_version",), ("_name_or_path",), ("_commit_hash",)}
        elif user_code.package(kind) == "peft":
            skipped |= {("base_model_name_or_path",)}
        elif not isinstance(value, _RECORDS) and (_is_foreign(kind) or _is_resource(kind)):
            return ""
        methods = _methods(kind, names)
        skipped |= methods.changed | self._ignored(value)
        self._entangled += methods.exist
        code = self._code(methods.functions, methods.names)
        fields = [(name, item) for name, item in _fields(value) if item is not None]
        return f"{kind.__name__} {code} {self._items(fields, skipped, methods.names)}"

    def _code(self, functions: Any, names: Names) -> str:
        return " ".join([self._text(function, _NONE, names) for function in functions])

    def _counts_by_name(self, value: Any, caller: types.FunctionType) -> bool:
        """A function or a class of another package does, however that is installed."""
        return isinstance(value, type | types.FunctionType) and not user_code.is_near(value, caller)

    def _function(self, function: types.FunctionType, names: Names) -> str:
        if not _is_users(function):
            return f"{function.__name__} {self._text(vars(function).get('__wrapped__'), _NONE, names)}"
        code, found = function.__code__, accesses(function.__code__)
        self._entangled += 1
        self._outer_skipped |= found.outer_changed
        names, cells = (
            names | found.names,
            dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
        )
        helpers = []
        for read in found.outer:
            with suppress(KeyError, ValueError):  # a builtin, or not assigned yet
                cell = cells.get(read[0])
                path, value = _follow(read, cell.cell_contents if cell else function.__globals__[read[0]])
                if path[-1].startswith("__") or (path[0],) in self._outer_skipped:
                    continue
                if not cell and self._counts_by_name(value, function):
                    value = value.__name__
                if isinstance(value, types.FunctionType):
                    helpers.append(value)
                else:
                    label = f"{'enclosed variable' if cell else 'global'} {'.'.join(path)}"
                    self._later(label, path, value, _NONE, names)
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._later(f"default of {name}", (name,), value, _NONE, names)
        return f"{_hash(user_code.source(code, code.co_filename))} {self._code(helpers, names)}"


class _WriteSearch(_Traversal):
    writes = False

    def _counts_by_name(self, value: Any, caller: types.FunctionType) -> bool:
        return False

    def _function(self, function: types.FunctionType, names: Names) -> str:
        if _is_users(function) and function.__name__ != "__init__":
            found = accesses(function.__code__)
            self.writes |= bool(found.own_changed or found.names & _HIDDEN_WRITES)
            for root, *_ in found.outer_changed:
                owner = function.__globals__.get(root)  # `torch.add` changes nothing
                self.writes |= not (isinstance(owner, types.ModuleType) and _is_foreign(owner))
        return super()._function(function, names)


class _OutsideSearch(_WriteSearch):
    def __init__(self) -> None:
        super().__init__(lambda held: "", {})
        self.reaches, self.ignored = False, set[str]()
        self.texts, self.names = set[str](), set[str]()  # in the module's own code and values
        self._first: types.FunctionType | None = None

    def _ignored(self, owner: Any) -> Skipped:
        ignored = super()._ignored(owner)
        scope = getattr(getattr(owner, "forward", None), "__globals__", {})
        for root, *rest in ignored:
            self.reaches = True  # it may hold anything
            held = getattr(owner, root, scope.get(root))
            for name in rest:
                held = held.get(name) if isinstance(held, dict) else getattr(held, name, None)
            self.ignored |= {".".join([root, *rest]), str(held) if isinstance(held, str | PurePath) else ""}
        return ignored

    def _text(self, value: Any, skipped: Skipped, names: Names) -> str:
        if isinstance(value, str | PurePath):
            self.texts.add(str(value))
        try:
            self.reaches |= _lies_outside(value)
        except Exception:  # a proxy or a lazy value
            self.reaches = True
        return super()._text(value, skipped, names)

    def _function(self, function: types.FunctionType, names: Names) -> str:
        if _is_users(function):
            self._first = self._first or function
            near, codes = user_code.is_near(function, self._first), [function.__code__]
            for code in codes:
                codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
                imports = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
                self.reaches |= bool(imports - _CLOSED) or any(map(_OPENING.fullmatch, code.co_names))
                if near:
                    self.texts.update(const for const in code.co_consts if isinstance(const, str))
                    self.names.update(code.co_names)
        return super()._function(function, names)


def _lies_outside(value: Any) -> bool:
    """Whether it is code that the search cannot read and does not know, or memory that others may write."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    if inspect.isbuiltin(value) and value.__module__ is None:  # a method, such as `datetime.now`
        value = value.__self__
    if not (isinstance(value, types.ModuleType | type) or inspect.isroutine(value)):
        value = type(value)
    unread = _is_foreign(value) or not isinstance(value, type | types.FunctionType)
    return (unread and user_code.package(value) not in _CLOSED) or bool(_OPENING.fullmatch(value.__name__))


def _follow(read: Dotted, value: Any) -> tuple[Dotted, Any]:
    """Of `args.scale`, the scale counts and not the other arguments. Of `torch.x`, nothing does."""
    for at, name in enumerate(read[1:], 1):
        is_module = isinstance(value, types.ModuleType)
        record = isinstance(value, _RECORDS) or not (_is_foreign(type(value)) or _is_resource(type(value)))
        inside = not _is_foreign(value) if is_module else record and not isinstance(value, type)
        if not inside or name not in getattr(value, "__dict__", ()):
            return read[:at], value
        value = vars(value)[name]
    return read, value


@lru_cache(maxsize=1024)
def _methods(kind: type, names: Names) -> _Methods:
    """`names` are those that its callers mention."""
    waiting = [
        (name, function)
        for base in kind.__mro__
        if not _is_foreign(base)
        for name, member in sorted(vars(base).items())
        for function in _functions(member)
    ]
    functions, changed = [], set[Dotted]()

    def reached(name: str) -> bool:
        if _NEVER_CALLED.fullmatch(name):
            return name in asked
        return name in names or name in _CALLED or name.startswith("__")

    asked, dynamic = names, False
    while ready := [
        pair for pair in waiting if reached(pair[0]) or (dynamic and not _NEVER_CALLED.fullmatch(pair[0]))
    ]:
        waiting = [pair for pair in waiting if pair not in ready]
        for name, function in ready:
            functions.append(function)
            if isinstance(inner := inspect.unwrap(function), types.FunctionType):
                found = accesses(inner.__code__)
                if reached(name) and name != "__init__":
                    changed |= found.own_changed
                    names |= found.names
                dynamic |= "getattr" in found.names  # it may call any method, but hardly a setter
    return _Methods(tuple(functions), names - {"__init__"}, frozenset(changed), bool(functions or waiting))


def _functions(member: Any) -> list[Any]:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    if not inspect.isroutine(member) or not isinstance(inner := inspect.unwrap(member), types.FunctionType):
        return []
    # What `dataclass` writes for a class varies with Python.
    generated = user_code.is_generated(inner) and (inner.__name__[:2] == "__" or not _is_users(inner))
    return [] if generated and inner.__name__ != "__call__" else [member]


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    kind: type = type(value)
    fields = {**_class_fields(kind), **getattr(value, "__dict__", {})}
    for name in sorted(fields.keys() - (_TORCH_STATE if isinstance(value, nn.Module) else _NONE)):
        if name != "identity_ignores" and name not in _computed(kind):
            is_slot = isinstance(fields[name], types.MemberDescriptorType)
            yield name, getattr(value, name, None) if is_slot else fields[name]


def _class_fields(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in _own_bases(kind)[::-1]
        for name, member in sorted(vars(base).items())
        if not name.startswith("__") and name not in ("identity_ignores", "_backward_cls")
        if isinstance(member, types.MemberDescriptorType) or not hasattr(type(member), "__get__")
    }


@lru_cache(maxsize=1024)
def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _is_foreign(base)]


@lru_cache(maxsize=1024)
def _computed(kind: type) -> Names:
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    return frozenset(name for name, member in members if isinstance(member, cached_property | lazy_property))


@lru_cache(maxsize=1024)
def _library_names(kind: type) -> Callable[[str], bool]:
    """Tells the attributes that a library keeps for itself, and may change in its next release."""
    if (package := user_code.package(kind)) in ("torch", "transformers"):
        return lambda name: package == "torch" or name.startswith("_")
    return {
        name
        for base in kind.__mro__
        if user_code.package(base) == "torch" and base is not nn.Module
        for member in vars(base).values()
        if isinstance(member, types.FunctionType)
        for name, *_ in accesses(member.__code__).own_changed
    }.__contains__


def _declared(kind: type) -> Skipped:
    return _NONE.union(*[_dotted(vars(base)) for base in _own_bases(kind)])


def _dotted(members: Mapping[str, Any]) -> Skipped:
    ignored = members.get("identity_ignores", ())
    names = [ignored] if isinstance(ignored, str) else ignored
    if not isinstance(names, list | tuple | set | frozenset) or not all(type(name) is str for name in names):
        raise UsageError(f"identity_ignores should hold names, such as ('rank', 'path'), not {ignored!r:.80}")
    return frozenset(tuple(name.split(".")) for name in names)


def _below(skipped: Skipped, name: str) -> Skipped:
    return frozenset(path[1:] for path in skipped if path[0] == name and path[1:]) if skipped else _NONE


def _is_foreign(thing: Any) -> bool:
    return is_library(user_code.home(thing))


def is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has that name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))
    return package in user_code.LIBRARIES or package == "numpy"


def _is_users(function: types.FunctionType) -> bool:
    """By its globals, since a decorator's wrapper takes on the module of what it wraps."""
    home = sys.modules.get(function.__globals__.get("__name__") or "")
    return home is None or not _is_foreign(home)


def _is_resource(kind: type) -> bool:
    """A file, a connection, a lock, a thread or a logger, from whichever library."""
    marks = ("close", "acquire", "is_alive", "warning")
    return any(inspect.isroutine(getattr(kind, name, None)) for name in marks) and "__call__" not in dir(kind)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]

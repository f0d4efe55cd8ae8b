"""Lets every flag of a command come from the environment or a config file: flag, then variable, then file.

The file is TOML whose keys are the commands' flags. Every release must read version 1.
The parser's own classes are click's or private, depending on typer's version, so they are typed as Any.
"""

import difflib
import inspect
import json
import os
import re
import sys
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from experts.errors import UsageError
from experts.textfile import read_text_file

VERSION = 1
_MAX_BYTES = 1 << 20  # a list of 65,536 experts' names fits
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list",
    dict: "a table",
}

_TAKEN = ("EXPERTS_SECRET", "EXPERTS_TRACEBACK")  # these stand for no flag


@dataclass(frozen=True)
class Flag:
    """What a file needs to know of an option or a positional argument."""

    kind: type  # of one value
    repeats: bool
    metavar: str

    @property
    def pairs(self) -> bool:
        return self.repeats and self.metavar == "NAME=VALUE"


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # the key and its file, or the variable


Commands = Mapping[str, Mapping[str, Flag]]  # by command, then by key


def read_config(path: Path, commands: Commands) -> dict[str, dict[str, Setting]]:
    """Each command's settings. The whole file is checked, whoever reads it. Raises UsageError."""
    name, folder = repr(str(path)), path.expanduser().absolute().parent
    top = _parse(read_text_file(path, _MAX_BYTES), name)
    version = top.pop("version", VERSION)
    if type(version) is not int or version < 1:
        raise UsageError(f"version in {name} should be {VERSION}, without quotes")
    if version > VERSION:
        raise UsageError(
            f"{name} has version {version}, and this release reads up to {VERSION}: upgrade balanced-experts"
        )
    tables = {key: top.pop(key) for key in commands if isinstance(top.get(key), dict)}
    settings: dict[str, dict[str, Setting]] = {command: {} for command in commands}
    for table, values in [("", top), *tables.items()]:
        seen: set[str] = set()
        for written, value in values.items():
            key, origin = written.replace("_", "-"), f"{table}{'.' * bool(table)}{written} in {name}"
            takers = [command for command in ([table] if table else commands) if key in commands[command]]
            if not takers:
                raise UsageError(f"unknown key {origin}: {_advice(key, value, table, commands)}")
            if key in seen:
                raise UsageError(f"{origin} is given twice, with - and with _: keep one")
            seen.add(key)
            for command in takers:
                read = _read_value(value, commands[command][key], origin, folder)
                settings[command][key] = Setting(read, origin)
    return settings


def _parse(text: str, name: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+), column (\d+)", str(error))
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        if not found.isascii():  # a curly quote or a no-break space looks right on the screen
            hint = f": replace the {found!r} there with its plain ASCII form"
        else:
            hint = ': text needs quotes, as in train = "sync"' if "Invalid value" in str(error) else ""
        raise UsageError(f"{name} is not valid TOML: {error}{hint}") from None


def _advice(key: str, value: object, table: str, commands: Commands) -> str:
    if key == "version":
        return "it belongs above the first table"
    if owners := [command for command, flags in commands.items() if key in flags]:
        return f"it is a setting of {', '.join(owners)}, not of {table}"
    known = set(commands[table]) if table else {"version"}.union(*commands.values())
    if isinstance(value, dict) and not table:
        known = {key for flags in commands.values() for key in flags if flags[key].pairs} | set(commands)
    nearest = difflib.get_close_matches(key.lower(), sorted(known), 1, 0.0)
    return f"did you mean {nearest[0]}?" if nearest else f"{table} has no settings"


def _read_value(value: Any, flag: Flag, origin: str, folder: Path) -> Any:
    if flag.pairs and isinstance(value, dict):
        try:
            return [f"{key}={json.dumps(one)}" for key, one in value.items()]
        except TypeError:
            raise UsageError(f"{origin} holds a date or a time: put it in quotes") from None
    if flag.repeats:
        values = value if isinstance(value, list) else [value]
        return [_read_one(one, flag, origin, folder) for one in values]
    return _read_one(value, flag, origin, folder)


def _read_one(value: Any, flag: Flag, origin: str, folder: Path) -> Any:
    kind = flag.kind if flag.kind in (bool, int, float) else str
    # A size or a range of indices is text only so that it can hold a unit or a colon.
    counts = kind is float or (kind is str and re.match(r"SIZE|\d", flag.metavar))
    if counts and type(value) is int:
        return str(value)
    if type(value) is not kind:
        wanted = "a table" if flag.pairs else _KINDS[kind] + ", or a list of such" * flag.repeats
        raise UsageError(f"{origin} should be {wanted}, not {_KINDS.get(type(value), 'a date or a time')}")
    if isinstance(value, str) and _is_path(value, flag, folder):
        return os.path.join(folder, os.path.expanduser(value))
    return value


def _is_path(text: str, flag: Flag, folder: Path) -> bool:
    if not text:
        return False
    if flag.metavar == "NAME_OR_PATH":
        return text.startswith(("./", "../", "~")) or os.path.isdir(folder / text)
    if flag.metavar in ("FILE.py:CALLABLE", "NAME"):  # or package.module:callable
        return text.rpartition(":")[0].endswith(".py")
    return flag.kind is Path or flag.metavar.startswith(("FILE", "DIR", "PATH"))


class Configurable(TyperCommand):
    """Learns its settings from its own parameters, so a new flag needs nothing here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._keyed: dict[str, Any] = {_key_of(param): param for param in self.params}
        self._used: dict[str, Setting] = {}
        self.params.append(_config_option())

    def flags(self) -> dict[str, Flag]:
        assert self.callback
        hints = typing.get_type_hints(inspect.unwrap(self.callback))
        return {
            key: Flag(_kind_of(hints[param.name]), param.multiple or param.nargs == -1, param.metavar or "")
            for key, param in self._keyed.items()
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = self.make_parser(ctx).parse_args(args=list(args))[0]
        if typed.get("help") is True:  # it must work beside a broken file
            return super().parse_args(ctx, args)
        filed, variables = self._read_file(ctx, typed.get("config")), self._read_variables()
        self._used = {
            key: setting
            for key, setting in (filed | variables).items()
            if not _is_given(typed.get(self._keyed[key].name))
        }
        ctx.default_map = {self._keyed[key].name: setting.value for key, setting in filed.items()}
        try:
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param is None or not (setting := self._used.get(_key_of(error.param))):
                raise
            raise UsageError(f"{setting.origin} is not valid: {error.message}{_hint(setting)}") from None
        # Setting one of a factory's arguments must not drop the others.
        for key in filed.keys() | variables.keys():
            if self.flags()[key].pairs:
                name = self._keyed[key].name
                below = filed[key].value if key in filed else []
                between = variables[key].value.split() if key in variables else []
                above = typed[name] if _is_given(typed.get(name)) else []
                ctx.params[name] = [*below, *between, *above]
        return rest

    def invoke(self, ctx: Any) -> Any:
        """A complaint about a flag that was never typed says where its value came from."""
        try:
            return super().invoke(ctx)
        except UsageError as error:
            blamed = [
                f"{key} was set by {setting.origin}{_hint(setting)}"
                for key, setting in self._used.items()
                if _mentions(str(error), key, setting.value)
            ]
            if not blamed:
                raise
            raise UsageError(f"{error} ({'; '.join(blamed)})") from error

    def _read_file(self, ctx: Any, typed: object) -> dict[str, Setting]:
        path = typed if isinstance(typed, str) else os.environ.get("EXPERTS_CONFIG")
        if not path:
            return {}
        siblings = ctx.parent.command.commands
        commands = {name: one.flags() for name, one in siblings.items() if isinstance(one, Configurable)}
        try:
            return read_config(Path(path), commands)[ctx.info_name]
        except UsageError as error:
            if path is typed:
                raise
            raise UsageError(f"EXPERTS_CONFIG: {error}") from None

    def _read_variables(self) -> dict[str, Setting]:
        """Names each parameter's variable, which the parser then reads by itself. Returns those set."""
        found = {}
        for key, param in self._keyed.items():
            variable = "EXPERTS_" + key.upper().replace("-", "_")
            if not param.envvar and variable not in _TAKEN:
                param.envvar, param.show_envvar = variable, False
            if isinstance(param.envvar, str) and (text := os.environ.get(param.envvar)):
                found[key] = Setting(text, f"the variable {param.envvar}")
        return found


def _config_option() -> Any:
    described = "Settings in TOML. Flags beat variables such as EXPERTS_PORT, and those beat the file."

    def holder(config: Annotated[str | None, typer.Option(metavar="FILE", help=described)] = None) -> None:
        pass

    app = typer.Typer(add_completion=False)
    app.command()(holder)
    (option,) = typer.main.get_command(app).params
    option.expose_value = False
    return option


def _key_of(param: Any) -> str:
    """The flag without its dashes, or a positional argument's name."""
    flag: str = next((name for name in param.opts if name.startswith("--")), param.name)
    return flag.removeprefix("--").replace("_", "-")


def _kind_of(hint: Any) -> Any:
    """`list[int] | None` -> int."""
    inner = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return type(inner[0])
    return _kind_of(next(one for one in inner if one is not type(None))) if inner else hint


def _is_given(typed: object) -> bool:
    return bool(typed) if isinstance(typed, list | tuple) else isinstance(typed, str | int)


def _mentions(message: str, key: str, value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    words = [f"--{key}", key.replace("-", "_") + " is", key.replace("-", "_") + "_s is"]
    words += [one for one in values if isinstance(one, str) and len(one) > 2]
    return any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", message) for word in words)


def _hint(setting: Setting) -> str:
    if str(setting.value).startswith(("tcp://", "udp://")) and setting.origin.startswith("the variable"):
        return (
            f"; Kubernetes sets it to {setting.value} for a Service of that name, "
            "unless the pod has enableServiceLinks: false"
        )
    return ""

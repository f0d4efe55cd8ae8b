"""The config file: TOML whose keys are the commands' flags. Every release must read version 1."""

import difflib
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

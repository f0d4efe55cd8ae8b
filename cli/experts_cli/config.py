"""Lets every flag of a command come from the environment or a config file: flag, then variable, then file.

The parser's own classes are click's or private, depending on typer's version, so they are typed as Any.
"""

import inspect
import os
import re
import typing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from experts.errors import UsageError
from experts_cli.config_file import Flag, Setting, read_config

_TAKEN = ("EXPERTS_SECRET", "EXPERTS_TRACEBACK")  # these stand for no flag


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

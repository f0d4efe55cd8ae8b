"""Writes docs/api.md and docs/cli.md from the code: `.venv/bin/python scripts/reference.py`.

The API is read as text, so that neither torch nor the version of Python shapes the page.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import experts
from experts_cli.main import app

ROOT = Path(__file__).parents[1]
_NOTICE = "<!-- Written by scripts/reference.py: change the code, and run that again. -->"
_WIDTH = 100  # of a signature on one line

# Not exported, but what exported calls return. Each follows the export that leads to it.
_RETURNED = {
    "RemoteSequential": [("experts.pipeline.session", "InferenceSession")],
    "local_swarm": [("experts.local.swarm", "LocalSwarm"), ("experts.local.swarm", "LocalServer")],
    "profile": [("experts.client.observe.profile", "Profile")],
}
_INTERNAL = {"stages", "extra_repr"}  # methods that only torch or our other packages call

_API = """# Python reference

Import these from `experts`. The classes that have no constructor here are what other calls return.
`RemoteModelForCausalLM` and `offload_experts` need the `llm` extra."""

_CLI = """# Command-line reference

Every flag can also come from a variable, such as `EXPERTS_MAX_QUEUE` for `--max-queue`, or from a
[TOML file](deployment.md#config) that `--config FILE` names. A `SIZE` is like `512MiB` or `2GB`.

Once it takes work, a long-running command prints `ready peers=ADDRESS` to stdout, with `http=URL` if it
serves HTTP. Logs go to stderr. SIGTERM or Ctrl-C drains it and exits 0, and a second signal exits at once.
A usage error exits 2 and any other failure 1, each with one line; `EXPERTS_TRACEBACK=1` adds the traceback.
""".strip()


def pages() -> dict[Path, str]:
    made = {"api.md": _api(), "cli.md": _cli()}
    return {ROOT / "docs" / name: "\n\n".join([_NOTICE, *parts]) + "\n" for name, parts in made.items()}


def _api() -> Iterator[str]:
    yield _API
    names = sorted(experts._HOMES, key=str.lower)
    yield " · ".join(f"[`{name}`](#{name.lower()})" for name in names) + " · [errors](#errors)"
    for name in names:
        yield from _entry(experts._HOMES[name], name, returned=False)
        for module, returned in _RETURNED.get(name, []):
            yield from _entry(module, returned, returned=True)
    yield "## Errors"
    yield "Those that `experts` does not export are in `experts.errors`."
    errors = _definitions("experts.errors")
    shown = ["ExpertsError", "UsageError", "SwarmError", "RemoteExpertError", "NoReplicaError"]
    shown += ["OutOfStepError", "NonFiniteGradientError", "TrainerConflict", "WeightsChanged"]
    yield _table(
        ["error", "is a", "meaning"],
        [
            [
                f"`{name}`",
                ", ".join(f"`{ast.unparse(base)}`" for base in errors[name].bases),
                _doc(errors[name]),
            ]
            for name in shown
        ],
    )


def _definitions(module: str) -> dict[str, Any]:
    body, numbers = _statements(module), _numbers(module)
    for node in ast.walk(ast.Module(body, [])):
        if isinstance(node, ast.arguments):  # a reader wants a default's value, and not its name
            for defaults in (node.defaults, node.kw_defaults):
                defaults[:] = [numbers.get(getattr(one, "id", ""), one) for one in defaults]
    return {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _statements(module: str) -> list[ast.stmt]:
    return ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")).body


def _numbers(module: str) -> dict[str, Any]:
    """The literal constants that a module defines, or imports from another of ours."""
    found: dict[str, Any] = {}
    for node in _statements(module):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
                found[name] = node.value
            case ast.ImportFrom(module=str(source)) if source.startswith(("experts.", "balancer.")):
                if any(one.name.isupper() for one in node.names):
                    found = _numbers(source) | found
    return found


def _entry(module: str, name: str, returned: bool) -> Iterator[str]:
    definitions = _definitions(module)
    node = definitions[name]
    yield f"{'###' if returned else '##'} `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield from (_signature(node, name), _doc(node))
        return
    bases = [definitions[base.id] for base in node.bases if getattr(base, "id", None) in definitions]
    methods = {
        one.name: one
        for owner in [*bases, node]
        for one in owner.body
        if isinstance(one, ast.FunctionDef)
        and not any("setter" in ast.unparse(d) for d in one.decorator_list)
    }
    if "__init__" in methods and not returned:
        yield _signature(methods["__init__"], name)
    yield _doc(node)
    members = [_member(one) for key, one in methods.items() if key[0] != "_" and key not in _INTERNAL]
    if members:
        yield "\n".join(members)


def _signature(node: ast.FunctionDef, name: str) -> str:
    parameters = _parameters(node)
    result = "" if node.name == "__init__" or not node.returns else f" -> {_source(node.returns)}"
    text = f"{name}({', '.join(parameters)}){result}"
    if len(text) > _WIDTH:
        text = f"{name}(\n" + "".join(f"    {one},\n" for one in parameters) + f"){result}"
    return f"```\n{text}\n```"


def _member(node: ast.FunctionDef) -> str:
    is_property = any(ast.unparse(one) == "property" for one in node.decorator_list)
    call = "" if is_property else f"({', '.join(_parameters(node, typed=False))})"
    described = " ".join(_doc(node).split())
    return f"- `.{node.name}{call}`" + (f": {described}" if described else "")


def _parameters(node: ast.FunctionDef, typed: bool = True) -> list[str]:
    def show(one: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        hint = f": {_source(one.annotation)}" if typed and one.annotation else ""
        value = "" if default is None else (" = " if hint else "=") + ast.unparse(default)
        return stars + one.arg + hint + value

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    shown = [
        show(one, default) for one, default in zip(positional, defaults, strict=True) if one.arg != "self"
    ]
    shown += [show(given.vararg, stars="*")] if given.vararg else ["*"] if given.kwonlyargs else []
    shown += map(show, given.kwonlyargs, given.kw_defaults)
    return shown + ([show(given.kwarg, stars="**")] if given.kwarg else [])


def _source(annotation: ast.expr) -> str:
    return ast.unparse(annotation).strip("'")


def _doc(node: Any) -> str:
    return re.sub(r"\bdocs/(\w+\.md)", r"[\1](\1)", ast.get_docstring(node) or "")


def _cli() -> Iterator[str]:
    commands: dict[str, Any] = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    yield _CLI
    yield _table(
        ["command", "what it does"],
        [[f"[`{name}`](#experts-{name})", command.help] for name, command in commands.items()],
    )
    for name, command in commands.items():
        yield f"## `experts {name}`"
        yield command.help
        flags = zip(command._keyed.values(), command.flags().values(), strict=True)
        yield _table(["flag", "default", "meaning"], [_flag(*pair) for pair in flags])


def _flag(param: Any, flag: Any) -> list[str]:
    if param.param_type_name == "argument":
        usage = param.name.upper()
    elif flag.kind is bool:
        usage = param.opts[0]
    else:
        usage = f"{param.opts[0]} {param.metavar or {int: 'N', float: 'NUMBER'}.get(flag.kind, 'TEXT')}"
    unset = param.default is None or param.default is False or param.default == ""
    default = "required" if param.required else "" if unset else f"`{param.default}`"
    repeats = " May repeat." if param.multiple else ""
    return [f"`{usage}`", default, (param.help or "") + repeats]


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

"""The entry point: runs a command, and turns its failure into one line and an exit status."""

import gc
import logging
import os
import sys
from pathlib import Path

import typer

from experts import allocator, cores
from experts.errors import ExpertsError, UsageError
from experts_cli import commands, gateway, generate, serve, status, wait
from experts_cli.config import Configurable
from experts_cli.running import with_groups

app = typer.Typer(
    help="Serve PyTorch layers, and call them as if they were local.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    commands.demo,
    serve.serve,
    generate.generate,
    gateway.gateway,
    commands.dht,
    status.status,
    wait.wait,
    commands.doctor,
    commands.secret,
    commands.dashboard,
):
    app.command(cls=Configurable)(with_groups(command))


def main() -> None:
    if Path(sys.argv[0]).name == "experts" and sys.argv[1:2] == ["serve"]:
        allocator.restart_if_untuned()
    if sys.argv[1:2] in (["serve"], ["gateway"], ["generate"]):
        os.environ.update(cores.environment())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.getLogger("experts").addHandler(handler)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="experts", standalone_mode=False))
    except Exception as error:
        if os.environ.get("EXPERTS_TRACEBACK"):
            raise
        message, code = _explain(error)
        print("error:", *message.split(), file=sys.stderr)
        sys.exit(code)
    finally:
        gc.freeze()  # or the interpreter's exit spends most of a second searching torch for garbage


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, ExpertsError):
        return str(error.args[0]), 2 if isinstance(error, UsageError) else 1
    # The parser's errors, told by shape: their class is click's or private, depending on typer's version.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "experts")
        return f"{error.format_message()} (see '{command} --help')", 2
    return f"{type(error).__name__}: {error} (set EXPERTS_TRACEBACK=1 to see where)", 1

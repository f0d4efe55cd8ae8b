"""The entry point: runs a command, and turns its failure into one line and an exit status."""

import logging
import sys

import typer

from experts.errors import ExpertsError, UsageError
from experts_cli import commands, serve

app = typer.Typer(
    help="Serve PyTorch layers, and call them as if they were local.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (commands.demo, serve.serve, commands.dht, commands.status):
    app.command()(command)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.getLogger("experts").addHandler(handler)
    try:
        app(prog_name="experts")
    except ExpertsError as error:
        print("error:", *str(error.args[0]).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)

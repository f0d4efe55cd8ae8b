"""The small commands. Each imports the library when it runs, so that `--help` never loads torch."""

from pathlib import Path
from typing import Annotated

import typer

from experts_cli.running import (
    Announce,
    Host,
    Open,
    Peers,
    SecretFile,
    exit_on_signal,
    require_consent,
    run_until_signal,
)


def demo(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on. Default: Python's help.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps. Default: 300.")] = None,
) -> None:
    """Train a small language model through three replicas, and kill one on the way."""
    from experts_cli.demo.run import run_demo

    run_demo(text, steps)


def dht(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    identity: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A key, made if missing. With --port, fixes the address."),
    ] = None,
    peers: Peers = None,
    host: Host = "127.0.0.1",
    announce: Announce = None,
    secret_file: SecretFile = None,
    open_to_all: Open = False,
) -> None:
    """Run a long-lived entry point to a swarm, and a relay for servers that take no inbound connection."""
    exit_on_signal()
    require_consent(host, secret_file, open_to_all)
    from experts.swarm.node.dht import addresses, start_node

    node = start_node(
        peers or (),
        port=port,
        identity=identity,
        host=host,
        announce=announce,
        secret_file=secret_file,
        open_to_all=open_to_all,
    )
    try:
        run_until_signal(addresses(node))
    finally:
        node.shutdown()

"""The small commands. Each imports the library when it runs, so that `--help` never loads torch."""

from pathlib import Path
from typing import Annotated

import typer

from experts.server.options import require_loopback
from experts_cli.running import Host, Peers, exit_on_signal, run_until_signal


def demo(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on. Default: Python's help.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.")] = None,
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
) -> None:
    """Run a long-lived entry point to a swarm."""
    exit_on_signal()
    require_loopback(host)
    from experts.swarm.dht import addresses, start_node

    node = start_node(peers or (), port=port, identity=identity)
    try:
        run_until_signal(addresses(node))
    finally:
        node.shutdown()

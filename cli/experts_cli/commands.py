"""The small commands. Each imports the library when it runs, so that `--help` never loads torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

from experts_cli.running import (
    Announce,
    Host,
    Namespace,
    Open,
    Peers,
    SecretFile,
    exit_on_signal,
    require_consent,
    require_peers,
    run_until_signal,
)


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
    announce: Announce = None,
    secret_file: SecretFile = None,
    open_to_all: Open = False,
) -> None:
    """Run a long-lived entry point to a swarm, and a relay for servers that take no inbound connection."""
    exit_on_signal()
    require_consent(host, secret_file, open_to_all)
    from experts.swarm.dht import addresses, start_node

    node = start_node(
        peers or (),
        port=port,
        identity=identity,
        host=host,
        announce=announce,
        secret_file=secret_file,
        open_to_all=open_to_all,
        relay=True,
    )
    try:
        run_until_signal(addresses(node))
    finally:
        node.shutdown()


def status(
    peers: Peers = None,
    namespace: Namespace = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List the pools of a swarm, as their servers publish them."""
    peers = require_peers(peers)
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from experts.swarm.dht import connect
    from experts.swarm.discover import Directory
    from experts.swarm.records import ReplicaRecord

    node = connect(peers, namespace=namespace)
    try:
        pools = dict(sorted(Directory.of(node).pools().items()))
    finally:
        node.shutdown()

    def describe(record: ReplicaRecord) -> dict[str, object]:
        return {**vars(record), "step": record.version[-1]}

    if as_json:
        print(
            json.dumps({"pools": {uid: [describe(record) for record in pool] for uid, pool in pools.items()}})
        )
        return
    table = Table("expert", "replica", "state", "rows/s", "load", "device", "train", "identity", box=None)
    for record in (record for pool in pools.values() for record in pool):
        capacity = (
            f"{record.capacity:,.0f}{' tokens' * (record.unit == 'tokens')}" if record.capacity else "?"
        )
        state = f"{record.state}: {record.note}" if record.note else record.state
        train = record.train if record.train == "frozen" else f"{record.train}, step {record.version[-1]}"
        cells = [record.uid, record.id, state, capacity, f"{record.load:.0%}", record.device, train]
        table.add_row(*map(Text, [*cells, record.identity[:8]]))
    Console().print(table if pools else "No experts are served in this swarm and namespace.")

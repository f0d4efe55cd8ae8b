"""The small commands. Each imports the library when it runs, so that `--help` never loads torch."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from experts.errors import ExpertsError, UsageError
from experts.hosts import is_loopback
from experts.importing import importing
from experts_cli.running import (
    Announce,
    Host,
    JoinFlags,
    Open,
    Peers,
    SecretFile,
    exit_on_signal,
    require_consent,
    run_until_signal,
)

_DRAIN_S = 1  # every answer comes from memory


def demo(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on. Default: Python's help.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps. Default: 300.")] = None,
) -> None:
    """Train a small language model through three replicas, and kill one on the way."""
    with importing():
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
    with importing():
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


def secret(
    file: Annotated[
        Path | None, typer.Argument(help="A new file, which only you can read. Default: print it.")
    ] = None,
) -> None:
    """Make a swarm secret. Give every member the same one."""
    from experts.secret import new_secret

    if file is None:
        print(new_secret())
        return
    try:
        with open(os.open(file.expanduser(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as opened:
            print(new_secret(), file=opened)
    except OSError as error:
        raise UsageError(f"cannot make {str(file)!r}: {error.strerror}") from None


def doctor(swarm: JoinFlags) -> None:
    """Say why a peer cannot be reached from this machine. Exits 1 if one cannot."""
    addresses = swarm.require_peers()
    with importing():
        from experts.swarm.dial.doctor import examine
        from experts.swarm.node.peers import parse_peers

    failures = 0
    for level, text in examine(parse_peers(addresses), swarm.joined()):
        print(f"{level:5}{''.join(c if c.isprintable() else '?' for c in text)}", flush=True)
        failures += level == "FAIL"
    if failures:
        raise ExpertsError(f"{failures} of the checks failed")


def dashboard(
    swarm: JoinFlags,
    host: Annotated[str, typer.Option(help="The address to serve HTTP on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    open_to_all: Annotated[bool, typer.Option("--open", help="Serve off loopback, with no login.")] = False,
) -> None:
    """Serve a live page of the swarm, and its targets and metrics for Prometheus."""
    exit_on_signal()
    if not (is_loopback(host) or open_to_all):
        raise UsageError(f"--host {host} can be reached from other machines, and has no login: add --open")
    addresses = swarm.require_peers()

    with importing():
        from experts.dashboard.app import make_app
        from experts.dashboard.monitor import Monitor
        from experts.http import HttpServer

    with HttpServer(host, port) as http, swarm.joined() as dht, closing(Monitor(dht, addresses)) as monitor:
        monitor.start()
        app = make_app(lambda: monitor.snapshot, swarm.namespace, addresses, dht.secret is not None)
        http.start(app, _DRAIN_S)
        run_until_signal(addresses, http.url)

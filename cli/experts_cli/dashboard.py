"""`experts dashboard`."""

from contextlib import ExitStack, closing
from typing import Annotated

import typer

from experts.errors import UsageError
from experts.hosts import is_loopback
from experts_cli.running import Namespace, Peers, SecretFile, exit_on_signal, require_peers, run_until_signal

_DRAIN_S = 1  # every answer comes from memory


def dashboard(
    peers: Peers = None,
    namespace: Namespace = "",
    secret_file: SecretFile = None,
    host: Annotated[str, typer.Option(help="The address to serve HTTP on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    open_to_all: Annotated[bool, typer.Option("--open", help="Serve off loopback, with no login.")] = False,
) -> None:
    """Serve a live page of the swarm, and its targets and metrics for Prometheus."""
    exit_on_signal()
    if not (is_loopback(host) or open_to_all):
        raise UsageError(f"--host {host} can be reached from other machines, and has no login: add --open")
    addresses = require_peers(peers)

    from experts.dashboard.app import make_app
    from experts.dashboard.monitor import Monitor
    from experts.http import HttpServer
    from experts.swarm.node.dht import connect

    with ExitStack() as stack:
        http = stack.enter_context(HttpServer(host, port))
        dht = connect(addresses, namespace=namespace, secret_file=secret_file)
        stack.callback(dht.shutdown)
        monitor = stack.enter_context(closing(Monitor(dht)))
        monitor.start()
        http.start(make_app(lambda: monitor.snapshot, namespace), _DRAIN_S)
        run_until_signal(addresses, http.url)

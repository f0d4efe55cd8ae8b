"""`experts wait`."""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

from experts.errors import SwarmError, UsageError, few
from experts.server.hosting.loading import expand_names
from experts_cli import sources
from experts_cli.running import Namespace, Peers, Prefix, SecretFile, require_peers

if TYPE_CHECKING:
    from experts.swarm.upstream import DHT

_RETRY_S = 0.5  # between attempts to join


def wait(
    names: Annotated[
        list[str] | None, typer.Argument(help="Experts to wait for: ffn.0, or moe.0:8 for moe.0 to moe.7.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="Wait for all its blocks or experts.")
    ] = None,
    prefix: Prefix = None,
    replicas: Annotated[int, typer.Option(min=1, metavar="N", help="That each must have.")] = 1,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Then it exits 1.")] = 600.0,
    peers: Peers = None,
    namespace: Namespace = "",
    secret_file: SecretFile = None,
) -> None:
    """Hold a job until its experts are up, and answer this host."""
    if not math.isfinite(timeout):
        raise UsageError(f"--timeout is {timeout}, but must be a finite number of seconds")
    if not names and model is None:
        raise UsageError("name the experts to wait for, such as ffn.0 or moe.0:8, or give --model")
    deadline, addresses = time.monotonic() + timeout, require_peers(peers)
    uids = expand_names(names or [])
    flags = sources.ModelFlags(None, None, False, None, prefix)
    source = None if model is None else sources.from_model(model, flags, None)
    from experts.client.pool.readiness import await_pools

    try:
        dht = _join(addresses, namespace, secret_file, deadline)
    except SwarmError as error:
        raise SwarmError(
            f"gave up waiting for {few([*(names or []), *filter(None, [model])])}: {error}"
        ) from None
    try:
        await_pools(dht, [*uids, *(source(dht)[0] if source else ())], replicas, deadline)
    finally:
        dht.shutdown()


def _join(peers: list[str], namespace: str, secret_file: str | None, deadline: float) -> "DHT":
    """A job often starts before its entry point does."""
    from experts.swarm.node.dht import connect

    while True:
        try:
            return connect(peers, namespace=namespace, secret_file=secret_file)
        except SwarmError:
            if time.monotonic() + _RETRY_S > deadline:
                raise
        time.sleep(_RETRY_S)

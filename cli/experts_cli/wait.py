"""`experts wait`."""

import math
import time
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from experts.errors import SwarmError, UsageError, few
from experts.importing import importing
from experts.server.hosting.loading import expand_names
from experts_cli import sources
from experts_cli.running import JoinFlags, Prefix, Variant


def wait(
    names: Annotated[
        list[str] | None, typer.Argument(help="Experts to wait for: ffn.0, or moe.0:8 for moe.0 to moe.7.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="Wait for all its blocks or experts.")
    ] = None,
    prefix: Prefix = None,
    variant: Variant = None,
    replicas: Annotated[int, typer.Option(min=1, metavar="N", help="That each must have.")] = 1,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Then it exits 1.")] = 600.0,
    *,
    swarm: JoinFlags,
) -> None:
    """Hold a job until its experts are up, and answer this host."""
    if not math.isfinite(timeout):
        raise UsageError(f"--timeout is {timeout}, but must be a finite number of seconds")
    if not names and model is None:
        raise UsageError("name the experts to wait for, such as ffn.0 or moe.0:8, or give --model")
    swarm.require_peers()
    deadline, uids = time.monotonic() + timeout, expand_names(names or [])
    with importing():
        from experts.client.pool.choice import ModelChoice
        from experts.client.pool.readiness import await_pools

    with ExitStack() as stack:
        try:
            dht = stack.enter_context(swarm.joined(deadline))
        except SwarmError as error:
            awaited = few([*(names or []), *filter(None, [model])])
            raise SwarmError(f"gave up waiting for {awaited}: {error}") from None
        if model is None:
            return await_pools(dht, uids, replicas, deadline)
        with importing():
            from experts.models.splits import served_split
            from experts.models.storage.checkpoint import Checkpoint

        checkpoint = Checkpoint(model, variant=variant)
        split = served_split(dht, checkpoint, prefix, deadline - time.monotonic())
        flags = sources.ModelFlags(
            blocks="all" if split == "blocks" else None, variant=variant, prefix=prefix
        )
        parts: Any = sources.from_model(model, flags, None)(dht)[0]
        await_pools(dht, [*uids, *parts], replicas, deadline, ModelChoice(parts, parts.origin.model))

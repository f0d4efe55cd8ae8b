"""`experts serve`."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from experts.errors import UsageError
from experts.importing import importing
from experts.server.options import ServerOptions, ServerSettings
from experts_cli import sources
from experts_cli.running import (
    Announce,
    Host,
    JoinFlags,
    Open,
    exit_on_signal,
    exit_within,
    require_consent,
    run_until_signal,
)

logger = logging.getLogger("experts.serve")
logger.setLevel(logging.INFO)  # the others stay quiet until the ready line


@dataclass(frozen=True)
class SwarmFlags(JoinFlags):
    open_to_all: Open = False
    host: Host = "127.0.0.1"
    announce: Announce = None
    dht_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for the DHT and libp2p.")] = 0


def serve(
    *,
    module: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:CALLABLE", help="Makes the nn.Module; or package.module:callable."),
    ] = None,
    factory: sources.FactoryFlags,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_PATH", help="Instead of --module: a Hugging Face model."),
    ] = None,
    parts: sources.ModelFlags,
    swarm: SwarmFlags,
    settings: ServerSettings,
) -> None:
    """Host experts, and publish their capacity. Without --peers or EXPERTS_PEERS, start a new swarm."""
    exit_on_signal()
    require_consent(swarm.host, swarm.secret_file, swarm.open_to_all)
    if settings.auto and (parts.blocks or parts.ends):
        raise UsageError("--auto moves an MoE model's experts: for blocks, use --blocks auto")
    if parts.quantize and settings.train != "frozen":
        raise UsageError("--train cannot train weights that --quantize has packed: give one of them")
    values: dict[str, Any] = vars(settings) | {"rowwise": settings.rowwise or model is not None}
    if parts.blocks == "auto":
        values["memory"] = None  # the budget is then the source's
    options = ServerOptions(**values)
    if model is None and module is not None:
        _refuse_without("--model", parts)
        source = sources.from_factory(module, factory, lazy=options.auto or options.tensor_parallel > 1)
    elif model is not None and module is None:
        _refuse_without("--module", factory)
        source = sources.from_model(model, parts, settings.memory, options.id)
    else:
        raise UsageError(
            "give either --module FILE.py:CALLABLE with the experts' names, or --model NAME_OR_PATH"
        )

    with importing():
        from experts.server.server import Server
        from experts.swarm.node.dht import addresses, start_node

    dht = start_node(
        swarm.peers or (),
        port=swarm.dht_port,
        namespace=swarm.namespace,
        host=swarm.host,
        announce=swarm.announce,
        secret_file=swarm.secret_file,
        open_to_all=swarm.open_to_all,
    )
    try:
        with redirect_stdout(sys.stderr):  # whatever the module prints, the ready line comes first
            server = Server(dht, lambda: source(dht), options)
        with server:
            server.freeze_garbage_collection()
            logger.info("serving %s", server.describe())
            run_until_signal(addresses(dht), server.metrics.url if server.metrics else None, server.check)
            exit_within(options.drain_timeout_s, server.unsaved)
    finally:
        dht.shutdown()


def _refuse_without(flag: str, group: object) -> None:
    for name, value in vars(group).items():
        if value:
            given = "naming experts" if name == "names" else f"--{name.replace('_', '-')}"
            raise UsageError(f"{given} needs {flag}")

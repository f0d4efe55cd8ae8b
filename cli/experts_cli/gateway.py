"""`experts gateway`."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Annotated

import typer

from experts import cores
from experts.errors import ExpertsError, UsageError
from experts.gateway.api.access import Access, read_origins
from experts.gateway.limits import Limits
from experts.hosts import is_loopback
from experts.importing import importing
from experts_cli import sources
from experts_cli.running import (
    Device,
    JoinFlags,
    Model,
    Prefix,
    Quantize,
    Thin,
    Trained,
    Variant,
    exit_on_signal,
    run_until_signal,
)

_LOAD_S = 3600.0  # a first run downloads the model


def gateway(
    *,
    model: Model,
    swarm: JoinFlags,
    local: Annotated[
        bool, typer.Option("--local", help="Start a new swarm, with a server of the whole model.")
    ] = False,
    prefix: Prefix = None,
    variant: Variant = None,
    dtype: Annotated[str, typer.Option(help="Of the weights here, and on the --local server.")] = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    thin: Thin = False,
    trained: Trained = False,
    adapter: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]PATH",
            help="A peft adapter's folder, for requests whose model is NAME.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to serve HTTP on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="EXPERTS_API_KEY", help="That requests must bear.")
    ] = None,
    open_to_all: Annotated[bool, typer.Option("--open", help="Serve other hosts with no key.")] = False,
    cors_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Whose web pages may call.")
    ] = None,
    limits: Limits,
    wait_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="That running requests wait for a missing server.")
    ] = 15.0,
) -> None:
    """Serve text generation over HTTP, for OpenAI's and Hugging Face's clients."""
    exit_on_signal()
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise UsageError("--api-key is empty, or has spaces around it")
    if not (is_loopback(host) or api_key or open_to_all):
        raise UsageError(f"--host {host} can be reached from other machines: add --api-key KEY, or --open")
    access = Access(api_key, read_origins(cors_origin or ()), any_host=open_to_all)
    if local and swarm.secret_file:
        raise UsageError("--local starts a swarm on loopback, which needs no --secret-file")
    if local and swarm.peers:
        raise UsageError("--local starts a swarm of its own: leave out --peers and EXPERTS_PEERS, or --local")
    addresses = [] if local else swarm.require_peers()
    # Now, and not after --local has fetched and loaded the model.
    if missing := " and ".join(name for name in ("transformers", "llguidance") if not find_spec(name)):
        raise UsageError(f"the gateway needs {missing}: install balanced-experts with its [llm] extra")

    with importing():
        from experts.http import HttpServer
        from experts.local.swarm import LocalServer, LocalSwarm

    cores.fit_threads()
    with ExitStack() as stack:
        http = stack.enter_context(HttpServer(host, port))
        own: list[LocalServer] = []
        if local:
            new = stack.enter_context(LocalSwarm({}, {"rowwise": True, "device": device}, swarm.namespace))
            dht, addresses, own = new.dht, new.peers, new.servers
            flags = sources.ModelFlags(
                blocks="all" if thin else None,
                ends=thin,
                dtype=dtype,
                quantize=quantize,
                variant=variant,
                prefix=prefix,
            )
            new.add_server(sources.from_model(model, flags, None)(dht)[0], wait=False).wait_ready(_LOAD_S)
        else:
            dht = stack.enter_context(swarm.joined())
        with importing():
            from experts.gateway.app import open_gateway

        loading = {
            "dht": dht,
            "prefix": prefix,
            "dtype": dtype,
            "device": device,
            "quantize": None if local and thin else quantize,
            "variant": variant,
            "split": "wait",
            "thin": thin,
            "trained": trained,
            "remote": {"wait_timeout": wait_timeout},
        }
        stack.enter_context(open_gateway(http, model, limits, access, adapter or (), **loading))

        def check() -> None:
            if not all(server.alive for server in own):  # nothing would ever replace it
                raise ExpertsError("the server that --local started has ended, perhaps for lack of memory")

        run_until_signal(addresses, http.url, check)

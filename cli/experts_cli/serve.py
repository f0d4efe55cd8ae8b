"""`experts serve`."""

import re
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from experts.errors import UsageError
from experts.server.hosting import loading
from experts.server.options import TRAIN_MODES, ServerOptions
from experts_cli import sources
from experts_cli.running import (
    Announce,
    Host,
    Namespace,
    Open,
    Peers,
    Prefix,
    SecretFile,
    exit_on_signal,
    exit_within,
    importing,
    require_consent,
    run_until_signal,
)

_DEFAULTS = ServerOptions()


def serve(
    names: Annotated[
        list[str] | None, typer.Argument(help="Experts to host: ffn.0, or moe.0:8 for moe.0 to moe.7.")
    ] = None,
    module: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:CALLABLE", help="Makes the nn.Module; or package.module:callable."),
    ] = None,
    arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for it: JSON, else text.")
    ] = None,
    seed: Annotated[int, typer.Option(help="With the expert's name, seeds the factory.")] = 0,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE[:PREFIX]", help="A safetensors or torch.save checkpoint.")
    ] = None,
    weights_prefix: Annotated[
        str, typer.Option(help="Its keys' prefix, such as layers.3.experts.{index}.")
    ] = "",
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_PATH", help="Instead of --module: a Hugging Face model."),
    ] = None,
    experts: Annotated[
        str | None, typer.Option(metavar="0:16", help="Which experts of each of its layers. Default: all.")
    ] = None,
    blocks: Annotated[
        str | None, typer.Option(metavar="0:15|all|auto", help="Which blocks of a dense model. Default: all.")
    ] = None,
    ends: Annotated[
        bool, typer.Option("--ends", help="Its embedding and head, for thin clients; alone, only those.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="Of its weights. Default: the checkpoint's.")] = None,
    prefix: Prefix = None,
    auto: Annotated[
        bool, typer.Option("--auto", help="Host only those of the experts that the swarm needs most.")
    ] = False,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="--auto, --blocks auto: the weights' budget.")
    ] = None,
    peers: Peers = None,
    namespace: Namespace = "",
    secret_file: SecretFile = None,
    open_to_all: Open = False,
    host: Host = "127.0.0.1",
    announce: Announce = None,
    dht_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for the DHT and libp2p.")] = 0,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for calls; 0 picks a free one.")] = 0,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="For Prometheus; 0 picks a free one.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto tries CUDA, MPS, then CPU.")] = _DEFAULTS.device,
    threads: Annotated[int | None, typer.Option(min=1, help="torch's CPU threads.")] = None,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, metavar="N", help="Shard each expert over N local devices.")
    ] = 1,
    train: Annotated[
        str, typer.Option(metavar="|".join(TRAIN_MODES), help="How weights change.")
    ] = _DEFAULTS.train,
    optimizer: Annotated[
        str, typer.Option(metavar="NAME", help="Any in torch.optim, or module:callable.")
    ] = str(_DEFAULTS.optimizer),
    lr: Annotated[float | None, typer.Option(min=0, help="Default: the optimizer's own.")] = None,
    optimizer_arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as weight_decay=0.1.")
    ] = None,
    target_rows: Annotated[
        int, typer.Option(min=1, help="async: rows of backwards that a replica sums before it steps.")
    ] = _DEFAULTS.target_rows,
    average_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="async: between rounds of averaging.")
    ] = _DEFAULTS.average_every_s,
    checkpoint_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where trained experts are saved, and resumed from.")
    ] = None,
    checkpoint_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Between saves; one more is made on shutdown.")
    ] = _DEFAULTS.checkpoint_every_s,
    adopt_checkpoint: Annotated[
        bool, typer.Option("--adopt-checkpoint", help="Resume although the module's code has changed.")
    ] = False,
    drain_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="From SIGTERM to the exit, saving and draining included.")
    ] = _DEFAULTS.drain_timeout_s,
    rowwise: Annotated[
        bool, typer.Option("--rowwise", help="Rows are independent: calls may be split and batched.")
    ] = False,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Calls taken at once; more are told 'busy'.")
    ] = _DEFAULTS.max_queue,
    queue_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Their inputs' budget. Default: RAM/8.")
    ] = None,
    graph_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Held graphs' budget. Default: memory/4.")
    ] = None,
    cache_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Sessions' caches' budget. Default: memory/4.")
    ] = None,
) -> None:
    """Host experts, and publish their capacity. Without --peers, start a new swarm."""
    exit_on_signal()
    require_consent(host, secret_file, open_to_all)
    budget = parse_size(memory, "--memory")
    if auto and (blocks or ends):
        raise UsageError("--auto moves an MoE model's experts: for blocks, use --blocks auto")
    options = ServerOptions(
        port=port,
        metrics_port=metrics_port,
        device=device,
        threads=threads,
        tensor_parallel=tensor_parallel,
        train=train,
        optimizer=optimizer,
        lr=lr,
        optimizer_args=loading.parse_arguments(optimizer_arg or [], "--optimizer-arg"),
        target_rows=target_rows,
        average_every_s=average_every,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every_s=checkpoint_every,
        adopt_checkpoint=adopt_checkpoint,
        drain_timeout_s=drain_timeout,
        rowwise=rowwise or model is not None,
        auto=auto,
        memory=None if blocks == "auto" else budget,
        max_queue=max_queue,
        queue_bytes=parse_size(queue_bytes, "--queue-bytes"),
        graph_bytes=parse_size(graph_bytes, "--graph-bytes"),
        cache_bytes=parse_size(cache_bytes, "--cache-bytes"),
    )
    flags = sources.ModelFlags(experts, blocks, ends, dtype, prefix)
    if model is None and module is not None:
        _refuse_without("--model", **vars(flags))
        source = sources.from_factory(
            names or [], module, arg or [], seed, weights, weights_prefix, lazy=auto or tensor_parallel > 1
        )
    elif model is not None and module is None:
        _refuse_without("--module", names=names, arg=arg, seed=seed, weights=weights or weights_prefix)
        source = sources.from_model(model, flags, budget)
    else:
        raise UsageError(
            "give either --module FILE.py:CALLABLE with the experts' names, or --model NAME_OR_PATH"
        )

    with importing():
        from experts.server.server import Server
        from experts.swarm.node.dht import addresses, start_node

    dht = start_node(
        peers or (),
        port=dht_port,
        namespace=namespace,
        host=host,
        announce=announce,
        secret_file=secret_file,
        open_to_all=open_to_all,
    )
    try:
        with redirect_stdout(sys.stderr):  # whatever the module prints, the ready line comes first
            server = Server(dht, lambda: source(dht), options)
        with server:
            run_until_signal(addresses(dht), server.metrics.url if server.metrics else None, server.check)
            exit_within(drain_timeout, server.unsaved)
    finally:
        dht.shutdown()


def _refuse_without(flag: str, **given: object) -> None:
    for name, value in given.items():
        if value:
            raise UsageError(f"{'naming experts' if name == 'names' else f'--{name}'} needs {flag}")


def parse_size(text: str | None, flag: str) -> int | None:
    """Reads 512MiB, 1.5GB or a plain number of bytes."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{flag} {text!r} is not a size such as 512MiB or 2GB")
    unit = (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1) if match[2] else 1
    return int(float(match[1]) * unit)

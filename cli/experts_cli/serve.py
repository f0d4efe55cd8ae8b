"""`experts serve`."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer

from experts.errors import UsageError
from experts.server.hosting import loading
from experts.server.options import ServerOptions, ServerSettings
from experts_cli import sources
from experts_cli.running import (
    Announce,
    Host,
    Namespace,
    Open,
    Peers,
    SecretFile,
    exit_on_signal,
    exit_within,
    importing,
    require_consent,
    run_until_signal,
)

# What the parser is to read, by metavar, where that is not the setting's own type.
_TYPED_AS: dict[str, Any] = {
    "SIZE": str | None,
    "NAME=VALUE": list[str] | None,
    "NAME": str,
    "DIR": str | None,
}


@dataclass(frozen=True)
class SwarmFlags:
    peers: Peers = None
    namespace: Namespace = ""
    secret_file: SecretFile = None
    open_to_all: Open = False
    host: Host = "127.0.0.1"
    announce: Announce = None
    dht_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for the DHT and libp2p.")] = 0


def _with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """typer knows only flat parameters, so each field of a parameter that is a dataclass becomes a flag."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)
    }

    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{one.name: _read(one, values.pop(_name_of(one))) for one in fields(group)})
        command(**values)

    parameters: list[inspect.Parameter] = []
    for name, one in own.items():
        parameters += map(_parameter_for, fields(groups[name])) if name in groups else [one]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {one.name: one.annotation for one in parameters}
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


def _name_of(setting: Field[Any]) -> str:
    """`drain_timeout_s` is --drain-timeout, and `optimizer_args` has one --optimizer-arg for each."""
    return setting.name.removesuffix("_s").replace("_args", "_arg")


def _parameter_for(setting: Field[Any]) -> inspect.Parameter:
    name, hint, flag = _name_of(setting), setting.type, dict(setting.metadata)
    if flag:  # one of ServerSettings, which knows nothing of typer
        if flag["metavar"] in _TYPED_AS:
            hint, flag["min"] = _TYPED_AS[flag["metavar"]], None
        hint = Annotated[hint, typer.Option(f"--{name.replace('_', '-')}", **flag)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=hint)


def _read(setting: Field[Any], typed: Any) -> Any:
    flag, metavar = f"--{_name_of(setting).replace('_', '-')}", setting.metadata.get("metavar")
    if metavar == "NAME=VALUE":
        return loading.parse_arguments(typed or [], flag)
    return parse_size(typed, flag) if metavar == "SIZE" else typed


@_with_groups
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
    """Host experts, and publish their capacity. Without --peers, start a new swarm."""
    exit_on_signal()
    require_consent(swarm.host, swarm.secret_file, swarm.open_to_all)
    if settings.auto and (parts.blocks or parts.ends):
        raise UsageError("--auto moves an MoE model's experts: for blocks, use --blocks auto")
    values: dict[str, Any] = vars(settings) | {"rowwise": settings.rowwise or model is not None}
    if parts.blocks == "auto":
        values["memory"] = None  # the budget is then the source's
    options = ServerOptions(**values)
    if model is None and module is not None:
        _refuse_without("--model", parts)
        source = sources.from_factory(module, factory, lazy=options.auto or options.tensor_parallel > 1)
    elif model is not None and module is None:
        _refuse_without("--module", factory)
        source = sources.from_model(model, parts, settings.memory)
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
            run_until_signal(addresses(dht), server.metrics.url if server.metrics else None, server.check)
            exit_within(options.drain_timeout_s, server.unsaved)
    finally:
        dht.shutdown()


def _refuse_without(flag: str, group: object) -> None:
    for name, value in vars(group).items():
        if value:
            given = "naming experts" if name == "names" else f"--{name.replace('_', '-')}"
            raise UsageError(f"{given} needs {flag}")


def parse_size(text: str | None, flag: str) -> int | None:
    """Reads 512MiB, 1.5GB or a plain number of bytes."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{flag} {text!r} is not a size such as 512MiB or 2GB")
    unit = (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1) if match[2] else 1
    return int(float(match[1]) * unit)

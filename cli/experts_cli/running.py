"""What the commands share: flags and their groups, joining, the ready line, and stopping on a signal."""

import inspect
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from experts import hosts
from experts.errors import SwarmError, UsageError, few
from experts.server.hosting import loading

if TYPE_CHECKING:
    from experts.swarm.upstream import DHT

Peers = Annotated[
    list[str] | None,
    typer.Option(
        envvar="EXPERTS_PEERS", metavar="ADDRESS", help="A member of the swarm, as its ready line gives it."
    ),
]
Host = Annotated[str, typer.Option(help="The address or name to listen on; 0.0.0.0 or :: for all.")]
Announce = Annotated[
    str | None, typer.Option(metavar="HOST", help="By which others reach it, if not --host.")
]
SecretFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="The swarm secret. Or set EXPERTS_SECRET.")
]
Open = Annotated[bool, typer.Option("--open", help="Let other machines in with no secret.")]
Model = Annotated[str, typer.Option(metavar="NAME_OR_PATH", help="A Hugging Face model, or its folder.")]
Variant = Annotated[
    str | None, typer.Option(metavar="NAME", help="Read model.NAME.safetensors, as transformers does.")
]
Prefix = Annotated[str | None, typer.Option(help="Of the model's experts' names. Default: from its weights.")]
Trained = Annotated[bool, typer.Option("--trained", help="Use what servers with --train have made of it.")]
Device = Annotated[str, typer.Option(help="That it computes on; auto tries CUDA, MPS, then CPU.")]
Quantize = Annotated[
    str | None, typer.Option(metavar="int8|int4", help="Pack the weights that it holds, as they load.")
]
Thin = Annotated[bool, typer.Option("--thin", help="Use a server's embedding and head, and load no weights.")]

_MARGIN_S = 0.5  # to notice the signal, and for the system to end this process and its DHT
_RETRY_S = 0.5  # between attempts to join

# What the parser is to read, by metavar, where that is not the setting's own type.
_TYPED_AS: dict[str, Any] = {
    "SIZE": str | None,
    "NAME=VALUE": list[str] | None,
    "NAME": str,
    "DIR": str | None,
}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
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
        alone = one.replace(kind=one.KEYWORD_ONLY)
        parameters += map(_parameter_for, fields(groups[name])) if name in groups else [alone]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {one.name: one.annotation for one in parameters}
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


def _name_of(setting: Field[Any]) -> str:
    """`drain_timeout_s` is --drain-timeout, and `optimizer_args` has one --optimizer-arg for each."""
    return setting.name.removesuffix("_s").replace("_args", "_arg")


def _parameter_for(setting: Field[Any]) -> inspect.Parameter:
    name, hint, flag = _name_of(setting), setting.type, dict(setting.metadata)
    if flag:  # a setting of the library, which knows nothing of typer
        if flag.get("metavar") in _TYPED_AS:
            hint, flag["min"] = _TYPED_AS[flag["metavar"]], None
        hint = Annotated[hint, typer.Option(f"--{name.replace('_', '-')}", **flag)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=hint)


def _read(setting: Field[Any], typed: Any) -> Any:
    flag, metavar = f"--{_name_of(setting).replace('_', '-')}", setting.metadata.get("metavar")
    if metavar == "NAME=VALUE":
        return loading.parse_arguments(typed or [], flag)
    return parse_size(typed, flag) if metavar == "SIZE" else typed


def parse_size(text: str | None, flag: str) -> int | None:
    """Reads 512MiB, 1.5GB or a plain number of bytes."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{flag} {text!r} is not a size such as 512MiB or 2GB")
    unit = (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1) if match[2] else 1
    return int(float(match[1]) * unit)


@dataclass(frozen=True)
class JoinFlags:
    peers: Peers = None
    namespace: Annotated[str, typer.Option(help="Keeps teams that share a swarm apart.")] = ""
    secret_file: SecretFile = None

    def require_peers(self) -> list[str]:
        if not self.peers:
            raise UsageError("give --peers the address that follows 'ready peers=', or set EXPERTS_PEERS")
        return self.peers

    @contextmanager
    def joined(self, deadline: float = 0.0) -> Iterator["DHT"]:
        """Tries again until `deadline`, for a job that starts before its entry point does."""
        from experts import connect

        while True:
            try:
                dht = connect(self.peers, namespace=self.namespace, secret_file=self.secret_file)
                break
            except SwarmError:
                if time.monotonic() + _RETRY_S > deadline:
                    raise
            time.sleep(_RETRY_S)
        try:
            yield dht
        finally:
            dht.shutdown()


def require_consent(host: str, secret_file: str | None, open_to_all: bool) -> None:
    """What `start_node` would refuse for its host or its secret, without the wait for torch."""
    from experts.secret import find_secret

    secret = find_secret(file=secret_file)
    hosts.require_consent(
        f"--host {host}", hosts.is_loopback(host.strip("[]")) or open_to_all or secret is not None
    )


def exit_on_signal() -> None:
    """Before the ready line there is nothing to drain, and our children follow us by themselves."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))


def run_until_signal(
    addresses: Sequence[str], http: str | None = None, check: Callable[[], None] = lambda: None
) -> None:
    """Prints the ready line, and returns at SIGTERM or Ctrl-C. A second signal exits without draining."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    logging.getLogger("experts").setLevel(logging.INFO)
    print(f"ready peers={addresses[0]}" + (f" http={http}" if http else ""), flush=True)
    while not received:
        check()
        time.sleep(0.05)
    exit_on_signal()


def exit_within(timeout_s: float, unsaved: Callable[[], Sequence[str]]) -> None:
    """Ends the process in time, whatever it waits for: with status 1 if `unsaved` names an expert."""

    def cut_short() -> None:
        late, names = f"--drain-timeout ({timeout_s:g} s) ran out", unsaved()
        line = (
            f"error: {late} before the latest state of {few(names)} was saved; earlier checkpoints stand"
            if names
            else f"{late}, so the server stops now; clients retry its unfinished calls"
        )
        try:
            os.write(2, f"{line}\n".encode())  # a stuck thread may hold the lock of logging or of stderr
        finally:
            os._exit(1 if names else 0)

    timer = threading.Timer(timeout_s - min(_MARGIN_S, timeout_s / 10), cut_short)
    timer.daemon = True
    timer.start()

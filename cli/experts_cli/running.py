"""What the long-running commands share: their swarm flags, the ready line, and stopping on a signal."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from experts import hosts
from experts.errors import UsageError, few

if TYPE_CHECKING:
    from experts.swarm.upstream import DHT

Peers = Annotated[
    list[str] | None,
    typer.Option(
        envvar="EXPERTS_PEERS", metavar="ADDRESS", help="A member of the swarm, as its ready line gives it."
    ),
]
Namespace = Annotated[str, typer.Option(help="Keeps teams that share a swarm apart.")]
Host = Annotated[str, typer.Option(help="The address or name to listen on; 0.0.0.0 or :: for all.")]
Announce = Annotated[
    str | None, typer.Option(metavar="HOST", help="By which others reach it, if not --host.")
]
SecretFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="The swarm secret. Or set EXPERTS_SECRET.")
]
Open = Annotated[bool, typer.Option("--open", help="Let other machines in with no secret.")]
Model = Annotated[str, typer.Option(metavar="NAME_OR_PATH", help="A Hugging Face model, or its folder.")]
Prefix = Annotated[str | None, typer.Option(help="Of the model's experts' names. Default: from its weights.")]
Thin = Annotated[bool, typer.Option("--thin", help="Use a server's embedding and head, and load no weights.")]

_MARGIN_S = 0.5  # to notice the signal, and for the system to end this process and its DHT


def require_peers(peers: list[str] | None) -> list[str]:
    if not peers:
        raise UsageError("give --peers the address that follows 'ready peers=', or set EXPERTS_PEERS")
    return peers


@contextmanager
def joined(peers: list[str], namespace: str, secret_file: str | None) -> Iterator["DHT"]:
    from experts import connect

    dht = connect(peers, namespace=namespace, secret_file=secret_file)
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


@contextmanager
def importing() -> Iterator[None]:
    """Searching torch and transformers for garbage as they load would add a tenth to the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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

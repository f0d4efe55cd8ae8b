"""`experts secret` and `experts doctor`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from experts.errors import ExpertsError, UsageError
from experts_cli.running import Namespace, Peers, SecretFile, require_peers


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


def doctor(peers: Peers = None, namespace: Namespace = "", secret_file: SecretFile = None) -> None:
    """Say why a peer cannot be reached from this machine. Exits 1 if one cannot."""
    addresses = require_peers(peers)
    from experts.swarm.dial.doctor import examine
    from experts.swarm.node.dht import connect
    from experts.swarm.node.peers import parse_peers

    failures = 0
    for level, text in examine(
        parse_peers(addresses), lambda: connect(addresses, namespace=namespace, secret_file=secret_file)
    ):
        print(f"{level:5}{''.join(c if c.isprintable() else '?' for c in text)}", flush=True)
        failures += level == "FAIL"
    if failures:
        raise ExpertsError(f"{failures} of the checks failed")

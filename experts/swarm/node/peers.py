"""Peer addresses: reading them, and finding which of them answer."""

import contextlib
import queue
import re
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from experts.errors import SwarmError, UsageError
from experts.hosts import is_wildcard
from experts.swarm.upstream import Multiaddr

PROBE_TIMEOUT_S = 3.0  # as long as hivemind waits for any reply
STRAGGLER_S = 0.3  # once one peer has answered, the rest are a convenience
GREETING = b"/multistream/"  # every libp2p listener opens with this, unasked

_FORM = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([0-9]{1,5})/p2p/([^/]+)")


@dataclass(frozen=True)
class Peer:
    address: str
    host: str
    port: int
    peer_id: str


def parse_peers(peers: str | Sequence[str]) -> list[Peer]:
    """Read addresses separated by commas or white space. Raises UsageError for a bad one."""
    items = peers if isinstance(peers, Sequence) and not isinstance(peers, str | bytes) else [peers]
    words = " ".join(map(str, items)).replace(",", " ").split()
    return [_parse(word) for word in dict.fromkeys(words)]


def as_peer(address: str) -> Peer | None:
    """None unless it names a TCP port, as an address through a libp2p relay does not."""
    with contextlib.suppress(UsageError):
        return _parse(address)
    return None


def _parse(address: str) -> Peer:
    malformed = UsageError(
        f"{address!r} is not a peer address: expected /ip4/HOST/tcp/PORT/p2p/PEER_ID, "
        "as printed after 'ready peers='"
    )
    match = _FORM.fullmatch(address)
    if match is None or is_wildcard(match[2]) or not 0 < int(match[3]) < 65536:
        raise malformed
    try:
        Multiaddr(address)
    except Exception:  # each of its codecs has errors of its own
        raise malformed from None
    return Peer(address, match[2], int(match[3]), match[4])


def answering(peers: Sequence[Peer], timeout_s: float | None = None) -> list[Peer]:
    """The peers that greet us as libp2p nodes. Raises SwarmError if there are none.

    Left to itself, p2pd waits out every frozen peer and does not say which address failed.
    """
    timeout_s = PROBE_TIMEOUT_S if timeout_s is None else timeout_s
    faults: dict[Peer, str | None] = dict.fromkeys(peers, f"no answer in {timeout_s:g} s")
    results: queue.SimpleQueue[tuple[Peer, str | None]] = queue.SimpleQueue()
    deadline = time.monotonic() + timeout_s
    for peer in peers:  # on threads, since looking up a name cannot be given a deadline
        threading.Thread(target=_probe, args=[peer, results], name="experts-probe", daemon=True).start()
    with contextlib.suppress(queue.Empty):
        for _ in peers:
            peer, faults[peer] = results.get(timeout=max(0.0, deadline - time.monotonic()))
            if faults[peer] is None:
                deadline = min(deadline, time.monotonic() + STRAGGLER_S)
    if live := [peer for peer, fault in faults.items() if fault is None]:
        return live
    tried = ", ".join(f"{peer.address} ({fault})" for peer, fault in faults.items())
    raise SwarmError(
        f"cannot reach {tried}: check that it is running, and copy its 'ready peers=' address. "
        "To start a new swarm, give no peers and unset EXPERTS_PEERS"
    )


def _probe(peer: Peer, results: "queue.SimpleQueue[tuple[Peer, str | None]]") -> None:
    try:
        with socket.create_connection((peer.host, peer.port), PROBE_TIMEOUT_S) as probe:
            fault = None if GREETING in probe.recv(64) else "not a DHT's port"
    except TimeoutError:
        fault = f"no answer in {PROBE_TIMEOUT_S:g} s"
    except ConnectionResetError:
        fault = "not a DHT's port"
    except (OSError, ValueError) as error:
        fault = (getattr(error, "strerror", None) or str(error)).lower()
    results.put((peer, fault))
